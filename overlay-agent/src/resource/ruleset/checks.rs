//! The rules that refuse forged senders on the kernel path.

use std::collections::BTreeSet;

use super::sets::Size;
use super::{FILTER, Inputs, RAW, encryption, is_tunnel_packet, set, to_tunnel_port, underlays};
use crate::kernel::nft::clause::Field::{self, Destination, Source};
use crate::kernel::nft::clause::{
    Clause, accept, comes_from, count, destination_is, discard, does_not_come_from, family_is,
    goto, has_mark, has_no_way_back, is_ipip, is_reply, jump, lacks_dnat, may_come_from, notrack,
    source_is_behind,
};
use crate::kernel::nft::definition::{Chain, Hook};
use crate::model::config::Masquerade;
use crate::model::family::Family;
use crate::model::host::FLANNEL_BRIDGE;
use crate::model::lease::POD_DEVICE_PREFIX;
use crate::model::subnet::Subnet;

const CHECK_OTHERS: &str = "check_other_source";
const PASS_OTHERS: &str = "pass_other_sources";
const FORGED: &str = "spoofed_source";
const UNKNOWN_NODE: &str = "unknown_node";
const WRONG_NODE: &str = "wrong_node";
pub const COUNTERS: [&str; 3] = [FORGED, UNKNOWN_NODE, WRONG_NODE];

pub fn refuse(counter: &str) -> Clause {
    count(counter) + discard()
}

fn from_pod() -> Clause {
    comes_from(&format!("{POD_DEVICE_PREFIX}*"))
}

/// What pods send to the tunnel's port, or as IPIP. A rule sees only the first datagram of their UDP GSO
/// packets, so it cannot go by the VNI.
fn from_pods_to_tunnel_port(inputs: Inputs) -> Vec<Clause> {
    let tunnels = (inputs.tunnel_devices().into_iter()).map(|name| comes_from(&name));
    let devices = [from_pod(), comes_from(FLANNEL_BRIDGE)]
        .into_iter()
        .chain(tunnels);
    let sent = devices.flat_map(|device| {
        let ipip = inputs
            .transports
            .has_ipip
            .then(|| device.clone() + is_ipip());
        [device + to_tunnel_port(inputs.local)]
            .into_iter()
            .chain(ipip)
    });
    sent.collect()
}

/// Nobody sends from a pod's address but that pod, as on the fast path.
pub fn of_sources(
    inputs: Inputs,
    sizes: &BTreeSet<Size>,
    is_within_pod_network: bool,
) -> Vec<Chain> {
    let Inputs { local, marks, .. } = inputs;
    let on_link = [
        Subnet::single(Family::V6.unspecified()),
        Subnet::link_local(),
    ]
    .map(|range| Source(Family::V6).is_in(range) + accept());
    let of_pods = vec![
        has_no_way_back() + goto("check_stray_source"),
        // The programs have translated it for a Service, and undo that for its replies.
        has_mark(marks.remap_port) + has_mark(marks.untranslated) + notrack(),
    ];
    let stray = on_link.iter().cloned().chain([refuse(FORGED)]).collect();

    let mut first = Vec::from_iter(encryption::arriving(inputs));
    first.push(from_pod() + goto("check_pod_source"));
    let pass_others = Family::ALL.map(|family| {
        family_is(family) + does_not_come_from(FLANNEL_BRIDGE) + jump(&set(PASS_OTHERS, family))
    });
    let tunnels = (inputs.tunnel_devices().into_iter()).map(|name| comes_from(&name) + accept());
    let mut rules = Vec::from_iter(tunnels);
    // The host's own traffic ends in the first chain, with no look at the routes.
    if is_within_pod_network {
        let sources = local.networks.pods.iter().copied().map(may_come_from);
        let suspects = sources.chain([comes_from(FLANNEL_BRIDGE)]);
        first.extend(suspects.map(|packets| packets + goto(CHECK_OTHERS)));
        rules.extend(pass_others);
    } else {
        first.extend(pass_others.into_iter().chain([goto(CHECK_OTHERS)]));
    }
    rules.push(comes_from("lo") + accept());
    rules.extend(on_link);
    rules.push(does_not_come_from(FLANNEL_BRIDGE) + jump("pass_tunnel_packets"));
    rules.extend((local.pod_families()).flat_map(|family| from_elsewhere(inputs, family)));

    let tunnel_packets = (local.tunnels.iter())
        .map(|tunnel| destination_is(tunnel.nic.address) + is_tunnel_packet(local) + accept());
    vec![
        Chain::new("check_source", first).at(Hook::Prerouting, RAW),
        Chain::new(CHECK_OTHERS, rules),
        pass_other_sources(Family::V4, sizes),
        pass_other_sources(Family::V6, sizes),
        Chain::new("check_pod_source", of_pods),
        Chain::new("check_stray_source", stray),
        Chain::new("pass_tunnel_packets", tunnel_packets.collect()),
        Chain::new(
            "guard_tunnel_port",
            only_tunnel_packets(inputs, "refuse_home_made").collect(),
        )
        .at(Hook::Forward, FILTER - 10),
        Chain::new("refuse_home_made", home_made(inputs)),
    ]
}

