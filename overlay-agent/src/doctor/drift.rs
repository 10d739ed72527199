//! Compares the kernel with the agent's last plan, through the agent's own resources.

use std::sync::Arc;

use anyhow::Result;

use super::Finding;
use crate::model::code::Code;
use crate::model::config::Config;
use crate::model::desired::Desired;
use crate::model::options::SavedSettings;
use crate::model::paths::Paths;
use crate::model::plan::Local;
use crate::model::policy::mode::SavedPolicy;
use crate::model::status::Status;
use crate::model::subnet::listed;
use crate::model::transport::SavedTransports;
use crate::resource::pinned::Pinned;
use crate::resource::policy::rules;
use crate::resource::ruleset::TABLE;
use crate::resource::{self, Context, Machine};

const ROWS_SHOWN: usize = 5;
const FIX: &str = "start overlay-agent, or restart it if it is running; it puts this back";

pub async fn find(paths: &Paths, status: &Status, local: &Local) -> Result<Vec<Finding>> {
    let pins = status.pin_dir.clone();
    let paths = Paths {
        pins: pins.clone(),
        ..paths.clone()
    };
    let config = Config::with_paths(status.node.clone(), paths);
    let mut machine = Machine::new(config, Arc::new(Pinned::new(pins, None)))?;
    machine.is_observer = true;
    machine.options = SavedSettings::read(&machine.config.paths.state).options;
    let desired = Desired::running(local.clone(), status.peers.clone(), status.datapath);
    machine
        .set_desired(desired.with_transports(SavedTransports::read(&machine.config.paths.state)));

    let running = super::connected_pods(&machine.netlink, &machine.store).await?;
    let cx = Context::with_pods(&Arc::new(machine), running);

    let mut findings: Vec<Finding> = Vec::new();
    for resource in resource::all() {
        // Causes come first, and hide their effects.
        let is_new = |code: &str| findings.iter().all(|found| found.problem.code != code);
        let Some((code, message)) = resource
            .kind()
            .finding
            .filter(|(code, _)| is_new(code.name()))
        else {
            continue;
        };
        let rows = resource
            .drift(&cx)
            .await
            .unwrap_or_else(|error| vec![format!("{error:#}")]);
        let mut evidence = listed(rows.iter().take(ROWS_SHOWN));
        if rows.len() > ROWS_SHOWN {
            evidence += &format!(" and {} more", rows.len() - ROWS_SHOWN);
        }
        findings.extend((!rows.is_empty()).then(|| code.error(message, FIX).shown_by(evidence)));
    }
    Ok(findings)
}

pub fn policy_rules(paths: &Paths) -> Result<Option<Finding>> {
    let is_needed = SavedPolicy::read(&paths.state).is_some_and(|saved| saved.has_rules());
    Ok((is_needed && !rules::exist()?).then(|| {
        let message = "the nftables rules for policy are gone, so pods' traffic on the kernel path is not judged";
        (Code::RulesMissing.error(message, FIX)).shown_by(format!("table {TABLE} has no chains for policy"))
    }))
}
