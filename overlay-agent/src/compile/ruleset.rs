//! overlay's nftables table. Rules match on devices where they can, so that they do not grow with
//! the cluster.

use std::collections::BTreeMap;
use std::net::IpAddr;

use overlay_common::abi::{MARK_REMAP_PORT, MARK_UNTRANSLATED};

use crate::model::lease::POD_DEVICE_PREFIX;
use crate::model::plan::{Local, Peer};
use crate::model::subnet::{Subnet, listed};

pub const TABLE: &str = "inet overlay";
pub const NODES_SET: &str = "nodes_v4";

/// Below Linux's ephemeral ports, which direct flows use, and as many.
const REMAPPED_PORTS: &str = "1024-32767";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ruleset {
    /// The table, with an empty [`NODES_SET`].
    pub definition: String,
    pub nodes: BTreeMap<IpAddr, ()>,
}

impl Ruleset {
    pub fn of(local: &Local, peers: &[Peer]) -> Self {
        Self {
            definition: definition(local),
            nodes: peers.iter().map(|peer| (peer.endpoint, ())).collect(),
        }
    }
}

fn range_set(name: &str, subnets: &[Subnet]) -> String {
    let elements = match subnets {
        [] => String::new(),
        _ => format!("elements = {{ {} }};", listed(subnets)),
    };
    format!("set {name} {{ type ipv4_addr; flags interval; {elements} }}")
}

fn definition(local: &Local) -> String {
    let Local { port, vni, .. } = local;
    let tunnel = format!("\"{}\"", vni.device_name());
    let pods = format!("\"{POD_DEVICE_PREFIX}*\"");
    let own_subnets = range_set("own_subnets_v4", &local.subnets);
    let pod_networks = range_set("pod_networks_v4", &local.pod_networks);
    let remap = format!(
        "meta mark & {MARK_REMAP_PORT} != 0 ct status dnat meta l4proto {{ tcp, udp }} \
         snat ip to ip saddr : {REMAPPED_PORTS}"
    );
    let keep_marks = !MARK_UNTRANSLATED;
    let masquerade = match local.masquerade {
        true => {
            "ip saddr @own_subnets_v4 ip daddr != @own_subnets_v4 ip daddr != @pod_networks_v4 \
                 ip daddr != 224.0.0.0/4 masquerade fully-random"
        }
        false => "",
    };
    format!(
        r#"table {TABLE} {{
    {own_subnets}
    {pod_networks}
    set {NODES_SET} {{ type ipv4_addr; }}
    counter spoofed_source {{ }}
    counter unknown_node {{ }}

    chain check_pod_source {{
        type filter hook prerouting priority raw;
        iifname {pods} fib saddr . iif oif missing counter name spoofed_source drop
    }}

    # Conntrack cannot pick up a fast-path flow from a FIN, a RST or an ICMP error, and kube-proxy
    # drops what conntrack calls invalid.
    chain excuse_direct_flows {{
        type filter hook prerouting priority mangle - 10;
        ct state != invalid accept
        iifname {tunnel} ip daddr @own_subnets_v4 notrack
        ip saddr @own_subnets_v4 ip daddr @own_subnets_v4 notrack
        ip saddr @own_subnets_v4 fib daddr oifname {tunnel} notrack
    }}

    chain check_tunnel_sender {{
        type filter hook input priority filter - 10;
        udp dport {port} @th,96,24 {vni} ip saddr != @{NODES_SET} counter name unknown_node drop
    }}

    # After kube-proxy, whose own masquerade wins.
    chain translate {{
        type nat hook postrouting priority srcnat + 10;
        oifname {tunnel} ip saddr != @own_subnets_v4 masquerade fully-random
        oifname {tunnel} {remap}
        oifname {tunnel} accept
        oifname {pods} {remap}
        {masquerade}
    }}

    # Tells the programs at the stack's exits which packets belong to translated flows.
    chain flag_translated {{
        type filter hook postrouting priority srcnat + 20;
        meta mark & {MARK_UNTRANSLATED} != 0 ct status snat,dnat meta mark set meta mark & {keep_marks}
    }}
}}
"#
    )
}
