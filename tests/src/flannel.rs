//! A node set up as flanneld and its CNI plugin leave it: a bridge under br_netfilter, flannel's
//! iptables rules, and the kernel's VXLAN device. It is the benchmark's baseline, and a peer to
//! test the wire format against.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ipnetwork::IpNetwork;
use serde_json::{Value, json};

use crate::cni::CONFIG_DIR;
use crate::{Family, NIC, Node};

/// A node's end of the tunnel, as its annotations describe it to flannel.
#[derive(Clone, Debug)]
pub struct Vtep {
    pub address: IpAddr,
    pub subnet: IpNetwork,
    pub mac: String,
}

impl Vtep {
    /// Reads it off a node that flannel or overlay has set up, in the family that the node goes by.
    pub fn of(node: &Node) -> Self {
        let family = node.family();
        let mac = node.read(format!("/sys/class/net/{}/address", family.vxlan_device()));
        Self {
            address: node.address,
            subnet: (node.spec.pod_cidr_in(family)).unwrap_or(node.spec.pod_cidrs[0]),
            mac: mac.expect("the node has a VXLAN device").trim().to_owned(),
        }
    }

    /// Reads a Node's annotations as flanneld does.
    pub fn announced(node: &Value, family: Family) -> Result<Self> {
        let annotation = |key: &str| {
            let value = node["metadata"]["annotations"][key].as_str();
            value.with_context(|| format!("no {key}"))
        };
        ensure!(annotation("flannel.alpha.coreos.com/kube-subnet-manager")? == "true");
        ensure!(annotation("flannel.alpha.coreos.com/backend-type")? == "vxlan");
        let [address_key, data_key] = announcement_keys(family);
        let data: Value = serde_json::from_str(annotation(&data_key)?)?;
        ensure!(data["VNI"] == 1);
        let ranges: Vec<IpNetwork> = serde_json::from_value(node["spec"]["podCIDRs"].clone())?;
        let subnet = ranges.into_iter().find(|range| family.has(range.ip()));
        Ok(Self {
            address: annotation(&address_key)?.parse()?,
            subnet: subnet.context("no podCIDR of that family")?,
            mac: serde_json::from_value(data["VtepMAC"].clone())?,
        })
    }
}

pub struct Flannel {
    node: Node,
}

impl Flannel {
    /// Sets the node up with no peers, in each family that it has pods in. [`Node::add_pod`] then
    /// makes bridged pods.
    pub fn install(node: &Node) -> Self {
        let nic_mtu = node.mtu(NIC);
        for &subnet in &node.spec.pod_cidrs {
            let family = Family::of(subnet.ip());
            let (device, mtu) = (family.vxlan_device(), nic_mtu - family.vxlan_overhead());
            node.sh(&format!(
                "ip link add {device} mtu {mtu} type vxlan \
                     id 1 local {} dev {NIC} dstport 8472 nolearning
                 ip address add {} dev {device} {}
                 ip link set {device} up",
                node.using(family).address,
                subnet.network(),
                family.pick("", "nodad"),
            ));
        }
        // flannel leaves room for an IPv4 tunnel whatever the underlay is.
        Self::install_bridge(node, nic_mtu - Family::V4.vxlan_overhead());
        Self { node: node.clone() }
    }

    /// What every backend has.
    pub(crate) fn install_bridge(node: &Node, mtu: usize) {
        assert!(
            node.exists("/proc/sys/net/bridge"),
            "flannel needs br_netfilter; load it with `modprobe br_netfilter`"
        );
        for &subnet in &node.spec.pod_cidrs {
            let family = Family::of(subnet.ip());
            let ip = family.netfilter_name();
            node.set_net_sysctl(&format!("bridge/bridge-nf-call-{ip}tables"), "1");
            node.sh(&iptables_rules(subnet));
            if family == Family::V6 {
                // Or cni0's addresses would be tentative while the first pod already sends.
                node.set_net_sysctl("ipv6/conf/default/accept_dad", "0");
            }
        }
        node.install_cni_plugin("bridge");
        node.install_cni_plugin("host-local");
        let conflist = conflist(&node.spec.pod_cidrs, mtu).to_string();
        node.write(format!("{CONFIG_DIR}/10-flannel.conflist"), &conflist);
    }

    /// Sets up every node, each with all the others as peers.
    pub fn install_mesh(nodes: &[&Node]) -> Vec<Self> {
        let installed: Vec<_> = nodes.iter().map(|node| Self::install(node)).collect();
        for (flannel, vtep) in Self::peerings(&installed) {
            flannel.add_peer(&vtep);
        }
        installed
    }

