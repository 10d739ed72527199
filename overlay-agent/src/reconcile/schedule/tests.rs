use super::*;
use crate::model::desired::Feature;
use crate::resource::{self, forwarding, opt_outs};

static GUARD: Kind = Kind {
    protects: Some(Feature::Forwarding),
    ..Kind::named("guard")
};
static RULES: Kind = Kind {
    inputs: &[Input::Peers],
    ..Kind::named("rules")
};
static DEVICE: Kind = Kind {
    needs: &[&RULES],
    ..Kind::named("device")
};
static ROUTES: Kind = Kind {
    inputs: &[Input::Peers],
    needs: &[&DEVICE],
    ..Kind::named("routes")
};

/// Plays the resources, on a clock of its own.
struct Rig {
    schedule: Schedule,
    now: Instant,
    broken: Vec<&'static str>,
    hung: Vec<&'static str>,
    /// Those that have something to write.
    differing: Vec<&'static str>,
}

impl Rig {
    fn of(kinds: &[&'static Kind]) -> Self {
        let now = Instant::now();
        let differing = kinds.iter().map(|kind| kind.name).collect();
        Self {
            schedule: Schedule::new(kinds, now),
            now,
            broken: vec![],
            hung: vec![],
            differing,
        }
    }

    fn new() -> Self {
        Self::of(&[&GUARD, &RULES, &DEVICE, &ROUTES])
    }

    fn settled() -> Self {
        let mut rig = Self::new();
        assert_eq!(rig.pass(0), ["guard", "rules", "device", "routes"]);
        rig.schedule.grant_grace(rig.now);
        rig.now += Duration::from_secs(1);
        rig
    }

    /// Lets time pass, then runs what is due until nothing is. Returns those that tried to write.
    fn pass(&mut self, milliseconds: u64) -> Vec<&'static str> {
        self.now += Duration::from_millis(milliseconds);
        let mut tried = Vec::new();
        for _ in 0..100 {
            let jobs = self.schedule.start(self.now);
            if jobs.is_empty() {
                return tried;
            }
            for (index, job) in jobs {
                let name = self.schedule.slots[index].kind.name;
                match job {
                    _ if self.hung.contains(&name) => {}
                    Job::Poll => {
                        self.schedule
                            .finish_poll(index, self.differing.contains(&name), self.now)
                    }
                    Job::Converge(run) => {
                        let report = self.converge(name, run);
                        tried.extend(
                            (report.wrote || report.state == State::Failed).then_some(name),
                        );
                        self.schedule.finish(index, report, self.now);
                    }
                }
            }
        }
        panic!("the resources keep each other running");
    }

    fn converge(&mut self, name: &'static str, run: Run) -> Report {
        let mut report = Report {
            state: State::Converged,
            ..Report::default()
        };
        match self.differing.iter().position(|other| *other == name) {
            None => {}
            Some(_) if !run.may_write => report.state = State::Held,
            Some(_) if self.broken.contains(&name) => {
                report.state = State::Failed;
                report.failures = vec![Code::ApplyFailed.error(name, "")];
            }
            Some(place) => {
                self.differing.remove(place);
                report.wrote = true;
            }
        }
        report
    }

    fn change_a_peer(&mut self) {
        self.differing.extend(["rules", "routes"]);
        self.differing.sort();
        self.differing.dedup();
        self.schedule.input_changed(Input::Peers, Cause::Plan);
    }

    fn codes(&self) -> Vec<String> {
        self.schedule
            .problems(self.now)
            .into_iter()
            .map(|problem| problem.code)
            .collect()
    }
}

#[test]
fn a_failure_holds_up_only_what_needs_it_and_releases_it_when_mended() {
    let mut rig = Rig::new();
    rig.broken = vec!["rules"];
    assert_eq!(rig.pass(0), ["guard", "rules"]);
    assert_eq!(rig.codes(), ["ApplyFailed"]);
    rig.broken.clear();
    assert_eq!(rig.pass(100), ["rules", "device", "routes"]);
    assert!(rig.codes().is_empty() && !rig.schedule.is_pending(Depth::Poll, rig.now));
}

#[test]
fn a_failure_does_not_reach_through_a_resource_that_is_in_place() {
    let mut rig = Rig::settled();
    rig.broken = vec!["rules"];
    rig.change_a_peer();
    assert_eq!(rig.pass(0), ["rules", "routes"]);
    rig.change_a_peer();
    rig.schedule.audit();
    assert_eq!(rig.pass(0), ["routes"]);
}

#[test]
fn a_hung_resource_delays_those_after_it_only_briefly() {
    let mut rig = Rig::settled();
    rig.hung = vec!["rules"];
    rig.schedule.audit();
    rig.change_a_peer();
    assert_eq!(rig.pass(0), [""; 0]);
    assert_eq!(rig.pass(1001), ["routes"]);
    rig.pass(2001);
    assert!(rig.schedule.is_stalled(rig.now));
    assert_eq!(
        rig.schedule.longest_run(rig.now),
        Duration::from_millis(3002)
    );
}

