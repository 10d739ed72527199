//! The agent and the plugin in a large cluster and on a full node.

pub mod add;
mod builds;
pub mod connections;
mod moves;
pub mod nodes;
mod plugin;
pub mod policies;
pub mod services;
pub mod subnets;
pub mod wireguard;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use overlay_tests::{Agent, Build, Daemon, Node, VXLAN_DEVICE};

use crate::{made_up, pins};

const PATIENCE: Duration = Duration::from_secs(300);
const MEBIBYTE: f64 = 1_048_576.0;

/// Starts an agent with its default settings. Returns it, and the seconds until it was ready with
/// all `peers` made-up nodes in both the map and the routes; `None` if that took over `limit`.
fn start_agent(
    build: Build,
    node: &Node,
    source: &[&str],
    peers: u32,
    limit: Duration,
) -> Result<Option<(Agent, f64)>> {
    let start = Instant::now();
    let mut agent = Agent::spawn_as(build, node, &[source, &["--peer-probes=true"]].concat());
    while !agent.is_ready() {
        let runs = agent.process.exit_status().is_none();
        ensure!(runs, "the agent ended:\n{}", agent.log());
        if start.elapsed() > limit {
            eprint!("{}", agent.log());
            return Ok(None);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    let seconds = start.elapsed().as_secs_f64();

    let map = node.run(pins::Peers::open)?;
    let is_mapped = |&index: &u32| map.owner_of(made_up::in_subnet(index, 2)).is_some();
    let mapped = (0..peers).filter(is_mapped).count();
    let routes = format!(
        "ip route show root {} dev {VXLAN_DEVICE}",
        made_up::POD_NETWORK
    );
    let routed = node.sh(&routes).lines().count();
    ensure!(
        mapped.min(routed) == peers as usize,
        "the agent was ready with {mapped} of {peers} peers in its map and {routed} in its routes"
    );
    Ok(Some((agent, seconds)))
}

/// Creates so many objects, and returns the result for one of them.
fn side_by_side<T: Default + Send>(
    count: u32,
    create: impl Fn(u32) -> Result<T> + Sync,
) -> Result<T> {
    const WRITERS: u32 = 4;
    let create_share = |first| {
        let mut share = (first..count).step_by(WRITERS as usize);
        share.try_fold(T::default(), |_, index| create(index))
    };
    std::thread::scope(|scope| {
        let writers = Vec::from_iter((0..WRITERS).map(|n| scope.spawn(move || create_share(n))));
        (writers.into_iter()).try_fold(T::default(), |_, writer| writer.join().expect("no panic"))
    })
}

fn peak_rss_mebibytes(process: &Daemon) -> Result<f64> {
    let status = format!("{}/status", process.pid());
    Ok(pins::proc_field(&status, "VmHWM:")? as f64 / 1024.0)
}

fn map_mebibytes(node: &Node) -> Result<f64> {
    Ok(node.run(pins::map_bytes)? as f64 / MEBIBYTE)
}

/// The seconds from `start` until `is_done`, if that is within [`PATIENCE`].
fn poll(start: Instant, pause: Duration, mut is_done: impl FnMut() -> bool) -> Option<f64> {
    while !is_done() {
        (start.elapsed() < PATIENCE).then_some(())?;
        std::thread::sleep(pause);
    }
    Some(start.elapsed().as_secs_f64())
}
