//! What the rows mean is tested with real packets. These test that changing them gives the same rows.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use super::Compiler;
use super::plan::{Plan, Subject};
use crate::model::policy::labels::{Labels, Selector, Term};
use crate::model::policy::ports::{EVERYTHING, PortSet, Undecided};
use crate::model::policy::rows::{Row, Rows, allows};
use crate::model::policy::{
    Action, Direction, Holder, Namespaces, Peer, Pods, Policy, Ports, Rule, Tier,
};
use crate::model::services::Protocol;
use crate::model::subnet::Subnet;

const LOCAL: [u8; 2] = [0, 1];

fn address(number: u8) -> IpAddr {
    [10, 0, 0, number].into()
}

fn holder(number: u8, label: u8) -> Arc<Holder> {
    Arc::new(Holder {
        namespace: if number < 4 { "shop" } else { "bank" }.into(),
        labels: [("app", label.to_string())].into_iter().collect(),
        addresses: [address(number)].into(),
        ..Holder::default()
    })
}

fn selector(label: Option<u8>) -> Selector {
    let term = label.map(|label| Term {
        key: "app".into(),
        values: Some(vec![label.to_string()]),
        is_negated: false,
    });
    Selector(term.into_iter().collect())
}

/// With no label for their namespace, they are the shop's.
fn pods(namespace: Option<u8>, label: Option<u8>) -> Pods {
    Pods {
        namespaces: match namespace {
            Some(_) => Namespaces::Matching(selector(namespace)),
            None => Namespaces::Named("shop".into()),
        },
        pods: selector(label),
    }
}

fn policy() -> impl Strategy<Value = Arc<Policy>> {
    let range =
        || (0..8u8, 28..=32u8).prop_map(|(at, bits)| Subnet::around(address(at), bits).unwrap());
    let peer = prop_oneof![
        (option::of(0..2u8), option::of(0..3u8)).prop_map(|(of, it)| Peer::Pods(pods(of, it))),
        (range(), vec(range(), 0..2)).prop_map(|(cidr, except)| Peer::Block { cidr, except }),
    ];
    let port = (80..82u16).prop_map(|port| Ports::Range(Protocol::Tcp, port..=port));
    let rule =
        (option::of(vec(peer, 1..3)), option::of(vec(port, 1..2))).prop_map(|(peers, ports)| {
            Rule {
                name: None,
                action: Action::Accept,
                peers,
                ports,
            }
        });
    (option::of(0..3u8), vec(rule, 0..3)).prop_map(|(label, rules)| {
        Arc::new(Policy {
            name: String::new(),
            tier: Tier::NetworkPolicy,
            priority: 0,
            subject: pods(None, label),
            rules: [Some(rules), None],
            flaws: Vec::new(),
        })
    })
}

#[derive(Clone, Debug)]
enum Edit {
    Policy(u8, Option<Arc<Policy>>),
    Pod(u8, Option<u8>),
    Namespace(&'static str, u8),
}

#[derive(Default)]
struct World {
    policies: BTreeMap<u8, Arc<Policy>>,
    pods: BTreeMap<u8, Arc<Holder>>,
    namespaces: BTreeMap<String, Arc<Labels>>,
}

impl World {
    fn plan(&self) -> Arc<Plan> {
        let local = self
            .pods
            .iter()
            .filter(|(number, _)| LOCAL.contains(number));
        let subjects = local.map(|(&number, pod)| Subject {
            name: number.to_string(),
            addresses: vec![address(number)],
            device: None,
            pod: Some(pod.clone()),
            is_closed: false,
        });
        let namespaces = self.namespaces.clone();
        Plan::new(self.policies.values(), namespaces, subjects.collect()).into()
    }

    fn apply(&mut self, edit: Edit, compiler: &mut Compiler) {
        match edit {
            Edit::Policy(number, Some(policy)) => _ = self.policies.insert(number, policy),
            Edit::Policy(number, None) => _ = self.policies.remove(&number),
            Edit::Namespace(name, label) => {
                let labels = [("app", label.to_string())].into_iter().collect();
                self.namespaces.insert(name.into(), Arc::new(labels));
            }
            Edit::Pod(number, label) => {
                let (old, new) = (
                    self.pods.remove(&number),
                    label.map(|it| holder(number, it)),
                );
                self.pods.extend(new.clone().map(|pod| (number, pod)));
                if !LOCAL.contains(&number) {
                    compiler.replace_peer(old, new);
                    return compiler.compile();
                }
            }
        }
        compiler.set_plan(self.plan());
        compiler.compile();
    }

