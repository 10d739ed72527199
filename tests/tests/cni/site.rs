//! A node to call the plugin on, and all that pods can leave behind there.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use aya::Pod;
use aya::maps::{HashMap, Map, MapData};
use ipnetwork::IpNetwork;
use overlay_common::abi::TABLES_VERSION;
use overlay_common::address::{Address, Ipv4, Ipv6};
use overlay_common::tables;
pub use overlay_tests::checks::PATIENCE;
use overlay_tests::{
    Agent, CniError, Datapath, Fabric, Family, Host, NIC, Node, NodeSpec, PluginCall, PodSpec,
    Sandbox, Verb, wait_until,
};
use serde_json::{Value, json};

pub const LINK_PINS: &str = "/sys/fs/bpf/overlay/links";
pub const GATEWAY: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 71, 1, 1));
/// The pods that [`Site::small`] has room for.
pub const SMALL_CAPACITY: usize = 13;
const LEASES: &str = "/var/lib/overlay/leases";

/// The specification's error codes, and from 100 the plugin's own.
pub mod code {
    pub const INCOMPATIBLE_VERSION: u32 = 1;
    pub const UNKNOWN_CONTAINER: u32 = 3;
    pub const INVALID_ENVIRONMENT: u32 = 4;
    pub const IO_FAILURE: u32 = 5;
    pub const UNDECODABLE: u32 = 6;
    pub const INVALID_CONFIG: u32 = 7;
    pub const TRY_AGAIN_LATER: u32 = 11;
    pub const NOT_AVAILABLE: u32 = 50;
    pub const LIMITED_CONNECTIVITY: u32 = 51;
    pub const SUBNET_FULL: u32 = 100;
    pub const INTERFACE_EXISTS: u32 = 101;
    pub const CHECK_FAILED: u32 = 102;
}

pub fn tables_pin(name: &str) -> String {
    format!("/sys/fs/bpf/overlay/tables-v{TABLES_VERSION}/{name}")
}

pub fn lease_path(address: IpAddr) -> String {
    format!("{LEASES}/{address}")
}

pub struct Site {
    pub agent: Agent,
    pub node: Node,
    config: Value,
    _fabric: Fabric,
}

/// A pod that overlay's plugin has networked, without the rest of the chain.
pub struct Added {
    pub sandbox: Sandbox,
    pub result: Value,
    pub address: IpAddr,
}

fn addresses_in(result: &Value) -> Vec<IpAddr> {
    let address = |ip: &Value| serde_json::from_value::<IpNetwork>(ip["address"].clone());
    let ips = result["ips"].as_array().into_iter().flatten();
    ips.map(|ip| address(ip).expect("a CIDR").ip()).collect()
}

impl Added {
    pub fn addresses(&self) -> Vec<IpAddr> {
        addresses_in(&self.result)
    }

    pub fn using(&self, family: Family) -> Host {
        let address = self.addresses().into_iter().find(|&ip| family.has(ip));
        Host {
            namespace: self.sandbox.namespace.clone(),
            address: address.expect("an address of that family"),
        }
    }

    pub fn host_device(&self) -> &str {
        let name = self.result["interfaces"][0]["name"].as_str();
        name.expect("the host's end comes first")
    }
}

impl Site {
    pub fn with_running_agent() -> Self {
        Self::start(NodeSpec::alder())
    }

    /// The agent has set the node up and gone, so it can hide no fault of the plugin.
    pub fn new() -> Self {
        Self::on(NodeSpec::alder())
    }

    /// As [`Self::new`], with a /28.
    pub fn small() -> Self {
        Self::on(NodeSpec::new("alder", "192.0.2.11", "10.71.1.0/28"))
    }

    /// As [`Self::new`], on any node.
    pub fn on(spec: NodeSpec) -> Self {
        let mut site = Self::start(spec);
        site.agent.kill();
        site
    }

