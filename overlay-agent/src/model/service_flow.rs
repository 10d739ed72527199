//! Decides what the agent does with one entry of the map of Service flows.

use std::time::Duration;

use overlay_common::services::flag;

/// A flow that lasts this long gets a copy in conntrack. Shorter ones cost conntrack nothing.
const LASTING: Duration = Duration::from_secs(1);
/// As conntrack's, with kube-proxy's setting for the last.
const CLOSED: Duration = Duration::from_secs(10);
const UNANSWERED: Duration = Duration::from_secs(120);
const HALF_CLOSED: Duration = Duration::from_secs(3600);

/// The host's conntrack timeouts, which our flows follow.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub udp: Duration,
    pub udp_stream: Duration,
    pub tcp: Duration,
}

impl Timeouts {
    /// How long a flow may be idle. `active_for` is from its first packet to its last.
    pub fn of(&self, is_tcp: bool, state: u64, active_for: Duration) -> Duration {
        let has = |flags| state & flags != 0;
        match is_tcp {
            true if flag::is_closed(state) => CLOSED,
            true if !has(flag::ESTABLISHED) => UNANSWERED,
            true if has(flag::POD_FIN | flag::BACKEND_FIN) => HALF_CLOSED,
            true => self.tcp,
            false if has(flag::COPIED) || active_for >= LASTING => self.udp_stream.max(self.udp),
            false => self.udp,
        }
    }
}

/// What conntrack has under a flow's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InConntrack {
    NotAsked,
    /// The same translation; for kube-proxy's flow, one that we could still take by mistake.
    Same,
    NothingOrOther,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copies {
    /// Conntrack is nearly full.
    None,
    Lasting,
    /// The flow may take the kernel path at any moment.
    All,
}

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub state: u64,
    pub is_tcp: bool,
    pub age: Duration,
    pub idle: Duration,
    /// Its pod is gone, or for UDP its backend no longer serves.
    pub has_lost_an_end: bool,
    pub in_conntrack: InConntrack,
    pub copies: Copies,
    /// Whether the programs take new flows.
    pub is_gate_open: bool,
    /// Whether all flows are being handed to conntrack for good.
    pub is_draining: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Keep,
    Copy,
    DeleteCopy,
    /// Brings a UDP flow that followed its copy back to the fast path.
    Resume,
    /// Removes it unless a packet comes first.
    Expire,
    /// Removes it and its copy, however busy it is.
    End,
    /// Removes it, and leaves the rest to conntrack.
    Release,
}