    /// As [`Self::install_mesh`] with `DirectRouting`, for nodes on one link.
    pub fn install_direct_mesh(nodes: &[&Node]) {
        let installed: Vec<_> = nodes.iter().map(|node| Self::install(node)).collect();
        for (flannel, vtep) in Self::peerings(&installed) {
            flannel.add_direct_peer(&vtep);
        }
    }

    /// Each node, with each end of every other.
    fn peerings(installed: &[Self]) -> impl Iterator<Item = (&Self, Vtep)> {
        installed.iter().flat_map(|flannel| {
            let others = installed
                .iter()
                .filter(|other| other.node.spec != flannel.node.spec);
            others
                .flat_map(Self::vteps)
                .map(move |vtep| (flannel, vtep))
        })
    }

    fn vteps(&self) -> impl Iterator<Item = Vtep> {
        (self.node.spec.pod_families()).map(|family| Vtep::of(&self.node.using(family)))
    }

    pub fn add_peer(&self, peer: &Vtep) {
        let Vtep {
            address,
            subnet,
            mac,
        } = peer;
        let (gateway, device) = (subnet.network(), Family::of(*address).vxlan_device());
        self.node.sh(&format!(
            "ip neighbour replace {gateway} lladdr {mac} dev {device} nud permanent
             bridge fdb replace {mac} dev {device} dst {address} self permanent
             ip route replace {subnet} via {gateway} dev {device} onlink"
        ));
    }

    /// What `DirectRouting` does for a peer on the same link.
    pub fn add_direct_peer(&self, peer: &Vtep) {
        let (subnet, address) = (peer.subnet, peer.address);
        self.node
            .sh(&format!("ip route replace {subnet} via {address}"));
    }

    /// The Node object, with the annotations that flanneld publishes.
    pub fn node_json(&self) -> Value {
        let mut object = self.node.spec.to_json();
        object["metadata"]["annotations"] = json!({
            "flannel.alpha.coreos.com/kube-subnet-manager": "true",
            "flannel.alpha.coreos.com/backend-type": "vxlan",
        });
        let annotations = &mut object["metadata"]["annotations"];
        for Vtep { address, mac, .. } in self.vteps() {
            let [address_key, data_key] = announcement_keys(Family::of(address));
            annotations[address_key] = json!(address);
            annotations[data_key] = json!(format!(r#"{{"VNI":1,"VtepMAC":"{mac}"}}"#));
        }
        object
    }
}

/// The annotations that hold a node's address and its tunnel's settings.
pub(crate) fn announcement_keys(underlay: Family) -> [String; 2] {
    let names = underlay.pick(
        ["public-ip", "backend-data"],
        ["public-ipv6", "backend-v6-data"],
    );
    names.map(|name| format!("flannel.alpha.coreos.com/{name}"))
}

/// The rules of `--ip-masq` and `--iptables-forward-rules`, in flannel's order.
fn iptables_rules(subnet: IpNetwork) -> String {
    let family = Family::of(subnet.ip());
    let (ip, network) = (family.netfilter_name(), family.pod_network());
    let multicast = family.pick("224.0.0.0/4", "ff00::/8");
    format!(
        "{ip}tables-restore --noflush <<RULES
*nat
:FLANNEL-POSTRTG - [0:0]
-A POSTROUTING -j FLANNEL-POSTRTG
-A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
-A FLANNEL-POSTRTG -s {subnet} -d {network} -j RETURN
-A FLANNEL-POSTRTG -s {network} -d {subnet} -j RETURN
-A FLANNEL-POSTRTG ! -s {network} -d {subnet} -j RETURN
-A FLANNEL-POSTRTG -s {network} ! -d {multicast} -j MASQUERADE --random-fully
-A FLANNEL-POSTRTG ! -s {network} -d {network} -j MASQUERADE --random-fully
COMMIT
*filter
:FLANNEL-FWD - [0:0]
-A FORWARD -j FLANNEL-FWD
-A FLANNEL-FWD -s {network} -j ACCEPT
-A FLANNEL-FWD -d {network} -j ACCEPT
COMMIT
RULES"
    )
}

/// What flannel's plugin delegates to `bridge`, then portmap.
fn conflist(subnets: &[IpNetwork], mtu: usize) -> Value {
    let range = |subnet| json!([{ "subnet": subnet }]);
    let route = |subnet: &IpNetwork| json!({ "dst": Family::of(subnet.ip()).pod_network() });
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
                    "ranges": Vec::from_iter(subnets.iter().map(range)),
                    "routes": Vec::from_iter(subnets.iter().map(route)),
                },
            },
            { "type": "portmap", "capabilities": { "portMappings": true } },
        ],
    })
}
