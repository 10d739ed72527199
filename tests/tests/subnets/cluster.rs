//! Two control planes with overlay's and Calico's CRDs, each lent to one test at a time.

use std::sync::{LazyLock, Mutex, MutexGuard, TryLockError};
use std::thread;
use std::time::Duration;

use anyhow::Context;
use ipnetwork::IpNetwork;
use overlay_tests::{Agent, ControlPlane, Daemon, Fabric, Node, NodeSpec, wait_for};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::node_list::list;
use crate::observe::PATIENCE;

pub const CLAIMS: &str = "/apis/overlay.internal/v1/subnetclaims";
const CALICO_KINDS: [(&str, &str); 4] = [
    ("ClusterInformation", "clusterinformations"),
    ("IPAMBlock", "ipamblocks"),
    ("BlockAffinity", "blockaffinities"),
    ("IPPool", "ippools"),
];

pub struct Cluster {
    pub plane: ControlPlane,
    pub fabric: Fabric,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Claim {
    pub node: String,
    pub subnet: IpNetwork,
    #[serde(default)]
    pub confirmed: bool,
}

/// Never dropped: their daemons and namespaces end with the process.
static CLUSTERS: [Mutex<LazyLock<Cluster>>; 2] = [const { Mutex::new(LazyLock::new(start)) }; 2];

fn start() -> Cluster {
    let fabric = Fabric::new();
    let plane = ControlPlane::start(&fabric);
    plane.install_crds();
    plane.create(&list(CALICO_KINDS.map(open_calico_crd)));
    plane.kubectl(&["wait", "--for=condition=Established", "crd", "--all"]);
    plane.kubectl(&["create", "serviceaccount", "default"]);
    Cluster { plane, fabric }
}

fn open_calico_crd((kind, plural): (&str, &str)) -> Value {
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": { "name": format!("{plural}.crd.projectcalico.org") },
        "spec": {
            "group": "crd.projectcalico.org",
            "scope": "Cluster",
            "names": { "kind": kind, "plural": plural },
            "versions": [{
                "name": "v1", "served": true, "storage": true,
                "schema": { "openAPIV3Schema": {
                    "type": "object", "x-kubernetes-preserve-unknown-fields": true,
                }},
            }],
        },
    })
}

impl Cluster {
    /// A cluster with no objects of an earlier test, and no machines.
    pub fn borrow() -> MutexGuard<'static, LazyLock<Self>> {
        let cluster = wait_for("a free cluster", PATIENCE * 30, || {
            let free = CLUSTERS
                .iter()
                .find_map(|cluster| match cluster.try_lock() {
                    Ok(cluster) => Some(cluster),
                    Err(TryLockError::Poisoned(after_a_failure)) => {
                        Some(after_a_failure.into_inner())
                    }
                    Err(TryLockError::WouldBlock) => None,
                });
            free.ok_or("all are in use")
        });
        let kinds = "nodes,events,pods,subnetclaims,ipamblocks,blockaffinities,ippools";
        let wipe = |what: &[&str]| {
            let at_once = ["delete", "--all", "--wait=false", "--force"];
            cluster.plane.kubectl(&[&at_once, what].concat());
        };
        wipe(&[kinds]);
        wipe(&["configmaps", "--namespace=overlay-system"]);
        cluster.fabric.unplug_all();
        cluster
    }

    /// Boots the machines and creates their Nodes.
    pub fn register<const N: usize>(&self, specs: [NodeSpec; N]) -> [Node; N] {
        self.plane
            .create(&list(specs.iter().map(NodeSpec::to_json)));
        specs.map(|spec| self.fabric.add_node(&spec))
    }

    pub fn spawn_agent(&self, node: &Node, flags: &[&str]) -> Agent {
        let kubeconfig = self.plane.install_agent_kubeconfig(node);
        Agent::spawn(node, &[&["--kubeconfig", kubeconfig], flags].concat())
    }

    /// Starts them all at once, and waits until all are ready.
    pub fn start_agents<const N: usize>(&self, nodes: [&Node; N], flags: &[&str]) -> [Agent; N] {
        let mut agents = nodes.map(|node| self.spawn_agent(node, flags));
        agents.iter_mut().for_each(Agent::wait_ready);
        agents
    }

    /// The real controller manager, until the result is dropped.
    pub fn controller_manager(&self, controllers: &str, flags: &[&str]) -> Daemon {
        let kubeconfig = self.plane.install_admin_kubeconfig(&self.fabric);
        let mut command = self.fabric.command("kube-controller-manager");
        command
            .args(["--kubeconfig", kubeconfig, "--controllers", controllers])
            .args(["--leader-elect=false", "--secure-port=0"])
            .arg("--flex-volume-plugin-dir=/run/kubernetes/volumes")
            .args(flags);
        Daemon::spawn("kube-controller-manager", command)
    }

    pub fn items(&self, kind: &str) -> Vec<Value> {
        serde_json::from_value(self.plane.get(kind)["items"].take()).unwrap()
    }

    pub fn claims(&self) -> Vec<Claim> {
        let spec = |mut object: Value| serde_json::from_value(object["spec"].take()).unwrap();
        self.items("subnetclaims").into_iter().map(spec).collect()
    }

    /// Of the Nodes that have one, by the Node's name.
    pub fn pod_cidrs(&self) -> Vec<String> {
        let nodes = self.items("nodes");
        let cidrs = nodes
            .iter()
            .filter_map(|node| node["spec"]["podCIDR"].as_str());
        cidrs.map(str::to_owned).collect()
    }

    pub fn set_pod_cidr(&self, node: &str, cidr: &str) {
        let patch = json!({ "spec": { "podCIDR": cidr, "podCIDRs": [cidr] } });
        self.plane.patch(&format!("node/{node}"), &patch);
    }

    pub fn add_pool(&self, range: &str) {
        let key = format!("--from-literal=pod-network={range}");
        self.plane.kubectl(&[
            "-n",
            "overlay-system",
            "create",
            "configmap",
            "overlay",
            &key,
        ]);
    }

    /// Waits for an event that has every one of `words`, and returns the name of its Node.
    #[track_caller]
    pub fn wait_for_event(&self, reason: &str, words: &[&str]) -> String {
        poll(&format!("a {reason} event with {words:?}"), || {
            let events = self.items("events");
            let text = |event: &Value| format!("{} {}", event["reason"], event["message"]);
            (events.iter())
                .filter(|event| event["reason"] == reason)
                .find(|event| words.iter().all(|word| text(event).contains(word)))
                .and_then(|event| Some(event["involvedObject"]["name"].as_str()?.to_owned()))
                .with_context(|| {
                    format!("there are {:#?}", Vec::from_iter(events.iter().map(text)))
                })
        })
    }
}

/// As [`wait_for`], at a pace that suits kubectl, which is costly to start.
#[track_caller]
pub fn poll<T>(what: &str, mut attempt: impl FnMut() -> anyhow::Result<T>) -> T {
    wait_for(what, PATIENCE, || {
        attempt().inspect_err(|_| thread::sleep(Duration::from_millis(200)))
    })
}

#[track_caller]
pub fn poll_until(what: &str, mut condition: impl FnMut() -> bool) {
    poll(what, || condition().then_some(()).context("still not so"));
}
