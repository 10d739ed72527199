//! `kubectl overlay test`

mod causes;
mod checks;
mod report;
mod site;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, value_parser};
use futures::future::join_all;
use overlay_agent::desk::trial::{Failures, Trial};
use overlay_agent::model::subnet::counted;
use tokio::time::timeout;

use self::checks::{Check, Kind, Sender};
use self::report::{Measurement, Outcome};
use self::site::{Site, Station};
use crate::answers::{Peer, Status};
use crate::exec::Place;
use crate::fleet::{Fleet, Member, spread};
use crate::screen::{self, some};
use crate::{api, interrupt};

/// The pairs grow with its square.
const MOST_NODES: usize = 10;
const SPEED_SECONDS: u64 = 5;
/// Beyond what a command in a pod was told to take.
const SLACK: Duration = Duration::from_secs(45);

#[derive(Args)]
pub struct Options {
    /// Test this node; repeatable, up to 10 [default: a sample of the ready ones]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    node: Vec<String>,
    /// The size of that sample
    #[arg(long, value_name = "NODES", default_value_t = 4, conflicts_with = "node", value_parser = value_parser!(u8).range(1..=MOST_NODES as i64))]
    sample: u8,
    /// Also measure throughput and latency between the first two nodes; this fills their link
    #[arg(long)]
    speed: bool,
    /// How long a path may take to start working
    #[arg(long, value_name = "SECONDS", default_value_t = 15, value_parser = value_parser!(u64).range(1..=600))]
    timeout: u64,
}

pub async fn run(fleet: &Fleet, options: &Options) -> Result<Outcome> {
    let mut members = fleet.select(&options.node)?;
    members.retain(|it| !it.is_windows);
    let (ready, unready): (Vec<&Member>, Vec<_>) = members
        .iter()
        .partition(|it| it.seems_ready() && it.runs_pod());
    let chosen = spread(
        &ready,
        if options.node.is_empty() {
            options.sample.into()
        } else {
            ready.len()
        },
    );
    ensure!(
        chosen.len() <= MOST_NODES,
        "--node names {} nodes; give at most {MOST_NODES}",
        chosen.len()
    );
    ensure!(
        !chosen.is_empty(),
        "no node has a ready agent pod; `kubectl overlay doctor` shows why"
    );
    ensure!(
        !options.speed || chosen.len() > 1,
        "--speed needs two nodes with ready agents"
    );
    let mut outcome = Outcome::new(members.len());
    if !unready.is_empty() {
        let names = some(&Vec::from_iter(unready.iter().map(|it| &it.name)), 5);
        outcome.errors.push(format!("not tested, because the Node or its agent is not ready: {names}; `kubectl overlay doctor` shows why"));
    }
    let mut agents = Vec::new();
    for (member, answer) in fleet
        .ask_each::<Status>(&chosen, &["status"], SLACK)
        .await?
    {
        match answer {
            Ok(status) => agents.push((member, status)),
            Err(why) => outcome.errors.push(format!(
                "the agent on {} does not answer: {why}",
                member.name
            )),
        }
    }
    // --speed goes from the first node that was named.
    agents.sort_by_key(|(member, _)| chosen.iter().position(|it| it.name == member.name));

    let (interrupted, site) = (interrupt::listen()?, Site::new(fleet));
    let tested = tokio::select! {
        tested = test(&site, agents, options, &mut outcome) => tested,
        () = interrupted => Err(anyhow!("interrupted")),
    };
    let removed = site.remove().await;
    if let (Err(_), Err(error)) = (&tested, &removed) {
        screen::note(&format!("Warning: {}", api::describe(error)));
    }
    tested?;
    outcome
        .errors
        .extend(removed.err().map(|it| api::describe(&it)));
    Ok(outcome.finish())
}

async fn test<'a>(
    site: &Site<'a>,
    agents: Vec<(&'a Member, Status)>,
    options: &Options,
    outcome: &mut Outcome,
) -> Result<()> {
    let (stations, errors) = site.build(agents).await?;
    outcome.errors.extend(errors);
    outcome.nodes = stations.iter().map(|it| it.member.name.clone()).collect();
    let dns = site.name_to_resolve().await?;
    outcome.not_tested = checks::omissions(&stations, dns.is_some());
    let mut checks = checks::between(&stations, dns.as_ref());
    screen::note(&format!(
        "Making {}.",
        counted(checks.len() as u128, "check")
    ));
    let senders = stations
        .iter()
        .flat_map(|it| [(it, Sender::Pod), (it, Sender::Node)]);
    let batches = senders.map(|(station, sender)| {
        let own = checks.extract_if(.., |it| {
            it.from == station.member.name && it.sender == sender
        });
        make(site, station, sender, own.collect(), options.timeout)
    });
    for batch in join_all(Vec::from_iter(batches)).await {
        outcome.checks.extend(batch?);
    }
    for station in stations.iter().filter(|it| it.agent.encrypts()) {
        let peers: Vec<Peer> = site.fleet.ask(station.member, &["peers"]).await?;
        outcome.checks.extend(checks::encryption(
            &station.member.name,
            &outcome.nodes,
            &peers,
        ));
    }
    causes::find(site.fleet, &stations, &mut outcome.checks).await;
    if let ([from, to, ..], true) = (&stations[..], options.speed)
        && !outcome
            .checks
            .iter()
            .any(|it| it.kind == Kind::Pod && it.failure.is_some())
    {
        outcome.speed = Some(measure(site, from, to).await?);
    }
    Ok(())
}

async fn make(
    site: &Site<'_>,
    station: &Station<'_>,
    sender: Sender,
    mut checks: Vec<Check>,
    seconds: u64,
) -> Result<Vec<Check>> {
    let place = match sender {
        Sender::Pod => site.pod(station),
        Sender::Node => site.fleet.agent(station.member)?,
    };
    let trials = serde_json::to_string(&Vec::<&Trial>::from_iter(
        checks.iter().flat_map(|it| &it.trial),
    ))?;
    let failures: Failures = (in_pod(&place, "try", seconds, &trials).await)
        .with_context(|| format!("cannot test from node {}", station.member.name))?;
    ensure!(
        failures.len() == checks.len(),
        "node {} left checks out",
        station.member.name
    );
    for (check, failure) in checks.iter_mut().zip(failures) {
        check.failure = failure;
    }
    Ok(checks)
}

async fn measure(site: &Site<'_>, from: &Station<'_>, to: &Station<'_>) -> Result<Measurement> {
    let (near, far) = (from.member.name.clone(), to.member.name.clone());
    screen::note(&format!(
        "Measuring from {near} to {far}, for {SPEED_SECONDS} s."
    ));
    let speed = in_pod(
        &site.pod(from),
        "speed",
        SPEED_SECONDS,
        &to.open[0].to_string(),
    )
    .await?;
    Ok(Measurement {
        from: near,
        to: far,
        speed,
    })
}

async fn in_pod<T: serde::de::DeserializeOwned>(
    place: &Place<'_>,
    role: &str,
    seconds: u64,
    argument: &str,
) -> Result<T> {
    let arguments = ["test-pod", role, &format!("--seconds={seconds}"), argument];
    let answer = timeout(Duration::from_secs(seconds) + SLACK, place.ask(&arguments)).await;
    answer.context("its kubelet did not answer in time")?
}
