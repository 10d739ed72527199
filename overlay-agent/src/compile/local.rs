//! This node's own part of the plan.

use std::collections::BTreeMap;
use std::net::IpAddr;

use overlay_common::wire::OVERHEAD_V4;

use super::member::{Wire, internal_ips, optional_address};
use super::nic;
use crate::model::calico;
use crate::model::cluster::{Cluster, Failure};
use crate::model::config::{Config, Datapath, SubnetSource, TunnelChoice, Vni};
use crate::model::flannel::{self, BackendData};
use crate::model::footprint::Predecessor;
use crate::model::host::{Device, Host};
use crate::model::node::{self, Node};
use crate::model::opt_out::OptOuts;
use crate::model::plan::{Local, Networks, Nic, Peer, Tunnel};
use crate::model::problem::Problem;

/// IPv4 must carry this much in one piece (RFC 791).
pub const SMALLEST_MTU: u32 = 576;
pub const OVERHEAD: u32 = OVERHEAD_V4 as u32;

/// The settings of the flannel or Calico that ran here: as saved, else from its device, else from
/// its annotations.
pub fn predecessor(host: &Host, node: Option<&Node>, source: SubnetSource) -> Option<Predecessor> {
    let internal_ips = node
        .and_then(|node| internal_ips(node).ok())
        .unwrap_or_default();
    let from_device = |device: &Device| {
        let settings = device.vxlan.filter(|_| !device.is_our_tunnel())?;
        let vni = Vni::new(settings.vni.into())?;
        let lower = host
            .devices
            .iter()
            .find(|d| Some(d.index) == settings.lower);
        let mtu = device.mtu + OVERHEAD;
        (device.name == device_name(source, vni)).then_some(Predecessor {
            tunnel: TunnelChoice {
                vni: Some(vni),
                port: Some(settings.port),
                // Only an MTU that was chosen, so that a derived one goes on following the NIC.
                mtu: lower.filter(|lower| mtu < lower.mtu).map(|_| mtu),
            },
            // The Node's own address needs no remembering, and may change.
            address: settings.local.filter(|own| !internal_ips.contains(own)),
        })
    };
    let from_annotation = || {
        let is_first_run = !host.devices.iter().any(Device::is_our_tunnel);
        let node =
            node.filter(|n| is_first_run && !n.runs_overlay && source != SubnetSource::Calico)?;
        let data = BackendData::parse(node.annotation(flannel::BACKEND_DATA)?).ok()?;
        let mut predecessor = Predecessor::default();
        predecessor.tunnel.vni = Some(Vni::new(data.vni?).filter(|&vni| vni != Vni::FLANNEL)?);
        Some(predecessor)
    };
    let on_host = || host.devices.iter().find_map(from_device);
    host.footprint
        .predecessor
        .or_else(on_host)
        .or_else(from_annotation)
}

fn device_name(source: SubnetSource, vni: Vni) -> String {
    match source {
        SubnetSource::Calico => calico::DEVICE.to_owned(),
        _ => vni.device_name(),
    }
}

/// What is known of this node before it is judged against the others.
pub struct Draft<'a> {
    config: &'a Config,
    node: &'a Node,
    nic: Nic,
    predecessor: Option<Predecessor>,
    pub public_address: IpAddr,
}

impl<'a> Draft<'a> {
    pub fn new(
        config: &'a Config,
        node: &'a Node,
        host: &Host,
        predecessor: Option<Predecessor>,
    ) -> Result<Self, Problem> {
        let hints = nic::Hints {
            annotated: optional_address(node, flannel::NODE_PUBLIC_IP)?,
            public: config.public_ip,
            inherited: predecessor.and_then(|predecessor| predecessor.address),
        };
        let nic = nic::choose(&config.nic, hints, node, host)?;
        let overwrite = optional_address(node, flannel::PUBLIC_IP_OVERWRITE)?;
        let public = overwrite.or(hints.annotated).or(config.public_ip);
        Ok(Self {
            public_address: public.unwrap_or(nic.address),
            config,
            node,
            nic,
            predecessor,
        })
    }

