//! Compares the kernel with the agent's last plan, by the same tables and diff that apply uses.

use std::fmt::Display;

use anyhow::Result;

use super::Finding;
use crate::ipam::store::Store;
use crate::kernel::maps::{Tables, name_in};
use crate::kernel::netlink::Netlink;
use crate::kernel::nft;
use crate::model::config::Datapath;
use crate::model::diff::Diff;
use crate::model::family::Family;
use crate::model::host::Device;
use crate::model::paths::Paths;
use crate::model::plan::{Local, Tunnel};
use crate::model::problem::Problem;
use crate::model::status::Status;
use crate::model::subnet::listed;
use crate::model::tables::{MapTables, TunnelTables};
use crate::resource::pods::{RunningPod, RunningPods};
use crate::resource::ruleset::{Ruleset, TABLE};
use crate::resource::tunnel::Indexes;
use crate::resource::{fast_path, map_rows, pods, sysctl, tunnel};

pub const TUNNEL_DRIFT: &str = "TunnelDrift";

/// A finding that lists the first few of `items`, if there are any.
fn drifted(
    code: &str,
    message: &str,
    items: impl IntoIterator<Item = impl Display>,
) -> Option<Finding> {
    const SHOWN: usize = 5;
    let items: Vec<_> = items.into_iter().collect();
    let more = items
        .len()
        .checked_sub(SHOWN + 1)
        .map(|n| format!(" and {} more", n + 1));
    let fix = "start overlay-agent, or restart it if it runs; it puts this back";
    let evidence = listed(items.iter().take(SHOWN)) + &more.unwrap_or_default();
    (!items.is_empty()).then(|| Problem::error(code, message, fix).shown_by(evidence))
}

fn differences<K: Ord + Copy, V: PartialEq + Copy>(
    diff: Diff<K, V>,
    name: impl Fn(K) -> String,
) -> Vec<String> {
    let wrong = diff
        .write
        .into_iter()
        .map(|(key, _)| format!("{} is missing or wrong", name(key)));
    wrong
        .chain(
            diff.remove
                .into_iter()
                .map(|(key, _)| format!("{} is left over", name(key))),
        )
        .collect()
}

pub async fn find(
    netlink: &Netlink,
    paths: &Paths,
    status: &Status,
    local: &Local,
) -> Result<Vec<Finding>> {
    let (mut indexes, mut defects) = (Indexes::new(), Vec::new());
    for tunnel in &local.tunnels {
        let device = netlink.device(&tunnel.device).await?;
        let defect = device_defect(device.as_ref(), tunnel, local.mtu);
        defects.extend(defect.map(|defect| format!("{} {defect}", tunnel.device)));
        indexes.extend(device.map(|device| (tunnel.underlay(), device.index)));
    }
    let mut findings = vec![drifted(
        TUNNEL_DRIFT,
        "the tunnel device is not as planned",
        &defects,
    )];
    if defects.is_empty() {
        let (held, wanted) = (
            tunnel::read_tables(netlink, &indexes).await?,
            TunnelTables::of(local, &status.peers),
        );
        let rows = [
            differences(Diff::between(&held.routes, &wanted.routes), |s| {
                format!("the route to {s}")
            }),
            differences(
                Diff::between(&held.neighbours, &wanted.neighbours),
                |(_, a)| format!("neighbour {a}"),
            ),
            differences(
                Diff::between(&held.forwarding, &wanted.forwarding),
                |(_, m)| format!("forwarding entry {m}"),
            ),
        ];
        findings.push(drifted(
            TUNNEL_DRIFT,
            "the routes to other nodes are not as planned",
            rows.concat(),
        ));
    }
    let settings = sysctl::drift(&paths.sysctl_dir, local).into_iter();
    let settings = settings.map(|sysctl::Drift { name, held, wanted }| {
        format!("net.{} is {held}, not {wanted}", name.replace('/', "."))
    });
    findings.push(drifted(
        "SysctlDrift",
        "a kernel setting that pods need was changed",
        settings,
    ));
    findings.push(drifted(
        "RulesMissing",
        "overlay's nftables rules are gone or changed",
        rule_defect(status, local),
    ));

    let running = running_pods(netlink, paths).await?;
    let mut unrouted = Vec::new();
    for (&first, pod) in &running {
        for address in pod
            .lease
            .addresses(first)
            .filter(|&address| local.gateway_of(address).is_some())
        {
            if netlink
                .way_to(address)
                .await
                .is_none_or(|(index, _)| index != pod.device.index)
            {
                unrouted.push(format!(
                    "{address} has no route through {}",
                    pod.device.name
                ));
            }
        }
    }
    findings.push(drifted(
        "PodDrift",
        "the host cannot reach some of its pods",
        unrouted,
    ));
    if status.datapath != Some(Datapath::Kernel) {
        findings.extend(fast_path_drift(status, local, &indexes, &running)?);
    }
    Ok(findings.into_iter().flatten().collect())
}

