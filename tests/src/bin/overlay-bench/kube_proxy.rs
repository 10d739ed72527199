//! The rules that the real kube-proxy writes for one Service. They are recorded once and replayed
//! on each node, so that no control plane runs during the measurements.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use overlay_tests::{
    ControlPlane, Fabric, Flannel, Host, KubeProxy, Node, NodeSpec, Protocol, ProxyMode,
    service_objects,
};
use serde_json::Value;

use crate::workload::BACKEND_PORT;

/// An nfacct match names an object that only kube-proxy makes. Those count packets that no
/// workload sends.
const SAVE_WITHOUT_COUNTERS: &str = "iptables-save | sed -E 's/-m nfacct --nfacct-name +[^ ]+//'";

pub struct ProxyRules {
    saved: String,
    service: SocketAddr,
    pub node_port: u16,
    backend: IpAddr,
}

impl ProxyRules {
    pub fn record(fabric: &Fabric, plane: &ControlPlane) -> Self {
        let [proxied, home] = [NodeSpec::cedar(), NodeSpec::birch()].map(|s| fabric.add_node(&s));
        plane.create(&proxied.spec.to_json());
        let mut proxy = KubeProxy::spawn(plane, &proxied, ProxyMode::Iptables);
        Flannel::install(&home);
        let backend = home.add_pod("backend");
        let service = plane.create_service("bench", BACKEND_PORT, &[&backend]);
        proxy.wait_for_service(&service, &[&backend]);
        let saved = proxied.sh(SAVE_WITHOUT_COUNTERS);
        drop(proxy);
        plane.delete(&format!("node/{}", proxied.name()));
        Self {
            saved,
            service: service.cluster_address,
            node_port: service.node_port,
            backend: backend.address,
        }
    }

    pub fn install(&self, node: &Node) {
        node.write("/run/kube-proxy.rules", &self.saved);
        node.sh("iptables-restore --noflush /run/kube-proxy.rules");
    }

    /// The same Service for an agent.
    pub fn objects(&self) -> [Value; 2] {
        let ports = Protocol::BOTH.map(|protocol| (protocol, self.service.port(), BACKEND_PORT));
        service_objects("bench", self.service.ip(), &ports, &[self.backend])
    }

    /// The ClusterIP and port. Every row gives birch's first pod the same address.
    pub fn leading_to(&self, server: &Host) -> Result<SocketAddr> {
        let (backend, server) = (self.backend, server.address);
        ensure!(
            backend == server,
            "the rules lead to {backend}, not {server}"
        );
        Ok(self.service)
    }
}
