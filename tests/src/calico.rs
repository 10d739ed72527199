//! Calico's objects, and what its plugins leave on a node.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::{Host, Namespace, Node};

pub const IPAM: &str = "/var/lib/calico-ipam";

pub fn object(kind: &str, spec: Value) -> Value {
    let name = spec["cidr"].as_str().unwrap().replace(['.', '/'], "-");
    json!({
        "apiVersion": "crd.projectcalico.org/v1", "kind": kind,
        "metadata": { "name": name }, "spec": spec,
    })
}

pub fn block(cidr: &str, node: &str) -> Value {
    object(
        "IPAMBlock",
        json!({ "cidr": cidr, "affinity": format!("host:{node}") }),
    )
}

pub fn pool(cidr: &str, mode: &str) -> Value {
    object(
        "IPPool",
        json!({ "cidr": cidr, mode: "Always", "natOutgoing": true }),
    )
}

/// A script stands in for calico-ipam, and gives out `free` in order.
pub fn install_ipam(node: &Node, free: &[&str]) {
    node.write("/opt/cni/bin/calico-ipam", include_str!("calico-ipam.sh"));
    node.write(format!("{IPAM}/free"), &(free.join("\n") + "\n"));
    node.sh(&format!(
        "chmod +x /opt/cni/bin/calico-ipam; mkdir {IPAM}/held"
    ));
    let plugin = json!({ "type": "calico", "ipam": { "type": "calico-ipam" }, "datastore_type": "kubernetes" });
    let conflist = json!({ "name": "k8s-pod-network", "cniVersion": "0.3.1", "plugins": [plugin] });
    node.write("/etc/cni/net.d/10-calico.conflist", &conflist.to_string());
}

/// The node's one pod, on a routed veth.
pub fn add_pod(node: &Node, address: IpAddr, mtu: u32) -> Host {
    let namespace = Namespace::new(&format!("on-{}", node.name()));
    node.connect("cali0", &namespace, "eth0");
    node.sh(&format!(
        "ip link set cali0 address ee:ee:ee:ee:ee:ee mtu {mtu}
         ip route add {address} dev cali0"
    ));
    node.set_net_sysctl("ipv4/conf/cali0/proxy_arp", "1");
    node.set_net_sysctl("ipv4/neigh/cali0/proxy_delay", "0");
    namespace.sh(&format!(
        "ip link set eth0 mtu {mtu}
         ip address add {address}/32 dev eth0
         ip route add default via 169.254.1.1 dev eth0 onlink"
    ));
    Host { namespace, address }
}
