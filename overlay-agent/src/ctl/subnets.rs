//! `overlayctl subnets` on a node.

use anyhow::Result;

use super::pods::Pods;
use crate::desk::subnets::Row;
pub use crate::desk::subnets::Subnets;
use crate::model::config::SubnetSource;
use crate::model::paths::StateDir;

impl Subnets {
    /// From this node's agent, which knows only its own pods.
    pub fn of_this_node(state: &StateDir) -> Result<Self> {
        let status = super::saved_status(state)?;
        let local = status.local.as_ref();
        let source = local.map_or(SubnetSource::Node, |local| local.subnet_source);
        let mut own = Row::new(
            &status.node,
            source,
            local.map_or(&[], |local| &local.subnets),
        );
        own.problem = status
            .errors()
            .next()
            .map(|problem| problem.message.clone());
        own.expect_pods(true);
        for pod in Pods::of(&status, state)?.0 {
            for address in pod.addresses {
                own.check_pod(pod.namespace.clone(), pod.name.clone(), address);
            }
        }
        let mut rows = vec![own];
        rows.extend(
            status
                .peers
                .iter()
                .map(|peer| Row::new(&peer.name, source, &peer.subnets)),
        );
        rows.extend(status.skipped_peers().map(|(name, problem)| Row {
            problem: Some(problem.message.clone()),
            ..Row::new(name, source, &[])
        }));
        rows.sort_by(|a, b| a.node.cmp(&b.node));
        Ok(Self(rows))
    }
}