/// Masquerade would give a pod's home-made tunnel packet a node's address.
fn home_made(inputs: Inputs) -> Vec<Clause> {
    let (local, mut rules) = (inputs.local, Vec::new());
    for underlay in underlays(local) {
        let nodes = set("nodes", underlay);
        let to_node = Destination(underlay).is_in_set(&nodes);
        let is_stranger = Source(underlay).is_not_in_set(&nodes);
        let ipip = inputs.transports.has_ipip.then(is_ipip);
        let kinds = [is_tunnel_packet(local)].into_iter().chain(ipip);
        let refused = to_node.clone() + is_stranger + refuse(FORGED);
        rules.extend(kinds.map(|packets| packets + refused.clone()));
        // With direct routing, kube-proxy masquerades to the node's address and to any port, even
        // this one. Without DNAT the reply keeps the pod's address, so that node can judge it.
        let is_plain_reply = to_tunnel_port(local) + is_reply() + lacks_dnat();
        rules.push(family_is(underlay) + is_plain_reply + accept());
        let from_pods = from_pods_to_tunnel_port(inputs).into_iter();
        rules.extend(from_pods.map(|sent| sent + to_node.clone() + refuse(FORGED)));
    }
    rules
}

/// Accepts a source that is in no node's subnet, since none of the routes to pods leads there.
///
/// If the rule named the family, `nft list` would print it in a form that `nft -f` refuses.
fn pass_other_sources(family: Family, sizes: &BTreeSet<Size>) -> Chain {
    let sizes = sizes.iter().filter(|size| size.0 == family);
    let is_other = sizes.fold(Clause::default(), |all, size| {
        all + Field::RawSource(family).masked_is_not_in_set(size.mask(), &size.subnets())
    });
    Chain::new(set(PASS_OTHERS, family), vec![is_other + accept()])
}

/// Spares all other packets the rules of `chain`.
fn only_tunnel_packets(inputs: Inputs, chain: &str) -> impl Iterator<Item = Clause> {
    let ipip = inputs.transports.has_ipip.then(is_ipip);
    let kinds = [to_tunnel_port(inputs.local)].into_iter().chain(ipip);
    kinds.map(move |packets| packets + goto(chain))
}

/// For packets that come neither from one of our pods nor through the tunnel.
fn from_elsewhere(inputs: Inputs, family: Family) -> Vec<Clause> {
    let (local, own) = (inputs.local, set("own_subnets", family));
    let mut rules = vec![
        comes_from(FLANNEL_BRIDGE) + family_is(family) + has_no_way_back() + refuse(FORGED),
        Source(family).is_in_set(&own) + has_no_way_back() + refuse(FORGED),
    ];
    // Without masquerade, other nodes' pods reach this node's address unencapsulated.
    let to_pods = Destination(family).is_in_set(&own);
    let needing_the_tunnel = match (local.masquerade, inputs.spared(family)) {
        (Masquerade::Off, _) => vec![to_pods],
        (_, Some(spared)) => vec![to_pods, Destination(family).is_not_in_set(&spared)],
        (_, None) => vec![family_is(family)],
    };
    for packets in needing_the_tunnel {
        let bypassing = |tunnel: String| packets.clone() + source_is_behind(&tunnel);
        rules.extend(
            (inputs.tunnel_devices().into_iter()).map(|tunnel| bypassing(tunnel) + refuse(FORGED)),
        );
    }
    if local.direct_routing {
        let direct = Source(family).is_in_set(&set("direct", family));
        rules.push(direct + has_no_way_back() + refuse(WRONG_NODE));
    }
    rules
}

