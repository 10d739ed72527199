//! What to send to one peer next, and what its answers mean. There is no I/O here.
//!
//! Small and full-sized probes alternate. Lost small ones mark the peer unreachable; lost
//! full-sized ones start a search for the path MTU.

use std::time::{Duration, Instant};

use crate::model::health::{PeerHealth, Reach};

pub const HEALTHY_PERIOD: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(1);
/// A search waits this long, or a few round trips.
const SEARCH_TIMEOUT: Duration = Duration::from_millis(200);
const SEARCH_PERIOD: Duration = Duration::from_secs(60);
/// Losses in a row before they count.
const MAX_LOSSES: u8 = 3;
/// How long a received probe counts as recent. A failing peer sends one a second.
const RECENT: Duration = Duration::from_secs(3);
/// Every IPv4 path carries this much.
const SMALLEST: u32 = 576;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub sequence: u16,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Small,
    /// A small one, and one on the underlay that tells the peer whether its own probes arrive.
    Diagnostic {
        receives_from_peer: bool,
    },
    /// A tunnel packet of this size, which must not be fragmented.
    Sized(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Echo {
    Reply {
        sequence: u16,
    },
    /// Another agent's probe.
    Request {
        receives_from_us: bool,
    },
}

pub struct PeerProbe {
    pub health: PeerHealth,
    /// The tunnel packet size that this node would like to send.
    largest: u32,
    due: Instant,
    sequence: u16,
    outstanding: Option<(Kind, Instant)>,
    last_was_small: bool,
    small_losses: u8,
    sized_losses: u8,
    search: Option<Search>,
    searched_at: Option<Instant>,
    answered_on_underlay: Option<Instant>,
    received_in_tunnel: Option<Instant>,
    peer_receives_from_us: Option<Instant>,
    has_changed: bool,
}

#[derive(Clone, Copy)]
struct Search {
    passes: Option<u32>,
    /// `None` until the largest size has been tried.
    fails: Option<u32>,
}

impl PeerProbe {
    pub fn new(largest: u32, now: Instant) -> Self {
        Self {
            health: PeerHealth::default(),
            largest,
            due: now,
            sequence: 0,
            outstanding: None,
            last_was_small: false,
            small_losses: 0,
            sized_losses: 0,
            search: None,
            searched_at: None,
            answered_on_underlay: None,
            received_in_tunnel: None,
            peer_receives_from_us: None,
            has_changed: true,
        }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.due
    }

    /// Whether a result depends on the next probe.
    pub fn is_urgent(&self) -> bool {
        self.search.is_some() || (1..=MAX_LOSSES).contains(&self.small_losses)
    }

    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    pub fn receive(&mut self, echo: Echo, through_tunnel: bool, now: Instant) {
        match (echo, through_tunnel) {
            (Echo::Reply { sequence }, true) if sequence == self.sequence => self.answered(now),
            (Echo::Reply { .. }, true) => {}
            (Echo::Reply { .. }, false) => self.answered_on_underlay = Some(now),
            (Echo::Request { .. }, true) => self.received_in_tunnel = Some(now),
            (Echo::Request { receives_from_us }, false) => {
                self.answered_on_underlay = Some(now);
                self.peer_receives_from_us = receives_from_us.then_some(now);
                // The peer is losing probes, and needs to know whether they arrive here.
                self.due = self.due.min(now + TIMEOUT);
            }
        }
    }

    /// Call when due. `period` is the pause between probes of a healthy peer.
    pub fn next(&mut self, now: Instant, period: Duration) -> Request {
        if let Some((kind, _)) = self.outstanding.take() {
            self.lost(kind, now);
        }
        let may_search = self.searched_at.is_none_or(|at| now - at >= SEARCH_PERIOD);
        if self.health.path_mtu.is_some() && may_search && self.small_losses == 0 {
            self.begin_search(now);
        }
        let (kind, wait) = match self.search {
            _ if self.small_losses > 0 => {
                let receives_from_peer = is_recent(self.received_in_tunnel, now);
                (Kind::Diagnostic { receives_from_peer }, TIMEOUT)
            }
            Some(search) => {
                let round_trip =
                    Duration::from_micros(self.health.round_trip_micros.unwrap_or(0).into());
                (
                    Kind::Sized(self.size_to_try(search)),
                    SEARCH_TIMEOUT.max(round_trip * 3),
                )
            }
            None if self.last_was_small => (
                Kind::Sized(self.health.path_mtu.unwrap_or(self.largest)),
                period,
            ),
            None => (Kind::Small, period),
        };
        self.last_was_small = !matches!(kind, Kind::Sized(_));
        self.sequence = self.sequence.wrapping_add(1);
        self.outstanding = Some((kind, now));
        self.due = now + wait;
        Request {
            sequence: self.sequence,
            kind,
        }
    }

    fn answered(&mut self, now: Instant) {
        let Some((kind, sent)) = self.outstanding.take() else {
            return;
        };
        self.small_losses = 0;
        self.health.round_trip_micros = (now - sent).as_micros().try_into().ok();
        self.set_reach(Reach::Up);
        if let Kind::Sized(size) = kind {
            self.sized_losses = 0;
            self.update_search(|search| search.passes = Some(size));
        }
    }

    fn lost(&mut self, kind: Kind, now: Instant) {
        let Kind::Sized(size) = kind else {
            self.small_losses = self.small_losses.saturating_add(1);
            self.sized_losses = 0;
            if self.small_losses > MAX_LOSSES {
                self.search = None;
                self.health.round_trip_micros = None;
                self.set_reach(self.diagnosis(now));
            }
            return;
        };
        self.sized_losses += 1;
        if self.sized_losses >= MAX_LOSSES - 1 {
            self.sized_losses = 0;
            if self.search.is_some() {
                self.update_search(|search| search.fails = Some(size));
            } else if self.health.path_mtu.is_some()
                || self.searched_at.is_none_or(|at| now - at >= SEARCH_PERIOD)
            {
                self.begin_search(now);
            }
        }
    }

    fn diagnosis(&self, now: Instant) -> Reach {
        let [underlay, inbound, outbound] = [
            self.answered_on_underlay,
            self.received_in_tunnel,
            self.peer_receives_from_us,
        ]
        .map(|at| is_recent(at, now));
        match (inbound, outbound) {
            (true, false) => Reach::BlockedOutbound,
            (false, true) => Reach::BlockedInbound,
            _ if underlay || inbound => Reach::Blocked,
            _ => Reach::HostDown,
        }
    }

    fn set_reach(&mut self, reach: Reach) {
        self.has_changed |= std::mem::replace(&mut self.health.reach, reach) != reach;
    }

    fn begin_search(&mut self, now: Instant) {
        self.search.get_or_insert(Search {
            passes: None,
            fails: None,
        });
        self.searched_at = Some(now);
    }

    fn size_to_try(&self, search: Search) -> u32 {
        match search {
            Search { fails: None, .. } => self.largest,
            Search { passes: None, .. } => SMALLEST,
            Search {
                passes: Some(passes),
                fails: Some(fails),
            } => passes.midpoint(fails),
        }
    }

    fn update_search(&mut self, learn: impl FnOnce(&mut Search)) {
        let Some(search) = &mut self.search else {
            return;
        };
        learn(search);
        let path_mtu = match *search {
            Search {
                passes: Some(_),
                fails: None,
            } => None,
            Search {
                passes: Some(passes),
                fails: Some(fails),
            } if fails - passes <= 1 => Some(passes),
            // Not even the smallest passes, so size is not the reason.
            Search {
                passes: None,
                fails: Some(SMALLEST),
            } => self.health.path_mtu,
            _ => return,
        };
        self.search = None;
        self.has_changed |= std::mem::replace(&mut self.health.path_mtu, path_mtu) != path_mtu;
    }
}

fn is_recent(time: Option<Instant>, now: Instant) -> bool {
    time.is_some_and(|time| now - time <= RECENT)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Runs the probe for `seconds` over a path that carries `mtu`, and returns the probes sent.
    fn simulate(probe: &mut PeerProbe, now: &mut Instant, seconds: u32, mtu: u32) -> u32 {
        let mut sent = 0;
        for _ in 0..seconds * 10 {
            *now += Duration::from_millis(100);
            if let Some(Request { sequence, kind }) =
                probe.is_due(*now).then(|| probe.next(*now, HEALTHY_PERIOD))
            {
                sent += 1;
                if mtu > 0 && !matches!(kind, Kind::Sized(size) if size > mtu) {
                    probe.receive(Echo::Reply { sequence }, true, *now);
                }
            }
        }
        sent
    }

    #[test]
    fn a_healthy_peer_gets_under_one_probe_a_second_and_a_silent_one_is_down() {
        let mut now = Instant::now();
        let mut probe = PeerProbe::new(1500, now);
        assert_eq!(simulate(&mut probe, &mut now, 200, 1500), 100);
        assert_eq!(
            (probe.health.reach, probe.health.path_mtu),
            (Reach::Up, None)
        );
        simulate(&mut probe, &mut now, 12, 0);
        assert_eq!(
            (probe.health.reach, probe.health.path_mtu),
            (Reach::HostDown, None)
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_narrow_hop_is_measured_exactly_and_forgotten_when_it_goes(mtu in SMALLEST..9000) {
            let mut now = Instant::now();
            let mut probe = PeerProbe::new(9000, now);
            simulate(&mut probe, &mut now, 7, 9000);
            simulate(&mut probe, &mut now, 20, mtu);
            prop_assert_eq!((probe.health.reach, probe.health.path_mtu), (Reach::Up, Some(mtu)));
            simulate(&mut probe, &mut now, 65, 9000);
            prop_assert_eq!(probe.health.path_mtu, None);
        }
    }
}
