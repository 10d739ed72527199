//! Takes overlay off a host. Every step succeeds where there is nothing to undo.

use std::fs;

use anyhow::{Result, ensure};
use rtnetlink::{LinkBridge, LinkUnspec};

use super::{firewall, forward_rules, pinned, pod, pods, sysctls};
use crate::ipam::host_local::HostLocal;
use crate::ipam::store::Store;
use crate::kernel::files;
use crate::kernel::hooks::{self, Hook};
use crate::kernel::netlink::Netlink;
use crate::kernel::routes::Target;
use crate::kernel::system::boot_id;
use crate::model::footprint::Footprint;
use crate::model::host::FLANNEL_BRIDGE;
use crate::model::lease::PodSetup;
use crate::model::paths::Paths;
use crate::model::subnet::counted;
use crate::model::tables::PeerRoute;
use crate::state::Stored;
use crate::state::lock;

/// Returns what the operator should know. Where overlay took over from flannel or Calico, the
/// tunnel and the running pods stay, for that network to take back.
pub async fn run(paths: &Paths) -> Result<Vec<String>> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "uninstalling needs root; use sudo"
    );
    ensure!(
        !lock::is_running(&paths.state),
        "overlay-agent is running here, and would put everything back; stop it first"
    );
    let netlink = Netlink::open()?;
    let footprint = Footprint::read(&paths.state);
    let hands_back = footprint.predecessor.is_some();
    let mut notes = Vec::new();

    let setup = PodSetup::load(&paths.state.pod_setup()).ok().flatten();
    // First, so that no new pod comes while the rest goes.
    files::remove(&paths.cni_conf())?;
    files::remove(&paths.state.pod_setup())?;
    let classic = Hook::classic(&paths.pins);
    pinned::remove(&paths.pins)?;
    hooks::detach_unpinned(&paths.pins);
    for hook in classic {
        netlink.delete_unused_clsact(hook.ifindex).await;
    }
    files::remove(&paths.pins.links())?;
    let _ = fs::remove_dir(paths.pins.root());

    let running = pods::devices(&netlink).await?;
    let count = counted(running.len() as u128, "running pod");
    if hands_back {
        if let Some(setup) = setup.filter(|setup| setup.delegate.is_none() && !running.is_empty()) {
            hand_pods_to_flannel(&netlink, paths, &setup).await?;
        }
        notes.push(format!(
            "The tunnel and {count} stay, for the earlier network: start it now."
        ));
    } else if !running.is_empty() {
        for &address in running.keys() {
            pod::remove(address, &netlink, &Store::new(&paths.state), &paths.pins).await?;
        }
        notes.push(format!(
            "{count} lost the network; restart them under the next one."
        ));
    }
    for tunnel in netlink
        .devices()
        .await?
        .iter()
        .filter(|device| device.is_our_tunnel())
    {
        if hands_back {
            netlink
                .change_link(LinkUnspec::new_with_index(tunnel.index).alias("").build())
                .await?;
        } else {
            netlink.delete_link(tunnel).await?;
        }
    }
    for (subnet, target) in netlink.unreachable_routes().await? {
        netlink.delete_route(subnet, target).await?;
    }
    for (subnet, target) in netlink.marked_routes().await? {
        if let (true, Target::Peer(index, route)) = (hands_back, target) {
            // The earlier network replaces only routes that have no metric.
            let plain = PeerRoute {
                metric: None,
                ..route
            };
            if plain == route {
                continue;
            }
            netlink
                .add_route(subnet, Target::Peer(index, plain))
                .await?;
        }
        netlink.delete_route(subnet, target).await?;
    }
    forward_rules::remove()?;
    firewall::remove()?;

    // After a reboot, the values that are there now may be someone else's.
    if footprint.boot_id == boot_id()? {
        for (name, value) in &footprint.sysctls {
            let is_for_our_pods = sysctls::BRIDGE_SETTINGS
                .iter()
                .any(|(setting, _)| setting == name)
                || name == "ipv4/ip_forward"
                || name.starts_with("ipv6/conf/");
            if !(is_for_our_pods && hands_back && !running.is_empty()) {
                sysctls::set(&paths.sysctl_dir, name, value)?;
            }
        }
    }
    remove_files(paths, &footprint)?;
    Ok(notes)
}

/// Where flannel never ran a pod, it has neither leases nor a bridge. Its next pods would be given
/// our pods' addresses, and look for our pods on that bridge.
async fn hand_pods_to_flannel(netlink: &Netlink, paths: &Paths, setup: &PodSetup) -> Result<()> {
    if netlink.device(FLANNEL_BRIDGE).await?.is_none() {
        netlink
            .add_link(LinkBridge::new(FLANNEL_BRIDGE).mtu(setup.mtu).build())
            .await?;
        for (name, value) in sysctls::BRIDGE_SETTINGS {
            sysctls::set(&paths.sysctl_dir, name, value)?;
        }
    }
    let flannel = HostLocal::create()?;
    for (first, lease) in Store::new(&paths.state).leases()? {
        let Some(lease) = lease else { continue };
        flannel.mirror(first, &lease, &setup.subnets)?;
        for address in lease.addresses(first) {
            pod::answer_on_bridge(netlink, address, true).await?;
        }
    }
    Ok(())
}

/// By name, since a flag may point at a directory that holds other things too.
fn remove_files(paths: &Paths, footprint: &Footprint) -> Result<()> {
    let plugins = footprint
        .installed_plugins
        .iter()
        .map(|name| paths.cni_bin_dir.join(name));
    // The footprint goes last, so that an interrupted run can be finished.
    for path in plugins
        .chain([paths.plugin()])
        .chain(paths.state.contents())
    {
        files::remove(&path)?;
    }
    // These fail for a directory that is not empty, or is a mount point.
    for directory in footprint
        .created_directories
        .iter()
        .rev()
        .chain([&paths.state.0])
    {
        let _ = fs::remove_dir(directory);
    }
    Ok(())
}
