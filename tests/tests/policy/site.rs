//! Nodes on a real API server, which one test has at a time.

use std::ops::Deref;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use overlay_tests::checks::policy::{
    Listeners, Probe, assert_verdicts, install_cluster_policy_crd, namespace, network_policy,
    pod_object, wait_for_verdicts,
};
use overlay_tests::checks::{Layout, PATIENCE, wait_for_peer};
use overlay_tests::{
    Agent, Api, Build, ControlPlane, Datapath, Fabric, Host, Node, NodeSpec, Pod, PodSpec,
    wait_until,
};
use serde_json::{Value, json};

pub const NAMESPACES: [&str; 3] = ["shop", "bank", "mail"];
/// Every pod listens on these.
pub const PORTS: [u16; 3] = [80, 81, 4500];

pub struct Lab {
    pub api: Api,
    pub plane: ControlPlane,
    pub fabric: Fabric,
}

/// Never dropped: its daemons and namespaces end with the process.
static LAB: LazyLock<Mutex<Lab>> = LazyLock::new(|| {
    let fabric = Fabric::new();
    let plane = ControlPlane::start_dual_stack(&fabric);
    install_cluster_policy_crd(&plane);
    let api = Api::open(&fabric, &plane);
    plane.install_agent_kubeconfig(&fabric);
    Mutex::new(Lab { api, plane, fabric })
});

pub struct Site {
    pub listeners: Listeners,
    pub agents: Vec<Agent>,
    pub nodes: Vec<Node>,
    lab: MutexGuard<'static, Lab>,
}

impl Deref for Site {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

/// A pod with its object.
pub struct Member {
    pub pod: Pod,
    pub object: Value,
}

impl Deref for Member {
    type Target = Pod;

    fn deref(&self) -> &Pod {
        &self.pod
    }
}

impl Site {
    /// A new cluster with alder, birch and cedar, as far as there are datapaths.
    pub fn start(layout: Layout, datapaths: &[Datapath]) -> Self {
        let mut site = Self::without_agents(layout, datapaths.len());
        site.start_agents(Build::Current, layout, datapaths);
        site
    }

    pub fn without_agents(layout: Layout, nodes: usize) -> Self {
        let lab = LAB.lock().unwrap_or_else(PoisonError::into_inner);
        let in_namespaces = NAMESPACES.into_iter().flat_map(|name| {
            [
                format!("/api/v1/namespaces/{name}/pods"),
                format!("/apis/networking.k8s.io/v1/namespaces/{name}/networkpolicies"),
            ]
        });
        let others = [
            "/api/v1/nodes",
            "/api/v1/namespaces/overlay-system/configmaps",
            "/apis/policy.networking.k8s.io/v1alpha2/clusternetworkpolicies",
        ];
        for path in in_namespaces.chain(others.map(String::from)) {
            lab.api
                .request(
                    &format!("DELETE {path}"),
                    "json",
                    r#"{"gracePeriodSeconds":0}"#,
                )
                .unwrap();
        }
        for object in NAMESPACES
            .into_iter()
            .flat_map(|name| namespace(name, json!({})))
        {
            lab.api.apply(&object);
        }
        lab.fabric.unplug_all();
        let boot = |spec: &NodeSpec| {
            lab.api.create_node(&spec.to_json()).unwrap();
            lab.fabric.add_node(spec)
        };
        Self {
            listeners: Listeners::default(),
            agents: Vec::new(),
            nodes: NodeSpec::standard([layout.stack; 3])[..nodes]
                .iter()
                .map(boot)
                .collect(),
            lab,
        }
    }

    pub fn start_agents(&mut self, build: Build, layout: Layout, datapaths: &[Datapath]) {
        let spawn = |(node, datapath): (&Node, &Datapath)| {
            let usual = [
                "--kubeconfig",
                self.plane.install_agent_kubeconfig(node),
                "--datapath",
                &datapath.to_string(),
            ];
            Agent::spawn_as(build, node, &[&usual, layout.flags()].concat())
        };
        self.agents = self.nodes.iter().zip(datapaths).map(spawn).collect();
        self.agents.iter_mut().for_each(Agent::wait_ready);
        for node in &self.nodes {
            for peer in self.nodes.iter().filter(|peer| peer.name() != node.name()) {
                wait_for_peer(node, peer.name(), "state", "routed");
            }
        }
    }

    /// `name` is `NAMESPACE/NAME`, and NAME is its label `app`.
    pub fn add_pod(&mut self, node: usize, name: &str) -> Member {
        self.add_pod_with(node, name, |spec| spec)
    }

    /// In the order of a scheduler and a kubelet.
    pub fn add_pod_with(
        &mut self,
        node: usize,
        name: &str,
        adjust: impl FnOnce(PodSpec) -> PodSpec,
    ) -> Member {
        let (node, spec) = (&self.nodes[node], adjust(spec_of(name)));
        let object =
            |addresses: &[_]| pod_object(name, node.name(), json!({ "app": spec.name }), addresses);
        self.api.apply(&object(&[]));
        let pod = node.try_add_pod(spec.clone()).unwrap();
        let object = object(&pod.addresses());
        self.api.apply(&object);
        for address in pod.addresses() {
            self.listeners.add(&pod.with_address(address), &PORTS);
        }
        Member { pod, object }
    }

    pub fn policy(&self, name: &str, spec: Value) -> Value {
        let policy = network_policy(name, spec);
        self.api.apply(&policy);
        policy
    }

    pub fn deny_all(&self, namespace: &str) -> Value {
        self.policy(
            &format!("{namespace}/deny-all"),
            json!({ "policyTypes": ["Ingress", "Egress"] }),
        )
    }

    /// Each case is a sender, a receiver, a port, and whether that is allowed.
    #[track_caller]
    pub fn wait_for(&self, what: &str, cases: &[(&Host, &Host, u16, bool)]) {
        wait_for_verdicts(&self.listeners, &probes(cases), what);
    }

    #[track_caller]
    pub fn assert(&self, what: &str, cases: &[(&Host, &Host, u16, bool)]) {
        assert_verdicts(&self.listeners, &probes(cases), what);
    }
}

fn probes(cases: &[(&Host, &Host, u16, bool)]) -> Vec<Probe> {
    let both = |&(from, to, port, is_allowed): &(&Host, &Host, _, _)| {
        Probe::both(from, to.at(port), is_allowed)
    };
    cases.iter().flat_map(both).collect()
}

pub fn spec_of(name: &str) -> PodSpec {
    let (namespace, name) = name.split_once('/').unwrap();
    PodSpec {
        kubernetes_namespace: namespace.into(),
        ..PodSpec::new(name)
    }
}

/// Those that eBPF dropped for policy, and those that nftables did.
pub fn denied_packets(node: &Node) -> [u64; 2] {
    let counters = node.json("nft --json list counters");
    let mut all = counters["nftables"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| &it["counter"]);
    let by_rules = all.find(|counter| counter["name"] == "policy_denied");
    [
        node.status().packets("policy_denied"),
        by_rules.map_or(0, |it| it["packets"].as_u64().unwrap()),
    ]
}

/// Until the map of pods lets them all onto the fast path.
#[track_caller]
pub fn wait_until_fast(node: &Node) {
    wait_until("the fast path", PATIENCE, || {
        let rows = node.sh("for map in /sys/fs/bpf/overlay/tables-v1/pods_v?; do bpftool map dump pinned $map; done || true");
        rows.contains("\"kernel_path\": 0") && !rows.contains("\"kernel_path\": 1")
    });
}

pub fn has_policy_rules(node: &Node) -> bool {
    node.sh("nft list chains").contains("policy_")
}
