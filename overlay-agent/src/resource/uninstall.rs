//! Takes overlay off a host. It may be cut off anywhere and run again, with another network running
//! by then: each step succeeds where there is nothing to undo, and a file goes only after the steps
//! that read it.

mod successor;

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use rtnetlink::{LinkBridge, LinkUnspec};

use self::successor::{OtherNetworks, Successor};
use super::pods::{self, KnownLeases, RunningPods};
use super::{firewall, forward_rules, multicast, pinned, pod, sysctls, wireguard_devices};
use crate::ipam::host_local::HostLocal;
use crate::ipam::store::{LOCK_DEADLINE, Store};
use crate::kernel::files;
use crate::kernel::hooks::{self, Hook};
use crate::kernel::netlink::Netlink;
use crate::kernel::routes::Target;
use crate::kernel::system::boot_id;
use crate::model::footprint::Footprint;
use crate::model::host::{Device, FLANNEL_BRIDGE};
use crate::model::lease::PodSetup;
use crate::model::paths::{Paths, PinDir};
use crate::model::subnet::counted;
use crate::model::tables::PeerRoute;
use crate::model::transport::SavedTransports;
use crate::state::Stored;
use crate::state::lock;

/// Returns what the operator should know. Where flannel or Calico may take over, the tunnel and the
/// running pods stay.
pub async fn run(paths: &Paths) -> Result<Vec<String>> {
    run_with(paths, async |_| {}).await
}

/// `last_step` can still read the state directory. It is told whether the tunnel stays.
pub async fn run_with(paths: &Paths, last_step: impl AsyncFnOnce(bool)) -> Result<Vec<String>> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "uninstalling needs root; use sudo"
    );
    ensure!(
        !lock::is_running(&paths.state),
        "overlay-agent is running here, and would put everything back; stop it first"
    );
    let (netlink, store) = (Netlink::open()?, Store::new(&paths.state));
    // No pod comes or goes meanwhile. A plugin that hangs must not prevent the removal, though.
    let _alone = (paths.state.leases().exists()).then(|| store.exclude(LOCK_DEADLINE));
    let footprint = Footprint::read(&paths.state);
    let others = OtherNetworks::read(paths)?;
    let mut devices = netlink.devices().await?;
    let successor = Successor::find(&paths.state, &others, &devices);
    let pod_devices = pods::devices(&netlink).await?;
    let running = pods::running(pod_devices, &store, &mut KnownLeases::new());

    // The runtime turns to flannel's configuration as soon as ours is gone.
    if successor != Successor::Nobody {
        hand_pods_to_flannel(&netlink, paths, &running).await?;
    }
    files::remove(&paths.state.pod_setup())?;
    files::remove(&paths.cni_conf())?;
    remove_programs(&netlink, &paths.pins).await?;

    let wireguard = wireguard_devices::existing(&netlink).await?;
    let is_encrypted = successor != Successor::Nobody && !wireguard.is_empty();
    devices.retain(Device::is_our_tunnel);
    if SavedTransports::read(&paths.state).own.is_host_gw {
        // That backend has no use for it, and it would take packets from anyone.
        for tunnel in devices.drain(..) {
            netlink.delete_link(&tunnel).await?;
        }
    }
    devices.extend(wireguard.into_iter().filter(wireguard_devices::is_ours));
    match successor {
        Successor::Nobody => {
            for &address in running.keys() {
                pod::remove(address, &netlink, &store, &paths.pins).await?;
            }
            for tunnel in &devices {
                netlink.delete_link(tunnel).await?;
            }
        }
        Successor::Network => {
            for tunnel in &devices {
                let unmarked = LinkUnspec::new_with_index(tunnel.index).alias("");
                netlink.change_link(unmarked.build()).await?;
            }
        }
        Successor::Unknown => {}
    }
    for rule in netlink.blackholes().await? {
        netlink.delete_blackhole(&rule).await?;
    }
    // flanneld makes its WireGuard device anew, and packets would leave in clear meanwhile.
    if !is_encrypted {
        for (subnet, target) in netlink.unreachable_routes().await? {
            netlink.delete_route(subnet, target).await?;
        }
    }
    remove_peer_routes(&netlink, successor).await?;
    forward_rules::remove()?;
    firewall::remove()?;
    multicast::remove()?;
    let pods_stay = successor != Successor::Nobody && !running.is_empty();
    restore_sysctls(paths, &footprint, pods_stay, &others)?;
    last_step(successor != Successor::Nobody).await;
    remove_files(paths, &footprint, &others)?;
    Ok(Vec::from_iter(note(successor, &running, &devices)))
}

