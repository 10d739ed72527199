//! overlay's nftables table. Rules match on devices and hashed sets, so that their number and cost
//! do not grow with the cluster.

mod sets;

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};

pub use self::sets::Element;
use self::sets::Size;
use crate::model::config::Masquerade;
use crate::model::family::Family;
use crate::model::host::FLANNEL_BRIDGE;
use crate::model::lease::POD_DEVICE_PREFIX;
use crate::model::marks::Marks;
use crate::model::plan::{Local, Peer};
use crate::model::subnet::{Subnet, listed};

pub const TABLE: &str = "inet overlay";

/// Fields of a tunnel packet, by their bit offsets from its UDP header.
const VNI: &str = "@th,96,24";
const INNER_ETHERTYPE: &str = "@th,224,16";

const FORGED: &str = "counter name spoofed_source drop";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ruleset {
    /// The table, with the sets of `elements` empty.
    pub definition: String,
    pub elements: BTreeMap<Element, ()>,
}

/// nft's word for a family's header, and the ending of its sets' names.
fn words(family: Family) -> (&'static str, &'static str) {
    (family.pick("ip", "ip6"), family.suffix())
}

fn each<T>(items: impl IntoIterator<Item = T>, text: impl FnMut(T) -> String) -> String {
    items.into_iter().map(text).collect()
}

impl Ruleset {
    pub fn of(local: &Local, peers: &[Peer]) -> Self {
        Self::with_marks(local, peers, Marks::default())
    }

    pub(crate) fn with_marks(local: &Local, peers: &[impl Borrow<Peer>], marks: Marks) -> Self {
        let mut elements: Vec<Element> =
            local.subnets.iter().map(|&s| Element::Subnet(s)).collect();
        let mut sizes: BTreeSet<Size> = local.subnets.iter().map(|&s| Size::of(s)).collect();
        let mut direct = Vec::new();
        for peer in peers.iter().map(Borrow::<Peer>::borrow) {
            elements.extend(peer.ends.iter().map(|end| Element::Node(end.address)));
            for subnet in local.routed(peer) {
                sizes.insert(Size::of(subnet));
                let owner = peer.end_for(subnet.family()).address;
                elements.extend([Element::Subnet(subnet), Element::Owner(subnet, owner)]);
                direct.extend(peer.link_for(subnet.family()).map(|_| subnet));
            }
        }
        // An interval set takes no range inside another.
        direct.sort_unstable();
        direct.dedup_by(|later, earlier| earlier.covers(*later));
        elements.extend(direct.into_iter().map(Element::Direct));
        let sections = [
            sets(local, &sizes),
            source_checks(local),
            sender_checks(local, &sizes),
            notrack_rules(local),
            untracked_tunnel_packets(local),
            translation(local, marks),
        ];
        Self {
            definition: format!("table {TABLE} {{{}}}\n", sections.concat()),
            elements: elements.into_iter().map(|element| (element, ())).collect(),
        }
    }

    /// The number of rules in a definition, which has one a line.
    pub(crate) fn rules_in(definition: &str) -> usize {
        let chains = definition.split("chain ").skip(1);
        let lines = chains
            .flat_map(|chain| chain.lines().skip(1))
            .map(str::trim);
        lines
            .filter(|line| line.len() > 1 && !line.starts_with('#') && !line.starts_with("type "))
            .count()
    }
}

fn underlays(local: &Local) -> impl Iterator<Item = Family> {
    local.tunnels.iter().map(|tunnel| tunnel.underlay())
}

/// For `iifname` and `oifname`.
fn tunnels(local: &Local) -> String {
    format!(
        "{{ {} }}",
        listed(
            local
                .tunnels
                .iter()
                .map(|tunnel| format!("{:?}", tunnel.device))
        )
    )
}

/// Matches for what pods send. A rule sees only the first datagram of their UDP GSO packets, so it
/// cannot go by the VNI.
fn pod_side(local: &Local) -> [String; 3] {
    [
        format!("\"{POD_DEVICE_PREFIX}*\""),
        format!("{FLANNEL_BRIDGE:?}"),
        tunnels(local),
    ]
    .map(|devices| format!("iifname {devices}"))
}

fn is_tunnel_packet(local: &Local) -> String {
    format!("udp dport {} {VNI} {}", local.port, local.vni)
}

