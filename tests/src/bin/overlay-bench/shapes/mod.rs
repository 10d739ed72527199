//! Kernel set-ups shaped like other pod networks. They leave out network policy and all else that
//! those products do for a packet, so they err on the fast side. The flannel shape is the lab's.

mod calico;
mod cilium;

use std::net::Ipv4Addr;

use ipnetwork::{IpNetwork, Ipv4Network};
use overlay_tests::{Host, Namespace, Node, POD_NETWORK, VXLAN_DEVICE};

pub use calico::calico;
pub use cilium::cilium;

use crate::frames::VXLAN_PORT;

const MTU: u32 = 1450;
/// The node's end of each pod's veth.
const POD_DEVICES: [&str; 2] = ["pod0", "pod1"];

fn subnet(node: &Node) -> Ipv4Network {
    match node.spec.pod_cidrs[0] {
        IpNetwork::V4(subnet) => subnet,
        IpNetwork::V6(_) => unreachable!("the lab's nodes have an IPv4 range first"),
    }
}

/// The client's or the server's pod, whose gateway is its veth's other end.
fn routed_pod(nodes: &[Node; 2], homes: [usize; 2], side: usize) -> (Host, Ipv4Addr) {
    const GATEWAY: &str = "169.254.1.1";
    const GATEWAY_MAC: &str = "ee:ee:ee:ee:ee:ee";
    let (node, device) = (&nodes[homes[side]], POD_DEVICES[side]);
    let earlier_pods = homes[..side].iter().filter(|&&home| home == homes[side]);
    let address = subnet(node).nth(2 + earlier_pods.count() as u32);
    let address = address.expect("the subnet holds two pods");
    let namespace = Namespace::new("pod");
    node.connect(device, &namespace, "eth0");
    node.sh(&format!(
        "ip link set {device} address {GATEWAY_MAC} mtu {MTU}"
    ));
    namespace.sh(&format!(
        "ip link set eth0 mtu {MTU}
         ip address add {address}/32 dev eth0
         ip neighbour add {GATEWAY} lladdr {GATEWAY_MAC} dev eth0
         ip route add default via {GATEWAY} dev eth0 onlink"
    ));
    let host = Host {
        namespace,
        address: address.into(),
    };
    (host, address)
}

/// Calico and Cilium both masquerade, and both keep tunnel packets out of conntrack.
fn masquerade_and_untrack_the_tunnel(node: &Node) {
    node.sh(&format!(
        "iptables -t nat -A POSTROUTING -s {POD_NETWORK} ! -d {POD_NETWORK} -j MASQUERADE
         iptables -t raw -A PREROUTING -p udp --dport {VXLAN_PORT} -j NOTRACK
         iptables -t raw -A OUTPUT -p udp --dport {VXLAN_PORT} -j NOTRACK"
    ));
}

pub fn kernel_has_flowtables() -> bool {
    let trial =
        "nft 'add table ip trial; add flowtable ip trial flows { hook ingress priority 0; }'";
    Namespace::new("trial").try_sh(trial).is_ok()
}

/// For a node of the flannel shape that has its pod. With the pod's veth in the table, packets
/// skip the bridge too.
pub fn add_flowtable(node: &Node) {
    let veth = &node.json("ip -j link show master cni0")[0]["ifname"];
    node.sh(&format!(
        r#"nft 'add table ip shortcut
         add counter ip shortcut forwarded
         add flowtable ip shortcut flows {{ hook ingress priority 0; devices = {{ {veth}, cni0, "{VXLAN_DEVICE}" }}; }}
         add chain ip shortcut forward {{ type filter hook forward priority -1; }}
         add rule ip shortcut forward counter name forwarded meta l4proto {{ tcp, udp }} flow add @flows'"#
    ));
}

pub fn packets_past_the_flowtable(node: &Node) -> u64 {
    let listing = node.json("nft -j list counter ip shortcut forwarded");
    let packets = listing["nftables"][1]["counter"]["packets"].as_u64();
    packets.expect("nft prints the counter")
}
