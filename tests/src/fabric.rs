//! The physical network: two switches and the router between them, with no route out.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::Deref;
use std::time::Duration;

use crate::{Host, NIC, Namespace, Node, NodeSpec, wait_until};

/// Each switch, with the router's address on its /24.
const SWITCHES: [(&str, Ipv4Addr); 2] = [
    ("lan0", Ipv4Addr::new(192, 0, 2, 1)),
    ("lan1", Ipv4Addr::new(198, 51, 100, 1)),
];

/// Switches 192.0.2.0/24 and 198.51.100.0/24, and routes between them. As a host it is 192.0.2.1.
/// The port that leads to a machine bears that machine's name.
pub struct Fabric(Host);

impl Fabric {
    pub fn new() -> Self {
        let namespace = Namespace::new("fabric");
        namespace.set_net_sysctl("ipv4/ip_forward", "1");
        // br_netfilter would reassemble and vet the frames that a real switch passes as they are.
        if namespace.exists("/proc/sys/net/bridge") {
            for family in ["ip", "ip6", "arp"] {
                namespace.set_net_sysctl(&format!("bridge/bridge-nf-call-{family}tables"), "0");
            }
        }
        for (index, (switch, router)) in SWITCHES.iter().enumerate() {
            // Without an address of its own, a bridge changes MAC as ports come and go.
            namespace.sh(&format!(
                "ip link add {switch} up address 02:fa:00:00:00:0{index} type bridge
                 ip address add {router}/24 dev {switch}"
            ));
        }
        let address = SWITCHES[0].1.into();
        Self(Host { namespace, address })
    }

    /// Boots a node on the switch that its address belongs to.
    pub fn add_node(&self, spec: &NodeSpec) -> Node {
        let node = Node::boot(spec, Some(self.namespace.clone()));
        self.plug_in(&node);
        node
    }

    /// Adds a machine that is no node.
    pub fn add_host(&self, name: &str, address: IpAddr) -> Host {
        let namespace = Namespace::new(name);
        let host = Host { namespace, address };
        self.plug_in(&host);
        host
    }

    /// The machine at 192.0.2.99, which stands for everything outside the cluster.
    pub fn add_visitor(&self) -> Host {
        self.add_host("visitor", [192, 0, 2, 99].into())
    }

    /// Gives a host its NIC, address and default route. Call it again to replace a deleted NIC.
    pub fn plug_in(&self, host: &Host) {
        let (port, address) = (host.name(), host.address);
        let (switch, router) = SWITCHES
            .iter()
            .find(|(_, router)| {
                matches!(address, IpAddr::V4(v4) if v4.octets()[..3] == router.octets()[..3])
            })
            .unwrap_or_else(|| panic!("{address} is on none of the fabric's subnets"));
        self.connect(port, host, NIC);
        self.sh(&format!("ip link set {port} master {switch}"));
        host.sh(&format!(
            "ip address add {address}/24 dev {NIC}
             ip route add default via {router}"
        ));
        // The kernel reports carrier from a work queue, and until then the port drops frames.
        wait_until("the port to forward", Duration::from_secs(5), || {
            self.json(&format!("bridge -j link show dev {port}"))[0]["state"] == "forwarding"
        });
    }
}

impl Default for Fabric {
    fn default() -> Self {
        Self::new()
    }
}

impl Deref for Fabric {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.0
    }
}