fn sets(local: &Local, sizes: &BTreeSet<Size>) -> String {
    let of_pods = each(local.pod_families(), |family| {
        let ranges = |subnets: &[Subnet]| match &Subnet::union(Subnet::only(family, subnets))[..] {
            [] => String::new(),
            ranges => format!("elements = {{ {} }};", listed(ranges)),
        };
        let (v, own, all) = (
            family.suffix(),
            ranges(&local.subnets),
            ranges(&local.networks.pods),
        );
        format!(
            "
    set own_subnets_{v} {{ type ip{v}_addr; flags interval; {own} }}
    set pod_networks_{v} {{ type ip{v}_addr; flags interval; {all} }}
    set direct_{v} {{ type ip{v}_addr; flags interval; }}"
        )
    });
    let of_subnets = each(sizes, |size| {
        format!(
            "\n    set {} {{ typeof {}; }}",
            size.subnets(),
            size.inner_source()
        )
    });
    let of_nodes = each(underlays(local), |underlay| {
        let (ip, v) = words(underlay);
        let owners = each(sizes, |size| {
            let (name, source) = (size.owners(underlay), size.inner_source());
            format!("\n    set {name} {{ typeof {ip} saddr . {source}; }}")
        });
        format!("\n    set nodes_{v} {{ type ip{v}_addr; }}{owners}")
    });
    format!(
        "{of_pods}{of_subnets}{of_nodes}
    counter spoofed_source {{ }}
    counter unknown_node {{ }}
    counter wrong_node {{ }}
"
    )
}

/// Nobody sends from a pod's address but that pod, as on the fast path.
fn source_checks(local: &Local) -> String {
    let is_tunnel_packet = is_tunnel_packet(local);
    let tunnel_packets = each(&local.tunnels, |tunnel| {
        let (ip, address) = (words(tunnel.underlay()).0, tunnel.nic.address);
        format!("\n        {ip} daddr {address} {is_tunnel_packet} accept")
    });
    let from_elsewhere = each(local.pod_families(), |family| {
        let (ip, v) = words(family);
        // Without masquerade, other nodes' pods reach this node's address unencapsulated.
        let packets = match local.masquerade {
            Masquerade::Off => format!("{ip} daddr @own_subnets_{v}"),
            _ => format!("meta nfproto ip{v}"),
        };
        let bypassing = each(&local.tunnels, |tunnel| {
            format!(
                "\n        {packets} fib saddr oifname {:?} {FORGED}",
                tunnel.device
            )
        });
        let direct = match local.direct_routing {
            true => format!(
                "\n        {ip} saddr @direct_{v} fib saddr . iif oif missing counter name wrong_node drop"
            ),
            false => String::new(),
        };
        format!(
            r#"
        iifname "{FLANNEL_BRIDGE}" meta nfproto ip{v} fib saddr . iif oif missing {FORGED}
        {ip} saddr @own_subnets_{v} fib saddr . iif oif missing {FORGED}{bypassing}{direct}"#
        )
    });
    // Masquerade would give a pod's home-made tunnel packet a node's address.
    let port = local.port;
    let home_made = each(underlays(local).map(words), |(ip, v)| {
        let from_pods = each(pod_side(local), |devices| {
            format!("\n        {devices} udp dport {port} {ip} daddr @nodes_{v} {FORGED}")
        });
        format!(
            "{from_pods}\n        {is_tunnel_packet} {ip} daddr @nodes_{v} {ip} saddr != @nodes_{v} {FORGED}"
        )
    });
    let tunnels = tunnels(local);
    format!(
        r#"
    chain check_source {{
        type filter hook prerouting priority raw;
        iifname "lo" accept
        iifname {tunnels} accept
        ip6 saddr {{ ::, fe80::/10 }} accept
        iifname "{POD_DEVICE_PREFIX}*" fib saddr . iif oif missing {FORGED}
        iifname "{POD_DEVICE_PREFIX}*" accept
        iifname != "{FLANNEL_BRIDGE}" jump pass_tunnel_packets{from_elsewhere}
    }}

    chain pass_tunnel_packets {{{tunnel_packets}
    }}

    chain guard_tunnel_port {{
        type filter hook forward priority filter - 10;{home_made}
    }}
"#
    )
}

/// A tunnel packet comes from a node, and from the one that owns its inner source.
fn sender_checks(local: &Local, sizes: &BTreeSet<Size>) -> String {
    let ethertype = |family: Family| family.pick("0x0800", "0x86dd");
    let ethertypes = listed(local.pod_families().map(ethertype));
    let chains = each(&local.tunnels, |tunnel| {
        let ((ip, v), address) = (words(tunnel.underlay()), tunnel.nic.address);
        // Longest first, as the trie would match.
        let owners = each(sizes.iter().rev(), |size| {
            let subnet = format!("{} & {:#x}", size.inner_source(), size.mask());
            let inner = format!("{INNER_ETHERTYPE} {}", ethertype(size.0));
            let (owners, subnets) = (size.owners(tunnel.underlay()), size.subnets());
            format!(
                "
        {inner} {ip} saddr . {subnet} @{owners} accept
        {inner} {subnet} @{subnets} counter name wrong_node drop"
            )
        });
        format!(
            "
    chain check_sender_{v} {{
        {ip} saddr != @nodes_{v} counter name unknown_node drop
        {ip} daddr != {address} counter name unknown_node drop
        {INNER_ETHERTYPE} != {{ {ethertypes} }} drop{owners}
    }}
"
        )
    });
    let is_tunnel_packet = is_tunnel_packet(local);
    let jumps = each(underlays(local).map(Family::suffix), |v| {
        format!("\n        meta nfproto ip{v} {is_tunnel_packet} goto check_sender_{v}")
    });
    let port = local.port;
    let from_pods = each(pod_side(local), |devices| {
        format!("\n        {devices} udp dport {port} counter name unknown_node drop")
    });
    format!(
        "{chains}
    # The input hook sees a fragmented packet whole.
    chain find_tunnel_packets {{
        type filter hook input priority filter - 10;{from_pods}{jumps}
    }}
"
    )
}