#[test]
fn neither_audits_nor_polls_nor_peers_cut_a_back_off_short() {
    let mut rig = Rig::settled();
    rig.broken = vec!["rules"];
    let mut attempts = 0;
    for _ in 0..600 {
        rig.change_a_peer();
        rig.schedule.audit();
        rig.schedule.poll(rig.now);
        attempts += rig
            .pass(100)
            .iter()
            .filter(|name| **name == "rules")
            .count();
    }
    // At 0, 0.1, 0.3, 0.7, 1.5, 3.1, 6.3 and 12.7 s, and then every 10 s.
    assert_eq!(attempts, 12);
    rig.schedule.node_changed(Cause::Plan);
    assert_eq!(rig.pass(0), ["rules"]);
}

#[test]
fn only_a_failure_that_lasts_is_shown() {
    let mut rig = Rig::settled();
    for _ in 0..50 {
        rig.broken = vec!["rules"];
        rig.change_a_peer();
        rig.pass(0);
        assert_eq!(rig.codes(), [""; 0]);
        rig.broken.clear();
        assert_eq!(rig.pass(100), ["rules"]);
    }
    rig.broken = vec!["rules"];
    rig.change_a_peer();
    rig.pass(0);
    rig.pass(2000);
    assert_eq!(rig.codes(), ["ApplyFailed"]);
}

#[test]
fn a_fallback_is_shown_at_once() {
    let mut rig = Rig::settled();
    (rig.broken, rig.differing) = (vec!["guard"], vec!["guard"]);
    rig.schedule.poll(rig.now);
    assert_eq!(rig.pass(0), ["guard"]);
    assert_eq!(rig.codes(), ["FastPathStopped"]);
}

#[test]
fn a_write_is_a_repair_only_if_the_plan_stood_still() {
    let mut rig = Rig::settled();
    let mut cause_of_rules = |state, mark: fn(&mut Schedule)| {
        mark(&mut rig.schedule);
        rig.now += Duration::from_secs(60);
        let jobs = rig.schedule.start(rig.now).into_iter();
        let causes = Vec::from_iter(jobs.map(|(index, _)| {
            let state = if index == 1 { state } else { State::Converged };
            (
                index,
                rig.schedule.finish(
                    index,
                    Report {
                        state,
                        ..Report::default()
                    },
                    rig.now,
                ),
            )
        }));
        causes.iter().find(|(index, _)| *index == 1).unwrap().1
    };
    assert_eq!(
        cause_of_rules(State::Converged, Schedule::audit),
        Cause::Drift
    );
    assert_eq!(
        cause_of_rules(State::Failed, |all| all
            .input_changed(Input::Peers, Cause::Plan)),
        Cause::Plan
    );
    assert_eq!(
        cause_of_rules(State::Converged, Schedule::audit),
        Cause::Plan
    );
    assert_eq!(
        cause_of_rules(State::Converged, Schedule::audit),
        Cause::Drift
    );
}

#[test]
fn a_round_lasts_until_each_has_had_its_turn_or_hangs() {
    let mut rig = Rig::settled();
    assert!(!rig.schedule.is_in_mid_round(rig.now));
    rig.hung = vec!["rules"];
    rig.schedule.audit();
    for second in 0..=7 {
        rig.change_a_peer();
        rig.pass(1000);
        assert_eq!(
            rig.schedule.is_in_mid_round(rig.now),
            second <= 6,
            "at {second} s"
        );
    }
}

fn real_kinds() -> Vec<&'static Kind> {
    resource::all()
        .iter()
        .map(|resource| resource.kind())
        .collect()
}

#[test]
fn no_other_resource_can_hold_up_the_opt_outs() {
    let mut rig = Rig::of(&real_kinds());
    rig.hung = real_kinds().iter().map(|kind| kind.name).collect();
    rig.hung.retain(|name| *name != opt_outs::KIND.name);
    assert_eq!(rig.pass(0), [opt_outs::KIND.name]);
    rig.differing.push(opt_outs::KIND.name);
    rig.schedule.input_changed(Input::OptOuts, Cause::Plan);
    assert_eq!(rig.pass(0), [opt_outs::KIND.name]);
}

#[test]
fn the_fast_path_stays_off_while_anything_that_protects_it_fails() {
    let protectors = Vec::from_iter(
        real_kinds()
            .into_iter()
            .filter(|kind| kind.protects.is_some()),
    );
    assert!(!protectors.is_empty());
    for kind in protectors {
        let is_needed = forwarding::KIND
            .needs
            .iter()
            .any(|need| std::ptr::eq(*need, kind));
        assert!(
            is_needed,
            "the switch would undo the fallback of {}",
            kind.name
        );
    }
}
