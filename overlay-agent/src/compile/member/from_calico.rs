//! Reads a Node whose subnets come from Calico: its tunnel's address and MAC, and its pools.

use std::net::IpAddr;

use super::{bad_annotation, member, unicast};
use crate::compile::transports::{Abilities, pool_without_vxlan};
use crate::model::calico;
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::mac::Mac;
use crate::model::node::Node;
use crate::model::plan::{End, Peer};
use crate::model::problem::Problem;
use crate::model::subnet::Subnet;
use crate::model::text::command_word;

pub(super) fn calico_member(
    node: &Node,
    mut subnets: Vec<Subnet>,
    end: End,
    tunnel_address: Option<IpAddr>,
) -> Peer {
    let is_routed = |address: &IpAddr| subnets.iter().any(|subnet| subnet.contains(*address));
    let unrouted = tunnel_address.filter(|address| !is_routed(address));
    subnets.extend(unrouted.map(Subnet::single));
    Peer {
        tunnel_addresses: tunnel_address.into_iter().collect(),
        ..member(node, subnets, vec![end])
    }
}

/// `leased` is one that the agent got from the IPAM plugin.
pub(super) fn calico_tunnel_address(node: &Node, leased: Option<IpAddr>) -> Option<IpAddr> {
    let announced = |key| node.annotation(key).and_then(unicast);
    (announced(calico::TUNNEL_ADDRESS).or(leased)).or(announced(calico::IPIP_TUNNEL_ADDRESS))
}

pub(super) fn calico_mac(node: &Node) -> Result<Mac, Problem> {
    let Some(text) = node
        .annotation(calico::TUNNEL_MAC)
        .filter(|text| !text.is_empty())
    else {
        return Ok(Mac::for_calico_node(&node.name));
    };
    let mac = text.parse().ok().filter(|mac: &Mac| mac.is_unicast());
    let why = || format!("{text:?} is not a unicast MAC address");
    mac.ok_or_else(|| bad_annotation(node, calico::TUNNEL_MAC, &why()))
}

/// A node that still runs Calico has a tunnel only for pools that ask for one.
pub(super) fn check_calico_pools(
    node: &Node,
    subnets: &[Subnet],
    cluster: &Cluster,
    abilities: Abilities,
) -> Result<(), Problem> {
    let pool = pool_without_vxlan(node, subnets, cluster);
    let Some((name, pool)) =
        pool.filter(|(_, pool)| !(pool.uses_ipip && abilities.knows_all_transports))
    else {
        return Ok(());
    };
    let mode = if pool.uses_ipip { "IPIP" } else { "no tunnel" };
    Err(Code::CalicoPeerWithoutVXLAN.error(format!(
            "pods on node {} are unreachable: it runs Calico, and IPPool {name} uses {mode} instead of VXLAN",
            node.name
        ),
        format!(
            "kubectl patch ippool {} --type=merge -p \
             '{{\"spec\":{{\"ipipMode\":\"Never\",\"vxlanMode\":\"Always\"}}}}', or run overlay there",
            command_word(name, "POOL")
        ),
    ))
}
