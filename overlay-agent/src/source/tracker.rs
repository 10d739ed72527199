//! Decides what the events and failures of one watch mean for its [`Listing`]. There is no I/O here.
//!
//! Each method that takes a listing returns whether it changed it.

use std::collections::BTreeMap;
use std::mem::{discriminant, replace};
use std::time::{Duration, Instant};

use crate::model::cluster::{Failure, Listing};

/// How long a running API server may fail a watch before the last list is no longer trusted. One
/// that restarts answers 403 for about 5 s. The first retry after this decides.
const GRACE: Duration = Duration::from_secs(8);
const FIRST_RETRY: Duration = Duration::from_millis(400);
const SLOWEST_RETRY: Duration = Duration::from_secs(5);
/// For a kind that the cluster does not have or does not show us, which is often permanent.
const SLOWEST_RETRY_IF_REFUSED: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    NotInstalled,
    Forbidden(String),
    /// The API server is up, so objects can change unseen.
    Failing(String),
    /// The API server may be down, and then nothing changes.
    Unreachable(String),
}

pub struct Tracker<T> {
    /// Whether a stale list is worse than none.
    fails_closed: bool,
    /// The items while the listing says that they are unknown. A resumed watch builds on them.
    withheld: Option<BTreeMap<String, T>>,
    /// How long the watch has failed with the API server up, since it last worked.
    failing_for: Duration,
    /// The time of the last fault, if the API server was up.
    failed_at: Option<Instant>,
    retry: Duration,
}

impl<T: PartialEq> Tracker<T> {
    pub fn new(fails_closed: bool) -> Self {
        Self {
            fails_closed,
            withheld: None,
            failing_for: Duration::ZERO,
            failed_at: None,
            retry: FIRST_RETRY,
        }
    }

    fn is_withholding(&self) -> bool {
        self.fails_closed && self.failing_for >= GRACE
    }

    /// A complete list has arrived. That does not show that it can be watched.
    pub fn listed(&mut self, listing: &mut Listing<T>, items: BTreeMap<String, T>) -> bool {
        if self.is_withholding() {
            self.withheld = Some(items);
            return false;
        }
        replace(listing, Listing::of(items)) != *listing
    }

    /// `None` removes the item.
    pub fn set(&mut self, listing: &mut Listing<T>, key: String, item: Option<T>) -> bool {
        let is_published = self.withheld.is_none();
        let Some(items) = self.withheld.as_mut().or(listing.items.as_mut()) else {
            return false;
        };
        let changed = items.get(&key) != item.as_ref();
        match item {
            Some(item) => items.insert(key, item),
            None => items.remove(&key),
        };
        changed && is_published
    }

    /// The watch is open, and has caught up.
    pub fn watching(&mut self, listing: &mut Listing<T>) -> bool {
        let withheld = replace(self, Self::new(self.fails_closed)).withheld;
        listing.items = withheld.or(listing.items.take());
        listing.failure.take().is_some()
    }

    pub fn failed(&mut self, listing: &mut Listing<T>, fault: Fault, now: Instant) -> bool {
        let is_api_up = matches!(fault, Fault::Forbidden(_) | Fault::Failing(_));
        let previous = replace(&mut self.failed_at, is_api_up.then_some(now));
        if let (Some(previous), true) = (previous, is_api_up) {
            self.failing_for += now - previous;
        }
        let had_items = listing.items.is_some();
        let failure = match fault {
            Fault::NotInstalled => {
                listing.items = None;
                Failure::NotInstalled
            }
            Fault::Forbidden(why) if !had_items || self.failing_for >= GRACE => {
                Failure::Forbidden(why)
            }
            Fault::Forbidden(why) | Fault::Failing(why) | Fault::Unreachable(why) => {
                Failure::Unavailable(why)
            }
        };
        if self.is_withholding() && listing.items.is_some() {
            self.withheld = listing.items.take();
        }
        let is_new = match (&listing.failure, &failure) {
            (None, _) => true,
            // An outage does not undo the answer that a kind is absent or forbidden.
            (Some(_), Failure::Unavailable(_)) => false,
            // The first error of a sort says the most, and one report is enough.
            (Some(held), new) => discriminant(held) != discriminant(new),
        };
        if is_new {
            listing.failure = Some(failure);
        }
        is_new || had_items != listing.items.is_some()
    }

    /// Exponential, with jitter so that the nodes of a cluster do not retry in step.
    pub fn next_retry(&mut self, listing: &Listing<T>) -> Duration {
        let delay = self.retry.min(match listing.failure {
            Some(Failure::NotInstalled | Failure::Forbidden(_)) => SLOWEST_RETRY_IF_REFUSED,
            _ => SLOWEST_RETRY,
        });
        self.retry = delay * 2;
        jittered(delay)
    }
}

/// Between half of `delay` and all of it.
pub fn jittered(delay: Duration) -> Duration {
    delay.mul_f64(1.0 - fastrand::f64() / 2.0)
}

#[cfg(test)]
mod tests;
