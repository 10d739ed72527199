use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand, ValueEnum};
use overlay_agent::agent::block_on;
use overlay_agent::apply::uninstall;
use overlay_agent::ctl::peers::Peers;
use overlay_agent::ctl::pods::Pods;
use overlay_agent::ctl::render::{Format, print};
use overlay_agent::ctl::status::NodeStatus;
use overlay_agent::ctl::subnets::Subnets;
use overlay_agent::ctl::{plan, survey};
use overlay_agent::flags::{AddressingFlags, ClusterFlags, PathFlags, exit_code};
use overlay_agent::kernel::loader::ensure_bpffs;

/// Shows and explains overlay's pod network.
#[derive(Parser)]
#[command(name = "overlayctl", version)]
struct Flags {
    #[command(subcommand)]
    command: Command,

    #[arg(short, long, global = true, value_enum, default_value_t = Output::Table)]
    output: Output,

    #[command(flatten)]
    paths: PathFlags,
}

#[derive(Subcommand)]
enum Command {
    /// This node's subnets, datapath, problems and packet counters
    Status,
    /// The other nodes, with their subnets and tunnel ends
    Peers,
    /// This node's pods, and which path each takes
    Pods,
    /// Which node owns which subnet, and pods that are outside their node's; needs no root
    Subnets(Survey),
    /// What each node would get, before installing; changes nothing and needs no root
    Plan(Survey),
    /// Removes overlay from this host; stop the agent first
    Uninstall {
        /// Keep running afterwards, as a DaemonSet's container must
        #[arg(long)]
        stay: bool,
    },
    /// Mounts the BPF file system, if the host has not
    #[command(hide = true)]
    MountBpffs,
}

#[derive(Args)]
struct Survey {
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten)]
    addressing: AddressingFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Table,
    Json,
}

async fn run(flags: Flags) -> Result<ExitCode> {
    let paths = flags.paths.into_paths()?;
    let state = &paths.state;
    let format = match flags.output {
        Output::Table => Format::Table,
        Output::Json => Format::Json,
    };
    match flags.command {
        Command::Status => print(&NodeStatus::read(state)?, format)?,
        Command::Peers => print(&Peers::read(state)?, format)?,
        Command::Pods => print(&Pods::read(state)?, format)?,
        Command::Subnets(Survey { cluster, .. })
            if !cluster.is_given() && state.status().exists() =>
        {
            print(&Subnets::of_this_node(state)?, format)?;
        }
        Command::Subnets(Survey {
            cluster,
            addressing,
        }) => {
            let survey = survey::take(cluster.source()).await?;
            print(
                &Subnets::of_cluster(&survey, &addressing.into_addressing()).await?,
                format,
            )?;
        }
        Command::Plan(Survey {
            cluster,
            addressing,
        }) => {
            let survey = survey::take(cluster.source()).await?;
            print(
                &plan::preview(survey, addressing.into_addressing()).await?,
                format,
            )?;
        }
        Command::Uninstall { stay } => {
            for note in uninstall::run(&paths).await? {
                println!("{note}");
            }
            println!("overlay is removed from this host.");
            if stay {
                // As a container's first process, this one gets no default signal handling.
                let kind = tokio::signal::unix::SignalKind::terminate();
                tokio::signal::unix::signal(kind)?.recv().await;
            }
        }
        Command::MountBpffs => ensure_bpffs(paths.pins.root())?,
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    exit_code("overlayctl", block_on(run(Flags::parse())).flatten())
}
