//! `overlayctl route`: the way that a packet would take through this node, and why.

use std::net::IpAddr;

use anyhow::{Result, bail};
use serde::Serialize;

use super::names::Names;
use super::pods::{Path, Pod};
use super::render::{View, printable};
use crate::model::config::{Datapath, Masquerade};
use crate::model::health::Health;
use crate::model::paths::StateDir;
use crate::model::plan::{Local, Peer};
use crate::model::subnet::Subnet;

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
    /// In the pod network, but nobody's.
    Unused(String),
    Outside,
}

struct Explainer<'a> {
    names: &'a Names,
    local: &'a Local,
    health: Health,
    route: Route,
}

impl Route {
    pub fn explain(state: &StateDir, source: &str, destination: &str) -> Result<Self> {
        let names = Names::read(state)?;
        let (source, destination) = (names.resolve(source)?, names.resolve(destination)?);
        let Some(local) = &names.status.local else {
            bail!("this node has no pod network yet; `overlayctl doctor` says why");
        };
        let mut explainer = Explainer {
            names: &names,
            local,
            health: super::saved_health(state),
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
                "neither {source} nor {destination} is on this node; run this on the node of either"
            );
        }
        explainer.leave(&ends.0, &ends.1);
        if explainer.route.path != Path::None {
            explainer.arrive(&ends.0, &ends.1);
        }
        Ok(explainer.route)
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
                "is in the pod network {range}, but in no routed node's subnet; see `overlayctl peers`"
            ))
        } else {
            End::Outside
        }
    }

    /// The slowest step decides the path.
    fn step(&mut self, path: Path, text: String) {
        self.route.path = self.route.path.max(path);
        self.route.steps.push(text);
    }

    fn pod(&mut self, pod: &Pod, verb: &str) {
        let Pod {
            address, device, ..
        } = pod;
        let why = pod
            .reason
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

    fn peer(&mut self, peer: &Peer) {
        let probed = self
            .health
            .peers
            .get(&peer.name)
            .copied()
            .unwrap_or_default();
        let probed = probed.problem(peer, &self.names.status.node, self.local.tunnel.port);
        match probed {
            Some(problem) if problem.code == "NarrowPath" => self.step(Path::Fast, problem.message),
            Some(problem) => self.step(Path::None, problem.to_string()),
            None => {}
        }
    }

    fn leave(&mut self, from: &End, to: &End) {
        let source = self.route.source;
        match from {
            End::Pod(pod) => self.pod(pod, "sends into"),
            End::Node => self.step(
                Path::Kernel,
                "the node's own packets start in the host stack".into(),
            ),
            End::Remote(peer, subnet) => {
                let Peer { name, endpoint, .. } = peer;
                let nic = &self.local.nic.name;
                self.step(Path::Fast, format!("{source} is in {subnet} of node {name}, so it is accepted on {nic} only in VXLAN from {endpoint}"));
                self.peer(peer);
            }
            End::Unused(why) => self.step(Path::None, format!("{source} {why}")),
            End::Service(_) | End::Outside if matches!(to, End::Pod(_)) => {
                let how = "it reaches a pod through the host stack, as by a NodePort or hostPort";
                self.step(
                    Path::Kernel,
                    format!("{source} is outside the pod network; {how}"),
                );
            }
            End::Service(_) | End::Outside => self.step(
                Path::Kernel,
                "overlay does not touch the host's own traffic".into(),
            ),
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
                    "gets it by one redirect into"
                } else {
                    "gets it by the host's route through"
                },
            ),
            End::Node => self.step(
                Path::Kernel,
                format!("{destination} is this node's, so the host stack takes it"),
            ),
            End::Remote(peer, subnet) => {
                let (path, by) = match is_fast && !peer.kernel_path {
                    true => (Path::Fast, "eBPF"),
                    false => (Path::Kernel, local.tunnel.device.as_str()),
                };
                let (Peer { name, endpoint, .. }, mtu) = (peer, peer.mtu.unwrap_or(local.mtu));
                self.step(
                    Path::Fast,
                    format!("{destination} is in {subnet} of node {name}"),
                );
                let (own, vni, port) = (local.nic.address, local.tunnel.vni, local.tunnel.port);
                self.step(path, format!("{by} adds VXLAN (VNI {vni}) from {own} to {endpoint}:{port}, for packets of up to {mtu} bytes"));
                self.peer(peer);
            }
            End::Service(range) => {
                let then = "kube-proxy picks a backend in the host stack, and the flow is recorded so that replies come back through it";
                self.step(
                    Path::Kernel,
                    format!("{destination} is in the Service range {range}: {then}"),
                );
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
            Path::Fast => {
                "fast path; fragments, ICMP errors and flows through a Service take the kernel's"
            }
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
