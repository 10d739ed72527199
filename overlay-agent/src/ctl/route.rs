//! `overlayctl route`: the path that a packet would take through this node, and why.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail};
use serde::Serialize;

use super::far_pods::FarPods;
use super::names::Names;
use super::pods::{Path, Pod};
use super::render::{View, printable};
use super::services::{self, Services};
use crate::model::code::Code;
use crate::model::config::{Datapath, Masquerade};
use crate::model::family::Family;
use crate::model::health::Health;
use crate::model::paths::StateDir;
use crate::model::plan::{Local, Peer, Tunnel};
use crate::model::subnet::{Subnet, listed};
use crate::model::transport::{SavedTransports, Transport};
use crate::model::{calico, wireguard};

#[derive(Serialize)]
pub struct Route {
    source: IpAddr,
    destination: IpAddr,
    /// `none` if it would not arrive.
    path: Path,
    steps: Vec<String>,
}

/// What an address is to this node.
enum End<'a> {
    Pod(&'a Pod),
    Node,
    Remote(&'a Peer, Subnet),
    Service(Subnet),
    /// In the pod network, but not in use.
    Unused(String),
    Outside,
}

struct Explainer<'a> {
    names: &'a Names,
    local: &'a Local,
    far_pods: FarPods,
    health: Health,
    transports: SavedTransports,
    route: Route,
}

impl Route {
    pub fn explain(state: &StateDir, source: &str, destination: &str) -> Result<Self> {
        let names = Names::read(state)?;
        let (destination, port) = split_port(destination);
        let (source, destination) = (names.resolve(source)?, names.resolve(destination)?);
        let same_family_pair = |&from: &IpAddr| {
            Some((
                from,
                *destination
                    .iter()
                    .find(|to| to.is_ipv4() == from.is_ipv4())?,
            ))
        };
        let Some((source, destination)) = source.iter().find_map(same_family_pair) else {
            bail!(
                "{} and {} are of different IP families; give two IPv4 or two IPv6 addresses",
                listed(source),
                listed(destination)
            );
        };
        let Some(local) = &names.status.local else {
            bail!("this node has no pod network yet; run `overlayctl doctor` for the cause");
        };
        // The maps need root, and nothing else here does.
        let mut frontends = Services::read(state).map_or(Vec::new(), |all| all.frontends);
        frontends
            .retain(|row| row.address == destination && port.is_none_or(|port| port == row.port));
        let mut explainer = Explainer {
            names: &names,
            local,
            far_pods: FarPods::new(state),
            health: super::saved_health(state),
            transports: SavedTransports::read(state),
            route: Self {
                source,
                destination,
                path: Path::Fast,
                steps: Vec::new(),
            },
        };
        let ends = (explainer.classify(source), explainer.classify(destination));
        if !matches!(
            ends,
            (End::Pod(_) | End::Node, _) | (_, End::Pod(_) | End::Node)
        ) {
            bail!(
                "neither {source} nor {destination} is on this node; run this on the source's or the destination's node"
            );
        }
        names.check_service(destination, port, matches!(ends.1, End::Service(_)))?;
        explainer.leave(&ends.0, &ends.1);
        match &ends {
            _ if explainer.route.path == Path::None => {}
            (End::Pod(_), End::Service(_) | End::Outside) if !frontends.is_empty() => {
                explainer.translate(&frontends);
            }
            (from, to) => explainer.arrive(from, to),
        }
        Ok(explainer.route)
    }
}

/// An IPv6 address has a port only if it is in brackets.
fn split_port(text: &str) -> (&str, Option<u16>) {
    let split = text
        .rsplit_once(':')
        .filter(|_| text.parse::<IpAddr>().is_err());
    match split.and_then(|(host, port)| Some((host, port.parse().ok()?))) {
        Some((host, port)) => (host.trim_matches(['[', ']']), Some(port)),
        None => (text, None),
    }
}

