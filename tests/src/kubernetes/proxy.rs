//! The unmodified kube-proxy of one node.

use std::time::Duration;

use anyhow::ensure;

use crate::{ControlPlane, Daemon, Node, POD_NETWORK, Pod, Service};

const SYNC_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyMode {
    Iptables,
    Nftables,
}

pub struct KubeProxy {
    node: Node,
    mode: ProxyMode,
    pub process: Daemon,
}

impl KubeProxy {
    /// Starts it without waiting. The node's Node object must exist.
    pub fn spawn(plane: &ControlPlane, node: &Node, mode: ProxyMode) -> Self {
        let mut command = node.command("kube-proxy");
        command
            .args(["--kubeconfig", plane.install_admin_kubeconfig(node)])
            .args(["--proxy-mode", &format!("{mode:?}").to_lowercase()])
            .args(["--cluster-cidr", POD_NETWORK])
            .arg("--iptables-min-sync-period=0")
            // By default it would change a machine-wide limit, and ask for a right it may lack.
            .args(["--conntrack-max-per-core=0", "--oom-score-adj=0"]);
        Self {
            process: Daemon::spawn(&format!("kube-proxy on {}", node.name()), command),
            node: node.clone(),
            mode,
        }
    }

    /// Waits until the node's rules lead from the Service to each of these backends. It reads the
    /// rules rather than send a probe, which would leave flows behind.
    pub fn wait_for_service(&mut self, service: &Service, backends: &[&Pod]) {
        let name = &service.name;
        let what = format!("rules for the Service {name}");
        self.process.wait_for(&what, SYNC_TIMEOUT, |_| {
            let rules = self.node.try_sh(match self.mode {
                ProxyMode::Iptables => "iptables-save -t nat",
                ProxyMode::Nftables => "nft list table ip kube-proxy",
            })?;
            for address in backends.iter().map(|pod| pod.address) {
                let rule = match self.mode {
                    ProxyMode::Iptables => format!("default/{name}:udp -> {address}:"),
                    ProxyMode::Nftables => format!("default/{name}/udp/udp__{address}/"),
                };
                ensure!(rules.contains(&rule), "none leads to {address}");
            }
            Ok(())
        });
    }
}
