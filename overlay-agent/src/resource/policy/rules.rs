//! Keeps the sets of nftables equal to the rows. Each write is one transaction.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;

use super::chains::{self, BLOCKS, BY_EBPF, DENIALS, DEVICES, OTHER_PROTOCOLS, PEERS, PODS};
use crate::kernel::nft::{self, Layout, Member, Table, Transaction};
use crate::model::family::Family;
use crate::model::marks::Marks;
use crate::model::policy::mode::Mode;
use crate::model::policy::rows::{Changes, Row, Rows};
use crate::model::steering::octets;
use crate::model::subnet::Subnet;
use crate::resource::firewall::{self, REPLACING, is_of_policy};
use crate::resource::ruleset::{MOST_RANGES_COMPARED, TABLE, set};

/// Reading more rows than this at every change of any table would cost too much.
const ALWAYS_READ: usize = 1500;

/// What this process has written.
pub struct Rules {
    pub mode: Mode,
    /// The rules see no isolated pod outside these ranges.
    area: Vec<Subnet>,
    layout: Option<Layout>,
    generation: u32,
}

/// Whether any agent has written them.
pub fn exist() -> Result<bool> {
    Table::named(TABLE)?.has_chain(chains::FIRST_CHAIN)
}

pub fn remove() -> Result<()> {
    let _alone = REPLACING.lock();
    let [chains, sets] = firewall::parts(is_of_policy)?;
    if chains.is_empty() && sets.is_empty() {
        return Ok(());
    }
    let mut transaction = Transaction::on(TABLE)?;
    transaction.delete(&chains, &sets);
    transaction.commit()
}

/// Has the rules judge every packet, before programs come whose maps know no policy.
pub fn distrust_programs() -> Result<()> {
    if !exist()? {
        return Ok(());
    }
    let mut transaction = Transaction::on(TABLE)?;
    (Family::ALL.into_iter()).for_each(|family| transaction.empty_set(&set(BY_EBPF, family)));
    transaction.commit()
}

fn layout() -> Result<Option<Layout>> {
    Ok(Table::named(TABLE)?
        .layout()?
        .map(|all| all.with_chains(is_of_policy)))
}

fn generation() -> Result<u32> {
    Ok(u32::from_be_bytes(nft::generation()?[..].try_into()?))
}

impl Rules {
    /// The lists of denied flows stay, if `keeps_denials`.
    pub fn replace(mode: Mode, marks: Marks, rows: &Rows, keeps_denials: bool) -> Result<Self> {
        let _alone = REPLACING.lock();
        let is_old =
            |name: &str| is_of_policy(name) && !(keeps_denials && name.starts_with(DENIALS));
        let ([chains, sets], mut transaction) = (firewall::parts(is_old)?, Transaction::on(TABLE)?);
        transaction.delete(&chains, &sets);
        let area = area_of(rows.keys().filter_map(isolated_pod));
        transaction.add(&chains::definition(mode, marks, &area));
        for (set, members) in by_set(rows.iter().map(|(&row, &value)| (row, Some(value)))) {
            transaction.add_members(&set, &members);
        }
        let before = generation()?;
        transaction.commit()?;
        Ok(Self {
            mode,
            area,
            layout: layout()?.filter(|layout| !layout.rules.is_empty()),
            generation: before.wrapping_add(1),
        })
    }

    /// Whether the rules would see each pod that `changes` isolate. If not, they must be replaced.
    pub fn can_take(&self, changes: &Changes) -> bool {
        let mut pods = changes.rows.keys().filter_map(isolated_pod);
        pods.all(|pod| self.area.iter().any(|range| range.contains(pod)))
    }

    /// It fails if the sets have drifted.
    pub fn apply(&mut self, changes: &Changes) -> Result<()> {
        if changes.rows.is_empty() {
            return Ok(());
        }
        let mut transaction = Transaction::on(TABLE)?;
        let old = changes
            .rows
            .iter()
            .filter_map(|(&row, [old, _])| old.map(|_| (row, None)));
        for (set, members) in by_set(old) {
            transaction.delete_members(&set, &members);
        }
        let new = changes
            .rows
            .iter()
            .filter_map(|(&row, &[_, new])| new.map(|_| (row, new)));
        for (set, members) in by_set(new) {
            transaction.add_members(&set, &members);
        }
        transaction.commit()?;
        self.generation = self.generation.wrapping_add(1);
        Ok(())
    }

