//! Watches that break, and what becomes of NetworkPolicy meanwhile.

use std::thread::sleep;
use std::time::Duration;

use anyhow::ensure;
use overlay_tests::Datapath::{self, Kernel, Tc};
use overlay_tests::checks::live::{self, problem, side_by_side};
use overlay_tests::checks::{Counts, PATIENCE, Way, exchange};
use overlay_tests::{
    Agent, Answer, ControlPlane, Fabric, MockApi, Node, NodeSpec, Pod, wait_for, wait_until,
};
use serde_json::{Value, json};

pub const MANIFEST: &str = include_str!("../../../deploy/overlay.yaml");
/// Longer than the agent takes to give up a list of policies.
const BEYOND_GRACE: Duration = Duration::from_secs(15);
/// Each look starts overlayctl, and most waits are for seconds.
const POLL: Duration = Duration::from_millis(300);

/// One node with two pods.
pub struct Site {
    pub pods: [Pod; 2],
    pub agent: Agent,
    pub node: Node,
}

impl Site {
    fn start(node: Node, kubeconfig: &str) -> Self {
        let agent = Agent::start(
            &node,
            &[
                "--kubeconfig",
                kubeconfig,
                "--datapath=tc",
                "--network-policy=off",
            ],
        );
        let pods = ["client", "server"].map(|name| node.add_pod(name));
        let site = Self { pods, agent, node };
        site.wait_for_path(Tc);
        site
    }

    pub fn with_the_rights_of(manifest: &str, fabric: &Fabric, plane: &ControlPlane) -> Self {
        let node = fabric.add_node(&NodeSpec::alder());
        plane.create(&node.spec.to_json());
        let kubeconfig = plane.install_agent_kubeconfig(&node);
        plane.kubectl_with_input(&["apply", "--validate=false", "-f-"], manifest);
        Self::start(node, kubeconfig)
    }

    fn on_mock(fabric: &Fabric) -> (MockApi, Self) {
        let node = fabric.add_node(&NodeSpec::alder());
        let api = MockApi::start(fabric, &[NodeSpec::alder()]);
        let kubeconfig = api.install_kubeconfig(&node);
        (api, Self::start(node, kubeconfig))
    }

    #[track_caller]
    pub fn assert_path(&self, path: Datapath) {
        let [counts] = exchange(&self.pods[0], &self.pods[1], [&self.node]);
        counts.assert_only(Way::SameNode, path, "traffic between the pods");
    }

    #[track_caller]
    pub fn wait_for_path(&self, path: Datapath) {
        wait_for(&format!("the {path} path"), PATIENCE, || {
            sleep(POLL);
            let before = Counts::read(&self.node);
            live::exchange(&self.pods[0], &self.pods[1], 64)?;
            let forwarded = Counts::read(&self.node).since(&before).forwarded;
            let expected = if path == Kernel { 2 } else { 0 };
            ensure!(forwarded == expected, "the kernel forwarded {forwarded}");
            Ok(())
        });
        self.assert_path(path);
    }

    #[track_caller]
    pub fn wait_for_problem(&self, code: &str, words: &str) {
        wait_for(&format!("{code} with {words:?}"), PATIENCE, || {
            sleep(POLL);
            let found = problem(&self.node, code).filter(|(message, _)| message.contains(words));
            found.ok_or_else(|| self.node.overlayctl(&["status"]))
        });
    }

    #[track_caller]
    pub fn wait_until_api_is_well(&self) {
        wait_until("the API's problems to clear", PATIENCE, || {
            sleep(POLL);
            let codes = ["ApiUnavailable", "MissingPermission", "PoliciesUnknown"];
            codes.iter().all(|code| problem(&self.node, code).is_none())
        });
    }
}

fn policy() -> Value {
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": { "name": "deny", "namespace": "default", "resourceVersion": "2" },
        "spec": { "podSelector": {} },
    })
}

#[test]
fn s2_b_pods_take_the_kernel_path_while_the_right_to_watch_policies_is_revoked() {
    let fabric = Fabric::new();
    let mut plane = ControlPlane::start(&fabric);
    let apply = |plane: &ControlPlane, manifest: &str| {
        plane.kubectl_with_input(&["apply", "--validate=false", "-f-"], manifest)
    };
    let site = Site::with_the_rights_of(MANIFEST, &fabric, &plane);

    apply(
        &plane,
        &MANIFEST.replace("[networkpolicies]", "[ingresses]"),
    );
    // An open watch keeps its rights for up to a minute. This ends it sooner.
    plane.restart_api_server();
    let mut unseen = policy();
    unseen["metadata"]["resourceVersion"].take();
    plane.create(&unseen);
    site.wait_for_path(Kernel);
    site.wait_for_problem("MissingPermission", "networkpolicies");
    assert!(site.agent.is_ready());

    apply(&plane, MANIFEST);
    site.wait_until_api_is_well();
    site.assert_path(Kernel);
    plane.delete("networkpolicy/deny");
    site.wait_for_path(Tc);
}

#[test]
fn s2_b_policies_fail_closed_whenever_a_running_api_fails_their_watch() {
    let (policies, all) = (&["networkpolicies"][..], &MockApi::KINDS[..]);
    let faults = [
        (policies, Answer::Status(500)),
        (policies, Answer::Silence),
        (all, Answer::Status(401)),
    ];
    side_by_side(faults, |(kinds, answer)| {
        let fabric = Fabric::new();
        let (api, mut site) = Site::on_mock(&fabric);
        api.set_answer(kinds, answer);
        site.wait_for_path(Kernel);
        site.wait_for_problem("PoliciesUnknown", "kernel path");
        site.wait_for_problem("ApiUnavailable", "networkpolicies");

        // Neither an outage nor a restart brings the old list back.
        wait_until("the saved state to have no policies", PATIENCE, || {
            let saved = site.node.json("cat /var/lib/overlay/cluster.json");
            saved["policies"]["items"].is_null()
        });
        api.set_answer(all, Answer::Close);
        site.agent.restart();
        site.assert_path(Kernel);

        api.set_answer(all, Answer::Normal);
        site.wait_for_path(Tc);
        site.wait_until_api_is_well();
    });
}

#[test]
fn an_outage_keeps_the_fast_path_and_watches_resume_without_a_new_list() {
    let fabric = Fabric::new();
    let (api, site) = Site::on_mock(&fabric);
    api.set_answer(&["pods"], Answer::Status(500));
    site.wait_for_problem("ApiUnavailable", "cannot watch pods:");
    api.set_answer(&MockApi::KINDS, Answer::Close);
    site.wait_for_problem("ApiUnavailable", "nodes, networkpolicies, pods");
    sleep(BEYOND_GRACE);
    site.assert_path(Tc);

    // As an API server does while it starts.
    api.set_answer(&MockApi::KINDS, Answer::Status(403));
    sleep(Duration::from_secs(5));
    api.set_answer(&MockApi::KINDS, Answer::Normal);
    site.wait_until_api_is_well();
    let log = site.agent.log();
    for code in ["MissingPermission", "PoliciesUnknown"] {
        assert!(!log.contains(code), "{log}");
    }

    api.send("networkpolicies", "ADDED", &policy());
    site.wait_for_path(Kernel);
    assert_eq!(MockApi::KINDS.map(|kind| api.lists(kind)), [1, 1, 1]);
}
