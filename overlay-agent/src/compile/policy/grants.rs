//! Works out which ports each class gets at each isolated pod.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use overlay_common::policy::{EGRESS, INGRESS};

use super::Numbers;
use super::classes::{Classes, Traits};
use super::plan::{Plan, Subject};
use crate::model::diff::Diff;
use crate::model::limits::{POLICY_ROWS, POLICY_ROWS_PER_POD};
use crate::model::policy::ports::{EVERYTHING, PortSet, Undecided, span};
use crate::model::policy::rows::{Row, Rows};
use crate::model::policy::{Action, Direction, Policy, Rule, Tier};
use crate::model::services::Port;

#[derive(Default)]
pub struct Grants {
    lists: Numbers<PortSet>,
    /// All but those of classes.
    rows: Rows,
    pub oversized: Vec<String>,
}

/// What one pod allows in one direction. Its replicas share it.
#[derive(Default)]
struct Table {
    otherwise: Rc<PortSet>,
    by_class: Vec<(u32, Rc<PortSet>)>,
    /// The rows that its ports take.
    size: usize,
}

impl Grants {
    pub fn compile(
        &mut self,
        plan: &Plan,
        classes: &Classes,
        needs_pause: &mut bool,
    ) -> Diff<Row, u32> {
        let (mut rows, mut tables, mut used) = (Rows::new(), HashMap::new(), BTreeSet::new());
        let oversized_before = std::mem::take(&mut self.oversized);
        for (subject, bindings) in &plan.subjects {
            for (direction, policies) in Direction::BOTH.into_iter().zip(bindings) {
                let (Some(policies), Some(&address)) = (policies, subject.addresses.first()) else {
                    continue;
                };
                let own_ports = (subject.pod.as_ref())
                    .filter(|_| direction == Direction::Ingress)
                    .map(|pod| &*pod.named_ports);
                let key = (Vec::from_iter(policies.iter().map(Arc::as_ptr)), own_ports);
                let table = tables.entry(key).or_insert_with(|| {
                    let rules = Ruleset::new(policies, direction, own_ports, classes);
                    rules.table(classes, &classes.typical(address))
                });
                let size = table
                    .as_ref()
                    .map(|it| it.size + it.by_class.len() * subject.addresses.len());
                let closed = Table::default();
                let table = match table {
                    Some(table) if size.is_some_and(|size| rows.len() + size <= POLICY_ROWS) => {
                        table
                    }
                    _ => {
                        self.oversized.push(subject.name.clone());
                        &closed
                    }
                };
                self.add(subject, direction, table, &mut rows, &mut used);
            }
        }
        self.oversized.dedup();
        self.lists.by_value.retain(|_, list| used.contains(list));
        let diff = Diff::between(&self.rows, &rows);
        // A class without a row of its own would change its list before or after it gets one.
        let has_other_default = |(row, _): &(Row, u32)| {
            matches!(row, Row::Grant(.., None)) && self.rows.contains_key(row)
        };
        *needs_pause |=
            self.oversized != oversized_before || diff.write.iter().any(has_other_default);
        self.rows = rows;
        diff
    }

    fn add(
        &mut self,
        subject: &Subject,
        direction: Direction,
        table: &Table,
        rows: &mut Rows,
        used: &mut BTreeSet<u32>,
    ) {
        let by_class = table
            .by_class
            .iter()
            .map(|(class, ports)| (Some(*class), ports));
        for (class, ports) in by_class.chain([(None, &table.otherwise)]) {
            let list = self.lists.of(ports);
            if used.insert(list) {
                rows.extend(
                    ports
                        .prefixes()
                        .into_iter()
                        .map(|it| (Row::Ports(list, it), 0)),
                );
                rows.extend(
                    ports
                        .has_other_protocols()
                        .then_some((Row::OtherProtocols(list), 0)),
                );
            }
            rows.extend(
                (subject.addresses.iter()).map(|&pod| (Row::Grant(pod, direction, class), list)),
            );
        }
        for &pod in &subject.addresses {
            *rows.entry(Row::Isolated(pod)).or_default() |= [INGRESS, EGRESS][direction as usize];
        }
        let device = subject.device.filter(|_| direction == Direction::Egress);
        rows.extend(device.map(|device| (Row::Device(device), 0)));
    }
}