fn device_defect(device: Option<&Device>, tunnel: &Tunnel, mtu: u32) -> Option<String> {
    let Some(device) = device else {
        return Some("does not exist".into());
    };
    if !device.is_up {
        Some("is down".into())
    } else if device.mac != Some(tunnel.mac) {
        Some(format!(
            "has the MAC {}, not {}",
            listed(device.mac),
            tunnel.mac
        ))
    } else {
        (device.mtu != mtu).then(|| format!("has the MTU {}, not {mtu}", device.mtu))
    }
}

/// nft rewrites rules as it prints them, so this compares their number.
fn rule_defect(status: &Status, local: &Local) -> Option<String> {
    let definition = Ruleset::of(local, &status.peers).definition;
    let lines = definition
        .split("chain ")
        .skip(1)
        .flat_map(|chain| chain.lines().skip(1))
        .map(str::trim);
    let wanted = lines
        .filter(|line| line.len() > 1 && !line.starts_with('#') && !line.starts_with("type "))
        .count();
    match nft::count_rules(TABLE) {
        Ok(held) if held == wanted => None,
        Ok(0) => Some(format!("table {TABLE} does not exist, or is empty")),
        Ok(held) => Some(format!("table {TABLE} has {held} rules, not {wanted}")),
        Err(error) => Some(format!("cannot list table {TABLE}: {error}")),
    }
}

/// Those that ADD has finished with.
async fn running_pods(netlink: &Netlink, paths: &Paths) -> Result<RunningPods> {
    let store = Store::new(&paths.state);
    let devices = pods::devices(netlink).await?.into_iter();
    let connected = devices.filter(|(_, device)| device.alias.is_some());
    Ok(connected
        .filter_map(|(address, device)| {
            Some((
                address,
                RunningPod {
                    device,
                    lease: store.lease(address)?,
                },
            ))
        })
        .collect())
}

fn fast_path_drift(
    status: &Status,
    local: &Local,
    tunnels: &Indexes,
    running: &RunningPods,
) -> Result<Vec<Option<Finding>>> {
    let pins = &status.pin_dir;
    let gone = fast_path::missing_pins(pins);
    let gone = gone
        .iter()
        .map(|path| format!("{} does not exist", path.display()));
    if let Some(finding) = drifted(
        "PinMissing",
        "a pinned eBPF map or program was deleted",
        gone,
    ) {
        return Ok(vec![Some(finding)]);
    }
    let hooks = fast_path::tc_hooks(local, tunnels, running);
    let detached = hooks.iter().filter(|(hook, _)| !hook.is_attached(pins));
    let detached = detached.map(|(hook, device)| {
        let state = if hook.is_pinned(pins) {
            "is detached"
        } else {
            "does not exist"
        };
        format!("the pin {} for {device} {state}", hook.pin(pins).display())
    });
    let tables = Tables::open(pins)?;
    let (held, wanted) = (
        map_rows::read_peers(&tables)?,
        MapTables::of(local, &status.peers),
    );
    let mut pods = Diff::between(&tables.pods.rows()?, &map_rows::wanted_pods(local, running));
    // The entry of a pod that has gone does no harm, and shows as a leaked lease.
    pods.remove.clear();
    let in_map = |stem, address| format!("{address} in {}", name_in(Family::of(address), stem));
    let entries = [
        differences(Diff::between(&held.peers, &wanted.peers), |s| {
            format!("{s} in {}", name_in(s.family(), "peers"))
        }),
        differences(Diff::between(&held.nodes, &wanted.nodes), |a| {
            in_map("nodes", a)
        }),
        differences(pods, |a| in_map("pods", a)),
    ];
    Ok(vec![
        drifted(
            "PinMissing",
            "an eBPF program is no longer attached",
            detached,
        ),
        drifted(
            "MapDrift",
            "the eBPF maps are not as planned",
            entries.concat(),
        ),
    ])
}
