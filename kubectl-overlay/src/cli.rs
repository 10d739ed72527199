//! The command line, and the exit codes.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use overlay_agent::desk::render::Format;

use crate::api::{self, Connection};
use crate::fleet::{Fleet, Scope};
use crate::screen::{self, Verdict};
use crate::{bundle, completions, doctor, explain, plan, status, subnets, taps, test};

const FOUND_A_PROBLEM: u8 = 1;
/// clap exits with this too.
const COULD_NOT_RUN: u8 = 2;

/// Checks, tests and explains a cluster's overlay pod network.
///
/// Exits 0 when all is well, 1 when it found a problem, and 2 when it could not run.
#[derive(Parser)]
#[command(name = "kubectl-overlay", bin_name = "kubectl overlay", version)]
struct Flags {
    #[command(subcommand)]
    command: Command,

    /// The output format
    #[arg(short, long, global = true, value_enum, default_value_t = Output::Table)]
    output: Output,

    /// The kubeconfig to use [default: KUBECONFIG, else ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,

    /// For a pod named without one [default: the context's]
    #[arg(short, long, global = true)]
    namespace: Option<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Show each node's agent, subnets and pods, problems first
    Status(Scope),
    /// Show which node owns which subnet, and how full each is
    Subnets(subnets::Options),
    /// Check every node, and print a fix for each problem
    Doctor(Scope),
    /// Start pods, test every path between them, and remove them
    Test(test::Options),
    /// Follow one connection: Service, policy, path, wire format and MTU
    Explain(explain::Options),
    /// Print a pod's dropped packets, and those that take the kernel path
    Trace(taps::TraceOptions),
    /// Write a pod's packets to standard output, as pcap
    Capture(taps::CaptureOptions),
    /// Preview an installation; changes nothing
    Plan(plan::Options),
    /// Collect what a bug report needs into one archive
    Bundle(bundle::Options),
    /// Print completions of `kubectl-overlay` for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Table,
    Json,
}

async fn run(flags: Flags) -> Result<Verdict> {
    let format = match flags.output {
        Output::Table => Format::Table,
        Output::Json => Format::Json,
    };
    let connect = async || {
        let (path, context) = (flags.kubeconfig.as_deref(), flags.context.as_deref());
        Connection::open(path, context, flags.namespace.as_deref()).await
    };
    let fleet = async || Fleet::list(connect().await?).await;
    match &flags.command {
        Command::Status(scope) => {
            screen::show(&status::read(&fleet().await?, scope).await?, format)
        }
        Command::Subnets(options) => {
            screen::show(&subnets::read(&connect().await?, options).await?, format)
        }
        Command::Doctor(scope) => {
            screen::show(&doctor::examine(&fleet().await?, scope).await?, format)
        }
        Command::Test(options) => screen::show(&test::run(&fleet().await?, options).await?, format),
        Command::Explain(options) => {
            screen::show(&explain::follow(&fleet().await?, options).await?, format)
        }
        Command::Trace(options) => taps::trace(&fleet().await?, options, format).await,
        Command::Capture(options) => taps::capture(&fleet().await?, options).await,
        Command::Plan(options) => screen::show(&plan::preview(connect, options).await?, format),
        Command::Bundle(options) => {
            screen::show(&bundle::write(&fleet().await?, options).await?, format)
        }
        Command::Completions { shell } => completions::for_shell(*shell, Flags::command()),
    }
}

pub fn main() -> ExitCode {
    if completions::answer_kubectl(Flags::command()) {
        return ExitCode::SUCCESS;
    }
    let flags = Flags::parse();
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let outcome = (builder.enable_all().build())
        .map_err(anyhow::Error::from)
        .and_then(|runtime| {
            let outcome = runtime.block_on(run(flags));
            // A lookup of the server's name may still block a thread.
            runtime.shutdown_background();
            outcome
        });
    match outcome {
        Ok(Verdict::Well) => ExitCode::SUCCESS,
        Ok(Verdict::Problem) => FOUND_A_PROBLEM.into(),
        Err(error) => {
            screen::note(&format!("kubectl overlay: {}", api::describe(&error)));
            COULD_NOT_RUN.into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubectl_is_offered_the_commands_and_then_their_flags() {
        Flags::command().debug_assert();
        let offer = |line: &str| {
            completions::candidates(
                Flags::command(),
                &Vec::from_iter(line.split(' ').map(String::from)),
            )
        };
        assert_eq!(offer("s"), ["status", "subnets"]);
        assert_eq!(offer("--context lab do"), ["doctor"]);
        assert_eq!(offer("test --sp"), ["--speed"]);
        assert_eq!(offer("trace shop/web --con"), ["--context"]);
        assert_eq!(offer("status --output j"), ["json"]);
    }
}
