//! Nodes whose agents announce themselves to each other.

use overlay_tests::checks::live::{exchange, status_json};
use overlay_tests::checks::wait_for_peer;
use overlay_tests::{
    Agent, Connection, Datapath, EchoServer, Fabric, Family, Host, Member, MockApi, Node, NodeSpec,
    Protocol, Stack, wait_for,
};
use serde_json::Value;

use crate::site::PATIENCE;

pub struct Lab {
    pub api: MockApi,
    pub fabric: Fabric,
}

impl Lab {
    pub fn new() -> Self {
        let fabric = Fabric::new();
        Self {
            api: MockApi::start_live(&fabric, []),
            fabric,
        }
    }

    pub fn register(&self, spec: &NodeSpec) -> Node {
        self.api.create_node(spec.to_json());
        self.fabric.add_node(spec)
    }

    pub fn spawn(&self, node: &Node, datapath: Datapath, mode: &str, flags: &[&str]) -> Agent {
        let networks = Vec::from_iter(node.spec.pod_families().map(Family::pod_network));
        let usual = [
            ["--kubeconfig", self.api.install_kubeconfig(node)],
            ["--pod-network", &networks.join(",")],
            ["--datapath", &datapath.to_string()],
            ["--encryption", mode],
        ];
        // Unless a flag says otherwise, the verifier is spared the code for policy.
        let has_policy = flags
            .iter()
            .any(|flag| flag.starts_with("--network-policy"));
        let policy = Vec::from_iter((!has_policy).then_some("--network-policy=off"));
        Agent::spawn(node, &[usual.as_flattened(), &policy, flags].concat())
    }

    pub fn start(&self, node: &Node, datapath: Datapath, mode: &str, flags: &[&str]) -> Agent {
        let mut agent = self.spawn(node, datapath, mode, flags);
        agent.wait_ready();
        agent
    }

    /// alder and birch, each with a pod that is named after it.
    pub fn pair(
        &self,
        stack: Stack,
        datapaths: [Datapath; 2],
        mode: &str,
        flags: &[&str],
    ) -> [Member; 2] {
        let nodes = NodeSpec::standard([stack; 2]).map(|spec| self.register(&spec));
        [0, 1].map(|at| {
            let node = nodes[at].clone();
            let agent = self.start(&node, datapaths[at], mode, flags);
            Member {
                pod: node.add_pod(&format!("on-{}", node.name())),
                agent,
                node,
            }
        })
    }

    pub fn annotation(&self, node: &Node, key: &str) -> Value {
        self.api.node(node.name())["metadata"]["annotations"][key].take()
    }
}

/// Waits until each lists the other with that transport.
#[track_caller]
pub fn wait_for_transport(one: &Node, other: &Node, transport: &str) {
    wait_for_peer(one, other.name(), "transport", transport);
    wait_for_peer(other, one.name(), "transport", transport);
}

#[track_caller]
pub fn wait_for_echo(from: &Host, to: &Host) {
    let what = format!("{} to reach {}", from.name(), to.address);
    wait_for(&what, PATIENCE, || exchange(from, to, 64));
}

/// In each family.
#[track_caller]
pub fn wait_for_contact(from: &Member, to: &Member) {
    for family in from.node.spec.pod_families() {
        wait_for_echo(&from.pod.using(family), &to.pod.using(family));
    }
}

#[track_caller]
pub fn connect(from: &Host, to: &Host) -> Connection {
    let server = EchoServer::start(to, 0);
    let connection = Connection::open(Protocol::Tcp, from, server.address).unwrap();
    connection.echo(10_000).unwrap();
    connection
}

pub fn public_key(node: &Node) -> String {
    serde_json::from_value(status_json(node)["wireguard"]["public_key"].take()).unwrap()
}
