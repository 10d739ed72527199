//! For `trace`: the flows that nftables denies. It keeps no copy of a packet, only when it last saw one.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use overlay_common::outcome::Action;
use overlay_common::policy::Refusal;

use super::counters::Meaning;
use super::tapped::{Flow, Packet, protocol_name};
use crate::model::policy::mode::Mode;
use crate::resource::policy::denials::{self, AUDITED, Denial};

const PERIOD: Duration = Duration::from_millis(250);
/// The kernel's times are coarse.
const SLACK: Duration = Duration::from_millis(100);

pub struct RuleDenials {
    /// `None` while the node has no rules for policy.
    pub mode: Option<Mode>,
    polled_at: Instant,
    seen_at: BTreeMap<Denial, SystemTime>,
}

impl RuleDenials {
    pub fn new(mode: Option<Mode>) -> Self {
        let mut new = Self {
            mode,
            polled_at: Instant::now(),
            seen_at: BTreeMap::new(),
        };
        new.read();
        new
    }

    /// Those seen since the last call. It looks only now and then, and on the last call.
    pub fn poll(&mut self, is_last: bool) -> Vec<Packet> {
        match is_last || self.polled_at.elapsed() >= PERIOD {
            true => self.read(),
            false => Vec::new(),
        }
    }

    fn read(&mut self) -> Vec<Packet> {
        let Some(mode) = self.mode else {
            return Vec::new();
        };
        let (all, now) = (denials::of_kernel_path(mode), SystemTime::now());
        let mut before = std::mem::take(&mut self.seen_at);
        self.polled_at = Instant::now();
        let (name, action) = match mode {
            Mode::Audit => (AUDITED, Action::Note),
            _ => (Refusal::Denied.name(), Action::Drop),
        };
        let packet = |(denial, age): (Denial, Duration)| {
            let (time, earlier) = (now - age, before.remove(&denial));
            let is_new = earlier.is_none_or(|earlier| time > earlier + SLACK);
            self.seen_at
                .insert(denial, earlier.filter(|_| !is_new).unwrap_or(time));
            is_new.then(|| Packet {
                time,
                outcome: Meaning {
                    slot: Refusal::Denied.slot(),
                    name,
                    action,
                    help: Refusal::Denied.help(),
                    tap: None,
                },
                frame: Vec::new(),
                length: 0,
                flow: Some(Flow {
                    protocol: protocol_name(denial.protocol.into()),
                    source: denial.source,
                    destination: denial.destination,
                    source_port: None,
                    destination_port: denial.port,
                }),
                sender: None,
            })
        };
        all.into_iter().filter_map(packet).collect()
    }
}
