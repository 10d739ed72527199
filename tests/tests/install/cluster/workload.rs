//! Real pods. Each serves its name over HTTP, and the lab's echo server runs in its network stack.

use std::ops::Deref;

use overlay_tests::{EchoServer, Host, Protocol};
use serde_json::{Value, json};

use super::{Cluster, RealNode};

pub const ECHO_PORT: u16 = 7000;
pub const HOST_PORT: u16 = 17000;
const HTTP_PORT: u16 = 8080;

pub struct Workload<'a>(Value, &'a RealNode);

impl<'a> Workload<'a> {
    /// It becomes ready only once the kubelet's probe has reached it.
    pub fn new(name: &str, node: &'a RealNode) -> Self {
        let serve = format!("hostname > /index.html; exec httpd -f -p {HTTP_PORT} -h /");
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "name": name, "labels": { "name": name } },
            "spec": {
                "nodeSelector": { "kubernetes.io/hostname": node.name() },
                "dnsPolicy": "Default",
                "automountServiceAccountToken": false,
                "terminationGracePeriodSeconds": 1,
                "containers": [{
                    "name": "main",
                    "image": "workload:test",
                    "command": ["sh", "-c", serve],
                    "readinessProbe": { "httpGet": { "port": HTTP_PORT }, "periodSeconds": 1 },
                }],
            },
        });
        Self(pod, node)
    }

    pub fn host_port(mut self) -> Self {
        self.0["spec"]["containers"][0]["ports"] = json!(Protocol::BOTH.map(|protocol| {
            json!({ "protocol": protocol.name(), "hostPort": HOST_PORT, "containerPort": ECHO_PORT })
        }));
        self
    }

    /// It has the label `pod`, and names ports 80 and 81 as in `tcp-80`.
    pub fn in_namespace(mut self, namespace: &str) -> Self {
        let metadata = &mut self.0["metadata"];
        (metadata["namespace"], metadata["labels"]["pod"]) =
            (namespace.into(), metadata["name"].clone());
        let ports = ["TCP", "UDP", "SCTP"].into_iter().flat_map(|protocol| {
            [80, 81].map(|port| json!({ "name": format!("{protocol}-{port}").to_lowercase(), "protocol": protocol, "containerPort": port }))
        });
        self.0["spec"]["containers"][0]["ports"] = ports.collect();
        self
    }

    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = value.into();
        self
    }
}

pub struct RealPod {
    _echo: EchoServer,
    host: Host,
    /// The pod by each of its addresses, in the order of its status.
    pub by_address: Vec<Host>,
}

impl RealPod {
    /// What the container's own `wget` gets from `other`, by way of `kubectl exec`.
    pub fn fetch_name(&self, cluster: &Cluster, other: &Self) -> String {
        let url = format!("http://{}/", other.at(HTTP_PORT));
        let answer = cluster
            .plane
            .kubectl(&["exec", self.name(), "--", "wget", "-qO-", &url]);
        answer.trim().to_owned()
    }
}

impl Deref for RealPod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Cluster {
    /// Returns once all are ready.
    pub fn run_pods<const N: usize>(&self, workloads: [Workload; N]) -> [RealPod; N] {
        let items: Vec<_> = workloads.iter().map(|workload| &workload.0).collect();
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": items });
        self.plane.create(&list);
        // Only for these: other pods may be on their way out.
        let wait = ["wait", "--timeout=120s", "--for=condition=Ready", "-f-"];
        self.plane.kubectl_with_input(&wait, &list.to_string());
        let all = self
            .plane
            .kubectl(&["get", "pods", "--all-namespaces", "--output=json"]);
        let all: Value = all.parse().expect("JSON");
        workloads.map(|Workload(pod, node)| {
            let name = pod["metadata"]["name"].as_str().expect("a pod has a name");
            let namespace = pod["metadata"]["namespace"].as_str().unwrap_or("default");
            let is_it = |it: &&Value| {
                it["metadata"]["name"] == name && it["metadata"]["namespace"] == namespace
            };
            let listed = all["items"]
                .as_array()
                .into_iter()
                .flatten()
                .find(is_it)
                .expect("the pod");
            let listed = listed["status"]["podIPs"].as_array().into_iter().flatten();
            let addresses = Vec::from_iter(listed.map(|it| {
                it["ip"]
                    .as_str()
                    .and_then(|ip| ip.parse().ok())
                    .expect("a pod IP")
            }));
            let host = node.pod_network(name, addresses[0]);
            RealPod {
                _echo: EchoServer::start(&host, ECHO_PORT),
                by_address: addresses.iter().map(|&ip| host.with_address(ip)).collect(),
                host,
            }
        })
    }
}
