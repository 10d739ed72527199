use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum, value_parser};
use overlay_agent::agent::block_on;
use overlay_agent::ctl::drops::Drops;
use overlay_agent::ctl::explain::{Explanation, Query};
use overlay_agent::ctl::moves::Predecessors;
use overlay_agent::ctl::peers::Peers;
use overlay_agent::ctl::pods::Pods;
use overlay_agent::ctl::render::{Format, emit, print, show};
use overlay_agent::ctl::rotate_key::Rotation;
use overlay_agent::ctl::route::Route;
use overlay_agent::ctl::services::Services;
use overlay_agent::ctl::status::NodeStatus;
use overlay_agent::ctl::subnets::Subnets;
use overlay_agent::ctl::{Selection, Until, capture, plan, survey, trace};
use overlay_agent::ctl::{adopt_installation, uninstall};
use overlay_agent::doctor;
use overlay_agent::flags::{AddressingFlags, ClusterFlags, PathFlags, exit_code};
use overlay_agent::kernel::hooks::detach_unpinned;
use overlay_agent::kernel::loader::ensure_bpffs;

/// Shows and explains overlay's pod network.
#[derive(Parser)]
#[command(name = "overlayctl", version)]
struct Flags {
    #[command(subcommand)]
    command: Command,

    /// The output format
    #[arg(short, long, global = true, value_enum, default_value_t = Output::Table)]
    output: Output,

    #[command(flatten)]
    paths: PathFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Show this node's subnets, datapath, problems and packet counters
    Status(Watch),
    /// List the other nodes, with their subnets, addresses and reachability
    Peers(Watch),
    /// List this node's pods, and whether each uses the eBPF fast path or the kernel path
    Pods(Watch),
    /// List each Service's frontends and backends, and whether eBPF or kube-proxy translates them
    Services {
        /// Only this Service, as NAME, NAMESPACE/NAME or an address
        service: Option<String>,
        #[command(flatten)]
        watch: Watch,
    },
    /// Count dropped packets by reason, and list the flows that policy denies
    Drops(Watch),
    /// Check this node's network, and print a fix for each problem; exits 1 on an error
    Doctor,
    /// Say whether policy allows a connection, and by which rule; exits 1 if it is denied, and 2 on an error
    Explain(Query),
    /// Explain how this node would forward a packet from SOURCE to DESTINATION
    Route {
        /// An IP address, a pod as NAMESPACE/NAME, or a pod on this node as NAME
        source: String,
        /// An IP address, a pod, or svc/NAMESPACE/NAME; a Service may end in :PORT
        destination: String,
    },
    /// Print each packet that eBPF drops or passes to the kernel path, until Ctrl-C
    Trace {
        #[command(flatten)]
        selection: SelectionFlags,
        /// Only this reason, a name from the COUNTER column of `overlayctl status`; repeatable
        #[arg(long, value_delimiter = ',')]
        reason: Vec<String>,
        /// Only dropped packets
        #[arg(long)]
        drops: bool,
    },
    /// Write every packet of a pod, or else the node's fast-path packets, as pcap until Ctrl-C
    Capture {
        #[command(flatten)]
        selection: SelectionFlags,
        /// The file to write [default: standard output, for `| tcpdump -nr -`]
        #[arg(short, long, value_name = "FILE")]
        write: Option<PathBuf>,
        /// How many bytes of each packet to keep
        #[arg(long, default_value_t = 65_000, value_parser = value_parser!(u32).range(64..=65_000))]
        snap_length: u32,
    },
    /// List each node's pod subnets, and any pod with an address outside them; needs no root
    Subnets(Survey),
    /// Preview each node's pod subnet, and how it moves from flannel or Calico; changes nothing and
    /// needs no root
    Plan(Survey),
    /// Replace this node's WireGuard key
    RotateKey,
    /// Remove overlay from this host; stop the agent first
    Uninstall {
        /// Keep running afterwards, so that a DaemonSet does not restart the container
        #[arg(long)]
        stay: bool,
    },
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Mount the BPF file system, if the host has not
    #[command(hide = true)]
    MountBpffs,
    /// Serve or send the traffic of `kubectl overlay test`
    #[command(hide = true, subcommand)]
    TestPod(overlay_agent::ctl::test_pod::Role),
}

