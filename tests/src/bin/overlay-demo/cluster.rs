//! The demo's cluster: a real API server and kube-proxy, three agents, and a small shop.

use overlay_tests::checks::policy::{namespace, network_policy, pod_object, pods_with};
use overlay_tests::{
    Api, ControlPlane, Datapath, Fabric, KubeProxy, Member, Network, NodeSpec, ProxyMode, Service,
    Stack,
};
use serde_json::json;

pub const DB_PORT: u16 = 5432;

pub struct Cluster {
    pub service: Service,
    _proxy: KubeProxy,
    api: Api,
    pub plane: ControlPlane,
    pub network: Network<3>,
}

impl Cluster {
    /// The pods web, batch and db run on alder, birch and cedar, and the Service db leads to the last.
    pub fn start(datapath: Datapath) -> Self {
        let fabric = Fabric::new();
        let plane = ControlPlane::start(&fabric);
        let (api, specs) = (
            Api::open(&fabric, &plane),
            NodeSpec::standard([Stack::IPV4; 3]),
        );
        namespace("default", json!({}))
            .iter()
            .for_each(|it| api.apply(it));
        for spec in &specs {
            api.create_node(&spec.to_json())
                .expect("the API takes a Node");
        }
        let members = std::array::from_fn(|index| {
            let (node, name) = (
                fabric.add_node(&specs[index]),
                ["web", "batch", "db"][index],
            );
            let agent = plane.start_agent_with(&node, datapath, &["--peer-probes=true"]);
            // In the order of a scheduler and a kubelet.
            let publish = |addresses: &[_]| {
                api.apply(&pod_object(
                    &format!("default/{name}"),
                    node.name(),
                    json!({ "app": name }),
                    addresses,
                ))
            };
            publish(&[]);
            let pod = node.add_pod(name);
            publish(&pod.addresses());
            Member { pod, agent, node }
        });
        let [alder, _, cedar] = &members;
        let mut proxy = KubeProxy::spawn(&plane, &alder.node, ProxyMode::Iptables);
        let service = plane.create_service("db", DB_PORT, &[&cedar.pod]);
        proxy.wait_for_service(&service, &[&cedar.pod]);
        Self {
            service,
            _proxy: proxy,
            api,
            plane,
            network: Network { members, fabric },
        }
    }

    pub fn let_only_web_reach_db(&self) {
        let mut spec = pods_with("app", "db");
        spec["ingress"] =
            json!([{ "from": [pods_with("app", "web")], "ports": [{ "port": DB_PORT }] }]);
        self.api.apply(&network_policy("default/db", spec));
    }
}
