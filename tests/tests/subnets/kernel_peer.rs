//! Another network's node, played by the kernel's VXLAN device and one routed pod.

use std::fmt::Display;
use std::net::IpAddr;

use overlay_tests::{Host, NIC, Namespace, Node};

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
        let namespace = Namespace::new(&format!("on-{}", node.name()));
        let address: IpAddr = pod.parse().unwrap();
        node.connect("cali0", &namespace, "eth0");
        node.sh(&format!(
            "ip link add {device} up address {mac} mtu 1450 type vxlan \
                 id {VNI} local {} dev {NIC} dstport {PORT} nolearning
             ip link set cali0 address ee:ee:ee:ee:ee:ee mtu 1450
             ip route add {address} dev cali0",
            node.address
        ));
        node.set_net_sysctl("ipv4/conf/cali0/proxy_arp", "1");
        node.set_net_sysctl("ipv4/neigh/cali0/proxy_delay", "0");
        namespace.sh(&format!(
            "ip link set eth0 mtu 1450
             ip address add {address}/32 dev eth0
             ip route add default via 169.254.1.1 dev eth0 onlink"
        ));
        Self {
            node: node.clone(),
            device,
            pod: Host { namespace, address },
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