    fn compile_anew(&self) -> Compiler {
        let mut compiler = Compiler::default();
        compiler.set_plan(self.plan());
        let remote = self
            .pods
            .iter()
            .filter(|(number, _)| !LOCAL.contains(number));
        remote.for_each(|(_, pod)| compiler.replace_peer(None, Some(pod.clone())));
        compiler.compile();
        compiler
    }
}

fn verdicts(rows: &Rows, pods: &[u8]) -> Vec<bool> {
    let flows = pods
        .iter()
        .flat_map(|&pod| (0..9).flat_map(move |peer| [80, 81].map(|port| (pod, peer, port))));
    let allowed = |(pod, peer, port)| {
        allows(
            rows,
            address(pod),
            Direction::Ingress,
            address(peer),
            Some((Protocol::Tcp, port)),
        )
    };
    flows.map(allowed).collect()
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn changes_end_as_a_fresh_start_would_and_without_a_pause_no_step_gives_a_third_verdict(
        edits in vec(prop_oneof![
            (0..3u8, option::weighted(0.8, policy())).prop_map(|(at, it)| Edit::Policy(at, it)),
            (0..6u8, option::weighted(0.8, 0..3u8)).prop_map(|(at, it)| Edit::Pod(at, it)),
            (select(&["shop", "bank"][..]), 0..2u8).prop_map(|(name, it)| Edit::Namespace(name, it)),
        ], 1..32),
    ) {
        let (mut world, mut compiler, mut kernel) = (World::default(), Compiler::default(), Rows::new());
        for edit in edits {
            world.apply(edit, &mut compiler);
            let changes = compiler.take_changes();
            let is_isolated = |pod: &u8| [&kernel, compiler.rows()].iter().all(|it| it.contains_key(&Row::Isolated(address(*pod))));
            let watched = Vec::from_iter(LOCAL.into_iter().filter(is_isolated));
            let (old, new) = (verdicts(&kernel, &watched), verdicts(compiler.rows(), &watched));
            let (added, removed): (Vec<_>, Vec<_>) = changes.rows.iter().partition(|(_, [_, new])| new.is_some());
            for (&row, &[before, after]) in added.into_iter().chain(removed.into_iter().rev()) {
                prop_assert_eq!(kernel.remove(&row), before);
                kernel.extend(after.map(|value| (row, value)));
                if !changes.needs_pause {
                    let now = verdicts(&kernel, &watched);
                    prop_assert!((0..now.len()).all(|at| now[at] == old[at] || now[at] == new[at]));
                }
            }
            let fresh = world.compile_anew();
            prop_assert_eq!(&kernel, compiler.rows());
            prop_assert_eq!(kernel.len(), fresh.rows().len());
            prop_assert_eq!(verdicts(&kernel, &LOCAL), verdicts(fresh.rows(), &LOCAL));
        }
    }

    #[test]
    fn prefixes_hold_exactly_the_ports_that_were_taken(spans in vec((0..EVERYTHING.end, 1..70_000u32), 0..4), probe in 0..3u32 << 16) {
        let (mut open, mut taken) = (Undecided::everything(), Vec::new());
        let spans = Vec::from_iter(spans.into_iter().map(|(start, length)| start..start + length));
        spans.iter().for_each(|span| open.take(span.clone(), &mut taken));
        let prefixes = PortSet::of(taken).prefixes();
        let edges = spans.iter().flat_map(|span| [span.start.saturating_sub(1), span.start, span.end - 1, span.end]);
        for point in edges.chain([probe]).filter(|&it| it < 3 << 16) {
            let holding = prefixes.iter().filter(|it| {
                it.protocol as u32 == point >> 16 && (it.first ^ point as u16) >> (16 - it.bits) == 0
            });
            prop_assert_eq!(holding.count(), usize::from(spans.iter().any(|span| span.contains(&point))));
        }
    }
}
