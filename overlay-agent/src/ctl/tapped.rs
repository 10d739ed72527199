//! What `trace` and `capture` share: reading a tap, and writing what is made of it, until told to stop.

mod client;
mod ends;
mod fast_tap;
mod output;
mod packet;

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;

use self::client::Client;
pub use self::client::Until;
pub use self::ends::Ends;
use self::fast_tap::FastTap;
pub use self::output::{Output, say};
pub use self::packet::{Flow, HEADERS, Packet, protocol_name};
use super::names::Names;
use crate::model::config::Datapath;
use crate::model::paths::StateDir;

const IDLE_PAUSE: Duration = Duration::from_millis(10);
const BUSY_PAUSE: Duration = Duration::from_millis(1);
const RENEWAL_PERIOD: Duration = Duration::from_secs(1);

pub struct Selection {
    /// Addresses or pod names. Empty selects all.
    pub ends: Vec<String>,
    pub port: Option<u16>,
    pub count: Option<u64>,
    pub duration: Option<Duration>,
}

/// What the programs have copied since the last batch.
pub struct Batch {
    pub packets: Vec<Packet>,
    /// Every packet from before this time is in this batch or an earlier one.
    pub complete_until: SystemTime,
    pub is_last: bool,
    /// How many more records are wanted.
    pub room: usize,
}

/// Turns packets into output.
pub trait Recorder {
    const TAP: u32;

    fn snap_length(&self) -> u32;

    /// What comes before the first record.
    fn preamble(&self) -> Result<Vec<u8>>;

    /// One for each selected packet, of the batch or of the recorder's own sources.
    fn records(&mut self, batch: Batch, names: &Names) -> Result<Vec<Vec<u8>>>;

    /// Catches up with the node's pods and policies.
    fn refresh(&mut self, names: &Names);

    /// How many packets its own sources have missed.
    fn lost(&self) -> u64;
}

pub fn has_programs(names: &Names) -> bool {
    names.status.datapath != Some(Datapath::Kernel)
}

/// Writes the recorder's records, and ends by saying how many packets were lost.
pub async fn run<R: Recorder>(
    state: &StateDir,
    mut names: Names,
    selection: &Selection,
    until: Until,
    mut recorder: R,
    mut output: Output,
) -> Result<()> {
    let mut client = Client::new(until, selection.duration.is_some())?;
    let snap_length = recorder.snap_length();
    let open = |names: &Names| {
        let open = || FastTap::open(&names.status.pin_dir, state, R::TAP, snap_length);
        has_programs(names).then(open).transpose()
    };
    let mut tap = open(&names)?;
    output.begin(&recorder.preamble()?)?;
    say("Listening; press Ctrl-C to stop.");

    let mut room = selection.count.map_or(usize::MAX, |count| count as usize);
    let (began, mut renewed_at, mut is_last) = (Instant::now(), Instant::now(), false);
    loop {
        let mut pause = BUSY_PAUSE;
        // While the output is behind, packets wait in the kernel's buffers, which have a limit.
        if output.unwritten() == 0 || is_last {
            let batch = Batch {
                complete_until: SystemTime::now(),
                packets: tap.as_mut().map_or(Ok(Vec::new()), FastTap::drain)?,
                is_last,
                room,
            };
            if batch.packets.is_empty() {
                pause = IDLE_PAUSE;
            }
            let records = recorder.records(batch, &names)?;
            room -= records.len();
            output.push(records);
        }
        if is_last {
            break;
        }
        output.flush()?;
        client.watch(pause, &output).await;
        is_last = client.has_left()
            || room == 0
            || (selection.duration).is_some_and(|limit| began.elapsed() >= limit);
        if is_last {
            tap.iter_mut().try_for_each(FastTap::stop)?;
        } else if renewed_at.elapsed() >= RENEWAL_PERIOD && !client::is_stalled(&output) {
            match &mut tap {
                Some(tap) => tap.renew()?,
                None => tap = open(&names).unwrap_or_default(),
            }
            names = Names::read(state).unwrap_or(names);
            recorder.refresh(&names);
            renewed_at = Instant::now();
        }
    }
    let lost = recorder.lost() + tap.map_or(0, |tap| tap.lost());
    drop(recorder);
    output.flush()?;
    while client.waits_for(&output) {
        client.watch(BUSY_PAUSE, &output).await;
        output.flush()?;
    }
    let (shown, lost) = (output.written(), lost + output.unwritten() as u64);
    say(&format!("{shown} packets shown, {lost} lost."));
    Ok(())
}
