use std::collections::BTreeSet;

use super::*;

/// A watch on a simulated clock, which has listed one object.
struct Watch {
    tracker: Tracker<u8>,
    listing: Listing<u8>,
    now: Instant,
}

fn items(names: &[&str]) -> BTreeMap<String, u8> {
    names.iter().map(|&name| (name.to_owned(), 0)).collect()
}

fn forbidden() -> Fault {
    Fault::Forbidden("403".into())
}

fn failing() -> Fault {
    Fault::Failing("500".into())
}

fn unreachable() -> Fault {
    Fault::Unreachable("connection refused".into())
}

impl Watch {
    fn new(fails_closed: bool, seed: u64) -> Self {
        fastrand::seed(seed);
        Self {
            tracker: Tracker::new(fails_closed),
            listing: Listing::of(items(&["first"])),
            now: Instant::now(),
        }
    }

    /// Fails every attempt that starts within that time.
    fn fail_for(&mut self, fault: Fault, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while self.now <= end {
            let before = self.listing.clone();
            let changed = (self.tracker).failed(&mut self.listing, fault.clone(), self.now);
            assert_eq!(changed, self.listing != before);
            self.now += self.tracker.next_retry(&self.listing);
        }
    }

    fn is_forbidden(&self) -> bool {
        matches!(self.listing.failure, Some(Failure::Forbidden(_)))
    }
}

#[test]
fn an_outage_and_the_403s_of_a_restart_keep_the_list_each_time() {
    for seed in 0..200 {
        let mut watch = Watch::new(true, seed);
        for _ in 0..3 {
            watch.fail_for(unreachable(), 600);
            watch.fail_for(forbidden(), 7);
            assert!(!watch.is_forbidden() && !watch.listing.is_current());
            assert_eq!(watch.listing.items, Some(items(&["first"])));
            assert!(watch.tracker.watching(&mut watch.listing));
            assert!(watch.listing.is_current());
        }
    }
}

#[test]
fn a_running_api_that_fails_the_watch_makes_the_list_unknown_within_13_s() {
    for seed in 0..200 {
        for (fault, outage) in [(forbidden(), 0), (forbidden(), 600), (failing(), 0)] {
            let mut watch = Watch::new(true, seed);
            watch.fail_for(unreachable(), outage);
            watch.fail_for(fault.clone(), 13);
            // A later outage does not bring the old list back.
            watch.fail_for(unreachable(), outage);
            assert_eq!(watch.listing.items, None);
            assert_eq!(watch.is_forbidden(), fault == forbidden());
        }
    }
}

#[test]
fn outages_between_refusals_do_not_restart_the_grace() {
    let mut watch = Watch::new(true, 1);
    for _ in 0..5 {
        watch.fail_for(forbidden(), 6);
        watch.fail_for(unreachable(), 1);
    }
    assert_eq!(watch.listing.items, None);
}

#[test]
fn an_unknown_list_returns_whole_and_only_once_it_is_watched_again() {
    for relists in [false, true] {
        let mut watch = Watch::new(true, 1);
        watch.fail_for(forbidden(), 13);
        let (mut tracker, mut listing) = (watch.tracker, watch.listing);
        assert!(!(relists && tracker.listed(&mut listing, items(&["relisted"]))));
        assert!(!tracker.set(&mut listing, "missed".into(), Some(0)));
        assert_eq!(listing.items, None);
        assert!(tracker.watching(&mut listing));
        let base = if relists { "relisted" } else { "first" };
        assert_eq!(listing, Listing::of(items(&[base, "missed"])));
        assert!(!tracker.watching(&mut listing));
    }
}

#[test]
fn other_kinds_keep_their_list_and_report_the_refusal() {
    let mut watch = Watch::new(false, 1);
    watch.fail_for(forbidden(), 13);
    assert!(watch.is_forbidden());
    assert_eq!(watch.listing.items, Some(items(&["first"])));
}

#[test]
fn a_refusal_of_the_first_list_gets_no_grace() {
    let mut watch = Watch::new(true, 1);
    watch.listing = Listing::default();
    watch.fail_for(forbidden(), 0);
    assert!(watch.is_forbidden());
}

#[test]
fn nodes_retry_at_different_times_and_within_5_s() {
    let delay = |seed| {
        let mut watch = Watch::new(false, seed);
        watch.fail_for(unreachable(), 60);
        watch.tracker.next_retry(&watch.listing).as_millis()
    };
    let delays = BTreeSet::from_iter((0..100).map(delay));
    assert!(delays.len() > 90, "{delays:?}");
    assert!(delays.iter().all(|delay| (2500..=5000).contains(delay)));
}
