//! The programs' counters: each packet's outcome, and what they note about Services.

use overlay_common::outcome::{Action, Outcome};
use overlay_common::policy::Refusal;
use overlay_common::services::Event;
use overlay_common::tap::{CAPTURE, TRACE};

#[derive(Clone, Copy)]
pub struct Meaning {
    pub slot: u32,
    pub name: &'static str,
    pub action: Action,
    pub help: &'static str,
    /// The tap that gets a copy of each such packet.
    pub tap: Option<u32>,
}

pub fn all() -> impl Iterator<Item = Meaning> + Clone {
    let outcomes = Outcome::ALL.iter().map(|&outcome| Meaning {
        slot: outcome as u32,
        name: outcome.name(),
        action: outcome.action(),
        help: outcome.help(),
        tap: Some(match outcome.action() {
            Action::Fast => CAPTURE,
            _ => TRACE,
        }),
    });
    let refusals = Refusal::ALL.map(|refusal| Meaning {
        slot: refusal.slot(),
        name: refusal.name(),
        action: Action::Drop,
        help: refusal.help(),
        tap: Some(TRACE),
    });
    outcomes
        .chain(refusals)
        .chain(Event::ALL.iter().map(|&event| Meaning {
            slot: event.slot(),
            name: event.name(),
            action: Action::Note,
            help: event.help(),
            tap: event.is_hand_off().then_some(TRACE),
        }))
}
