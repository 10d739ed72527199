//! A machine with the file systems of a Kubernetes node, so that default paths need no flags.

use std::fs;
use std::net::IpAddr;
use std::ops::Deref;
use std::os::unix::fs::symlink;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use serde_json::{Value, json};

use crate::cni::PLUGIN_DIR;
use crate::fabric::{add_address, same_digits, twin};
use crate::namespace::mount_new;
use crate::{Family, Host, Namespace, Offloads, Stack, tools};

/// Every machine's NIC.
pub const NIC: &str = "enp4s0f0";
/// The kernel's tunnel device, under flannel and overlay alike.
pub const VXLAN_DEVICE: &str = "flannel.1";
/// Holds every node's IPv4 pod range.
pub const POD_NETWORK: &str = "10.71.0.0/16";
/// Where [`Node::write_nodes_file`] writes.
pub const NODES_FILE: &str = "/etc/overlay/nodes.json";

/// What the cluster knows of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeSpec {
    pub name: String,
    pub address: IpAddr,
    /// A dual-stack node's InternalIP of the other family.
    pub second_address: Option<IpAddr>,
    pub pod_cidrs: Vec<IpNetwork>,
}

impl NodeSpec {
    pub fn new(name: &str, address: &str, pod_cidr: &str) -> Self {
        Self {
            name: name.to_owned(),
            address: address.parse().expect("a node address"),
            second_address: None,
            pod_cidrs: vec![pod_cidr.parse().expect("a pod range")],
        }
    }

    pub fn alder() -> Self {
        Self::new("alder", "192.0.2.11", "10.71.1.0/24")
    }

    pub fn birch() -> Self {
        Self::new("birch", "192.0.2.12", "10.71.2.0/24")
    }

    /// The node behind the router.
    pub fn cedar() -> Self {
        Self::new("cedar", "198.51.100.13", "10.71.3.0/24")
    }

    /// alder, birch and cedar, or the first of them, each in its own families.
    pub fn standard<const NODES: usize>(stacks: [Stack; NODES]) -> [Self; NODES] {
        const { assert!(NODES <= 3, "there are three standard nodes") };
        let nodes = [Self::alder, Self::birch, Self::cedar];
        std::array::from_fn(|index| nodes[index]().with_stack(stacks[index]))
    }

    /// An IPv4 node in other families. With IPv6, 192.0.2.11 is 2001:db8:71::11 and 10.71.1.0/24 is
    /// fd71:0:0:1::/64.
    pub fn with_stack(self, stack: Stack) -> Self {
        let ipv4_range = self.pod_cidrs[0];
        let IpAddr::V4(start) = ipv4_range.ip() else {
            panic!("{ipv4_range} is not IPv4");
        };
        let ipv6_range = format!("fd71:0:0:{:x}::/64", same_digits(start.octets()[2]));
        let ipv6_range = ipv6_range.parse().expect("a pod range");
        let address = |&family: &Family| twin(self.address, family);
        let range = |family: &Family| family.pick(ipv4_range, ipv6_range);
        Self {
            address: address(&stack.underlay[0]),
            second_address: stack.underlay.get(1).map(address),
            pod_cidrs: stack.pods.iter().map(range).collect(),
            name: self.name,
        }
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        [self.address]
            .into_iter()
            .chain(self.second_address)
            .collect()
    }

    pub fn address_in(&self, family: Family) -> Option<IpAddr> {
        (self.addresses().into_iter()).find(|&address| family.has(address))
    }

    pub fn pod_cidr_in(&self, family: Family) -> Option<IpNetwork> {
        (self.pod_cidrs.iter().copied()).find(|range| family.has(range.ip()))
    }

    pub fn pod_families(&self) -> impl Iterator<Item = Family> {
        self.pod_cidrs.iter().map(|range| Family::of(range.ip()))
    }

