use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{anyhow, ensure};
use proptest::collection::{btree_map, btree_set, vec};
use proptest::prelude::*;

use super::*;
use crate::kernel::runtime::block_on;
use crate::model::config::Config;
use crate::model::paths::{Paths, PinDir, StateDir};
use crate::model::plan::Peer;
use crate::model::tables::MANY_PEERS;
use crate::model::transport::Remote;
use crate::resource::pinned::Pinned;
use crate::resource::{Failures, Machine};

type Table = BTreeMap<u8, u8>;

static KIND: Kind = Kind {
    inputs: &[Input::Peers],
    ..Kind::named("fakes")
};

/// A kernel table in memory.
#[derive(Default)]
struct Fake(RefCell<World>);

#[derive(Default)]
struct World {
    wanted: Option<Table>,
    kernel: Table,
    refused: BTreeSet<u8>,
    postponed: BTreeSet<u8>,
    is_broken: bool,
    reads: usize,
    tried: Vec<u8>,
}

impl Resource for Fake {
    type Key = u8;
    type Value = u8;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, _: &Context) -> Result<Option<Table>> {
        Ok(self.0.borrow().wanted.clone())
    }

    fn rows_of(&self, _: &Context, peers: &[Arc<Remote>]) -> Option<Table> {
        Some(
            peers
                .iter()
                .filter_map(|peer| Some((peer.name.parse().ok()?, peer.runs_flannel.into())))
                .collect(),
        )
    }

    async fn read(&self, _: &Context, _: &Table) -> Result<Table> {
        self.0.borrow_mut().reads += 1;
        Ok(self.0.borrow().kernel.clone())
    }

    async fn write(&self, _: &Context, diff: &RowDiff<Self>, _: &Table) -> Result<Failures<Self>> {
        let (mut world, mut failures) = (self.0.borrow_mut(), Vec::new());
        ensure!(!world.is_broken, "it is broken");
        let writes = diff.write.iter().map(|&(key, value)| (key, Some(value)));
        for (key, value) in writes.chain(diff.remove.iter().map(|&(key, _)| (key, None))) {
            world.tried.push(key);
            match value {
                _ if world.refused.contains(&key) => {
                    failures.push((key, anyhow!("{key} is refused")))
                }
                _ if world.postponed.contains(&key) => failures.push((key, Postponed.into())),
                Some(value) => drop(world.kernel.insert(key, value)),
                None => drop(world.kernel.remove(&key)),
            }
        }
        Ok(failures)
    }

    async fn may_have_drifted(&self, _: &Context) -> bool {
        true
    }
}

struct Rig {
    tracked: Tracked<Fake>,
    cx: Context,
    /// Far enough ahead that the real clock never passes it.
    now: Instant,
}

impl Rig {
    fn new(wanted: impl Into<Table>, kernel: impl Into<Table>) -> Self {
        let paths = Paths {
            cni_conf_dir: "/nonexistent".into(),
            cni_bin_dir: "/nonexistent".into(),
            sysctl_dir: "/nonexistent".into(),
            pins: PinDir("/nonexistent".into()),
            state: StateDir("/nonexistent".into()),
        };
        let pinned = Arc::new(Pinned::new(paths.pins.clone(), None));
        let machine =
            block_on(async { Machine::new(Config::with_paths("alder".into(), paths), pinned) });
        let rig = Self {
            tracked: Tracked::default(),
            cx: Context::new(&Arc::new(machine.flatten().unwrap()), None),
            now: Instant::now() + Duration::from_secs(86_400),
        };
        *rig.world() = World {
            wanted: Some(wanted.into()),
            kernel: kernel.into(),
            ..World::default()
        };
        rig
    }

    fn world(&self) -> std::cell::RefMut<'_, World> {
        self.tracked.resource.0.borrow_mut()
    }

    fn changes(&self) -> Run {
        Run {
            reads_back: false,
            may_write: true,
            retries_all: false,
            now: self.now,
        }
    }

    /// Also returns the keys that it tried to write.
    fn run(&self, run: Run) -> (Report, Vec<u8>) {
        let report = self.tracked.converge(&self.cx, run).now_or_never().unwrap();
        (report, std::mem::take(&mut self.world().tried))
    }

    fn has_drifted(&self) -> bool {
        self.tracked.has_drifted(&self.cx).now_or_never().unwrap()
    }
}

#[test]
fn a_change_is_written_without_reading_and_drift_is_found_by_reading() {
    let rig = Rig::new([(1, 1), (2, 2)], [(2, 2), (3, 3)]);
    assert_eq!(rig.run(rig.changes()).1, [1, 3]);
    rig.world().wanted = Some([(1, 9), (2, 2)].into());
    rig.world().kernel.remove(&2);
    assert_eq!(rig.run(rig.changes()).1, [1]);
    assert_eq!(rig.world().reads, 1);

    assert!(rig.has_drifted());
    let (report, tried) = rig.run(Run {
        reads_back: true,
        ..rig.changes()
    });
    assert_eq!((report.changes, tried), (1, vec![2]));
    assert!(!rig.has_drifted());
}

#[test]
fn nothing_is_pruned_until_the_wanted_rows_are_known() {
    let rig = Rig::new([], [(1, 1)]);
    rig.world().wanted = None;
    let (report, tried) = rig.run(Run::once());
    assert_eq!((report.state, tried), (State::Idle, vec![]));
}

