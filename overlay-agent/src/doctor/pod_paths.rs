//! Tries each pod's paths with real packets, so that a pod that is cut off shows whatever the cause.

mod attempt;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::Result;

use self::attempt::{Attempt, End, Path};
use super::Finding;
use super::transports::{CLOSED_PORT, refuses_udp};
use crate::kernel::injector::{Injector, Watcher};
use crate::model::code::Code;
use crate::model::config::Masquerade;
use crate::model::family::Family;
use crate::model::health::{Health, Reach};
use crate::model::lease::POD_DEVICE_PREFIX;
use crate::model::plan::{Local, Peer};
use crate::model::status::Status;
use crate::model::subnet::{Subnet, counted, listed};
use crate::resource::pods::RunningPods;

const ROUNDS: usize = 3;
const ROUND: Duration = Duration::from_secs(1);
const PODS_SHOWN: usize = 3;

/// Addresses of another node that answer the host, so that silence is the pod's alone.
#[derive(Clone, Default)]
pub struct Targets {
    in_tunnel: Vec<IpAddr>,
    outside: Vec<IpAddr>,
}

impl Targets {
    pub async fn find(status: &Status, local: &Local, health: &Health, spared: &[Subnet]) -> Self {
        let is_up = |peer: &&Peer| health.of(&peer.name).reach == Reach::Up;
        let (Some(peer), mut targets) = (status.peers.iter().find(is_up), Self::default()) else {
            return Self::default();
        };
        for &address in &peer.tunnel_addresses {
            if refuses_udp((address, CLOSED_PORT).into()).await {
                targets.in_tunnel.push(address);
            }
        }
        // Whether the underlay routes answers to a pod's own address is not ours to judge.
        let is_masqueraded = |address: &IpAddr| {
            local.masquerade != Masquerade::Off && !spared.iter().any(|r| r.contains(*address))
        };
        let refuses_tcp = |&address: &IpAddr| {
            TcpStream::connect_timeout(&SocketAddr::new(address, CLOSED_PORT), ROUND)
                .is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
        };
        let ends = peer.ends.iter().map(|end| end.address);
        targets.outside = ends.filter(is_masqueraded).filter(refuses_tcp).collect();
        targets
    }
}

/// An error means that the packets could not be sent.
pub fn test(local: &Local, pods: &RunningPods, targets: &Targets) -> Result<Vec<Finding>> {
    let (mut waiting, mut injectors) = (attempts(local, pods, targets), BTreeMap::new());
    if waiting.is_empty() {
        return Ok(Vec::new());
    }
    for pod in pods.values() {
        injectors.insert(pod.device.index, Injector::at(pod.device.index)?);
    }
    // Above the ephemeral ports, where a pod has no socket.
    let port = fastrand::u16(61_000..65_000);
    let watcher = Watcher::of_port(port, Duration::from_millis(10))?;
    for _ in 0..ROUNDS {
        let deadline = Instant::now() + ROUND;
        // A few at a time, so that the answers fit in the socket's buffer.
        let mut unsent = waiting.clone();
        while !waiting.is_empty() && (!unsent.is_empty() || Instant::now() < deadline) {
            for attempt in unsent.drain(..unsent.len().min(16)) {
                attempt.send(&injectors[&attempt.pod.index], port)?;
            }
            for (index, frame) in std::iter::from_fn(|| watcher.next()).take(64) {
                waiting.retain(|one| one.pod.index != index || !one.is_answered_by(&frame, port));
            }
        }
    }
    Ok(findings(waiting))
}

