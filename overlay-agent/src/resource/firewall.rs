//! overlay's nftables table, as [`super::ruleset`] defines it. The chains and sets of policy are in the
//! same table, so that a rollback to a release without them removes them. They have a writer of
//! their own.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;

use super::ruleset::{Element, Inputs, Ruleset, TABLE, is_within_pod_network};
use super::{Context, Failures, Kind, Resource, RowDiff, Rows, describe_row};
use crate::kernel::nft::{self, Layout, Member, SetKey, Table, Transaction};
use crate::kernel::runtime::unblock;
use crate::model::code::Code;
use crate::model::config::SubnetSource;
use crate::model::desired::Input;
use crate::model::plan::Local;
use crate::model::subnet::Subnet;
use crate::model::transport::Remote;

/// Reading more elements than this at every change of any table would cost too much.
const ALWAYS_READ: usize = 1500;

/// Held while either writer lists the table and replaces its part.
pub static REPLACING: Mutex<()> = Mutex::new(());

pub static KIND: Kind = Kind {
    inputs: &[Input::Peers],
    finding: Some((
        Code::RulesMissing,
        "overlay's nftables rules are gone or changed",
    )),
    ..Kind::named("nftables rules")
};

#[derive(Clone, Default)]
pub struct Firewall(Arc<Mutex<Memory>>);

#[derive(Default)]
struct Memory {
    /// The last definition written, and what the kernel made of it. The kernel lists rules in a
    /// form of its own, so an edit shows only against that.
    written: Option<(Arc<str>, Compiled)>,
    elements: usize,
    generation: Vec<u8>,
}

/// All of the table that its definition gives.
#[derive(Clone, PartialEq, Eq)]
struct Compiled {
    layout: Layout,
    fixed_sets: BTreeMap<String, Vec<SetKey>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Definition,
    Element(Element),
}

pub fn rows(ruleset: Ruleset) -> Rows<Firewall> {
    let definition = (Key::Definition, Some(ruleset.definition.into()));
    let elements = ruleset
        .elements
        .into_keys()
        .map(|element| (Key::Element(element), None));
    [definition].into_iter().chain(elements).collect()
}

fn definition(rows: &Rows<Firewall>) -> Option<Arc<str>> {
    rows.get(&Key::Definition)?.clone()
}

impl Compiled {
    fn read() -> Result<Option<Self>> {
        let table = Table::named(TABLE)?;
        let Some(layout) = table.layout()? else {
            return Ok(None);
        };
        let layout = layout.with_chains(|name| !is_of_policy(name));
        let mut fixed_sets = BTreeMap::new();
        for set in table
            .set_names()?
            .into_iter()
            .filter(|set| !Element::belongs_in(set) && !is_of_policy(set))
        {
            fixed_sets.insert(set.clone(), table.set_keys(&set)?);
        }
        Ok(Some(Self { layout, fixed_sets }))
    }

    /// All that can be told without having written it.
    fn could_be(&self, definition: &str) -> bool {
        self.layout.rules.len() == Ruleset::rules_in(definition)
    }
}

impl Firewall {
    /// The definition that the table has, if this process wrote it and nobody has changed it.
    pub fn intact_definition(&self) -> Result<Option<Arc<str>>> {
        let (held, written) = (Compiled::read()?, self.0.lock().written.clone());
        Ok(written.and_then(|(text, compiled)| (held == Some(compiled)).then_some(text)))
    }

    /// A table that has another definition, or an element of no kind that we add, reads as empty.
    pub fn read_rows(definition: Option<Arc<str>>) -> Result<Rows<Self>> {
        let Some(definition) = definition else {
            return Ok(BTreeMap::new());
        };
        let (table, mut rows) = (
            Table::named(TABLE)?,
            vec![(Key::Definition, Some(definition))],
        );
        for set in table
            .set_names()?
            .iter()
            .filter(|set| Element::belongs_in(set))
        {
            let Some(elements) = Element::read(set, &table.set_keys(set)?) else {
                return Ok(BTreeMap::new());
            };
            rows.extend(
                elements
                    .into_iter()
                    .map(|element| (Key::Element(element), None)),
            );
        }
        Ok(rows.into_iter().collect())
    }

    /// Calls `write`, which must replace the whole table, and notes what the kernel made of it.
    pub fn replace(&self, text: Arc<str>, write: impl FnOnce() -> Result<()>) -> Result<()> {
        self.0.lock().written = None;
        write()?;
        // If it was flushed meanwhile, the next poll sees that. This write has succeeded.
        let compiled = Compiled::read()
            .ok()
            .flatten()
            .filter(|held| held.could_be(&text));
        self.0.lock().written = compiled.map(|compiled| (text, compiled));
        Ok(())
    }

    /// One transaction, so that no packet meets half a table.
    fn write_whole(&self, inputs: Inputs, peers: &[Arc<Remote>]) -> Result<()> {
        let (definition, elements) = inputs.table(peers);
        let (_alone, mut transaction) = (REPLACING.lock(), Transaction::on(TABLE)?);
        match parts(is_of_policy)? {
            [chains, _] if chains.is_empty() => transaction.delete_table(),
            _ => {
                let [chains, sets] = parts(|name| !is_of_policy(name))?;
                transaction.delete(&chains, &sets);
            }
        }
        transaction.add(&definition);
        for (set, members) in by_set(elements.into_keys()) {
            transaction.add_members(&set, &members);
        }
        self.replace(definition.to_string().into(), || transaction.commit())
    }
}

pub fn is_of_policy(name: &str) -> bool {
    name.starts_with("policy_")
}

