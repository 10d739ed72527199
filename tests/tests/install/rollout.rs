//! Replaces every agent while pods talk, and lets nothing be lost.

use std::net::SocketAddr;

use overlay_tests::checks::while_echoing;
use overlay_tests::{Connection, NumberedStream, Protocol};

use crate::cluster::{Cluster, ECHO_PORT};
use crate::traffic::{Pods, assert_fast_path};

pub struct Rollout<'a> {
    pub cluster: &'a Cluster,
    pub pods: &'a Pods,
    /// Flows through these live only for as long as the flow maps know them.
    pub services: [SocketAddr; 2],
}

impl Rollout<'_> {
    pub fn by_kubectl(&self, arguments: &str) {
        let words: Vec<_> = arguments.split(' ').collect();
        self.without_loss(arguments, || drop(self.cluster.kubectl(&words)));
    }

    pub fn by_helm(&self, arguments: &str) {
        self.without_loss(arguments, || self.cluster.helm(arguments));
    }

    fn without_loss(&self, what: &str, begin: impl FnOnce()) {
        let (
            cluster,
            Pods {
                client,
                neighbour,
                server,
            },
        ) = (self.cluster, self.pods);
        let agents = || cluster.nodes.each_ref().map(|node| cluster.agent_pod(node));
        let old_agents = agents();
        let targets = self.services.into_iter().chain([server.at(ECHO_PORT)]);
        let connections: Vec<_> = targets
            .flat_map(|to| Protocol::BOTH.map(|protocol| Connection::open(protocol, client, to)))
            .collect::<Result<_, _>>()
            .expect("pods connect");
        let streams = [(client, server), (server, client), (client, neighbour)]
            .map(|(from, to)| NumberedStream::start(from, to));

        while_echoing(&connections, || {
            begin();
            cluster.wait_for_rollout();
        });

        let reports = streams.map(NumberedStream::finish);
        for report in &reports {
            report.assert_lossless();
        }
        assert!(agents().iter().all(|agent| !old_agents.contains(agent)));
        assert_fast_path(&cluster.nodes[0], client, server);
        let sent: u32 = reports.iter().map(|report| report.sent).sum();
        cluster.passed(&format!("`{what}` lost none of {sent} packets"));
    }
}
