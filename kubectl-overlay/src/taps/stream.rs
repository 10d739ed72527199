//! A running `overlayctl trace` or `capture`, as a stream of events.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::channel::mpsc;
use futures::stream::{self, LocalBoxStream};
use futures::{SinkExt, StreamExt};
use kube::api::AttachedProcess;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::fleet::{Fleet, Member};
use crate::{exec, interrupt};

/// For the last packets and the summary, once it has been told to stop.
const GRACE: Duration = Duration::from_secs(10);
const CHUNK: u64 = 64 << 10;

pub enum Event {
    Listening,
    Output(Vec<u8>),
    /// A line of standard error.
    Said(String),
    Failed {
        error: anyhow::Error,
        had_begun: bool,
    },
}

#[derive(Clone, Copy)]
pub enum Framing {
    Lines,
    Bytes,
}

/// Ends every stream that was started with it.
#[derive(Clone)]
pub struct Stopper(watch::Sender<bool>);

impl Stopper {
    pub fn on_interrupt() -> Result<Self> {
        let (stopper, interrupted) = (Self(watch::Sender::new(false)), interrupt::listen()?);
        let own = stopper.clone();
        tokio::spawn(async move {
            interrupted.await;
            own.stop();
        });
        Ok(stopper)
    }

    pub fn stop(&self) {
        self.0.send_replace(true);
    }
}

/// Each event comes with the node's name.
pub fn start<'a>(
    fleet: &'a Fleet,
    member: &'a Member,
    arguments: &'a [String],
    framing: Framing,
    stopper: &Stopper,
) -> LocalBoxStream<'a, (&'a str, Event)> {
    let ((mut sender, events), mut stopped) = (mpsc::channel(16), stopper.0.subscribe());
    let work = async move {
        let mut had_begun = false;
        let outcome = async {
            let mut process = fleet.agent(member)?.start(arguments, true).await?;
            let mut stdin = process.stdin().context("no stream")?;
            let stop = async {
                let _ = stopped.wait_for(|&it| it).await;
                let _ = stdin.shutdown().await;
                sleep(GRACE).await;
            };
            tokio::select! {
                ended = relay(&mut process, framing, sender.clone(), &mut had_begun) => ended,
                () = stop => Ok(()),
            }
        };
        if let Err(error) = outcome
            .await
            .with_context(|| format!("cannot {} on node {}", arguments[0], member.name))
        {
            let _ = sender.send(Event::Failed { error, had_begun }).await;
        }
    };
    let working = stream::once(work).filter_map(async |()| None);
    (stream::select(events, working).map(|event| (member.name.as_str(), event))).boxed_local()
}

async fn relay(
    process: &mut AttachedProcess,
    framing: Framing,
    mut sender: mpsc::Sender<Event>,
    had_begun: &mut bool,
) -> Result<()> {
    let (stdout, stderr) = process
        .stdout()
        .zip(process.stderr())
        .context("no stream")?;
    let (mut stdout, mut said, mut of_output) = (
        BufReader::new(stdout),
        BufReader::new(stderr).lines(),
        sender.clone(),
    );
    let output = async {
        loop {
            let (mut piece, mut limited) = (
                Vec::with_capacity(CHUNK as usize),
                (&mut stdout).take(CHUNK),
            );
            let length = match framing {
                Framing::Lines => limited.read_until(b'\n', &mut piece).await?,
                Framing::Bytes => limited.read_buf(&mut piece).await?,
            };
            if length == 0 {
                return anyhow::Ok(());
            }
            of_output.send(Event::Output(piece)).await?;
        }
    };
    let complaint = async {
        let mut complaint = String::new();
        while let Some(line) = said.next_line().await? {
            if !*had_begun && line.starts_with("Listening") {
                *had_begun = true;
                sender.send(Event::Listening).await?;
            } else if *had_begun && !line.starts_with("overlayctl: ") {
                sender.send(Event::Said(line)).await?;
            } else if complaint.len() < CHUNK as usize {
                complaint += &(line + "\n");
            }
        }
        Ok(complaint)
    };
    let ((), complaint) = tokio::try_join!(output, complaint)?;
    exec::ending(process, &complaint).await
}
