//! Calico's VXLAN mode on iptables: routed veths, conntrack and the kernel's VXLAN device.

use overlay_tests::{Host, NIC, Node, VXLAN_DEVICE, Vtep};

use super::{MTU, POD_DEVICES, masquerade_and_untrack_the_tunnel, routed_pod, subnet};
use crate::frames::VXLAN_PORT;

/// Returns the client's and the server's pod, on the nodes that `homes` names.
pub fn calico(nodes: &[Node; 2], homes: [usize; 2]) -> [Host; 2] {
    for node in nodes {
        node.sh(&format!(
            "ip link add {VXLAN_DEVICE} up mtu {MTU} type vxlan \
                 id 4096 local {} dev {NIC} dstport {VXLAN_PORT} nolearning
             ip address add {}/32 dev {VXLAN_DEVICE}
             iptables -A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
             iptables -A FORWARD -m conntrack --ctstate INVALID -j DROP",
            node.address,
            subnet(node).network(),
        ));
        masquerade_and_untrack_the_tunnel(node);
    }
    for (node, peer) in [(&nodes[0], &nodes[1]), (&nodes[1], &nodes[0])] {
        let (mac, gateway) = (Vtep::of(peer).mac, subnet(peer).network());
        node.sh(&format!(
            "ip neighbour add {gateway} lladdr {mac} dev {VXLAN_DEVICE}
             bridge fdb add {mac} dev {VXLAN_DEVICE} dst {}
             ip route add {} via {gateway} dev {VXLAN_DEVICE} onlink",
            peer.address,
            subnet(peer),
        ));
    }
    [0, 1].map(|side| {
        let (pod, address) = routed_pod(nodes, homes, side);
        nodes[homes[side]].sh(&format!("ip route add {address} dev {}", POD_DEVICES[side]));
        pod
    })
}
