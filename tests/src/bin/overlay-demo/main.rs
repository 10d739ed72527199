//! `cargo xtask demo`: three nodes with real agents and pods, and a tour of what they do.

mod cluster;
mod keep;
mod tour;

use std::process::ExitCode;

use clap::Parser;
use overlay_tests::Datapath;

use self::cluster::Cluster;

/// Runs a three-node pod network in namespaces, shows it at work, and cleans up.
#[derive(Parser)]
#[command(bin_name = "cargo xtask demo")]
struct Options {
    /// Leave the network running in the background, to explore
    #[arg(long)]
    keep: bool,
    #[arg(long, value_enum, default_value_t = Datapath::Tc)]
    datapath: Datapath,
}

fn main() -> anyhow::Result<ExitCode> {
    let options = Options::parse();
    let start_and_show = || {
        tour::heading("Starting an API server and three nodes, each with an agent and a pod");
        let cluster = Cluster::start(options.datapath);
        tour::show(&cluster, options.datapath);
        cluster
    };
    if options.keep {
        return keep::in_background(start_and_show);
    }
    drop(start_and_show());
    tour::heading("Cleaned up");
    println!("`cargo xtask demo --keep` leaves the network running to explore.");
    Ok(ExitCode::SUCCESS)
}