    pub fn finish(
        &self,
        member: Peer,
        wire: Wire,
        networks: Networks,
        cluster: &Cluster,
    ) -> Result<Local, Problem> {
        let tunnel = Tunnel {
            device: device_name(wire.source, wire.vni),
            vni: wire.vni,
            port: wire.port,
            mac: member.vtep_mac,
            address: member.tunnel_address.unwrap_or(self.nic.address),
        };
        let mtu = self.mtu()?;
        let datapath = match self.node.annotation(node::DATAPATH) {
            Some(value) if value.eq_ignore_ascii_case("kernel") => Some(Datapath::Kernel),
            _ => self.config.datapath,
        };
        Ok(Local {
            subnet_source: wire.source,
            subnets: member.subnets,
            networks,
            nic: self.nic.clone(),
            uplinks: BTreeMap::new(),
            public_address: self.public_address,
            annotations: self.annotations(wire.source, &tunnel, mtu),
            tunnel,
            mtu,
            datapath,
            masquerade: self.config.masquerade,
            opt_outs: OptOuts {
                policies_unknown: cluster.policies.items.is_none(),
                namespaces_with_policy: cluster.policies.values().cloned().collect(),
                annotated_pods: cluster
                    .opted_out_pods
                    .iter()
                    .map(|(pod, ())| pod.clone())
                    .collect(),
            },
            predecessor: self.predecessor,
        })
    }

    fn mtu(&self) -> Result<u32, Problem> {
        let chosen = self
            .config
            .tunnel
            .or(self.predecessor.unwrap_or_default().tunnel);
        // Loopback's MTU is larger than any IP packet.
        let underlay = self.nic.mtu.min(chosen.mtu.unwrap_or(u16::MAX.into()));
        let mtu = underlay.saturating_sub(OVERHEAD);
        if mtu >= SMALLEST_MTU {
            return Ok(mtu);
        }
        Err(Problem::error(
            "MtuTooSmall",
            format!(
                "an MTU of {underlay} on {} leaves {mtu} for pods",
                self.nic.name
            ),
            format!("raise it to at least {}", SMALLEST_MTU + OVERHEAD),
        ))
    }

    fn annotations(
        &self,
        source: SubnetSource,
        tunnel: &Tunnel,
        mtu: u32,
    ) -> BTreeMap<String, String> {
        let public = self.public_address;
        let mut annotations = match source {
            SubnetSource::Calico => [
                (calico::ADDRESS, format!("{public}/{}", self.nic.prefix)),
                (calico::TUNNEL_ADDRESS, tunnel.address.to_string()),
                (calico::TUNNEL_MAC, tunnel.mac.to_string()),
            ]
            .map(|(key, value)| (key.to_owned(), value))
            .into(),
            _ => flannel::annotations(public, tunnel.vni, tunnel.mac),
        };
        annotations.insert(node::PORT.into(), tunnel.port.to_string());
        annotations.insert(node::MTU.into(), mtu.to_string());
        annotations
    }
}

/// The fast path must not silently skip what the agent is not allowed to learn about.
pub fn unread_opt_outs(cluster: &Cluster) -> impl Iterator<Item = Problem> {
    [
        (
            &cluster.policies.failure,
            "networkpolicies",
            "pods take the kernel path",
        ),
        (
            &cluster.opted_out_pods.failure,
            "pods",
            "their datapath annotations are not seen",
        ),
    ]
    .into_iter()
    .filter(|(failure, ..)| matches!(failure, Some(Failure::Forbidden(_))))
    .map(|(_, kind, effect)| {
        Problem::warning(
            "MissingPermission",
            format!("the agent may not list {kind}, so {effect}"),
            format!("let its account list and watch {kind}, as deploy/overlay.yaml does"),
        )
    })
}