/// The chains and the sets that have such a name. It wakes a dormant table, so that they can be replaced.
pub fn parts(is_wanted: impl Fn(&str) -> bool) -> Result<[Vec<String>; 2]> {
    let table = Table::named(TABLE)?;
    let Some(layout) = table.layout()? else {
        return Ok(Default::default());
    };
    if layout.is_dormant() {
        let mut transaction = Transaction::on(TABLE)?;
        transaction.wake_table();
        transaction.commit()?;
    }
    let mut names = [layout.chain_names(), table.set_names()?];
    // A set without a name of its own goes with its rule.
    (names.iter_mut())
        .for_each(|names| names.retain(|name| is_wanted(name) && !name.starts_with("__")));
    Ok(names)
}

fn inputs<'a>(cx: &'a Context, local: &'a Local) -> Inputs<'a> {
    Inputs {
        local,
        transports: &cx.desired.transports,
        marks: cx.pinned.marks_in_use,
        non_masquerade: &cx.options.non_masquerade,
    }
}

impl Resource for Firewall {
    type Key = Key;
    /// The definition's text. An element has no value.
    type Value = Option<Arc<str>>;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let local = cx.desired.local.as_ref();
        let ruleset = local.map(|local| inputs(cx, local).ruleset(&cx.desired.peers));
        self.0.lock().elements = ruleset.as_ref().map_or(0, |ruleset| ruleset.elements.len());
        Ok(ruleset.map(rows))
    }

    fn rows_of(&self, cx: &Context, peers: &[Arc<Remote>]) -> Option<Rows<Self>> {
        let local = cx.desired.local.as_ref()?;
        // A subnet of another size needs sets of its own, and a Calico block may cover another
        // node's address in the set of direct ranges.
        let is_usual = |subnet: Subnet| {
            (local.subnets.iter())
                .any(|own| (own.family(), own.prefix()) == (subnet.family(), subnet.prefix()))
        };
        let may_nest = local.direct_routing && local.subnet_source == SubnetSource::Calico;
        let is_apart = !may_nest && peers.iter().all(|peer| local.routed(peer).all(is_usual));
        // One subnet outside the pod network changes the rules for all.
        let no_peers: &[Arc<Remote>] = &[];
        let keeps_rules =
            is_within_pod_network(local, peers) == is_within_pod_network(local, no_peers);
        (is_apart && keeps_rules).then(|| rows(inputs(cx, local).ruleset(peers)))
    }

    async fn read(&self, cx: &Context, wanted: &Rows<Self>) -> Result<Rows<Self>> {
        let (firewall, wanted, is_observer) = (self.clone(), definition(wanted), cx.is_observer);
        let read = move || match is_observer {
            false => Self::read_rows(firewall.intact_definition()?),
            true => {
                let held = Compiled::read()?;
                Self::read_rows(wanted.filter(|text| held.is_some_and(|held| held.could_be(text))))
            }
        };
        // A flush in mid-reading takes the sets away.
        let was_flushed = |error: &anyhow::Error| {
            (error.downcast_ref::<std::io::Error>())
                .is_some_and(|error| error.kind() == std::io::ErrorKind::NotFound)
        };
        unblock(read)
            .await
            .or_else(|error| match was_flushed(&error) {
                true => Ok(BTreeMap::new()),
                false => Err(error),
            })
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        if let Some(changes) = changed_elements(diff) {
            // This fails if the table has drifted.
            if unblock(move || exchange(changes)).await.is_ok() {
                return Ok(Vec::new());
            }
        }
        let (firewall, cx) = (self.clone(), cx.without_pods());
        unblock(move || firewall.write_whole(inputs(&cx, cx.local()?), &cx.desired.peers)).await?;
        Ok(Vec::new())
    }

    async fn may_have_drifted(&self, _: &Context) -> bool {
        let generation = nft::generation().unwrap_or_default();
        let is_small = {
            let mut memory = self.0.lock();
            if std::mem::replace(&mut memory.generation, generation) == memory.generation
                && memory.written.is_some()
            {
                return false;
            }
            memory.elements <= ALWAYS_READ
        };
        let firewall = self.clone();
        is_small
            || !matches!(
                unblock(move || firewall.intact_definition()).await,
                Ok(Some(_))
            )
    }

    fn describe(key: &Key, held: Option<&Self::Value>, wanted: Option<&Self::Value>) -> String {
        match key {
            Key::Definition => format!("table {TABLE} is missing, or has other rules"),
            Key::Element(element) => {
                let (set, text) = element.written();
                describe_row(format!("{text} in the set {set}"), held, wanted)
            }
        }
    }
}

pub fn remove() -> Result<()> {
    let mut transaction = Transaction::on(TABLE)?;
    transaction.delete_table();
    transaction.commit()
}

/// Those to delete, and those to add. `None` if the definition differs.
pub fn changed_elements(diff: &RowDiff<Firewall>) -> Option<[Vec<Element>; 2]> {
    let elements = |rows: &[(Key, _)]| {
        let elements = rows.iter().map(|(key, _)| match key {
            Key::Element(element) => Some(*element),
            Key::Definition => None,
        });
        elements.collect::<Option<Vec<_>>>()
    };
    Some([elements(&diff.remove)?, elements(&diff.write)?])
}

pub fn exchange([old, new]: [Vec<Element>; 2]) -> Result<()> {
    let mut transaction = Transaction::on(TABLE)?;
    // Deleting first, since a set of ranges takes none that overlaps another.
    for (set, members) in by_set(old) {
        transaction.delete_members(&set, &members);
    }
    for (set, members) in by_set(new) {
        transaction.add_members(&set, &members);
    }
    transaction.commit()
}

fn by_set(elements: impl IntoIterator<Item = Element>) -> BTreeMap<String, Vec<Member>> {
    let mut by_set = BTreeMap::<_, Vec<_>>::new();
    for element in elements {
        (by_set.entry(element.set()).or_default()).push(element.member());
    }
    by_set
}
