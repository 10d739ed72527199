mod flags;
mod flannel;

use std::process::ExitCode;

use anyhow::Result;
use overlay_agent::agent;
use overlay_agent::flags::{exit_code, start_logging};

use self::flags::{Flags, LogFormat};

fn run() -> Result<()> {
    let flags: Flags = flannel::parse_with_its_spellings()?;
    start_logging(
        &flags.log_level,
        matches!(flags.log_format, LogFormat::Json),
    )?;
    let (source, http_address) = (flags.cluster.source(), flags.http_address());
    let (config, options) = flags.into_settings()?;
    agent::block_on(agent::run_with(config, options, source, http_address))?
}

fn main() -> ExitCode {
    exit_code("overlay-agent", run().map(|()| ExitCode::SUCCESS))
}
