//! overlay's nftables table. Rules match on devices and hashed sets, so that their number and cost
//! do not grow with the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::net::IpAddr;

use overlay_common::abi::{MARK_REMAP_PORT, MARK_UNTRANSLATED};

use super::tables::ipv4;
use crate::model::config::Masquerade;
use crate::model::host::FLANNEL_BRIDGE;
use crate::model::lease::POD_DEVICE_PREFIX;
use crate::model::plan::{Local, Peer};
use crate::model::subnet::{Subnet, listed};

pub const TABLE: &str = "inet overlay";

/// Fields of a tunnel packet, by their bit offsets from its UDP header.
const VNI: &str = "@th,96,24";
const INNER_ETHERTYPE: &str = "@th,224,16";
const INNER_SOURCE: &str = "@th,336,32";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ruleset {
    /// The table, with the sets of `elements` empty.
    pub definition: String,
    pub elements: BTreeMap<Element, ()>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Element {
    Node(IpAddr),
    /// Some node has this subnet.
    Subnet(Subnet),
    /// The node at this address has it.
    Owner(Subnet, IpAddr),
}

impl Element {
    /// The set's name, and the element in nft's syntax.
    pub fn written(self) -> (String, String) {
        let number = |subnet: Subnet| ipv4(subnet.first()).number();
        match self {
            Self::Node(address) => ("nodes_v4".into(), address.to_string()),
            Self::Subnet(s) => (format!("subnets_{}", s.prefix()), number(s).to_string()),
            Self::Owner(s, node) => (
                format!("owners_{}", s.prefix()),
                format!("{node} . {}", number(s)),
            ),
        }
    }
}

impl Ruleset {
    pub fn of(local: &Local, peers: &[Peer]) -> Self {
        let mut elements: Vec<Element> =
            local.subnets.iter().map(|&s| Element::Subnet(s)).collect();
        let mut prefixes: BTreeSet<u8> = local.subnets.iter().map(|s| s.prefix()).collect();
        for peer in peers {
            elements.push(Element::Node(peer.endpoint));
            for &subnet in &peer.subnets {
                prefixes.insert(subnet.prefix());
                elements.extend([
                    Element::Subnet(subnet),
                    Element::Owner(subnet, peer.endpoint),
                ]);
            }
        }
        let sections = [
            sets(local),
            entry_checks(local, &prefixes),
            translation(local),
        ];
        Self {
            definition: format!("table {TABLE} {{{}}}\n", sections.concat()),
            elements: elements.into_iter().map(|element| (element, ())).collect(),
        }
    }
}

fn sets(local: &Local) -> String {
    let ranges = |subnets: &[Subnet]| match subnets {
        [] => String::new(),
        _ => format!(
            "elements = {{ {} }};",
            listed(Subnet::union(subnets.to_vec()))
        ),
    };
    let (own, all) = (ranges(&local.subnets), ranges(&local.networks.pods));
    format!(
        "
    set own_subnets_v4 {{ type ipv4_addr; flags interval; {own} }}
    set pod_networks_v4 {{ type ipv4_addr; flags interval; {all} }}
    set nodes_v4 {{ type ipv4_addr; }}
    counter spoofed_source {{ }}
    counter unknown_node {{ }}
    counter wrong_node {{ }}
"
    )
}

/// The kernel path's half of the checks that the programs make on the fast path.
fn entry_checks(local: &Local, prefixes: &BTreeSet<u8>) -> String {
    let (tunnel, address) = (&local.tunnel.device, local.nic.address);
    let is_tunnel_packet = format!("udp dport {} {VNI} {}", local.tunnel.port, local.tunnel.vni);
    // A hashed set for each prefix length, longest first, as the trie would match.
    let (mut owner_sets, mut owner_rules) = (String::new(), String::new());
    for prefix in prefixes.iter().rev() {
        let subnet = format!("{INNER_SOURCE} & {:#x}", u32::MAX << (32 - prefix));
        let _ = write!(
            owner_sets,
            "
    set owners_{prefix} {{ typeof ip saddr . {INNER_SOURCE}; }}
    set subnets_{prefix} {{ typeof {INNER_SOURCE}; }}"
        );
        let _ = write!(
            owner_rules,
            "
        ip saddr . {subnet} @owners_{prefix} accept
        {subnet} @subnets_{prefix} counter name wrong_node drop"
        );
    }
    // Without masquerade, other nodes' pods reach this node's address unencapsulated.
    let only_to_pods = match local.masquerade {
        Masquerade::Off => "ip daddr @own_subnets_v4",
        _ => "",
    };
    let forged = "counter name spoofed_source drop";
    format!(
        r#"{owner_sets}

    chain check_source {{
        type filter hook prerouting priority raw;
        iifname {{ "lo", "{tunnel}" }} accept
        iifname "{POD_DEVICE_PREFIX}*" fib saddr . iif oif missing {forged}
        iifname "{POD_DEVICE_PREFIX}*" accept
        iifname "{FLANNEL_BRIDGE}" meta nfproto ipv4 fib saddr . iif oif missing {forged}
        ip daddr {address} {is_tunnel_packet} accept
        ip saddr @own_subnets_v4 fib saddr . iif oif missing {forged}
        meta nfproto ipv4 {only_to_pods} fib saddr oifname "{tunnel}" {forged}
    }}

    # The input hook sees a fragmented packet whole.
    chain find_tunnel_packets {{
        type filter hook input priority filter - 10;
        meta nfproto ipv4 {is_tunnel_packet} goto check_sender
    }}

    chain check_sender {{
        ip saddr != @nodes_v4 counter name unknown_node drop
        ip daddr != {address} counter name unknown_node drop
        {INNER_ETHERTYPE} != 0x0800 drop{owner_rules}
    }}

    # Masquerade would give a pod's home-made tunnel packet a node's address.
    chain guard_tunnel_port {{
        type filter hook forward priority filter - 10;
        {is_tunnel_packet} ip daddr @nodes_v4 ip saddr != @nodes_v4 {forged}
    }}
"#
    )
}

fn translation(local: &Local) -> String {
    let (tunnel, port) = (&local.tunnel.device, local.tunnel.port);
    let random = match local.masquerade {
        Masquerade::SamePorts => "",
        _ => "fully-random",
    };
    // Replies to the tunnel's own port would look like tunnel packets.
    let other_ports = match port {
        ..32_768 => format!("{}-65535", port.max(1023) + 1),
        _ => format!("1024-{}", port - 1),
    };
    let leaves = "ip saddr @own_subnets_v4 ip daddr != @own_subnets_v4 \
                  ip daddr != @pod_networks_v4 ip daddr != 224.0.0.0/4";
    let masquerade = match local.masquerade {
        Masquerade::Off => String::new(),
        _ => format!(
            "{leaves} meta l4proto udp masquerade to :{other_ports} {random}
        {leaves} masquerade {random}"
        ),
    };
    let clashes = format!("meta mark & {MARK_REMAP_PORT} != 0 ct status dnat");
    let other_marks = !MARK_UNTRANSLATED;
    format!(
        r#"
    # Conntrack cannot pick up a fast-path flow from a FIN, a RST or an ICMP error, and kube-proxy
    # drops what conntrack calls invalid.
    chain excuse_direct_flows {{
        type filter hook prerouting priority mangle - 10;
        ct state != invalid accept
        iifname "{tunnel}" ip daddr @own_subnets_v4 notrack
        ip saddr @own_subnets_v4 ip daddr @own_subnets_v4 notrack
        ip saddr @own_subnets_v4 fib daddr oifname "{tunnel}" notrack
    }}

    # After kube-proxy, whose own masquerade wins.
    chain translate {{
        type nat hook postrouting priority srcnat + 10;
        oifname "{tunnel}" ip saddr != @own_subnets_v4 masquerade {random}
        oifname "{tunnel}" {clashes} jump remap_port
        oifname "{tunnel}" accept
        oifname "{POD_DEVICE_PREFIX}*" {clashes} jump remap_port
        {masquerade}
    }}

    # To another port for certain, and below the ephemeral ports that direct flows use.
    chain remap_port {{
        meta l4proto {{ tcp, udp }} th sport < 16384 snat ip to ip saddr : 16384-32767 fully-random
        meta l4proto {{ tcp, udp }} th sport < 32768 snat ip to ip saddr : 1024-16383 fully-random
        meta l4proto {{ tcp, udp }} snat ip to ip saddr : 1024-32767 fully-random
    }}

    # Tells the programs at the stack's exits which packets belong to translated flows.
    chain flag_translated {{
        type filter hook postrouting priority srcnat + 20;
        meta mark & {MARK_UNTRANSLATED} != 0 ct status snat,dnat meta mark set meta mark & {other_marks}
    }}
"#
    )
}
