//! The rules for conntrack and NAT.

use std::ops::RangeInclusive;

use super::{Inputs, MANGLE, RAW, SRCNAT, encryption, is_tunnel_packet, set};
use crate::kernel::nft::clause::Field::{Destination, Source, SourcePort};
use crate::kernel::nft::clause::{
    Clause, clear_mark, comes_from, destination_is_behind, goto, has_dnat, has_mark, has_nat,
    is_invalid, is_tcp, is_udp, jump, leaves_by, masquerade, move_source_port, notrack, source_is,
};
use crate::kernel::nft::definition::{Chain, Hook};
use crate::model::config::{Datapath, Masquerade};
use crate::model::family::Family;
use crate::model::lease::POD_DEVICE_PREFIX;
use crate::model::plan::Local;

const EXCUSE: &str = "excuse_direct_flows";

pub fn chains(inputs: Inputs) -> Vec<Chain> {
    let Inputs { local, marks, .. } = inputs;
    let is_random = local.masquerade != Masquerade::SamePorts;
    let remap_if = |condition| has_mark(marks.remap_port) + condition + jump("remap_port");

    let tunnels = inputs
        .tunnel_devices()
        .into_iter()
        .map(|name| leaves_by(&name));
    let direct =
        (local.pod_families()).map(|family| Destination(family).is_in_set(&set("direct", family)));
    let mut translate = Vec::from_iter(tunnels.chain(direct).map(|to| to + goto("to_other_node")));
    // A flow to an address that is only routed through a pod can clash with none of ours.
    let to_pod = || leaves_by(&format!("{POD_DEVICE_PREFIX}*"));
    let to_own = (local.pod_families())
        .map(|family| Destination(family).is_in_set(&set("own_subnets", family)));
    translate.extend(
        ([has_dnat()].into_iter().chain(to_own)).map(|clashes| remap_if(to_pod() + clashes)),
    );
    if local.masquerade != Masquerade::Off {
        translate.extend((local.pod_families()).flat_map(|family| leaving(inputs, family)));
    }
    let from_outside = local.pod_families().map(|family| {
        Source(family).is_not_in_set(&set("own_subnets", family)) + masquerade(None, is_random)
    });
    let to_other_node = from_outside.chain([remap_if(Clause::default())]).collect();
    // Tells the programs at the stack's exits which packets belong to translated flows.
    let flag = has_mark(marks.untranslated) + has_nat() + clear_mark(marks.untranslated);
    let mut chains = vec![
        Chain::new("find_invalid", vec![is_invalid() + goto(EXCUSE)])
            .at(Hook::Prerouting, MANGLE - 10),
        excuse_direct_flows(inputs),
        leave_tunnel_packets_alone(inputs),
        // After kube-proxy, whose own masquerade wins.
        Chain::new("translate", translate).at(Hook::SourceNat, SRCNAT + 10),
        Chain::new("to_other_node", to_other_node),
        remap_port(local),
    ];
    // Each chain on a hook costs every packet something, even with no rule that matches.
    if local.datapath != Some(Datapath::Kernel) {
        chains.push(Chain::new("flag_translated", vec![flag]).at(Hook::Postrouting, SRCNAT + 20));
    }
    chains
}

/// Masquerades what leaves the pod network.
fn leaving(inputs: Inputs, family: Family) -> [Clause; 2] {
    let (local, own) = (inputs.local, set("own_subnets", family));
    let (to, is_random) = (
        Destination(family),
        local.masquerade != Masquerade::SamePorts,
    );
    let spared = inputs.spared(family).map(|name| to.is_not_in_set(&name));
    let leaves = Source(family).is_in_set(&own)
        + to.is_not_in_set(&own)
        + to.is_not_in_set(&set("pod_networks", family))
        + spared.unwrap_or_default()
        + to.is_not_in(family.multicast());
    // Replies to the tunnel's own port would look like tunnel packets.
    let without = |ports: RangeInclusive<u16>, port: u16| match ports.clone().into_inner() {
        _ if !ports.contains(&port) => ports,
        (first, last) if port - first < last - port => port + 1..=last,
        (first, _) => first..=port - 1,
    };
    let other_ports = match local.port {
        port @ ..32_768 => port.max(1023) + 1..=65_535,
        port => 1024..=port - 1,
    };
    let other_ports = (encryption::sockets(inputs)
        .into_iter()
        .map(|(_, port)| port))
    .fold(other_ports, without);
    [
        leaves.clone() + is_udp() + masquerade(Some(other_ports), is_random),
        leaves + masquerade(None, is_random),
    ]
}

/// To another port for certain, and below the ephemeral ports that direct flows use.
fn remap_port(local: &Local) -> Chain {
    let mut rules = Vec::new();
    for family in local.pod_families() {
        for protocol in [is_tcp, is_udp] {
            rules.extend([
                protocol()
                    + SourcePort.is_below(16_384)
                    + move_source_port(family, 16_384..=32_767),
                protocol() + SourcePort.is_below(32_768) + move_source_port(family, 1024..=16_383),
                protocol() + move_source_port(family, 1024..=32_767),
            ]);
        }
    }
    Chain::new("remap_port", rules)
}

/// Conntrack cannot pick up a fast-path flow from a FIN, a RST or an ICMP error, and kube-proxy
/// drops what conntrack calls invalid.
fn excuse_direct_flows(inputs: Inputs) -> Chain {
    let local = inputs.local;
    let mut rules = Vec::new();
    for family in local.pod_families() {
        let (own, direct) = (set("own_subnets", family), set("direct", family));
        let from = |set: &str| Source(family).is_in_set(set);
        let to = |set: &str| Destination(family).is_in_set(set);
        let mut flows = vec![
            from(&own) + to(&own),
            from(&own) + to(&direct),
            from(&direct) + to(&own),
        ];
        for tunnel in inputs.tunnel_devices() {
            flows.push(comes_from(&tunnel) + to(&own));
            flows.push(from(&own) + destination_is_behind(&tunnel));
        }
        rules.extend(flows.into_iter().map(|flow| flow + notrack()));
    }
    Chain::new(EXCUSE, rules)
}

/// A tunnel packet inherits its inner packet's mark. kube-proxy would masquerade it for that, and
/// break the checksum on some NICs.
fn leave_tunnel_packets_alone(inputs: Inputs) -> Chain {
    let local = inputs.local;
    let rules = (local.tunnels.iter())
        .map(|tunnel| is_tunnel_packet(local) + source_is(tunnel.nic.address) + notrack())
        .chain(encryption::leaving(inputs));
    Chain::new("leave_tunnel_packets_alone", rules.collect()).at(Hook::Output, RAW)
}
