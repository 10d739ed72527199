//! Pods: a namespace each, networked by the node's CNI chain.

use std::fs;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};

use ipnetwork::IpNetwork;
use nix::mount::{MntFlags, MsFlags, umount2};
use serde_json::{Map, Value, json};

use crate::cni::Chain;
use crate::namespace::change_mount;
use crate::{CniError, Family, Host, Namespace, Node, Protocol, Runtime, Verb};

/// What the runtime is asked for.
#[derive(Clone, Debug)]
pub struct PodSpec {
    pub name: String,
    pub kubernetes_namespace: String,
    /// Empty if the runtime passes none.
    pub uid: String,
    /// Given as `runtimeConfig` to the plugins that declare them.
    pub capabilities: Map<String, Value>,
    pub runtime: Runtime,
}

impl PodSpec {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            kubernetes_namespace: "default".to_owned(),
            uid: String::new(),
            capabilities: Map::new(),
            runtime: Runtime::Containerd,
        }
    }

    pub fn host_port(mut self, protocol: Protocol, host_port: u16, pod_port: u16) -> Self {
        let mappings = self.capabilities.entry("portMappings").or_insert(json!([]));
        mappings.as_array_mut().expect("a list").push(json!({
            "protocol": protocol.name().to_lowercase(),
            "hostPort": host_port,
            "containerPort": pod_port,
        }));
        self
    }

    /// Limits both directions, with a tenth of a second's burst.
    pub fn bandwidth(mut self, bits_per_second: u64) -> Self {
        let (rate, burst) = (bits_per_second, bits_per_second / 10);
        let limits = json!({
            "ingressRate": rate, "ingressBurst": burst, "egressRate": rate, "egressBurst": burst,
        });
        self.capabilities.insert("bandwidth".to_owned(), limits);
        self
    }
}

/// A pod's namespace before any plugin has run. Dropping it removes the namespace without a DEL.
pub struct Sandbox {
    pub node: Node,
    pub spec: PodSpec,
    pub namespace: Namespace,
    pub container_id: String,
    /// Names the namespace on the node.
    pub netns_path: String,
}

impl Sandbox {
    pub fn new(node: &Node, spec: PodSpec) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        // Real ids are 64 random hex digits, so plugins may rely on any part of them differing.
        let container_id = format!("{:016x}", serial.wrapping_mul(0x9e37_79b9_7f4a_7c15)).repeat(4);
        let namespace = Namespace::new(&spec.name);
        let netns_path = format!("/run/netns/cni-{serial}");
        node.run(|| {
            fs::create_dir_all("/run/netns")?;
            fs::write(&netns_path, "")?;
            change_mount(namespace.net_path().to_str(), &netns_path, MsFlags::MS_BIND)
        })
        .unwrap_or_else(|error| panic!("cannot make the sandbox {}: {error:#}", spec.name));
        Self {
            node: node.clone(),
            spec,
            namespace,
            container_id,
            netns_path,
        }
    }

    /// Runs ADD through the chain. If that fails it runs DEL, as a runtime must.
    pub fn add(self) -> Result<Pod, CniError> {
        let chain = Chain::load(&self.node, self.spec.runtime);
        let is_cri_o = self.spec.runtime == Runtime::CriO;
        if is_cri_o {
            chain.validate(&self.node);
        }
        let mut added = chain.run(&self, Verb::Add, Value::Null);
        if is_cri_o {
            added = added.and_then(|result| chain.run(&self, Verb::Check, result));
        }
        let result = added.inspect_err(|_| {
            let _ = chain.run(&self, Verb::Del, Value::Null);
        })?;
        let address = addresses_in(&result).next();
        let host = Host {
            namespace: self.namespace.clone(),
            address: address.unwrap_or_else(|| panic!("no address in {result}")),
        };
        Ok(Pod {
            sandbox: self,
            result,
            host,
            cached: is_cri_o.then_some(chain),
        })
    }
}

fn addresses_in(result: &Value) -> impl Iterator<Item = IpAddr> {
    let entries = result["ips"].as_array().into_iter().flatten();
    let ranges = entries.filter_map(|entry| entry["address"].as_str()?.parse::<IpNetwork>().ok());
    ranges.map(|range| range.ip())
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let path = self.netns_path.as_str();
        // A test may have removed the path already, to play a namespace that vanished.
        self.node.run(|| {
            let _ = umount2(path, MntFlags::MNT_DETACH);
            let _ = fs::remove_file(path);
        });
    }
}

/// A sandbox that ADD has networked. Dropping it plays a crash: no DEL is sent.
pub struct Pod {
    pub sandbox: Sandbox,
    /// What the last plugin answered to ADD.
    pub result: Value,
    host: Host,
    cached: Option<Chain>,
}

impl Pod {
    /// In the order of ADD's result. As a [`Host`], the pod goes by the first.
    pub fn addresses(&self) -> Vec<IpAddr> {
        addresses_in(&self.result).collect()
    }

    /// The same pod, by its address of that family.
    #[track_caller]
    pub fn using(&self, family: Family) -> Host {
        let address = addresses_in(&self.result).find(|&address| family.has(address));
        self.with_address(address.expect("the pod has an address of that family"))
    }

    /// Makes the pod itself go by its address of that family from now on.
    pub fn switch_to(&mut self, family: Family) {
        self.host = self.using(family);
    }

    /// Runs CHECK through the chain, unless the list rules that out.
    pub fn check(&self) -> Result<(), CniError> {
        self.call_chain(Verb::Check)
    }

    /// Runs DEL through the chain. The namespace stays until the pod is dropped.
    pub fn delete(&self) -> Result<(), CniError> {
        self.call_chain(Verb::Del)
    }

    fn call_chain(&self, verb: Verb) -> Result<(), CniError> {
        let Sandbox { node, spec, .. } = &self.sandbox;
        let chain = (self.cached.clone()).unwrap_or_else(|| Chain::load(node, spec.runtime));
        chain
            .run(&self.sandbox, verb, self.result.clone())
            .map(drop)
    }

    /// The name of the veth's end on the node.
    pub fn host_device(&self) -> String {
        let index = &self.json("ip -j link show dev eth0")[0]["link_index"];
        let links = self.sandbox.node.json("ip -j link");
        (links.as_array().into_iter().flatten())
            .find(|link| link["ifindex"] == *index)
            .and_then(|link| link["ifname"].as_str())
            .expect("eth0's peer is on the node")
            .to_owned()
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Node {
    pub fn add_pod(&self, name: &str) -> Pod {
        self.try_add_pod(PodSpec::new(name))
            .unwrap_or_else(|error| panic!("cannot add {name} on {}: {error}", self.name()))
    }

    pub fn try_add_pod(&self, spec: PodSpec) -> Result<Pod, CniError> {
        Sandbox::new(self, spec).add()
    }
}
