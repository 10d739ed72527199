//! `kubectl overlay trace` and `capture`

mod lines;
mod stream;

use std::io::{self, ErrorKind, IsTerminal, Write};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, value_parser};
use futures::StreamExt;
use futures::stream::select_all;
use k8s_openapi::api::core::v1::Pod;
use overlay_agent::desk::explain::Name;
use overlay_agent::desk::render::{Format, emit};
use overlay_agent::model::subnet::counted;

use self::lines::{Line, Names};
use self::stream::{Event, Framing, Stopper};
use crate::api::{self, timely};
use crate::fleet::{Fleet, Member};
use crate::screen::{self, Verdict};

/// In a cluster of up to this many, every node is traced.
const MOST_TRACED: usize = 20;

#[derive(Args)]
struct Selection {
    /// NAMESPACE/POD
    pod: String,
    /// Only packets from or to this TCP or UDP port
    #[arg(long)]
    port: Option<u16>,
    /// Stop after this many packets
    #[arg(short, long, value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this many seconds
    #[arg(long)]
    seconds: Option<u32>,
}

#[derive(Args)]
pub struct TraceOptions {
    #[command(flatten)]
    selection: Selection,
    /// Only dropped packets
    #[arg(long)]
    drops: bool,
    /// Only this reason; repeatable
    #[arg(long, value_delimiter = ',')]
    reason: Vec<String>,
    /// A node to watch beside the pod's; repeatable [default: all, up to 20]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    node: Vec<String>,
}

#[derive(Args)]
pub struct CaptureOptions {
    #[command(flatten)]
    selection: Selection,
    /// How many bytes of each packet to keep
    #[arg(long, default_value_t = 65_000, value_parser = value_parser!(u32).range(64..=65_000))]
    snap_length: u32,
}

impl Selection {
    /// The pod's node, and the arguments for `overlayctl`.
    async fn find<'a>(&self, fleet: &'a Fleet, verb: &str) -> Result<(&'a Member, Vec<String>)> {
        let Name::Pod(namespace, name) = Name::parse(&self.pod, &fleet.connection.namespace)?
        else {
            bail!("{:?} is no pod; give one as NAMESPACE/POD", self.pod);
        };
        let pod = timely(fleet.connection.within::<Pod>(&namespace).get_opt(&name)).await?;
        let name = format!("{namespace}/{name}");
        let pod = pod
            .with_context(|| format!("there is no pod {name}; `kubectl get pods -A` lists them"))?;
        let (spec, status) = (pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        ensure!(
            spec.host_network != Some(true),
            "the pod {name} is on its host's network; use tcpdump on the node"
        );
        let addresses = status.pod_ips.unwrap_or_default();
        let has_ended = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        ensure!(
            !addresses.is_empty() && !has_ended,
            "the pod {name} has no address; give a running one"
        );
        let mut arguments = vec![verb.to_owned(), "--until-stdin-closes".into()];
        arguments.extend(addresses.iter().map(|it| format!("--pod={}", it.ip)));
        arguments.extend(self.port.map(|it| format!("--port={it}")));
        arguments.extend(self.count.map(|it| format!("--count={it}")));
        arguments.extend(self.seconds.map(|it| format!("--seconds={it}")));
        Ok((
            fleet.member(&spec.node_name.unwrap_or_default())?,
            arguments,
        ))
    }
}

/// A connection can be dropped at its far end too, so other nodes are watched beside the pod's.
pub async fn trace(fleet: &Fleet, options: &TraceOptions, format: Format) -> Result<Verdict> {
    let (home, mut arguments) = options.selection.find(fleet, "trace").await?;
    arguments.extend(options.drops.then(|| "--drops".into()));
    arguments.extend(options.reason.iter().map(|it| format!("--reason={it}")));
    let mut others = fleet.select(&options.node)?;
    others.retain(|it| it.name != home.name && (it.runs_pod() || !options.node.is_empty()));
    if options.node.is_empty() && others.len() >= MOST_TRACED {
        screen::note(
            "Only the pod's node is watched. To see drops at the far end too, add its --node.",
        );
        others.clear();
    }
    let stopper = Stopper::on_interrupt()?;
    let nodes = [home].into_iter().chain(others);
    let started = Vec::from_iter(
        nodes.map(|it| stream::start(fleet, it, &arguments, Framing::Lines, &stopper)),
    );
    let mut waiting = started.len();
    let (mut events, mut names) = (select_all(started), Names::new(fleet));
    let (mut shown, mut watched, mut is_done) = (0, 0, false);
    while let Some((node, event)) = events.next().await {
        let was_waiting = waiting;
        match event {
            Event::Listening => (waiting, watched) = (waiting - 1, watched + 1),
            Event::Output(json) if !is_done => {
                let line = Line::parse(node, &json, &mut names).await?;
                shown += 1;
                is_done =
                    !emit(&line.text(format)?, format)? || Some(shown) == options.selection.count;
            }
            Event::Said(text) if !text.ends_with(", 0 lost.") => {
                screen::note(&format!("On {node}: {text}"))
            }
            Event::Failed { error, .. } if node == home.name => return Err(error),
            Event::Failed { error, had_begun } => {
                waiting -= usize::from(!had_begun);
                screen::note(&format!("Warning: {}", api::describe(&error)));
            }
            _ => {}
        }
        if waiting == 0 && was_waiting > 0 {
            screen::note(&format!(
                "Listening on {}; press Ctrl-C to stop.",
                counted(watched, "node")
            ));
        }
        if is_done {
            stopper.stop();
        }
    }
    screen::note(&format!("{} shown.", counted(shown.into(), "packet")));
    Ok(Verdict::Well)
}

pub async fn capture(fleet: &Fleet, options: &CaptureOptions) -> Result<Verdict> {
    ensure!(
        !io::stdout().is_terminal(),
        "pcap is binary; add `> file.pcap`, or `| wireshark -k -i -`"
    );
    let (home, mut arguments) = options.selection.find(fleet, "capture").await?;
    arguments.push(format!("--snap-length={}", options.snap_length));
    let stopper = Stopper::on_interrupt()?;
    let mut events = stream::start(fleet, home, &arguments, Framing::Bytes, &stopper);
    while let Some((node, event)) = events.next().await {
        match event {
            Event::Listening => {
                screen::note(&format!("Listening on {node}; press Ctrl-C to stop."))
            }
            Event::Output(bytes) => match io::stdout()
                .write_all(&bytes)
                .and_then(|()| io::stdout().flush())
            {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
                written => written.context("cannot write the capture")?,
            },
            Event::Said(text) => screen::note(&text),
            Event::Failed { error, .. } => return Err(error),
        }
    }
    Ok(Verdict::Well)
}