impl<'a> Explainer<'a> {
    fn classify(&self, address: IpAddr) -> End<'a> {
        let (names, local) = (self.names, self.local);
        let holding =
            |ranges: &[Subnet]| ranges.iter().copied().find(|range| range.contains(address));
        if let Some(pod) = names.pods.find(address) {
            End::Pod(pod)
        } else if names.is_this_node(address) {
            End::Node
        } else if let Some((peer, subnet)) = names.owner(address) {
            End::Remote(peer, subnet)
        } else if let Some(range) = holding(&local.networks.services) {
            End::Service(range)
        } else if let Some(subnet) = holding(&local.subnets) {
            End::Unused(format!(
                "is in this node's subnet {subnet}, but no pod has it"
            ))
        } else if let Some(range) = holding(&local.networks.pods) {
            End::Unused(format!(
                "is in the pod network {range}, but not in the subnet of any reachable node; see `overlayctl peers`"
            ))
        } else {
            End::Outside
        }
    }

    fn tunnel_to(&self, underlay: Family) -> &'a Tunnel {
        self.local
            .tunnel_over(underlay)
            .unwrap_or(self.local.tunnel())
    }

    /// The slowest step decides the path.
    fn step(&mut self, path: Path, text: String) {
        self.route.path = self.route.path.max(path);
        self.route.steps.push(text);
    }

    fn pod(&mut self, pod: &Pod, verb: &str) {
        let Route {
            source,
            destination,
            ..
        } = self.route;
        let address = if pod.addresses.contains(&source) {
            source
        } else {
            destination
        };
        let device = &pod.device;
        let why = pod
            .explanation()
            .map(|reason| format!(", not on the fast path: {reason}"));
        self.step(
            pod.path,
            format!(
                "pod {} ({address}) {verb} {device}{}",
                pod.label(),
                why.unwrap_or_default()
            ),
        );
    }

    /// The address, with what the API server says of it.
    fn far_end(&mut self, address: IpAddr, peer: &Peer) -> String {
        let is_node = peer.tunnel_addresses.contains(&address);
        match self.far_pods.on(&peer.name).map(|pods| pods.get(&address)) {
            Some(Some(pod)) => format!("pod {pod} ({address})"),
            Some(None) if !is_node => format!("{address}, which no Pod has,"),
            _ => address.to_string(),
        }
    }

    fn peer(&mut self, peer: &Peer) {
        let probed = self.transports.problem(
            &self.health.of(&peer.name),
            &peer.name,
            &self.names.status.node,
            self.local.port,
        );
        match probed {
            Some(problem) if problem.code == Code::NarrowPath.name() => {
                self.step(Path::Fast, problem.message)
            }
            Some(problem) => self.step(Path::None, problem.to_string()),
            None => {}
        }
    }

    fn leave(&mut self, from: &End, to: &End) {
        let source = self.route.source;
        match from {
            End::Pod(pod) => self.pod(pod, "sends it through"),
            End::Node => self.step(
                Path::Kernel,
                "the node sends it through the kernel's network stack".into(),
            ),
            End::Remote(peer, subnet) => {
                let (name, end) = (&peer.name, peer.end_for(subnet.family()));
                let source = self.far_end(source, peer);
                let nic = &self.tunnel_to(end.underlay()).nic.name;
                let how = match self
                    .transports
                    .choice(name)
                    .transport(peer, subnet.family())
                {
                    Transport::Direct => "with no tunnel".to_owned(),
                    Transport::Vxlan => format!("only in VXLAN from {}", end.address),
                    Transport::Ipip => format!("in IPIP from {}", end.address),
                    Transport::Wireguard => "through WireGuard, with that node's key".to_owned(),
                };
                self.step(
                    Path::Fast,
                    format!(
                        "{source} is in {subnet} of node {name}, so it is accepted on {nic} {how}"
                    ),
                );
                self.peer(peer);
            }
            End::Unused(why) => self.step(Path::None, format!("{source} {why}")),
            End::Service(_) | End::Outside if matches!(to, End::Pod(_)) => {
                let how = "it reaches the pod through the kernel's network stack, for example by a NodePort or hostPort";
                self.step(
                    Path::Kernel,
                    format!("{source} is outside the pod network; {how}"),
                );
            }
            End::Service(_) | End::Outside => self.step(
                Path::Kernel,
                "overlay does not handle the host's own traffic".into(),
            ),
        }
    }

    fn translate(&mut self, frontends: &[services::Row]) {
        let is_pod_fast = self.route.path == Path::Fast;
        for row in frontends {
            let (path, by) = match row.reason {
                None if is_pod_fast => (Path::Fast, "eBPF".to_owned()),
                None => (Path::Kernel, "kube-proxy".to_owned()),
                Some(why) => (Path::Kernel, format!("kube-proxy ({why})")),
            };
            let (frontend, service, backends) = (row.frontend(), &row.service, row.some_backends());
            let text = format!(
                "{frontend} is Service {service}, translated by {by}; backends: {backends}"
            );
            self.step(path, text);
        }
    }

    fn arrive(&mut self, from: &End, to: &End) {
        let (destination, local) = (self.route.destination, self.local);
        let is_fast =
            self.route.path == Path::Fast && self.names.status.datapath != Some(Datapath::Kernel);
        match to {
            End::Pod(pod) => self.pod(
                pod,
                if is_fast && pod.path == Path::Fast {
                    "receives it by an eBPF redirect to"
                } else {
                    "receives it by the host's route through"
                },
            ),
            End::Node => self.step(
                Path::Kernel,
                format!(
                    "{destination} is this node's own address, so the kernel delivers it locally"
                ),
            ),
            End::Remote(peer, subnet) => {
                let (name, end) = (&peer.name, peer.end_for(subnet.family()));
                let destination = self.far_end(destination, peer);
                let tunnel = self.tunnel_to(end.underlay());
                let transport = self
                    .transports
                    .choice(name)
                    .transport(peer, subnet.family());
                let (path, by) = match transport {
                    Transport::Ipip => (Path::Kernel, calico::IPIP_DEVICE),
                    Transport::Vxlan if !is_fast || end.kernel_path => {
                        (Path::Kernel, tunnel.device.as_str())
                    }
                    _ if is_fast => (Path::Fast, "eBPF"),
                    _ => (Path::Kernel, "the host"),
                };
                self.step(
                    Path::Fast,
                    format!("{destination} is in {subnet} of node {name}"),
                );
                let how = match transport {
                    Transport::Ipip => {
                        format!("adds IPIP from {} to {}", tunnel.nic.address, end.address)
                    }
                    Transport::Wireguard => format!(
                        "gives it to {}, which encrypts it for {}",
                        wireguard::device_name(end.underlay()),
                        end.address
                    ),
                    Transport::Direct => format!(
                        "sends it out of {} to {} with no tunnel",
                        tunnel.nic.name, end.address
                    ),
                    Transport::Vxlan => format!(
                        "adds VXLAN (VNI {}) from {} to {}",
                        local.vni,
                        tunnel.nic.address,
                        SocketAddr::new(end.address, local.port)
                    ),
                };
                self.step(
                    path,
                    format!(
                        "{by} {how}, for packets of up to {} bytes",
                        end.mtu.unwrap_or(local.mtu)
                    ),
                );
                self.peer(peer);
            }
            End::Service(range) => {
                let then = "kube-proxy's rules pick a backend, and replies also take the kernel path so that the NAT is undone";
                self.step(
                    Path::Kernel,
                    format!("{destination} is in the Service range {range}: {then}"),
                );
                if let Some(why) = self.names.why_services_are_unknown() {
                    let text = "this node cannot tell whether a Service has that address";
                    self.step(Path::Kernel, format!("{text}, as {why}"));
                }
            }
            End::Unused(why) => self.step(Path::None, format!("{destination} {why}")),
            End::Outside => {
                let source = match (from, local.masquerade) {
                    (End::Pod(_), Masquerade::SamePorts | Masquerade::RandomPorts) => {
                        "masqueraded to the node's address"
                    }
                    _ => "with its source unchanged",
                };
                self.step(
                    Path::Kernel,
                    format!(
                        "{destination} is outside the pod network: the host routes it, {source}"
                    ),
                );
            }
        }
    }
}

impl View for Route {
    fn text(&self) -> String {
        let verdict = match self.path {
            Path::Fast => "fast path (but fragments and ICMP errors take the kernel path)",
            Path::Kernel => "kernel path",
            Path::None => "it would not arrive",
        };
        let steps = (1..)
            .zip(&self.steps)
            .map(|(number, step)| format!("\n{number}. {}", printable(step)));
        format!(
            "{} -> {}:  {verdict}{}",
            self.source,
            self.destination,
            steps.collect::<String>()
        )
    }
}