/// A tunnel packet comes from a node, and from the one that owns its inner source.
pub fn of_senders(inputs: Inputs, sizes: &BTreeSet<Size>) -> Vec<Chain> {
    const INNER_ETHERTYPE: Field = Field::Raw {
        offset: 224,
        bits: 16,
    };
    let ethertype = |family: Family| family.pick(0x0800, 0x86dd);
    const IPIP_SOURCE: Field = Field::Raw {
        offset: 96,
        bits: 32,
    };
    let (local, mut chains) = (inputs.local, Vec::new());
    let from_pods = from_pods_to_tunnel_port(inputs).into_iter();
    let mut entry = Vec::from_iter(from_pods.map(|sent| sent + refuse(UNKNOWN_NODE)));
    entry.extend(encryption::refuse_vxlan(inputs));
    for tunnel in &local.tunnels {
        let (underlay, address) = (tunnel.underlay(), Subnet::single(tunnel.nic.address));
        let is_foreign = (local.pod_families())
            .map(|family| INNER_ETHERTYPE.is_not(ethertype(family)))
            .fold(Clause::default(), |all, one| all + one);
        let between_nodes = [
            Source(underlay).is_not_in_set(&set("nodes", underlay)) + refuse(UNKNOWN_NODE),
            Destination(underlay).is_not_in(address) + refuse(UNKNOWN_NODE),
        ];
        // Longest first, as the trie would match.
        let sizes = sizes.iter().rev().copied();
        let mut rules = [&between_nodes[..], &[is_foreign + discard()]].concat();
        rules.extend(sizes.clone().flat_map(|size| {
            owns_source(underlay, size, size.inner_source())
                .map(|rule| INNER_ETHERTYPE.is(ethertype(size.0)) + rule)
        }));
        if inputs.transports.has_ipip && underlay == Family::V4 {
            let owners = (sizes.filter(|size| size.0 == Family::V4))
                .flat_map(|size| owns_source(underlay, size, IPIP_SOURCE));
            entry.push(family_is(underlay) + is_ipip() + goto("check_ipip_sender"));
            chains.push(Chain::new(
                "check_ipip_sender",
                between_nodes.into_iter().chain(owners).collect(),
            ));
        }
        let name = set("check_sender", underlay);
        entry.push(family_is(underlay) + is_tunnel_packet(local) + goto(&name));
        chains.push(Chain::new(name, rules));
    }
    // What a directly routed pod sent as a reply gets here once conntrack has forgotten the flow.
    // Its first datagram has another VNI, but the next might not.
    entry.extend(Family::ALL.map(|family| family_is(family) + jump(&set(PASS_OTHERS, family))));
    entry.push(refuse(UNKNOWN_NODE));
    chains.push(Chain::new("sort_tunnel_packets", entry));
    // The input hook sees a fragmented packet whole.
    let find = only_tunnel_packets(inputs, "sort_tunnel_packets").collect();
    chains.push(Chain::new("find_tunnel_packets", find).at(Hook::Input, FILTER - 10));
    chains
}

/// For the subnets of one size. `source` is where the tunnel has the inner packet's.
fn owns_source(underlay: Family, size: Size, source: Field) -> [Clause; 2] {
    let mask = size.mask();
    [
        Source(underlay).with_masked_is_in_set(source, mask, &size.owners(underlay)) + accept(),
        source.masked_is_in_set(mask, &size.subnets()) + refuse(WRONG_NODE),
    ]
}
