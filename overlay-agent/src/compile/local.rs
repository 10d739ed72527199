//! This node's own part of the plan.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::member::{Wire, advertised_address, internal_ips, optional_address};
use super::nic;
use super::transports::Abilities;
use crate::model::calico;
use crate::model::cluster::{Cluster, Failure};
use crate::model::code::Code;
use crate::model::config::{Config, Datapath, NicChoice, SubnetSource, TunnelChoice, Vni};
use crate::model::family::Family;
use crate::model::flannel::{self, BackendData};
use crate::model::footprint::Predecessor;
use crate::model::host::{Device, Host};
use crate::model::installation::Setting;
use crate::model::node::{self, Node};
use crate::model::opt_out::OptOuts;
use crate::model::other_policy::{OtherPolicy, cover_all};
use crate::model::plan::{End, Local, Networks, Nic, Peer, Tunnel};
use crate::model::problem::Problem;
use crate::model::subnet::listed;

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
        // flannel takes off the same over either underlay.
        let mtu = device.mtu + Family::V4.overhead();
        let names = Family::ALL.map(|family| device_name(source, vni, family));
        names.contains(&device.name).then_some(Predecessor {
            tunnel: TunnelChoice {
                vni: Some(vni),
                port: Some(settings.port),
                // Only an MTU that was chosen, so that a derived one goes on following the NIC.
                mtu: lower.filter(|lower| mtu < lower.mtu).map(|_| mtu),
            },
            // The Node's own address is not saved, because it may change.
            address: settings.local.filter(|own| !internal_ips.contains(own)),
            address_v6: (host
                .device(&names[1])
                .and_then(|device| device.vxlan?.local))
            .filter(|own| own.is_ipv6() && !internal_ips.contains(own)),
        })
    };
    let from_annotation = || {
        let is_first_run = !host.devices.iter().any(Device::is_our_tunnel);
        let node =
            node.filter(|n| is_first_run && !n.runs_overlay && source != SubnetSource::Calico)?;
        let data = Family::ALL.into_iter().find_map(|family| {
            BackendData::parse(node.annotation(flannel::keys(family).backend_data)?).ok()
        })?;
        let mut predecessor = Predecessor::default();
        predecessor.tunnel.vni = Some(Vni::new(data.vni?).filter(|&vni| vni != Vni::FLANNEL)?);
        Some(predecessor)
    };
    // These leave no device that tells which NIC they used.
    let without_vxlan = || {
        let node = node.filter(|node| !node.runs_overlay)?;
        let keys = match source {
            SubnetSource::Calico => node
                .annotation(calico::IPIP_TUNNEL_ADDRESS)
                .map(|_| [calico::ADDRESS; 2]),
            _ => (node
                .flannel_backend()
                .filter(|&backend| backend != flannel::VXLAN))
            .map(|_| Family::ALL.map(|family| flannel::keys(family).public_ip)),
        }?;
        let [address, address_v6] = Family::ALL.map(|family| {
            let text = node.annotation(keys[family as usize])?.split('/').next()?;
            let address = text.parse().ok().filter(|&address| family.has(address));
            address.filter(|own| !internal_ips.contains(own))
        });
        Some(Predecessor {
            address,
            address_v6,
            ..Predecessor::default()
        })
    };
    let on_host = || host.devices.iter().find_map(from_device);
    host.footprint
        .predecessor
        .or_else(on_host)
        .or_else(from_annotation)
        .or_else(without_vxlan)
}

fn device_name(source: SubnetSource, vni: Vni, underlay: Family) -> String {
    match source {
        SubnetSource::Calico => calico::DEVICE.to_owned(),
        _ => vni.device_name(underlay),
    }
}

/// What is known of this node before it is checked for conflicts with the others.
pub struct LocalInputs<'a> {
    config: &'a Config,
    node: &'a Node,
    wire: Wire,
    abilities: Abilities,
    predecessor: Option<Predecessor>,
    /// One of each family that could carry a tunnel, IPv4 first, with the address to publish.
    nics: Vec<(Nic, IpAddr)>,
}

impl<'a> LocalInputs<'a> {
    pub fn new(
        config: &'a Config,
        node: &'a Node,
        host: &Host,
        wire: Wire,
        abilities: Abilities,
        predecessor: Option<Predecessor>,
    ) -> Result<Self, Problem> {
        let mut inputs = Self {
            config,
            node,
            wire,
            abilities,
            predecessor,
            nics: Vec::new(),
        };
        let has_ipv4 = internal_ips(node).map_or(true, |own| own[0].is_ipv4());
        match inputs.find_nic(Family::V4, &config.nic, host) {
            Ok(first) => {
                // Flags that chose one NIC must not leave a second tunnel on another.
                let is_allowed =
                    |(nic, _): &(Nic, IpAddr)| config.nic.is_empty() || nic.index == first.0.index;
                let second = inputs
                    .find_nic(Family::V6, &NicChoice::default(), host)
                    .ok()
                    .filter(is_allowed);
                inputs.nics = [first].into_iter().chain(second).collect();
            }
            Err(problem) if has_ipv4 && config.nic.is_empty() => return Err(problem),
            Err(problem) => {
                let only = inputs.find_nic(Family::V6, &config.nic, host);
                inputs.nics = vec![only.map_err(|other| if has_ipv4 { problem } else { other })?];
            }
        }
        Ok(inputs)
    }