fn note(successor: Successor, running: &RunningPods, tunnels: &[Device]) -> Option<String> {
    let pods = counted(running.len() as u128, "running pod");
    match (successor, tunnels.first()) {
        (Successor::Network, _) => Some(format!(
            "The tunnel and {pods} stay, for the earlier network: start it now."
        )),
        (Successor::Unknown, Some(Device { name, .. })) => Some(format!(
            "overlay's record of this host is gone, so {name} and {pods} stay: another network may \
             be using them. If none is, delete the pods and run `ip link delete {name}`."
        )),
        _ if running.is_empty() => None,
        (Successor::Unknown, None) => Some(format!("Left {pods} to the next network.")),
        (Successor::Nobody, _) => Some(format!(
            "{pods} lost the network; restart them under the next one."
        )),
    }
}

/// Where flannel never ran a pod, it has neither leases nor a bridge. Its next pods would be given
/// our pods' addresses, and look for our pods on that bridge. A pod that is gone gets no lease, as
/// its address may be flannel's by now.
async fn hand_pods_to_flannel(netlink: &Netlink, paths: &Paths, pods: &RunningPods) -> Result<()> {
    let setup = PodSetup::load(&paths.state.pod_setup()).ok().flatten();
    let Some(setup) = setup.filter(|setup| setup.delegate.is_none() && !pods.is_empty()) else {
        return Ok(());
    };
    if netlink.device(FLANNEL_BRIDGE).await?.is_none() {
        netlink
            .add_link(LinkBridge::new(FLANNEL_BRIDGE).mtu(setup.mtu).build())
            .await?;
    }
    for (name, value) in sysctls::BRIDGE_SETTINGS {
        sysctls::set(&paths.sysctl_dir, name, value)?;
    }
    let flannel = HostLocal::create()?;
    for (&first, pod) in pods {
        // Without one, its ADD never finished.
        if !pod.lease.attachment.container_id.is_empty() {
            flannel.mirror(first, &pod.lease, &setup.subnets)?;
        }
        for address in pod.lease.addresses(first) {
            pod::answer_on_bridge(netlink, address, true).await?;
        }
    }
    Ok(())
}

async fn remove_programs(netlink: &Netlink, pins: &PinDir) -> Result<()> {
    let classic = Hook::classic(pins);
    pinned::remove(pins)?;
    hooks::detach_unpinned(pins);
    for hook in classic {
        netlink.delete_unused_clsact(hook.ifindex).await;
    }
    files::remove(&pins.links())?;
    let _ = fs::remove_dir(pins.root());
    Ok(())
}

async fn remove_peer_routes(netlink: &Netlink, successor: Successor) -> Result<()> {
    for (subnet, target) in netlink.marked_routes().await? {
        if let (true, Target::Peer(index, route)) = (successor != Successor::Nobody, target) {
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
    Ok(())
}

fn restore_sysctls(
    paths: &Paths,
    footprint: &Footprint,
    pods_stay: bool,
    others: &OtherNetworks,
) -> Result<()> {
    // After a reboot, the values that are there now may be someone else's.
    if footprint.boot_id != boot_id()? {
        return Ok(());
    }
    for (name, value) in &footprint.sysctls {
        let is_needed = match sysctls::BRIDGE_SETTINGS.iter().any(|(n, _)| n == name) {
            true => pods_stay,
            false => {
                let is_forwarding = name == "ipv4/ip_forward" || name.starts_with("ipv6/conf/");
                is_forwarding && (pods_stay || others.exist())
            }
        };
        if !is_needed {
            sysctls::set(&paths.sysctl_dir, name, value)?;
        }
    }
    Ok(())
}

/// By name, since a flag may point at a directory that holds other things too.
fn remove_files(paths: &Paths, footprint: &Footprint, others: &OtherNetworks) -> Result<()> {
    let plugins = (footprint.installed_plugins.iter())
        .filter(|name| !others.call(name))
        .map(|name| paths.cni_bin_dir.join(name));
    // An agent that was killed may have left a draft of any file.
    let remove =
        |path: &Path| files::remove(&files::draft_of(path)).and_then(|()| files::remove(path));
    for path in plugins.chain([paths.plugin(), paths.cni_conf()]) {
        remove(&path)?;
    }
    // This fails for a directory that is not empty, or is a mount point.
    for directory in footprint.created_directories.iter().rev() {
        let _ = fs::remove_dir(directory);
    }
    // The footprint is the last of them.
    for path in [
        paths.state.settings(),
        paths.state.services(),
        paths.state.policy(),
        paths.state.transports(),
        paths.state.wireguard_key(),
        paths.state.rejected_conflist(),
    ]
    .into_iter()
    .chain(paths.state.contents())
    {
        remove(&path)?;
    }
    let _ = fs::remove_dir(&paths.state.0);
    Ok(())
}