/// The rules that bind a pod in one direction.
struct Ruleset<'a> {
    /// In the order in which they decide.
    rules: Vec<(Tier, &'a Rule)>,
    /// The rules that have each peer, and those that take any.
    by_peer: HashMap<Option<u32>, Vec<usize>>,
    denies_the_rest: bool,
    /// For ingress, the pod's named ports. For egress, each peer has its own.
    own_ports: Option<&'a [Port]>,
}

impl<'a> Ruleset<'a> {
    fn new(
        policies: &'a [Arc<Policy>],
        direction: Direction,
        own_ports: Option<&'a [Port]>,
        classes: &Classes,
    ) -> Self {
        let rules = Vec::from_iter(policies.iter().flat_map(|policy| {
            let rules = policy.rules(direction).unwrap_or_default();
            rules.iter().map(|rule| (policy.tier, rule))
        }));
        let mut by_peer = HashMap::<_, Vec<_>>::new();
        for (index, (_, rule)) in rules.iter().enumerate() {
            let named = rule
                .peers
                .iter()
                .flatten()
                .filter_map(|peer| classes.number_of(peer));
            for peer in named.map(Some).chain(rule.peers.is_none().then_some(None)) {
                by_peer.entry(peer).or_default().push(index);
            }
        }
        Self {
            rules,
            by_peer,
            denies_the_rest: policies.is_empty()
                || policies.iter().any(|it| it.tier == Tier::NetworkPolicy),
            own_ports,
        }
    }

    /// `None` if it would be too large.
    fn table(&self, classes: &Classes, typical: &Traits) -> Option<Table> {
        let (mut known, mut size) = (HashMap::new(), 0);
        let mut ports_of = |traits: &Traits, size: &mut usize| {
            let named = traits
                .peers
                .iter()
                .filter_map(|&peer| self.by_peer.get(&Some(peer)));
            let matching = BTreeSet::from_iter(named.flatten().copied());
            let peers_ports = self.own_ports.is_none().then(|| traits.named_ports.clone());
            let entry = known.entry((matching, peers_ports));
            Rc::clone(entry.or_insert_with_key(|(matching, _)| {
                let ports = self.allowed(matching, self.own_ports.unwrap_or(&traits.named_ports));
                *size += ports.prefixes().len();
                Rc::new(ports)
            }))
        };
        let (otherwise, mut by_class) = (ports_of(typical, &mut size), Vec::new());
        for (class, traits) in classes.all() {
            let ports = ports_of(traits, &mut size);
            by_class.extend((ports != otherwise).then_some((class, ports)));
            if size + by_class.len() > POLICY_ROWS_PER_POD {
                return None;
            }
        }
        Some(Table {
            otherwise,
            by_class,
            size,
        })
    }

    /// For a peer that these rules name, and a destination with those named ports.
    fn allowed(&self, matching: &BTreeSet<usize>, named: &[Port]) -> PortSet {
        let mut matching = matching.clone();
        matching.extend(self.by_peer.get(&None).into_iter().flatten());
        let (mut open, mut allowed, mut denied) = (Undecided::everything(), Vec::new(), Vec::new());
        for tier in [Tier::Admin, Tier::NetworkPolicy, Tier::Baseline] {
            let mut passed = Vec::new();
            let rules = matching.iter().map(|&index| self.rules[index]);
            for (_, rule) in rules.filter(|(own, _)| *own == tier) {
                let taken = match rule.action {
                    Action::Accept => &mut allowed,
                    Action::Deny => &mut denied,
                    Action::Pass => &mut passed,
                };
                let ports = rule
                    .ports
                    .iter()
                    .flatten()
                    .flat_map(|ports| ports.at(named));
                let spans = ports.map(|(protocol, range)| span(protocol, range));
                for span in spans.chain(rule.ports.is_none().then_some(EVERYTHING)) {
                    open.take(span, taken);
                }
            }
            open.put_back(passed);
            if tier == Tier::NetworkPolicy && self.denies_the_rest {
                open.take(EVERYTHING, &mut denied);
            }
        }
        open.take(EVERYTHING, &mut allowed);
        PortSet::of(allowed)
    }
}
