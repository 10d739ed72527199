//! A node set up as flanneld and its CNI plugin leave it: a bridge under br_netfilter, flannel's
//! iptables rules, and the kernel's VXLAN device. It is the benchmark's baseline, and a peer to
//! test the wire format against.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde_json::{Value, json};

use crate::cni::CONFIG_DIR;
use crate::{NIC, Node, POD_NETWORK, VXLAN_DEVICE};

const VXLAN_OVERHEAD: u64 = 50;

/// A node's end of the tunnel, as its annotations describe it to flannel.
#[derive(Clone, Debug)]
pub struct Vtep {
    pub address: IpAddr,
    pub subnet: IpNetwork,
    pub mac: String,
}

impl Vtep {
    /// Reads it off a node that flannel or overlay has set up.
    pub fn of(node: &Node) -> Self {
        let mac = node.read(format!("/sys/class/net/{VXLAN_DEVICE}/address"));
        Self {
            address: node.address,
            subnet: node.spec.pod_cidrs[0],
            mac: mac.expect("the node has a VXLAN device").trim().to_owned(),
        }
    }
}

pub struct Flannel {
    node: Node,
}

impl Flannel {
    /// Sets the node up with no peers. [`Node::add_pod`] then makes bridged pods.
    pub fn install(node: &Node) -> Self {
        let subnet = node.spec.pod_cidrs[0];
        let nic_mtu = node.json(&format!("ip -j link show dev {NIC}"))[0]["mtu"].as_u64();
        let mtu = nic_mtu.expect("the NIC has an MTU") - VXLAN_OVERHEAD;
        node.sh(&format!(
            "ip link add {VXLAN_DEVICE} mtu {mtu} type vxlan \
                 id 1 local {} dev {NIC} dstport 8472 nolearning
             ip address add {}/32 dev {VXLAN_DEVICE}
             ip link set {VXLAN_DEVICE} up",
            node.address,
            subnet.network(),
        ));
        assert!(
            node.exists("/proc/sys/net/bridge"),
            "flannel needs br_netfilter; load it with `modprobe br_netfilter`"
        );
        node.set_net_sysctl("bridge/bridge-nf-call-iptables", "1");
        node.sh(&iptables_rules(subnet));
        node.install_cni_plugin("bridge");
        node.install_cni_plugin("host-local");
        let conflist = conflist(subnet, mtu).to_string();
        node.write(format!("{CONFIG_DIR}/10-flannel.conflist"), &conflist);
        Self { node: node.clone() }
    }

    /// Sets up every node, each with all the others as peers.
    pub fn install_mesh(nodes: &[&Node]) -> Vec<Self> {
        let installed: Vec<_> = nodes.iter().map(|node| Self::install(node)).collect();
        for vtep in nodes.iter().map(|node| Vtep::of(node)) {
            for flannel in &installed {
                if flannel.node.address != vtep.address {
                    flannel.add_peer(&vtep);
                }
            }
        }
        installed
    }

    pub fn add_peer(&self, peer: &Vtep) {
        let Vtep {
            address,
            subnet,
            mac,
        } = peer;
        let gateway = subnet.network();
        self.node.sh(&format!(
            "ip neighbour replace {gateway} lladdr {mac} dev {VXLAN_DEVICE} nud permanent
             bridge fdb replace {mac} dev {VXLAN_DEVICE} dst {address} self permanent
             ip route replace {subnet} via {gateway} dev {VXLAN_DEVICE} onlink"
        ));
    }

    /// The Node object, with the annotations that flanneld publishes.
    pub fn node_json(&self) -> Value {
        let Vtep { address, mac, .. } = Vtep::of(&self.node);
        let mut object = self.node.spec.to_json();
        object["metadata"]["annotations"] = json!({
            "flannel.alpha.coreos.com/kube-subnet-manager": "true",
            "flannel.alpha.coreos.com/backend-type": "vxlan",
            "flannel.alpha.coreos.com/public-ip": address,
            "flannel.alpha.coreos.com/backend-data": format!(r#"{{"VNI":1,"VtepMAC":"{mac}"}}"#),
        });
        object
    }
}

/// The rules of `--ip-masq` and `--iptables-forward-rules`, in flannel's order.
fn iptables_rules(subnet: IpNetwork) -> String {
    format!(
        "iptables-restore --noflush <<RULES
*nat
:FLANNEL-POSTRTG - [0:0]
-A POSTROUTING -j FLANNEL-POSTRTG
-A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
-A FLANNEL-POSTRTG -s {subnet} -d {POD_NETWORK} -j RETURN
-A FLANNEL-POSTRTG -s {POD_NETWORK} -d {subnet} -j RETURN
-A FLANNEL-POSTRTG ! -s {POD_NETWORK} -d {subnet} -j RETURN
-A FLANNEL-POSTRTG -s {POD_NETWORK} ! -d 224.0.0.0/4 -j MASQUERADE --random-fully
-A FLANNEL-POSTRTG ! -s {POD_NETWORK} -d {POD_NETWORK} -j MASQUERADE --random-fully
COMMIT
*filter
:FLANNEL-FWD - [0:0]
-A FORWARD -j FLANNEL-FWD
-A FLANNEL-FWD -s {POD_NETWORK} -j ACCEPT
-A FLANNEL-FWD -d {POD_NETWORK} -j ACCEPT
COMMIT
RULES"
    )
}

/// What flannel's plugin delegates to `bridge`, then portmap.
fn conflist(subnet: IpNetwork, mtu: u64) -> Value {
    json!({
        "name": "cbr0",
        "cniVersion": "0.3.1",
        "plugins": [
            {
                "type": "bridge",
                "hairpinMode": true,
                "isGateway": true,
                "isDefaultGateway": true,
                "ipMasq": false,
                "mtu": mtu,
                "ipam": {
                    "type": "host-local",
                    "ranges": [[{ "subnet": subnet }]],
                    "routes": [{ "dst": POD_NETWORK }],
                },
            },
            { "type": "portmap", "capabilities": { "portMappings": true } },
        ],
    })
}
