//! Stands in for flanneld with its host-gw and wireguard backends. It gives the kernel what flanneld
//! would, and reads and writes the same annotations.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use ipnetwork::IpNetwork;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::flannel::announcement_keys;
use crate::{Family, Flannel, NIC, Node};

const KEY_FILE: &str = "/run/flannel/wgkey";
const BACKEND_TYPE: &str = "flannel.alpha.coreos.com/backend-type";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    HostGw,
    /// With `ListenPort`, and a file that holds `PSK`.
    WireGuard(u16, &'static str),
}

impl Backend {
    pub const WIREGUARD: Self = Self::WireGuard(51_820, "/dev/null");

    fn name(self) -> &'static str {
        match self {
            Self::HostGw => "host-gw",
            Self::WireGuard(..) => "wireguard",
        }
    }
}

pub struct Flanneld {
    node: Node,
    backend: Backend,
}

impl Flanneld {
    /// Sets the node up with no peers. [`Node::add_pod`] then makes bridged pods.
    pub fn install(node: &Node, backend: Backend) -> Self {
        let node = node.clone();
        let flanneld = Self { node, backend };
        Flannel::install_bridge(&flanneld.node, flanneld.mtu());
        flanneld.start();
        flanneld
    }

    /// Sets up every node, each with all the others as peers.
    pub fn install_mesh<const N: usize>(nodes: [&Node; N], backend: Backend) -> [Self; N] {
        let installed = nodes.map(|node| Self::install(node, backend));
        for (index, object) in installed.iter().map(Self::node_json).enumerate() {
            for other in installed[..index].iter().chain(&installed[index + 1..]) {
                other
                    .follow(&object)
                    .expect("flannel reads its own annotations");
            }
        }
        installed
    }

    fn mtu(&self) -> usize {
        self.node.mtu(NIC)
            - if self.backend == Backend::HostGw {
                0
            } else {
                80
            }
    }

    /// Makes its WireGuard devices anew, with the key that it saved.
    pub fn start(&self) {
        let Backend::WireGuard(port, _) = self.backend else {
            return;
        };
        let mtu = self.mtu();
        for subnet in &self.node.spec.pod_cidrs {
            let family = Family::of(subnet.ip());
            let (device, network) = (family.wireguard_device(), family.pod_network());
            self.node.sh(&format!(
                "umask 077; mkdir -p /run/flannel
                 [ -e {KEY_FILE} ] || printf %s $(wg genkey) > {KEY_FILE}
                 [ ! -e /sys/class/net/{device} ] || ip link delete {device}
                 ip link add {device} mtu {mtu} type wireguard
                 wg set {device} private-key {KEY_FILE} listen-port {}
                 ip address add {} dev {device}
                 ip link set {device} up
                 ip route replace {network} dev {device}",
                port + family.pick(0, 1),
                subnet.network(),
            ));
        }
    }

    /// It deletes its WireGuard devices as it exits.
    pub fn stop(&self) {
        for family in (self.node.spec.pod_families()).filter(|_| self.backend != Backend::HostGw) {
            self.node
                .sh(&format!("ip link delete {}", family.wireguard_device()));
        }
    }

    pub fn node_json(&self) -> Value {
        let mut object = self.node.spec.to_json();
        let annotations = &mut object["metadata"]["annotations"];
        annotations["flannel.alpha.coreos.com/kube-subnet-manager"] = json!("true");
        annotations[BACKEND_TYPE] = json!(self.backend.name());
        for family in self.node.spec.pod_families() {
            let data = match self.backend {
                Backend::HostGw => Value::Null,
                Backend::WireGuard(port, _) => {
                    let key = self.node.sh(&format!("wg pubkey < {KEY_FILE}"));
                    json!({ "PublicKey": key.trim(), "Port": port + family.pick(0, 1) })
                }
            };
            let [address_key, data_key] = announcement_keys(family);
            annotations[address_key] = json!(self.node.using(family).address);
            annotations[data_key] = json!(data.to_string());
        }
        object
    }

    /// Takes another Node as a peer, or says why flanneld would not.
    pub fn follow(&self, peer: &Value) -> Result<()> {
        let annotation = |key: &str| {
            let value = peer["metadata"]["annotations"][key].as_str();
            value.with_context(|| format!("no {key} in {peer}"))
        };
        ensure!(annotation(BACKEND_TYPE)? == self.backend.name(), "{peer}");
        for subnet in Vec::<IpNetwork>::deserialize(&peer["spec"]["podCIDRs"])? {
            let family = Family::of(subnet.ip());
            let [address_key, data_key] = announcement_keys(family);
            let address: IpAddr = annotation(&address_key)?.parse()?;
            self.node.try_sh(&match self.backend {
                Backend::HostGw => format!("ip route replace {subnet} via {address} dev {NIC}"),
                Backend::WireGuard(_, preshared) => {
                    let data: Value = annotation(&data_key)?.parse()?;
                    format!(
                        "wg set {} peer {} preshared-key {preshared} endpoint {} allowed-ips {subnet}",
                        family.wireguard_device(),
                        data["PublicKey"],
                        SocketAddr::new(address, u16::deserialize(&data["Port"])?),
                    )
                }
            })?;
        }
        Ok(())
    }
}
