mod flags;
mod flannel;

use std::io::{IsTerminal, stderr};
use std::process::ExitCode;

use anyhow::{Context, Result};
use overlay_agent::agent;
use tracing_subscriber::EnvFilter;

use self::flags::{Flags, LogFormat};

fn start_logging(flags: &Flags) -> Result<()> {
    let level = &flags.log_level;
    // The libraries warn of every retry and of every attribute that a newer kernel has.
    let filter = EnvFilter::try_new(format!(
        "kube_client=off,netlink_packet_route=error,netlink_proto=error,{level}"
    ))
    .with_context(|| format!("--log-level {level:?} is no filter; try info or debug"))?;
    let logger = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(stderr);
    match flags.log_format {
        LogFormat::Text => logger.with_ansi(stderr().is_terminal()).init(),
        LogFormat::Json => logger.json().flatten_event(true).init(),
    }
    Ok(())
}

fn run() -> Result<()> {
    let flags: Flags = flannel::parse_with_its_spellings()?;
    start_logging(&flags)?;
    let (source, http_address) = (flags.cluster.source(), flags.http_address());
    agent::block_on(agent::run(flags.into_config()?, source, http_address))?
}

fn main() -> ExitCode {
    overlay_agent::flags::exit_code("overlay-agent", run().map(|()| ExitCode::SUCCESS))
}