    /// The Node object, as a kubelet and the range allocator would leave it.
    pub fn to_json(&self) -> Value {
        let internal = |address| json!({ "type": "InternalIP", "address": address });
        let addresses: Vec<_> = self.addresses().into_iter().map(internal).collect();
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": { "name": self.name },
            "spec": { "podCIDR": self.pod_cidrs.first(), "podCIDRs": self.pod_cidrs },
            "status": { "addresses": addresses },
        })
    }
}

/// Has its own `/etc`, `/opt`, `/var/lib`, `/run` and bpffs, and the portmap and bandwidth plugins.
#[derive(Clone)]
pub struct Node {
    pub spec: NodeSpec,
    host: Host,
    fabric: Option<Namespace>,
}

impl Node {
    pub(crate) fn boot(spec: &NodeSpec, fabric: Option<Namespace>) -> Self {
        let namespace = Namespace::new(&spec.name);
        namespace
            .run(mount_file_systems)
            .unwrap_or_else(|error| panic!("cannot boot {}: {error:#}", spec.name));
        // kubeadm refuses a node without it.
        namespace.set_net_sysctl("ipv4/ip_forward", "1");
        let address = spec.address;
        let node = Self {
            spec: spec.clone(),
            host: Host { namespace, address },
            fabric,
        };
        node.install_cni_plugin("portmap");
        node.install_cni_plugin("bandwidth");
        node
    }

    /// Two nodes of one link joined by a single veth, so that no switch adds to what is measured.
    pub fn back_to_back(specs: [&NodeSpec; 2]) -> [Self; 2] {
        let nodes = specs.map(|spec| Self::boot(spec, None));
        nodes[0].connect(NIC, &nodes[1], NIC);
        for node in &nodes {
            for address in node.spec.addresses() {
                node.sh(&add_address(NIC, address));
            }
        }
        nodes
    }

    /// The same node, by its address of that family.
    #[track_caller]
    pub fn using(&self, family: Family) -> Self {
        let address = self.spec.address_in(family);
        let host = self.with_address(address.expect("the node has an address of that family"));
        Self {
            host,
            ..self.clone()
        }
    }

    /// Links one of the reference plugins into `/opt/cni/bin`.
    pub fn install_cni_plugin(&self, name: &str) {
        let plugin = tools::find_cni_plugin(name)
            .unwrap_or_else(|| panic!("no CNI plugin {name}; `cargo xtask setup` installs it"));
        self.run(|| symlink(plugin, format!("{PLUGIN_DIR}/{name}")))
            .unwrap_or_else(|error| panic!("cannot link the CNI plugin {name}: {error}"));
    }

    /// Sets the NIC, and the fabric's port that faces it.
    pub fn set_offloads(&self, offloads: Offloads) {
        self.set_device_offloads(NIC, offloads);
        if let Some(fabric) = &self.fabric {
            fabric.set_device_offloads(self.name(), offloads);
        }
    }

    /// For a test that counts packets while XDP is detached. A veth then frees its receive queue with
    /// the frames in it, unless GRO needs that queue too.
    pub fn keep_receive_queue(&self) {
        self.sh(&format!("ethtool -K {NIC} gro on"));
    }

    /// Replaces [`NODES_FILE`] with a list of these Node objects.
    pub fn write_nodes_file(&self, nodes: impl IntoIterator<Item = Value>) {
        let items: Vec<_> = nodes.into_iter().collect();
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": items });
        self.write(NODES_FILE, &format!("{list:#}\n"));
    }
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

fn mount_file_systems() -> Result<()> {
    for directory in ["/etc", "/opt"] {
        let [upper, work] = ["upper", "work"].map(|layer| format!("/run/lab{directory}/{layer}"));
        for layer in [&upper, &work] {
            fs::create_dir_all(layer).with_context(|| format!("cannot make {layer}"))?;
        }
        let layers = format!("lowerdir={directory},upperdir={upper},workdir={work}");
        mount_new("overlay", directory, &layers)?;
    }
    // The last two hide any CNI that the machine itself has.
    for directory in ["/var/lib", "/etc/cni", PLUGIN_DIR] {
        mount_new("tmpfs", directory, "mode=755")?;
    }
    mount_new("bpf", "/sys/fs/bpf", "")
}
