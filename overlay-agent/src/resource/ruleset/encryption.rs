//! The rules for WireGuard. Routes and routing rules refuse pod traffic in clear without them; these
//! also hold against routes that someone else adds, and count what they drop.

use std::net::IpAddr;

use super::checks::refuse;
use super::{Inputs, MANGLE, MOST_RANGES_COMPARED, is_tunnel_packet, set};
use crate::kernel::nft::clause::Field::{self, Destination};
use crate::kernel::nft::clause::{
    Clause, accept, destination_is, from_udp_port, goto, leaves_by, may_go_to, notrack, source_is,
    to_udp_port,
};
use crate::kernel::nft::definition::{Chain, Hook};
use crate::model::lease::POD_DEVICE_PREFIX;

const REFUSE: &str = "refuse_cleartext";
pub const UNENCRYPTED: &str = "unencrypted";

pub fn counter(Inputs { transports, .. }: Inputs) -> Option<&'static str> {
    (!transports.has_vxlan() || !transports.closed.is_empty()).then_some(UNENCRYPTED)
}

/// This node's address and port over each underlay.
pub fn sockets(
    Inputs {
        local, transports, ..
    }: Inputs,
) -> Vec<(IpAddr, u16)> {
    let sockets = (local.tunnels.iter()).filter_map(|tunnel| {
        Some((
            tunnel.nic.address,
            transports.offer?.ports.over(tunnel.underlay()),
        ))
    });
    sockets.collect()
}

/// Rules for a port that another program holds, such as the host's own VPN, could cut that off.
fn open_sockets(inputs: Inputs) -> impl Iterator<Item = (IpAddr, u16)> {
    let holds_ports = inputs.transports.holds_ports;
    sockets(inputs).into_iter().filter(move |_| holds_ports)
}

/// Each pod packet crosses the host's stack as one of these, so they go first. WireGuard checks their
/// sender by itself, and conntrack has no use for them.
pub fn arriving(inputs: Inputs) -> impl Iterator<Item = Clause> {
    open_sockets(inputs).map(|(address, port)| {
        to_udp_port(port) + is_wireguard() + destination_is(address) + notrack() + accept()
    })
}

/// kube-proxy can masquerade a flow to WireGuard's port, and its replies need conntrack. WireGuard's
/// messages start with a type of 1 to 4 and three zeros.
fn is_wireguard() -> Clause {
    const TYPE: Field = Field::Raw {
        offset: 64,
        bits: 32,
    };
    TYPE.has_none_of(0xf8ff_ffff)
}

/// It takes the source address of its route.
pub fn leaving(inputs: Inputs) -> impl Iterator<Item = Clause> {
    open_sockets(inputs).map(|(_, port)| from_udp_port(port) + notrack())
}

/// For packets to the host.
pub fn refuse_vxlan(inputs: Inputs) -> Option<Clause> {
    (!inputs.transports.has_vxlan()).then(|| is_tunnel_packet(inputs.local) + refuse(UNENCRYPTED))
}

pub fn chains(inputs: Inputs) -> Vec<Chain> {
    let Inputs {
        local, transports, ..
    } = inputs;
    if transports.closed.is_empty() {
        return Vec::new();
    }
    let wireguard = transports
        .wireguard_devices(local)
        .into_iter()
        .map(|(_, name)| name);
    let pods = format!("{POD_DEVICE_PREFIX}*");
    let mut rules = Vec::from_iter(
        open_sockets(inputs)
            .map(|(address, port)| from_udp_port(port) + source_is(address) + accept()),
    );
    rules.extend((wireguard.chain([&*pods, "lo"])).map(|device| leaves_by(device) + accept()));
    rules.extend(local.pod_families().map(|family| {
        let to = Destination(family);
        to.is_in_set(&set("closed", family))
            + to.is_not_in_set(&set("own_subnets", family))
            + refuse(UNENCRYPTED)
    }));
    let ranges = match transports.closed.len() {
        ..=MOST_RANGES_COMPARED => Vec::from_iter(transports.closed.iter().copied().map(may_go_to)),
        _ => vec![Clause::default()],
    };
    let find = ranges.into_iter().map(|packets| packets + goto(REFUSE));
    vec![
        Chain::new("find_cleartext", find.collect()).at(Hook::Postrouting, MANGLE - 10),
        Chain::new(REFUSE, rules),
    ]
}