    fn start(spec: NodeSpec) -> Self {
        let fabric = Fabric::new();
        let node = fabric.add_node(&spec);
        let agent = Agent::start_on_nodes_file(&node, &[spec], Datapath::Tc);
        let mut config = node.cni_configs().remove(0);
        config["cniVersion"] = json!("1.1.0");
        Self {
            agent,
            node,
            config,
            _fabric: fabric,
        }
    }

    pub fn call(&self, verb: Verb) -> PluginCall {
        PluginCall::new(&self.node, verb, self.config.clone())
    }

    pub fn sandbox(&self) -> Sandbox {
        Sandbox::new(&self.node, PodSpec::new("pod"))
    }

    pub fn try_add(&self, sandbox: Sandbox) -> Result<Added, CniError> {
        let result = self.call(Verb::Add).on(&sandbox).run()?;
        let address = *addresses_in(&result).first().expect("ADD gives an address");
        Ok(Added {
            sandbox,
            result,
            address,
        })
    }

    pub fn add(&self) -> Added {
        self.try_add(self.sandbox()).expect("ADD")
    }

    pub fn delete(&self, sandbox: &Sandbox) {
        let answer = self.call(Verb::Del).on(sandbox).run().expect("DEL");
        assert_eq!(answer, Value::Null, "DEL prints nothing");
    }

    pub fn check(&self, pod: &Added) -> Result<Value, CniError> {
        let mut call = self.call(Verb::Check).on(&pod.sandbox);
        call.config["prevResult"] = pod.result.clone();
        call.run()
    }

    /// The kernel takes a namespace apart some time after its last user has gone.
    pub fn wait_for_veths(&self, count: usize) {
        wait_until("vanished pods' veths to go", PATIENCE, || {
            veths(&self.node).len() == count
        });
    }

    pub fn traces(&self) -> Traces {
        Traces::on(&self.node)
    }
}

/// Everything on a node that a pod adds to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Traces {
    pub leases: BTreeSet<IpAddr>,
    pub veths: Vec<String>,
    pub routes: String,
    pub map_entries: BTreeSet<IpAddr>,
    pub pins: Vec<String>,
}

impl Traces {
    pub fn on(node: &Node) -> Self {
        let leases = node.list(LEASES).unwrap_or_default();
        let (v4, v6) = (
            mapped::<Ipv4>(node, "pods_v4"),
            mapped::<Ipv6>(node, "pods_v6"),
        );
        Self {
            leases: leases.iter().filter_map(|name| name.parse().ok()).collect(),
            veths: veths(node),
            routes: node.sh("ip -4 route show table all; ip -6 route show root fd71::/48"),
            map_entries: &v4 | &v6,
            pins: node.list(LINK_PINS).expect("the pinned links"),
        }
    }
}

fn mapped<A: Address + Pod>(node: &Node, map: &str) -> BTreeSet<IpAddr> {
    let pods = node.run(|| MapData::from_pin(tables_pin(map)).and_then(Map::from_map_data));
    let pods: HashMap<_, A, tables::Pod> = pods.and_then(HashMap::try_from).expect(map);
    pods.keys().map(|key| key.expect("a key").into()).collect()
}

fn veths(node: &Node) -> Vec<String> {
    let links = node.json("ip -j link show type veth");
    let names = (links.as_array().into_iter().flatten()).filter_map(|link| link["ifname"].as_str());
    names
        .filter(|&name| name != NIC)
        .map(str::to_owned)
        .collect()
}

/// The call failed with `code`, and its message or details name `subject`.
#[track_caller]
pub fn assert_fails<T>(answer: Result<T, CniError>, code: u32, subject: &str) {
    let Err(error) = answer else {
        panic!("succeeded, and should have failed over {subject:?}");
    };
    assert_eq!(error.code, code, "{error}, over {subject:?}");
    assert!(
        error.to_string().contains(subject),
        "no {subject:?} in: {error}"
    );
}
