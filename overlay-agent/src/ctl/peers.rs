//! `overlayctl peers`: which node owns which subnet.

use std::net::IpAddr;

use anyhow::Result;
use serde::Serialize;

use super::render::{View, table};
use crate::model::mac::Mac;
use crate::model::paths::StateDir;
use crate::model::status::Status;
use crate::model::subnet::{Subnet, listed};

#[derive(Serialize)]
pub struct Peers(Vec<Row>);

#[derive(Serialize)]
struct Row {
    name: String,
    subnets: Vec<Subnet>,
    endpoint: Option<IpAddr>,
    vtep_mac: Option<Mac>,
    state: State,
    /// Why it is skipped, or what else is wrong with it.
    problem: Option<String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Routed,
    Skipped,
}

impl Peers {
    pub fn read(state: &StateDir) -> Result<Self> {
        let Status {
            peers, problems, ..
        } = super::saved_status(state)?;
        let mut problems: std::collections::BTreeMap<_, _> = (problems.iter())
            .filter_map(|problem| Some((problem.peer.clone()?, problem.to_string())))
            .collect();
        let mut rows: Vec<Row> = (peers.into_iter())
            .map(|peer| Row {
                problem: problems.remove(&peer.name),
                name: peer.name,
                subnets: peer.subnets,
                endpoint: Some(peer.endpoint),
                vtep_mac: Some(peer.vtep_mac),
                state: State::Routed,
            })
            .collect();
        rows.extend(problems.into_iter().map(|(name, problem)| Row {
            name,
            subnets: Vec::new(),
            endpoint: None,
            vtep_mac: None,
            state: State::Skipped,
            problem: Some(problem),
        }));
        rows.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self(rows))
    }
}

impl View for Peers {
    fn text(&self) -> String {
        let or_dash = |text: String| if text.is_empty() { "-".into() } else { text };
        let rows = self.0.iter().map(|row| {
            let state = match row.state {
                State::Routed => "routed",
                State::Skipped => "skipped",
            };
            [
                row.name.clone(),
                or_dash(listed(&row.subnets)),
                or_dash(listed(row.endpoint)),
                or_dash(listed(row.vtep_mac)),
                match &row.problem {
                    Some(problem) => format!("{state}: {problem}"),
                    None => state.to_owned(),
                },
            ]
        });
        table(
            &["NODE", "SUBNETS", "ENDPOINT", "TUNNEL MAC", "STATE"],
            rows,
        )
    }
}
