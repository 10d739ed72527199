//! `kubectl overlay plan`, and the settings that installed agents give out subnets by.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory, FromArgMatches, Parser};
use k8s_openapi::api::apps::v1::DaemonSet;
use overlay_agent::compile::assignment::Assignment;
use overlay_agent::desk::moves::{Outlook, Predecessors};
use overlay_agent::desk::plan;
use overlay_agent::desk::survey::{self, Survey};
use overlay_agent::flags::AddressingFlags;
use overlay_agent::model::config::Addressing;
use overlay_agent::model::subnet::Subnet;

use crate::api::{Connection, agent_container};
use crate::fleet::Fleet;
use crate::screen::Judged;

#[derive(Args)]
pub struct Options {
    /// Read a saved `kubectl get nodes -o yaml`, and no cluster
    #[arg(long, value_name = "FILE")]
    nodes_file: Option<PathBuf>,
    #[command(flatten)]
    addressing: AddressingFlags,
}

#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true)]
struct OfAgent {
    #[command(flatten)]
    addressing: AddressingFlags,
}

/// From the DaemonSet's flags, else its variables. The defaults before an installation.
pub fn installed_addressing(daemon_set: Option<&DaemonSet>) -> Result<Addressing> {
    let Some(agent) = daemon_set.and_then(agent_container) else {
        return Ok(Addressing::default());
    };
    let words = agent.command.iter().chain(&agent.args).flatten();
    let words = Vec::from_iter(words.flat_map(|word| word.splitn(2, '=')));
    let (command, mut given) = (OfAgent::command(), Vec::new());
    for flag in command.get_arguments() {
        let name = format!("--{}", flag.get_long().unwrap_or_default());
        let mut values = Vec::from_iter(
            words
                .windows(2)
                .filter(|pair| pair[0] == name)
                .map(|pair| pair[1]),
        );
        let variable =
            (agent.env.iter().flatten()).rfind(|it| Some(it.name.as_ref()) == flag.get_env());
        values.extend(
            variable
                .and_then(|it| it.value.as_deref())
                .filter(|it| values.is_empty() && !it.is_empty()),
        );
        given.extend(values.into_iter().map(|value| format!("{name}={value}")));
    }
    // This shell's own variables say nothing about the agents.
    let parsed = command
        .mut_args(|flag| flag.env(None))
        .try_get_matches_from(given);
    let flags = parsed.and_then(|matches| OfAgent::from_arg_matches(&matches));
    let flags = flags.map_err(|error| {
        anyhow::anyhow!("{}", error.to_string().lines().next().unwrap_or_default())
    });
    Ok(flags
        .context("the DaemonSet has a setting that stops the agents; correct it")?
        .addressing
        .into_addressing())
}

/// The cluster, and how its agents are set.
pub async fn survey(connection: &Connection) -> Result<(Survey, Addressing)> {
    let daemon_set = connection.daemon_set().await?;
    Ok((
        survey::of_cluster(connection.client.clone()).await?,
        installed_addressing(daemon_set.as_ref())?,
    ))
}

pub async fn assigned_subnets(fleet: &Fleet) -> Result<BTreeMap<String, Vec<Subnet>>> {
    let (survey, addressing) = survey(&fleet.connection).await?;
    let assignment = Assignment::new(
        addressing.source.or(survey.evident_source()),
        &survey.cluster,
    )?;
    let nodes = survey.cluster.nodes.values();
    Ok(nodes
        .filter_map(|node| Some((node.name.clone(), assignment.of(node).ok()?)))
        .collect())
}

pub async fn preview(
    connect: impl AsyncFnOnce() -> Result<Connection>,
    options: &Options,
) -> Result<Outlook> {
    let (survey, installed) = match &options.nodes_file {
        Some(path) => (survey::of_file(path)?, Addressing::default()),
        None => survey(&connect().await?).await?,
    };
    let asked = options.addressing.clone().into_addressing();
    let either = |asked: Vec<Subnet>, installed| if asked.is_empty() { installed } else { asked };
    let addressing = Addressing {
        source: asked.source.or(installed.source),
        pod_networks: either(asked.pod_networks, installed.pod_networks),
        service_networks: either(asked.service_networks, installed.service_networks),
        block_prefix: asked.block_prefix.or(installed.block_prefix),
    };
    let predecessors = Predecessors::find(&survey).await;
    Ok(predecessors.beside(plan::preview(survey, addressing).await?))
}

impl Judged for Outlook {
    fn is_well(&self) -> bool {
        !self.has_problems()
    }
}

#[cfg(test)]
mod tests {
    use overlay_agent::model::config::SubnetSource;
    use overlay_agent::model::subnet::listed;
    use serde_json::{Value, json};

    use super::*;

    fn read(args: Value, env: Value) -> Result<Addressing> {
        let agent = json!({ "name": "agent", "args": args, "env": env });
        let spec = json!({ "selector": {}, "template": { "spec": { "containers": [agent] } } });
        installed_addressing(Some(&serde_json::from_value(json!({ "spec": spec }))?))
    }

    #[test]
    fn the_agents_flags_win_over_their_variables() {
        let env = json!([
            { "name": "OVERLAY_POD_NETWORK", "value": "10.1.0.0/16,10.2.0.0/16" },
            { "name": "OVERLAY_SUBNET_SOURCE", "value": "calico" },
        ]);
        let found = read(
            json!([
                "--mtu=9000",
                "--subnet-source",
                "allocate",
                "--block-size=26"
            ]),
            env,
        )
        .unwrap();
        assert_eq!(listed(&found.pod_networks), "10.1.0.0/16, 10.2.0.0/16");
        assert_eq!(
            (found.source, found.block_prefix),
            (Some(SubnetSource::Allocate), Some(26))
        );
        let error = read(json!(["--pod-network=10.1/16"]), json!([])).unwrap_err();
        assert!(format!("{error:#}").contains("10.1/16"));
    }
}
