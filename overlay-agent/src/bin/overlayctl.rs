use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand, ValueEnum};
use overlay_agent::ctl::peers::Peers;
use overlay_agent::ctl::render::{Format, print};
use overlay_agent::ctl::status::NodeStatus;
use overlay_agent::model::paths::{DEFAULT_STATE_DIR, StateDir};

/// Shows overlay's state on this node.
#[derive(Parser)]
#[command(name = "overlayctl", version)]
struct Flags {
    #[command(subcommand)]
    command: Command,

    #[arg(short, long, global = true, value_enum, default_value_t = Output::Table)]
    output: Output,

    /// The agent's --state-dir
    #[arg(long, global = true, env = "OVERLAY_STATE_DIR", default_value = DEFAULT_STATE_DIR)]
    state_dir: PathBuf,
}

#[derive(Subcommand)]
enum Command {
    /// This node's subnets, datapath, problems and packet counters
    Status,
    /// The other nodes, with their subnets and tunnel ends
    Peers,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Table,
    Json,
}

fn run(flags: Flags) -> Result<()> {
    let state = StateDir(flags.state_dir);
    let format = match flags.output {
        Output::Table => Format::Table,
        Output::Json => Format::Json,
    };
    match flags.command {
        Command::Status => print(&NodeStatus::read(&state)?, format),
        Command::Peers => print(&Peers::read(&state)?, format),
    }
}

fn main() -> ExitCode {
    match run(Flags::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("overlayctl: {error:#}");
            ExitCode::FAILURE
        }
    }
}