/// Conntrack cannot pick up a fast-path flow from a FIN, a RST or an ICMP error, and kube-proxy
/// drops what conntrack calls invalid.
fn notrack_rules(local: &Local) -> String {
    let tunnels = tunnels(local);
    let rules = each(local.pod_families().map(words), |(ip, v)| {
        let own = format!("@own_subnets_{v}");
        let to_tunnel = each(&local.tunnels, |tunnel| {
            format!(
                "\n        {ip} saddr {own} fib daddr oifname {:?} notrack",
                tunnel.device
            )
        });
        format!(
            "
        iifname {tunnels} {ip} daddr {own} notrack
        {ip} saddr {own} {ip} daddr {own} notrack{to_tunnel}
        {ip} saddr {own} {ip} daddr @direct_{v} notrack
        {ip} saddr @direct_{v} {ip} daddr {own} notrack"
        )
    });
    format!(
        "
    chain excuse_direct_flows {{
        type filter hook prerouting priority mangle - 10;
        ct state != invalid accept{rules}
    }}
"
    )
}

/// A tunnel packet inherits its inner packet's mark. kube-proxy would masquerade it for that, and
/// break the checksum on some NICs.
fn untracked_tunnel_packets(local: &Local) -> String {
    let is_tunnel_packet = is_tunnel_packet(local);
    let rules = each(&local.tunnels, |tunnel| {
        let (ip, address) = (words(tunnel.underlay()).0, tunnel.nic.address);
        format!("\n        {ip} saddr {address} {is_tunnel_packet} notrack")
    });
    format!(
        "
    chain leave_tunnel_packets_alone {{
        type filter hook output priority raw;{rules}
    }}
"
    )
}

fn translation(local: &Local, marks: Marks) -> String {
    let Marks {
        remap_port,
        untranslated,
    } = marks;
    let (tunnels, port) = (tunnels(local), local.port);
    let random = match local.masquerade {
        Masquerade::SamePorts => "",
        _ => "fully-random",
    };
    // Replies to the tunnel's own port would look like tunnel packets.
    let other_ports = match port {
        ..32_768 => format!("{}-65535", port.max(1023) + 1),
        _ => format!("1024-{}", port - 1),
    };
    let clashes = format!("meta mark & {remap_port} != 0 ct status dnat");
    let families = || local.pod_families().map(words);
    let to_direct = each(families(), |(ip, v)| {
        format!("\n        {ip} daddr @direct_{v} goto to_other_node")
    });
    let from_outside = each(families(), |(ip, v)| {
        format!("\n        {ip} saddr != @own_subnets_{v} masquerade {random}")
    });
    let masquerade = each(
        local
            .pod_families()
            .filter(|_| local.masquerade != Masquerade::Off),
        |family| {
            let ((ip, v), multicast) = (words(family), family.pick("224.0.0.0/4", "ff00::/8"));
            let leaves = format!(
                "{ip} saddr @own_subnets_{v} {ip} daddr != @own_subnets_{v} \
             {ip} daddr != @pod_networks_{v} {ip} daddr != {multicast}"
            );
            format!(
                "
        {leaves} meta l4proto udp masquerade to :{other_ports} {random}
        {leaves} masquerade {random}"
            )
        },
    );
    let remaps = each(families(), |(ip, _)| {
        format!(
            "
        meta l4proto {{ tcp, udp }} th sport < 16384 snat {ip} to {ip} saddr : 16384-32767 fully-random
        meta l4proto {{ tcp, udp }} th sport < 32768 snat {ip} to {ip} saddr : 1024-16383 fully-random
        meta l4proto {{ tcp, udp }} snat {ip} to {ip} saddr : 1024-32767 fully-random"
        )
    });
    let other_marks = !untranslated;
    format!(
        r#"
    # After kube-proxy, whose own masquerade wins.
    chain translate {{
        type nat hook postrouting priority srcnat + 10;
        oifname {tunnels} goto to_other_node{to_direct}
        oifname "{POD_DEVICE_PREFIX}*" {clashes} jump remap_port{masquerade}
    }}

    chain to_other_node {{{from_outside}
        {clashes} jump remap_port
    }}

    # To another port for certain, and below the ephemeral ports that direct flows use.
    chain remap_port {{{remaps}
    }}

    # Tells the programs at the stack's exits which packets belong to translated flows.
    chain flag_translated {{
        type filter hook postrouting priority srcnat + 20;
        meta mark & {untranslated} != 0 ct status snat,dnat meta mark set meta mark & {other_marks}
    }}
"#
    )
}