fn attempts(local: &Local, pods: &RunningPods, targets: &Targets) -> Vec<Attempt> {
    let mut attempts = Vec::new();
    for (&first, running) in pods {
        let lease = &running.lease;
        for address in lease.addresses(first) {
            let (Some(gateway), family) = (local.gateway_of(address), Family::of(address)) else {
                continue;
            };
            let of_family = |all: &[IpAddr]| all.iter().copied().find(|&to| family.has(to));
            let node = (local.tunnel_over(family).map(|tunnel| tunnel.nic.address))
                .or(local.tunnel_address(family));
            let mut paths = vec![(Path::Gateway, address.is_ipv4().then_some(gateway))];
            // A policy may forbid any of these.
            if local.opt_outs.reason(lease).is_none() {
                paths.extend([
                    (Path::FromNode, Some(address)),
                    (Path::ToOtherPods, of_family(&targets.in_tunnel)),
                    (Path::ToOutside, of_family(&targets.outside)),
                    (Path::ToNode, node),
                ]);
            }
            let pod = End {
                name: match lease.pod_name.is_empty() {
                    true => address.to_string(),
                    false => format!("{}/{} ({address})", lease.pod_namespace, lease.pod_name),
                },
                index: running.device.index,
                first,
                address,
            };
            attempts.extend(paths.into_iter().filter_map(|(path, target)| {
                let (pod, target) = (pod.clone(), target?);
                Some(Attempt { pod, path, target })
            }));
        }
    }
    attempts
}

fn findings(failed: Vec<Attempt>) -> Vec<Finding> {
    let mut by_path = BTreeMap::<Path, Vec<Attempt>>::new();
    let without_gateway = (failed.iter()).filter(|one| one.path == Path::Gateway);
    let without_gateway = Vec::from_iter(without_gateway.map(|one| one.pod.index));
    let is_cause =
        |one: &Attempt| one.path == Path::Gateway || !without_gateway.contains(&one.pod.index);
    for attempt in failed.into_iter().filter(is_cause) {
        by_path.entry(attempt.path).or_default().push(attempt);
    }
    (by_path.into_iter().map(|(path, all)| finding(path, &all))).collect()
}

fn finding(path: Path, failed: &[Attempt]) -> Finding {
    let mut pods = listed(failed.iter().take(PODS_SHOWN).map(|one| &one.pod.name));
    if failed.len() > PODS_SHOWN {
        pods += &format!(
            " and {}",
            counted((failed.len() - PODS_SHOWN) as u128, "other")
        );
    }
    let target = failed[0].target;
    // An accept at the top of a chain would also get past a policy enforcer.
    let find = |chain: &str| {
        format!(
            "find the {chain} rule or policy that drops them, in `nft list ruleset` or `iptables-legacy -S`, and accept the devices {POD_DEVICE_PREFIX}+ just before it"
        )
    };
    let (problem, tried) = match path {
        Path::Gateway => (
            Code::PodCutOff.error(
                format!("the node does not answer ARP from {pods}"),
                "run `sysctl -w net.ipv4.conf.all.arp_ignore=2` if it is higher; else look for ARP rules in `nft list ruleset`",
            ),
            format!("ARP requests for {target}"),
        ),
        Path::FromNode => (
            Code::PodCutOff.error(
                format!("the node cannot reach {pods}, so the kubelet's probes fail"),
                format!("{}; if there is none, `ip neigh show {target}` tells whether the pod answers ARP", find("OUTPUT")),
            ),
            format!("UDP packets from the node to {target}"),
        ),
        Path::ToOtherPods => (
            Code::PodCutOff.error(
                format!("other nodes' pod subnets do not answer {pods}, though they answer the node"),
                format!("{}; also look at `ip rule`, and at the other node's INPUT rules", find("FORWARD")),
            ),
            format!("UDP packets from the pod to {target}"),
        ),
        Path::ToOutside => (
            Code::PodCannotReachNode.warning(
                format!("{pods} cannot reach another node's address, and may reach nothing outside the pod network"),
                format!("unless that is intended, {}", find("FORWARD")),
            ),
            format!("TCP connections from the pod to {target}"),
        ),
        Path::ToNode => (
            Code::PodCannotReachNode.warning(
                format!("{pods} cannot reach this node, nor Services whose endpoints are on its address"),
                format!("unless that is intended, {}", find("INPUT")),
            ),
            format!("TCP connections from the pod to {target}, on the kubelet's port and a closed one,"),
        ),
    };
    problem.shown_by(format!("{ROUNDS} {tried} were lost"))
}