    /// Cheap unless some table has changed, or `is_audit`.
    pub fn are_intact(&mut self, rows: &Rows, is_audit: bool) -> Result<bool> {
        let now = generation()?;
        if self.layout.is_some() && std::mem::replace(&mut self.generation, now) == now && !is_audit
        {
            return Ok(true);
        }
        if self.layout.is_none() || layout()? != self.layout {
            return Ok(false);
        }
        let reads_all = is_audit || rows.len() <= ALWAYS_READ;
        let is_read =
            |name: &str| !name.starts_with(DENIALS) && (reads_all || name.starts_with(PODS));
        let read = rows
            .iter()
            .filter(|(row, _)| reads_all || matches!(row, Row::Isolated(_)));
        let (table, mut wanted) = (
            Table::named(TABLE)?,
            by_set(read.map(|(&row, &it)| (row, Some(it)))),
        );
        for set in chains::sets().into_iter().filter(|set| is_read(&set.name)) {
            let members = wanted.remove(&set.name).unwrap_or_default();
            let mut keys =
                Vec::from_iter(members.into_iter().flat_map(|member| nft::keys(&member)));
            keys.sort_unstable();
            if table.set_keys(&set.name)? != keys {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn isolated_pod(row: &Row) -> Option<IpAddr> {
    match *row {
        Row::Isolated(pod) => Some(pod),
        _ => None,
    }
}

/// A few ranges that hold `pods`. They are as wide as a node's usual subnet, so they seldom change.
fn area_of(pods: impl Iterator<Item = IpAddr>) -> Vec<Subnet> {
    let pods = Vec::from_iter(pods);
    let widened_by = |bits: u8| {
        let prefix = |pod| Family::of(pod).pick(24_u8, 64).saturating_sub(bits);
        Subnet::union(
            pods.iter()
                .filter_map(|&pod| Subnet::around(pod, prefix(pod))),
        )
    };
    let few = (0..=64)
        .map(widened_by)
        .find(|area| area.len() <= MOST_RANGES_COMPARED);
    few.expect("the widest is one range in each family")
}

/// A row with no value is one to delete.
fn by_set(rows: impl Iterator<Item = (Row, Option<u32>)>) -> BTreeMap<String, Vec<Member>> {
    let mut by_set = BTreeMap::<_, Vec<_>>::new();
    for (row, value) in rows {
        let (set, key) = place(row);
        let value = value.filter(|_| matches!(row, Row::Grant(..) | Row::Class(_)));
        by_set.entry(set).or_default().push(match value {
            Some(value) => Member::Mapped(key.into(), value),
            None => key,
        });
    }
    by_set
}

/// Each part of a key takes a multiple of four bytes.
fn place(row: Row) -> (String, Member) {
    let of_address = |stem, address| {
        (
            set(stem, Family::of(address)),
            Member::Value(octets(address)),
        )
    };
    match row {
        Row::Ports(list, prefix) => {
            let [high, low] = prefix.first.to_be_bytes();
            let key = [
                list.to_ne_bytes(),
                [prefix.protocol.number(), 0, 0, 0],
                [high, low, 0, 0],
            ];
            (chains::ports(prefix.bits), Member::Value(key.concat()))
        }
        Row::OtherProtocols(list) => (
            OTHER_PROTOCOLS.into(),
            Member::Value(list.to_ne_bytes().into()),
        ),
        Row::Grant(pod, direction, class) => {
            let key = octets(pod)
                .into_iter()
                .chain(class.into_iter().flat_map(u32::to_ne_bytes));
            (
                chains::grants(direction, class.is_some(), Family::of(pod)),
                Member::Value(key.collect()),
            )
        }
        Row::Class(range) if range.host_bits() == 0 => of_address(PEERS, range.first()),
        Row::Class(range) => (set(BLOCKS, range.family()), Member::Range(range)),
        Row::Isolated(pod) => of_address(PODS, pod),
        Row::ByEbpf(pod) => of_address(BY_EBPF, pod),
        Row::Device(pod) => {
            let name = format!("{:\0<width$}", pod.host_device(), width = libc::IFNAMSIZ);
            (DEVICES.into(), Member::Value(name.into()))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_few_ranges_hold_every_isolated_pod(pods in prop::collection::vec(any::<IpAddr>(), 0..20)) {
            let area = area_of(pods.iter().copied());
            prop_assert!(area.len() <= MOST_RANGES_COMPARED);
            prop_assert!(pods.iter().all(|&pod| area.iter().any(|range| range.contains(pod))));
        }
    }
}