#[test]
fn a_refused_row_is_retried_alone_and_ever_less_often() {
    let mut rig = Rig::new([(1, 1), (2, 2), (3, 3)], []);
    rig.world().refused = [2].into();
    let (mut report, tried) = rig.run(rig.changes());
    assert_eq!(
        (report.state, report.changes, tried),
        (State::Converged, 2, vec![1, 2, 3])
    );
    let mut pauses = Vec::new();
    for _ in 0..9 {
        assert_eq!(
            report.failures[0].message,
            "cannot update fakes: 2 is refused"
        );
        assert!(!rig.has_drifted(), "polling would cut the back-off short");
        assert_eq!(
            rig.run(Run {
                reads_back: true,
                ..rig.changes()
            })
            .1,
            [0; 0]
        );
        let due = report.retry_at.unwrap();
        pauses.push((due - std::mem::replace(&mut rig.now, due)).as_millis());
        let tried;
        (report, tried) = rig.run(rig.changes());
        assert_eq!(tried, [2]);
    }
    assert_eq!(
        pauses,
        [100, 200, 400, 800, 1600, 3200, 6400, 10_000, 10_000]
    );

    rig.world().refused.clear();
    rig.world().wanted = Some([(1, 1), (2, 7), (3, 3)].into());
    let (report, tried) = rig.run(rig.changes());
    assert_eq!(
        (tried, report.failures, report.retry_at),
        (vec![2], vec![], None)
    );
}

#[test]
fn a_failure_ends_when_its_row_is_no_longer_wanted() {
    let rig = Rig::new([(1, 1)], []);
    rig.world().refused = [1].into();
    assert_eq!(rig.run(rig.changes()).0.failures.len(), 1);
    rig.world().wanted = Some([].into());
    let (report, tried) = rig.run(rig.changes());
    assert_eq!(
        (tried, report.failures, report.retry_at),
        (vec![], vec![], None)
    );
}

#[test]
fn a_postponed_row_is_neither_a_failure_nor_a_change() {
    let rig = Rig::new([(1, 1)], []);
    rig.world().postponed = [1].into();
    let (report, _) = rig.run(rig.changes());
    assert_eq!((report.changes, report.failures), (0, vec![]));
    assert_eq!(report.retry_at, Some(rig.now + FIRST_RETRY));
}

#[test]
fn many_refused_rows_are_a_few_problems() {
    let rig = Rig::new(Table::from_iter((0..100).map(|key| (key, 0))), []);
    rig.world().refused = (0..100).collect();
    let failures = rig.run(rig.changes()).0.failures;
    assert_eq!(failures.len(), 3);
    assert!(
        failures[2]
            .message
            .ends_with("97 more changes to fakes fail too")
    );
}

#[test]
fn only_a_resource_that_differs_is_held_by_what_it_needs() {
    let rig = Rig::new([(1, 1)], [(1, 1)]);
    let held = Run {
        may_write: false,
        ..rig.changes()
    };
    assert_eq!(rig.run(held).0.state, State::Converged);
    rig.world().wanted = Some([(2, 2)].into());
    let (report, tried) = rig.run(held);
    assert_eq!((report.state, tried), (State::Held, vec![]));
    assert_eq!(rig.run(rig.changes()).1, [2, 1]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn among_many_peers_the_rows_of_those_that_changed_are_enough(
        steps in vec((btree_map(0..8u8, 0..2u8, 0..8), btree_set(0..8u8, 0..2)), 2..8),
    ) {
        let peer = |name: String, runs_flannel| Arc::from(Peer {
            name, runs_flannel, subnets: vec![], ends: vec![], tunnel_addresses: vec![], allows_direct: false,
        });
        let crowd = Vec::from_iter((0..=MANY_PEERS).map(|number| peer(format!("x{number:03}"), false)));
        let (mut rig, mut is_exact) = (Rig::new([], [(9, 9)]), false);
        for (wanted, refused) in steps {
            let few = wanted.iter().map(|(key, &value)| peer(key.to_string(), value == 1));
            rig.cx.desired = Arc::new(Desired { peers: few.chain(crowd.clone()).collect(), ..Desired::default() });
            // The whole table is on offer only where it may be needed.
            rig.world().wanted = (!is_exact).then(|| wanted.clone());
            rig.world().refused = refused;
            rig.now += SLOWEST_RETRY;
            let (report, _) = rig.run(rig.changes());
            is_exact = report.retry_at.is_none();
            prop_assert_eq!((report.state, is_exact), (State::Converged, rig.world().kernel == wanted));
        }
        prop_assert_eq!(rig.world().reads, 1);
    }

    #[test]
    fn whatever_failed_before_the_kernel_ends_as_wanted(
        steps in vec((btree_map(0..8u8, 0..3u8, 0..8), btree_set(0..8u8, 0..3), any::<[bool; 3]>(), 0..300u64), 1..12),
    ) {
        let mut rig = Rig::new([], [(0, 0), (9, 9)]);
        for (wanted, refused, [is_broken, reads_back, may_write], pause) in steps {
            let kernel = std::mem::take(&mut rig.world().kernel);
            *rig.world() = World { wanted: Some(wanted.clone()), kernel, refused, is_broken, ..World::default() };
            rig.now += Duration::from_millis(pause);
            let (report, _) = rig.run(Run { reads_back, may_write, ..rig.changes() });
            let is_done = report.state == State::Converged && report.retry_at.is_none();
            prop_assert_eq!(is_done, rig.world().kernel == wanted);
        }
        rig.world().refused.clear();
        rig.world().is_broken = false;
        rig.now += SLOWEST_RETRY;
        rig.run(rig.changes());
        let world = rig.world();
        prop_assert_eq!(Some(&world.kernel), world.wanted.as_ref());
    }
}