impl Flow {
    pub fn step(&self, timeouts: &Timeouts) -> Step {
        let has = |flags| self.state & flags != 0;
        let is_unmatched = self.in_conntrack == InConntrack::NothingOrOther;
        if has(flag::KUBE_PROXY) {
            return match is_unmatched || self.has_lost_an_end || self.is_draining {
                true => Step::Expire,
                false => Step::Keep,
            };
        }
        let active_for = self.age.saturating_sub(self.idle);
        let is_closed = flag::is_closed(self.state);
        let is_idle = self.idle >= timeouts.of(self.is_tcp, self.state, active_for);
        if self.has_lost_an_end {
            return Step::End;
        }
        if is_closed || is_idle {
            return match has(flag::MAY_HAVE_COPY) {
                true => Step::DeleteCopy,
                false if is_idle => Step::Expire,
                false => Step::Keep,
            };
        }
        if has(flag::COPIED) {
            // While we are not looking, kube-proxy decides when a UDP flow moves.
            let follows_copy = has(flag::FOLLOWS_COPY) || !self.is_tcp && !self.is_gate_open;
            return match self.in_conntrack {
                InConntrack::NothingOrOther if follows_copy => Step::Release,
                InConntrack::NothingOrOther => Step::Copy,
                InConntrack::Same if self.is_draining => Step::Release,
                InConntrack::Same if has(flag::FOLLOWS_COPY) && self.is_gate_open => Step::Resume,
                _ => Step::Keep,
            };
        }
        let is_lasting = match self.is_tcp {
            true => has(flag::ESTABLISHED) && self.age >= LASTING,
            false => active_for >= LASTING,
        };
        match self.copies {
            Copies::All => Step::Copy,
            Copies::Lasting if is_lasting => Step::Copy,
            _ if has(flag::MAY_HAVE_COPY) => Step::DeleteCopy,
            _ => Step::Keep,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TIMEOUTS: Timeouts = Timeouts {
        udp: Duration::from_secs(30),
        udp_stream: Duration::from_secs(120),
        tcp: Duration::from_secs(86_400),
    };
    const COPY: u64 = flag::COPIED | flag::MAY_HAVE_COPY;

    fn flow(is_tcp: bool, state: u64, [age, idle]: [u64; 2]) -> Flow {
        Flow {
            state,
            is_tcp,
            age: Duration::from_secs(age),
            idle: Duration::from_secs(idle),
            has_lost_an_end: false,
            in_conntrack: InConntrack::NotAsked,
            copies: Copies::Lasting,
            is_gate_open: true,
            is_draining: false,
        }
    }

    #[test]
    fn a_flow_lives_as_long_as_conntrack_would_keep_it() {
        let open = flag::ESTABLISHED;
        let closed = open | flag::POD_FIN | flag::BACKEND_FIN;
        for (is_tcp, state, times, expected) in [
            (true, 0, [119, 119], Step::Keep),
            (true, 0, [120, 120], Step::Expire),
            (true, open, [0, 0], Step::Keep),
            (true, open, [1, 1], Step::Copy),
            (true, open | COPY, [90_000, 86_399], Step::Keep),
            (true, open | COPY, [90_000, 86_400], Step::DeleteCopy),
            (true, open | COPY | flag::POD_FIN, [4000, 3599], Step::Keep),
            (true, closed | COPY, [5, 0], Step::DeleteCopy),
            (true, closed, [20, 9], Step::Keep),
            (true, closed, [20, 10], Step::Expire),
            (true, flag::RESET, [10, 10], Step::Expire),
            (true, flag::MAY_HAVE_COPY, [0, 0], Step::DeleteCopy),
            (false, 0, [29, 29], Step::Keep),
            (false, 0, [30, 30], Step::Expire),
            (false, 0, [31, 30], Step::Copy),
            (false, COPY, [200, 119], Step::Keep),
            (false, COPY, [200, 120], Step::DeleteCopy),
            (false, 0, [200, 120], Step::Expire),
        ] {
            let flow = flow(is_tcp, state, times);
            assert_eq!(flow.step(&TIMEOUTS), expected, "{flow:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_live_connection_goes_only_once_conntrack_is_known_to_have_it(
            flags in 0..flag::REMOVING,
            idle in 0..100_u64,
            in_conntrack in prop::sample::select(&[InConntrack::NotAsked, InConntrack::Same, InConntrack::NothingOrOther][..]),
            copies in prop::sample::select(&[Copies::None, Copies::Lasting, Copies::All][..]),
            is_gate_open: bool,
            is_draining: bool,
        ) {
            let state = flags & !(flag::KUBE_PROXY | flag::RESET | flag::POD_FIN | flag::FOLLOWS_COPY);
            let flow = Flow { in_conntrack, copies, is_gate_open, is_draining, ..flow(true, state, [100, idle]) };
            let (step, is_copied) = (flow.step(&TIMEOUTS), state & flag::COPIED != 0);
            prop_assert!(![Step::End, Step::Expire].contains(&step));
            prop_assert!(step != Step::DeleteCopy || !is_copied);
            prop_assert_eq!(step == Step::Release, is_draining && is_copied && in_conntrack == InConntrack::Same);
            prop_assert!(is_copied || copies != Copies::All || step == Step::Copy);
        }
    }
}
