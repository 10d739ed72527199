//! One real agent among many Pods and NetworkPolicies on a real API server.

use std::net::UdpSocket;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::maps::lpm_trie::Key;
use aya::maps::{LpmTrie, Map, MapData};
use overlay_common::address::{Address, Ipv4};
use overlay_common::policy::ClassKey;
use overlay_tests::checks::policy::{namespace, network_policy, pod_object, pods_with};
use overlay_tests::{
    Agent, Api, ControlPlane, Fabric, Node, NodeSpec, PluginCall, Pod, PodSpec, Sandbox, Verb,
};
use serde_json::{Value, json};

use super::{map_mebibytes, peak_rss_mebibytes, poll};
use crate::options::{Options, Scale, Section};
use crate::report::{Bound, Figure, Report, Table};
use crate::statistics::Distribution;
use crate::{made_up, pins};

const PODS: u32 = 50;
const LOCAL_PODS: u32 = 100;
const TIMED_STARTS: u32 = 20;
const PAUSE: Duration = Duration::from_micros(250);
const PAUSE_BETWEEN_CHANGES: Duration = Duration::from_millis(50);
const COLUMNS: [&str; 7] = [
    "start until all is in force (s)",
    "peak RSS (MiB)",
    "maps (MiB)",
    "a remote pod's label, p99 (ms)",
    "a local pod's label, p99 (ms)",
    "a policy, p99 (ms)",
    "a pod starts later by, p50 (ms)",
];
const BOUNDS: [Option<f64>; 7] = [
    Some(10.0),
    Some(100.0),
    None,
    Some(100.0),
    Some(100.0),
    Some(100.0),
    Some(50.0),
];

fn team(number: u32) -> String {
    format!("team-{number:04}")
}

/// With a Deployment's labels and a kubelet's status.
fn remote_pod(namespace: u32, number: u32) -> Value {
    let app = ["web", "api", "db", "cache", "worker"][number as usize % 5];
    let labels = json!({
        "app": app, "app.kubernetes.io/part-of": team(namespace), "app.kubernetes.io/version": "1.42.0",
        "pod-template-hash": format!("{:010x}", namespace * 5 + number % 5),
    });
    let address = made_up::in_subnet(namespace, 2 + number).into();
    let mut pod = pod_object(
        &format!("{}/pod-{number}", team(namespace)),
        "worker-00000",
        labels,
        &[address],
    );
    let (time, image) = (
        "2026-01-01T00:00:00Z",
        format!("registry.example.com/{app}:1.42.0"),
    );
    pod["metadata"]["uid"] = format!("00000000-0000-4000-8000-{namespace:06}{number:06}").into();
    pod["metadata"]["creationTimestamp"] = time.into();
    pod["spec"]["serviceAccountName"] = "default".into();
    pod["spec"]["containers"] = json!([{
        "name": app, "image": image, "ports": [{ "name": "http", "containerPort": 8080 }],
        "env": Vec::from_iter((0..5).map(|it| json!({ "name": format!("SETTING_{it}"), "value": "a value of usual length" }))),
        "resources": { "requests": { "cpu": "100m", "memory": "128Mi" } },
        "readinessProbe": { "httpGet": { "path": "/ready", "port": "http" } },
    }]);
    let conditions = [
        "PodReadyToStartContainers",
        "Initialized",
        "Ready",
        "ContainersReady",
        "PodScheduled",
    ];
    pod["status"]["conditions"] = json!(
        conditions.map(|it| json!({ "type": it, "status": "True", "lastTransitionTime": time }))
    );
    pod["status"]["containerStatuses"] = json!([{
        "name": app, "image": image, "imageID": format!("{image}@sha256:{}", "ab".repeat(32)), "ready": true,
        "containerID": format!("containerd://{}", "cd".repeat(32)), "restartCount": 0, "state": { "running": { "startedAt": time } },
    }]);
    pod
}

fn policies(namespace: u32) -> [Value; 5] {
    let named = |name: &str, spec| network_policy(&format!("{}/{name}", team(namespace)), spec);
    let in_team = |number, app| json!({ "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": team(number) } }, "podSelector": { "matchLabels": { "app": app } } });
    let outside =
        json!({ "ipBlock": { "cidr": "0.0.0.0/0", "except": ["10.0.0.0/8", "192.0.2.0/24"] } });
    [
        named(
            "default-deny",
            json!({ "policyTypes": ["Ingress", "Egress"] }),
        ),
        named(
            "from-web",
            json!({ "policyTypes": ["Ingress"], "ingress": [{ "from": [pods_with("app", "web")], "ports": [{ "port": "http" }] }] }),
        ),
        named(
            "metrics",
            json!({ "policyTypes": ["Ingress"], "ingress": [{ "from": [in_team(0, "worker")], "ports": [{ "port": 9090 }] }] }),
        ),
        named(
            "dns",
            json!({ "policyTypes": ["Egress"], "egress": [{ "to": [in_team(1, "cache")], "ports": [{ "port": 53, "protocol": "UDP" }] }] }),
        ),
        named(
            "out",
            json!({ "policyTypes": ["Egress"], "egress": [{ "to": [pods_with("app", "db")] }, { "to": [outside], "ports": [{ "port": 443 }] }] }),
        ),
    ]
}

