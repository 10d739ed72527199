//! The unmodified kube-proxy of one node.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::ensure;

use crate::{ControlPlane, Daemon, Family, Node, Pod, Service, http};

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
        Self::spawn_with(plane, node, mode, &[])
    }

    /// Ends it, and starts another with further flags.
    pub fn restart_with(&mut self, plane: &ControlPlane, flags: &[&str]) {
        self.process.kill();
        *self = Self::spawn_with(plane, &self.node, self.mode, flags);
    }

    pub fn spawn_with(plane: &ControlPlane, node: &Node, mode: ProxyMode, flags: &[&str]) -> Self {
        let kubeconfig = plane.install_admin_kubeconfig(node);
        Self {
            process: Self::daemon(node, kubeconfig, &format!("{mode:?}").to_lowercase(), flags),
            node: node.clone(),
            mode,
        }
    }

    /// One of its own metrics, once it serves them.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let (_, metrics) = http::get(&self.node, "127.0.0.1:10249", "/metrics").ok()?;
        (metrics.lines()).find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
    }

    /// The process alone, in any mode and for any API server.
    pub fn daemon(node: &Node, kubeconfig: &str, mode: &str, flags: &[&str]) -> Daemon {
        let mut networks: Vec<_> = node.spec.pod_families().map(Family::pod_network).collect();
        if networks.is_empty() {
            networks.push(node.family().pod_network());
        }
        let mut command = node.command("kube-proxy");
        command
            .args(["--kubeconfig", kubeconfig])
            .args(["--proxy-mode", mode])
            .args(["--cluster-cidr", &networks.join(",")])
            .arg("--iptables-min-sync-period=0")
            // By default it would change a machine-wide limit, and ask for a right it may lack.
            .args(["--conntrack-max-per-core=0", "--oom-score-adj=0"])
            .args(flags);
        Daemon::spawn(&format!("kube-proxy on {}", node.name()), command)
    }

    /// Waits until the node's rules lead from the Service to these backends and no others. It reads
    /// the rules rather than send a probe, which would leave flows behind.
    pub fn wait_for_service(&mut self, service: &Service, backends: &[&Pod]) {
        let (name, family) = (&service.name, service.family());
        let ip = family.netfilter_name();
        let what = format!("rules for the Service {name}");
        self.process.wait_for(&what, SYNC_TIMEOUT, |_| {
            let rules = self.node.try_sh(&match self.mode {
                ProxyMode::Iptables => format!("{ip}tables-save -t nat"),
                ProxyMode::Nftables => format!("nft list table {ip} kube-proxy"),
            })?;
            let start = match self.mode {
                ProxyMode::Iptables => format!("default/{name}:udp -> "),
                ProxyMode::Nftables => format!("default/{name}/udp/udp__"),
            };
            // In nftables mode a chain outlives its last use.
            let is_used = |line: &&str| !line.trim().starts_with("chain ");
            let lines = rules.lines().filter(is_used);
            let mentions = lines.flat_map(|line| line.split(&start).skip(1));
            // A Service with a Local policy names each of the node's own backends twice.
            let targets =
                BTreeSet::from_iter(mentions.flat_map(|text| text.split([' ', ',']).next()));
            for address in backends.iter().map(|pod| pod.using(family).address) {
                let target = match self.mode {
                    ProxyMode::Iptables => {
                        family.pick(format!("{address}:"), format!("[{address}]:"))
                    }
                    // A chain's name cannot hold a colon.
                    ProxyMode::Nftables => format!("{address}/").replace(':', "."),
                };
                let leads_there = targets.iter().any(|text| text.starts_with(&target));
                ensure!(leads_there, "none leads to {address}");
            }
            ensure!(
                targets.len() == backends.len(),
                "some lead elsewhere: {targets:?}"
            );
            Ok(())
        });
    }
}