    fn find_nic(
        &self,
        family: Family,
        choice: &NicChoice,
        host: &Host,
    ) -> Result<(Nic, IpAddr), Problem> {
        let (node, keys) = (self.node, flannel::keys(family));
        let of_family = |address: &IpAddr| family.has(*address);
        let inherited = self
            .predecessor
            .and_then(|before| family.pick(before.address, before.address_v6));
        // flannel finds an IPv6 address on the NIC even where the Node has none.
        let is_unlisted =
            family == Family::V6 && !internal_ips(node).iter().flatten().any(of_family);
        let published = || {
            optional_address(node, keys.public_ip, family)
                .ok()?
                .filter(|_| is_unlisted)
        };
        let hints = nic::Hints {
            annotated: optional_address(node, keys.node_public_ip, family)?,
            public: self.config.public_ips.iter().copied().find(of_family),
            inherited: inherited.filter(of_family).or_else(published),
        };
        let nic = nic::choose(family, choice, hints, node, host)?;
        let public = advertised_address(node, family, self.wire)?.or(hints.public);
        let public = public.unwrap_or(nic.address);
        Ok((nic, public))
    }

    pub fn public_addresses(&self) -> Vec<IpAddr> {
        self.nics.iter().map(|&(_, public)| public).collect()
    }

    pub fn finish(
        &self,
        member: Peer,
        networks: Networks,
        cluster: &Cluster,
    ) -> Result<Local, Problem> {
        let wire = self.wire;
        let tunnel = |((nic, public), end): (&(Nic, IpAddr), &End)| Tunnel {
            device: device_name(wire.source, wire.vni, end.underlay()),
            mac: end.mac,
            nic: nic.clone(),
            public_address: *public,
        };
        let tunnels: Vec<Tunnel> = self.nics.iter().zip(&member.ends).map(tunnel).collect();
        let pods = member
            .tunnel_addresses
            .iter()
            .map(|&address| Family::of(address));
        let smallest = pods.max().unwrap_or(Family::V4).smallest_mtu();
        let mut mtu = u32::MAX;
        for tunnel in &tunnels {
            mtu = mtu.min(self.mtu(tunnel, smallest)?);
        }
        let datapath = match self.node.annotation(node::DATAPATH) {
            Some(value) if value.eq_ignore_ascii_case("kernel") => Some(Datapath::Kernel),
            _ => self.config.datapath,
        };
        Ok(Local {
            subnet_source: wire.source,
            subnets: member.subnets,
            networks,
            vni: wire.vni,
            port: wire.port,
            direct_routing: self.routes_directly(),
            uplinks: BTreeMap::new(),
            annotations: self.annotations(&tunnels, &member.tunnel_addresses, mtu),
            tunnels,
            tunnel_addresses: member.tunnel_addresses,
            mtu,
            datapath,
            masquerade: self.config.masquerade,
            opt_outs: opt_outs(cluster),
            predecessor: self.predecessor,
        })
    }

    /// Not behind NAT, where peers would send bare pod packets to the translator.
    fn routes_directly(&self) -> bool {
        self.wire.direct_routing && self.nics.iter().all(|(nic, public)| nic.address == *public)
    }

    fn mtu(&self, tunnel: &Tunnel, smallest: u32) -> Result<u32, Problem> {
        let chosen = self
            .config
            .tunnel
            .or(self.predecessor.unwrap_or_default().tunnel);
        // Loopback's MTU is larger than any IP packet.
        let overhead = self.abilities.overhead(tunnel.underlay());
        let underlay = tunnel.nic.mtu.min(chosen.mtu.unwrap_or(u16::MAX.into()));
        let mtu = underlay.saturating_sub(overhead);
        if mtu >= smallest {
            return Ok(mtu);
        }
        Err(Code::MtuTooSmall.error(
            format!(
                "the MTU of {underlay} on {} is too small: after the tunnel's headers, pods would get only {mtu}",
                tunnel.nic.name
            ),
            match smallest + overhead {
                needed if tunnel.nic.mtu >= needed => format!("it must be at least {needed}; {}", Setting::Mtu.fix(tunnel.nic.mtu.min(u16::MAX.into()))),
                needed => format!("raise that interface's MTU to at least {needed}"),
            },
        ))
    }

    fn annotations(
        &self,
        tunnels: &[Tunnel],
        addresses: &[IpAddr],
        mtu: u32,
    ) -> BTreeMap<String, String> {
        let (wire, first) = (self.wire, &tunnels[0]);
        let mut annotations: BTreeMap<_, _> = match wire.source {
            SubnetSource::Calico => [
                (
                    calico::ADDRESS,
                    format!("{}/{}", first.public_address, first.nic.prefix),
                ),
                (calico::TUNNEL_ADDRESS, listed(addresses)),
                (calico::TUNNEL_MAC, first.mac.to_string()),
            ]
            .map(|(key, value)| (key.to_owned(), value))
            .into(),
            _ => (tunnels.iter())
                .flat_map(|tunnel| {
                    flannel::annotations(tunnel.public_address, wire.vni, tunnel.mac)
                })
                .collect(),
        };
        if self.routes_directly() {
            annotations.insert(node::DIRECT_ROUTING.into(), "true".into());
        }
        annotations.insert(node::PORT.into(), wire.port.to_string());
        annotations.insert(node::MTU.into(), mtu.to_string());
        annotations
    }
}

/// Needs no plan, so that policy takes effect even while this node has none.
pub(super) fn opt_outs(cluster: &Cluster) -> OptOuts {
    let policies = &cluster.policies;
    // A saved copy may hold the list from before a refusal.
    let is_forbidden = matches!(policies.failure, Some(Failure::Forbidden(_)));
    let annotated = cluster.opted_out_pods.iter();
    let labels = OtherPolicy::all_in(policies)
        .filter_map(|policy| Some(policy.kind()?.label(policy.namespace())));
    OptOuts {
        policies_unknown: policies.items.is_none() || is_forbidden || cover_all(policies),
        namespaces_with_policy: policies.values().cloned().chain(labels).collect(),
        annotated_pods: annotated.map(|(pod, ())| pod.clone()).collect(),
    }
}