struct Rig<'a> {
    api: Api,
    node: Node,
    pods: Vec<Pod>,
    scale: &'a Scale,
}

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let (scale, fabric) = (&options.scale, Fabric::new());
    let count = scale.namespaces;
    eprintln!("storing {} Pods", count * PODS);
    let mut plane = ControlPlane::start(&fabric);
    let (api, node) = (
        Api::open(&fabric, &plane),
        fabric.add_node(&NodeSpec::alder()),
    );
    made_up::house(&fabric);
    api.create_node(&node.spec.to_json())?;
    api.create_node(&made_up::node_of_all_pods().to_json())?;
    let flags = [
        "--kubeconfig",
        plane.install_agent_kubeconfig(&node),
        "--network-policy=enforce",
    ];
    let mut rig = Rig {
        api,
        node,
        pods: Vec::new(),
        scale,
    };

    let agent = Agent::start(&rig.node, &flags);
    for number in 0..LOCAL_PODS.min(count) {
        rig.pods.push(rig.sandbox(&team(number), "local").add()?);
    }
    let without = [
        peak_rss_mebibytes(&agent.process)?,
        map_mebibytes(&rig.node)?,
    ];
    drop(agent);
    plane.stop_api_server();
    rig.api.store((0..count).flat_map(|number| {
        let mut objects = Vec::from(namespace(&team(number), json!({})));
        objects[0]["status"] = json!({ "phase": "Active" });
        objects
            .into_iter()
            .chain(policies(number))
            .chain((0..PODS).map(move |it| remote_pod(number, it)))
    }))?;
    plane.restart_api_server();
    (0..rig.pods.len() as u32)
        .for_each(|number| rig.api.apply(&rig.local_pod(&team(number), "local", "api")));
    // The server answers from its cache once that is full.
    poll(Instant::now(), Duration::from_secs(1), || {
        rig.api
            .request(
                "GET /api/v1/pods?resourceVersion=0&labelSelector=none",
                "json",
                "",
            )
            .is_ok()
    });

    let (pods, size) = (count * PODS, remote_pod(0, 0).to_string().len());
    let title = format!(
        "{pods} Pods, {count} namespaces and {} NetworkPolicies on a real API server, and {} local pods",
        count * 5,
        rig.pods.len()
    );
    let mut table = Table::new(Section::Policies, title, COLUMNS);
    for (name, is_wide) in [
        ("rules that name namespaces", false),
        ("one rule for all namespaces", true),
    ] {
        eprintln!("measuring {name}");
        if is_wide {
            let from = json!({ "namespaceSelector": {}, "podSelector": { "matchLabels": { "app": "web" } } });
            rig.api.apply(&network_policy(
                &format!("{}/wide", team(2)),
                json!({ "ingress": [{ "from": [from] }] }),
            ));
        }
        let figures = rig.measure(
            &flags,
            if is_wide {
                count
            } else {
                rig.pods.len() as u32
            },
        )?;
        table.line(name, figures.map(Figure::Number));
        for ((column, figure), bound) in COLUMNS.into_iter().zip(figures).zip(BOUNDS) {
            if let Some(bound) = bound {
                report.target(
                    Section::Policies,
                    format!("{pods} Pods, {name}: {column}"),
                    figure,
                    Bound::AtMost(bound),
                );
            }
        }
    }
    report.tables.push(table);
    let [rss, maps] = without;
    report.note(&format!("Each Pod is {size} bytes of JSON. With no policy, that node takes {rss:.1} MiB of RSS and {maps:.1} MiB of maps."));
    Ok(())
}

