//! Another network's node, played by the kernel's VXLAN device and one routed pod.

use std::fmt::Display;

use overlay_tests::{Host, NIC, Node, calico};

/// What Calico uses by default, and Windows always.
pub const VNI: u32 = 4096;
pub const PORT: u16 = 4789;

pub struct KernelPeer {
    node: Node,
    device: &'static str,
    pub pod: Host,
}

impl KernelPeer {
    pub fn install(node: &Node, device: &'static str, mac: &str, pod: &str) -> Self {
        node.sh(&format!(
            "ip link add {device} up address {mac} mtu 1450 type vxlan \
                 id {VNI} local {} dev {NIC} dstport {PORT} nolearning",
            node.address
        ));
        Self {
            node: node.clone(),
            device,
            pod: calico::add_pod(node, pod.parse().unwrap(), 1450),
        }
    }

    pub fn route(&self, subnet: &str, gateway: &str, mac: &str, endpoint: impl Display) {
        let device = self.device;
        self.node.sh(&format!(
            "ip neighbour replace {gateway} lladdr {mac} dev {device} nud permanent
             bridge fdb replace {mac} dev {device} dst {endpoint} self permanent
             ip route replace {subnet} via {gateway} dev {device} onlink"
        ));
    }
}