#[derive(Args)]
struct Watch {
    /// Print again whenever it changes
    #[arg(short, long)]
    watch: bool,
}

#[derive(Args)]
struct SelectionFlags {
    /// Only packets from or to this pod or address; repeatable
    #[arg(long, visible_alias = "address", value_name = "POD|ADDRESS")]
    pod: Vec<String>,
    /// Only packets from or to this TCP or UDP port
    #[arg(long)]
    port: Option<u16>,
    /// Stop after this many packets
    #[arg(short, long, value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this many seconds
    #[arg(long)]
    seconds: Option<u32>,
    /// Stop when standard input ends, as it does when `kubectl exec -i` is interrupted
    #[arg(long)]
    until_stdin_closes: bool,
}

impl SelectionFlags {
    fn until(&self) -> Until {
        match self.until_stdin_closes {
            true => Until::StdinCloses,
            false => Until::Stopped,
        }
    }
}

impl From<SelectionFlags> for Selection {
    fn from(
        SelectionFlags {
            pod,
            port,
            count,
            seconds,
            ..
        }: SelectionFlags,
    ) -> Self {
        let duration = seconds.map(|seconds| Duration::from_secs(seconds.into()));
        Self {
            ends: pod,
            port,
            count,
            duration,
        }
    }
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
    adopt_installation(state);
    let format = match flags.output {
        Output::Table => Format::Table,
        Output::Json => Format::Json,
    };
    match flags.command {
        Command::Status(Watch { watch }) => show(|| NodeStatus::read(state), format, watch)?,
        Command::Peers(Watch { watch }) => show(|| Peers::read(state), format, watch)?,
        Command::Pods(Watch { watch }) => show(|| Pods::read(state), format, watch)?,
        Command::Services { service, watch } => {
            let read = || {
                service
                    .iter()
                    .try_fold(Services::read(state)?, |all, name| all.only(name))
            };
            show(read, format, watch.watch)?;
        }
        Command::Drops(Watch { watch }) => show(|| Drops::read(state), format, watch)?,
        Command::Doctor => {
            let report = doctor::examine(&paths).await?;
            print(&report, format)?;
            return Ok(if report.healthy {
                ExitCode::SUCCESS
            } else {
                ExitCode::FAILURE
            });
        }
        Command::Explain(query) => {
            let explanation = Explanation::find(&query, state).await?;
            print(&explanation, format)?;
            return Ok(u8::from(!explanation.is_allowed()).into());
        }
        Command::Route {
            source,
            destination,
        } => print(&Route::explain(state, &source, &destination)?, format)?,
        Command::Trace {
            selection,
            reason,
            drops,
        } => {
            let until = selection.until();
            trace::run_until(state, &selection.into(), &reason, drops, format, until).await?;
        }
        Command::Capture {
            selection,
            write,
            snap_length,
        } => {
            let (until, path) = (selection.until(), write.as_deref());
            capture::run_until(state, &selection.into(), path, snap_length, until).await?;
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Flags::command(), "overlayctl", &mut script);
            emit(&String::from_utf8_lossy(&script), Format::Json)?;
        }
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
            let predecessors = Predecessors::find(&survey).await;
            let mut preview = plan::preview(survey, addressing.into_addressing()).await?;
            plan::add_host_problems(&mut preview);
            print(&predecessors.beside(preview), format)?;
        }
        Command::RotateKey => print(&Rotation::run(state).await?, format)?,
        Command::Uninstall { stay } => {
            for note in uninstall::run(&paths).await? {
                emit(&note, Format::Table)?;
            }
            println!("overlay is removed from this host.");
            if stay {
                // As a container's first process, this one gets no default signal handling.
                let kind = tokio::signal::unix::SignalKind::terminate();
                tokio::signal::unix::signal(kind)?.recv().await;
            }
        }
        Command::TestPod(role) => overlay_agent::ctl::test_pod::run(role)?,
        Command::MountBpffs => {
            ensure_bpffs(paths.pins.root())?;
            // The agent's own container lacks the right.
            detach_unpinned(&paths.pins);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    // A script must be able to tell a denial from a failure.
    let is_verdict = matches!(flags.command, Command::Explain(_));
    let result = block_on(run(flags)).flatten();
    match (result.is_err(), exit_code("overlayctl", result)) {
        (true, _) if is_verdict => 2.into(),
        (_, code) => code,
    }
}