impl Rig<'_> {
    fn sandbox(&self, namespace: &str, name: &str) -> Sandbox {
        let mut spec = PodSpec::new(name);
        spec.kubernetes_namespace = namespace.into();
        Sandbox::new(&self.node, spec)
    }

    fn local_pod(&self, namespace: &str, name: &str, app: &str) -> Value {
        pod_object(
            &format!("{namespace}/{name}"),
            self.node.name(),
            json!({ "app": app }),
            &[],
        )
    }

    /// The pods of so many namespaces can be peers.
    fn measure(&self, flags: &[&str], namespaces: u32) -> Result<[f64; 7]> {
        self.node.sh("nft flush ruleset; rm -r /sys/fs/bpf/overlay");
        // It is the kernel path that is written last.
        let (pod, name) = (&self.pods[3], format!("{}/to-node", team(3)));
        let sink = self.node.run(|| UdpSocket::bind(self.node.at(7000)))?;
        let socket = pod.run(|| UdpSocket::bind(pod.at(0)))?;
        sink.set_read_timeout(Some(PAUSE))?;
        let passes = || {
            let _ = socket.send_to(b"", self.node.at(7000));
            sink.recv(&mut [0]).is_ok()
        };
        let to_node = |app: &str| {
            let to =
                json!([{ "to": [{ "ipBlock": { "cidr": format!("{}/32", self.node.address) } }] }]);
            self.api.apply(&network_policy(
                &name,
                json!({ "podSelector": pods_with("app", app)["podSelector"], "egress": to }),
            ));
        };
        to_node("none");

        let (start, mut agent) = (Instant::now(), Agent::spawn(&self.node, flags));
        let class = |namespace, number: u32| {
            let address = Ipv4::from(made_up::in_subnet(namespace, 2 + number)).words();
            Key::new(64, ClassKey { is_v6: 0, address })
        };
        let classes = || {
            let map = self
                .node
                .run(|| MapData::from_pin(pins::policy().join("policy_classes")))?;
            anyhow::Ok(LpmTrie::<_, ClassKey, u32>::try_from(Map::LpmTrie(map))?)
        };
        let is_done = || {
            agent.is_ready()
                && classes().is_ok_and(|map| map.get(&class(namespaces - 1, 0), 0).is_ok())
                && self
                    .node
                    .try_sh("nft list set inet overlay policy_by_ebpf_v4 | grep -q elements")
                    .is_ok()
        };
        let seconds =
            poll(start, Duration::from_millis(20), is_done).with_context(|| agent.log())?;
        agent.wait_ready();

        let map = classes()?;
        let remote = self.time_changes(
            |is_on| {
                let patch = json!({ "metadata": { "labels": { "app": if is_on { "web" } else { "api" } } } });
                let request = format!("PATCH /api/v1/namespaces/{}/pods/pod-1", team(4));
                self.api.request(&request, "merge-patch+json", &patch.to_string()).expect("a patch");
            },
            || map.get(&class(4, 1), 0).is_ok(),
        )?;
        let policy =
            self.time_changes(|is_on| to_node(if is_on { "api" } else { "none" }), passes)?;
        to_node("chosen");
        let relabel = |is_on| {
            self.api
                .apply(&self.local_pod(&team(3), "local", if is_on { "chosen" } else { "api" }))
        };
        let local = self.time_changes(relabel, passes)?;
        let delay = self.median_start(&team(5))? - self.median_start("default")?;
        // The peak may come when the agent reads everything back, which it does each minute.
        sleep((2 * Duration::from_secs(self.scale.idle_seconds)).saturating_sub(start.elapsed()));
        let (rss, maps) = (
            peak_rss_mebibytes(&agent.process)?,
            map_mebibytes(&self.node)?,
        );
        Ok([seconds, rss, maps, remote, local, policy, delay])
    }

    /// The 99th percentile, in milliseconds from a request's start, of turning something on.
    fn time_changes(&self, turn: impl Fn(bool), is_on: impl Fn() -> bool) -> Result<f64> {
        let mut delays = Vec::new();
        for _ in 0..self.scale.changes.div_ceil(2) {
            let start = Instant::now();
            turn(true);
            delays.push(1e3 * poll(start, PAUSE, &is_on).context("a change never took effect")?);
            sleep(PAUSE_BETWEEN_CHANGES);
            turn(false);
            poll(start, PAUSE, || !is_on() && !is_on()).context("a change never took effect")?;
            sleep(PAUSE_BETWEEN_CHANGES);
        }
        Ok(Distribution::of(delays).quantile(0.99))
    }

    /// Of our plugin's ADD, in milliseconds.
    fn median_start(&self, namespace: &str) -> Result<f64> {
        let mut times = Vec::new();
        for number in 0..TIMED_STARTS.min(self.scale.changes) {
            let name = format!("new-{number}");
            if namespace != "default" {
                self.api.apply(&self.local_pod(namespace, &name, "api"));
            }
            sleep(PAUSE_BETWEEN_CHANGES);
            let sandbox = self.sandbox(namespace, &name);
            let call = |verb| {
                PluginCall::new(&self.node, verb, self.node.cni_configs().remove(0)).on(&sandbox)
            };
            let (add, start) = (call(Verb::Add), Instant::now());
            add.run()?;
            times.push(start.elapsed().as_secs_f64() * 1e3);
            call(Verb::Del).run()?;
        }
        Ok(Distribution::of(times).median())
    }
}
