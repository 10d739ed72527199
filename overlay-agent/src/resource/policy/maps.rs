//! Keeps the eBPF maps equal to the rows.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::Result;
use aya::Pod;
use aya::maps::lpm_trie::Key;
use aya::maps::{LpmTrie, MapData};
use overlay_common::address::{Address, Ipv4, Ipv6};
use overlay_common::policy::{
    ClassKey, EGRESS, GrantKey, INGRESS, POD_SLOTS, PortKey, Subject, is_paused,
};

use crate::kernel::maps::unless_absent;
use crate::kernel::policy_maps::{self, PolicyMaps, keep_permits, slot_of};
use crate::kernel::service_maps::wide;
use crate::kernel::sweep_program::bytes_of;
use crate::model::diff::Diff;
use crate::model::paths::PinDir;
use crate::model::policy::rows::{Changes, Row, Rows};

pub struct Writer {
    maps: PolicyMaps,
    pins: PinDir,
    pub subjects: BTreeMap<IpAddr, Subject>,
    /// Whether the tries had all rows after the last write.
    is_current: bool,
}

/// A row's key in its trie.
enum Entry {
    Class(Key<ClassKey>),
    Grant(Key<GrantKey>),
    Port(Key<PortKey>),
}

impl Entry {
    fn of(row: Row) -> Option<Self> {
        Some(match row {
            Row::Ports(list, prefix) => {
                let (protocol, port) =
                    (prefix.protocol.number().into(), prefix.first.to_be_bytes());
                let bits = PortKey::BITS_BEFORE_PORT + u32::from(prefix.bits);
                Self::Port(Key::new(
                    bits,
                    PortKey {
                        list,
                        protocol,
                        port,
                    },
                ))
            }
            Row::Grant(pod, direction, class) => {
                let key = GrantKey {
                    pod: wide(pod),
                    direction: [INGRESS, EGRESS][direction as usize],
                    class: class.unwrap_or(0),
                };
                Self::Grant(Key::new(
                    class.map_or(GrantKey::BITS_BEFORE_CLASS, |_| GrantKey::BITS),
                    key,
                ))
            }
            Row::Class(range) => {
                let (is_v6, address) = match range.first() {
                    IpAddr::V4(first) => (0, Ipv4::from(first).words()),
                    IpAddr::V6(first) => (1, Ipv6::from(first).words()),
                };
                let bits = ClassKey::BITS_BEFORE_ADDRESS + u32::from(range.prefix());
                Self::Class(Key::new(bits, ClassKey { is_v6, address }))
            }
            _ => return None,
        })
    }
}

fn put<K: Pod>(
    trie: &mut LpmTrie<MapData, K, u32>,
    key: &Key<K>,
    value: Option<u32>,
) -> Result<()> {
    Ok(match value {
        Some(value) => trie.insert(key, value, 0),
        None => unless_absent(trie.remove(key)),
    }?)
}

/// The writes that would make a trie hold just `wanted`.
fn differences<K: Pod>(
    trie: &LpmTrie<MapData, K, u32>,
    wanted: impl Iterator<Item = (Key<K>, u32)>,
) -> Result<Vec<(Key<K>, Option<u32>)>> {
    let sortable = |key: &Key<K>| {
        let mut bytes = [0; size_of::<Key<GrantKey>>()];
        bytes[..size_of::<Key<K>>()].copy_from_slice(bytes_of(std::slice::from_ref(key)));
        bytes
    };
    let mut wanted =
        BTreeMap::from_iter(wanted.map(|(key, value)| (sortable(&key), (key, Some(value)))));
    let mut unwanted = Vec::new();
    for held in trie.iter() {
        let (key, value) = held?;
        match wanted.get(&sortable(&key)) {
            Some(&(_, same)) if same == Some(value) => _ = wanted.remove(&sortable(&key)),
            Some(_) => {}
            None => unwanted.push((key, None)),
        }
    }
    Ok(unwanted.into_iter().chain(wanted.into_values()).collect())
}

impl Writer {
    /// `None` while there are no maps.
    pub fn open(pins: &PinDir) -> Option<Self> {
        Some(Self {
            maps: PolicyMaps::open(pins)
                .ok()
                .filter(|maps| maps.are_pinned(pins))?,
            pins: pins.clone(),
            subjects: policy_maps::subjects(pins).ok()?,
            is_current: false,
        })
    }

    pub fn is_pinned(&self) -> bool {
        self.maps.are_pinned(&self.pins)
    }

    /// After a failure nftables judges the new flows of `subjects`, until a write succeeds.
    pub fn write(
        &mut self,
        rows: &Rows,
        changes: &Changes,
        subjects: BTreeMap<IpAddr, Subject>,
    ) -> Result<()> {
        let is_whole = !std::mem::take(&mut self.is_current);
        let has_family =
            |is_v6| (subjects.iter()).any(|(pod, it)| it.isolated != 0 && pod.is_ipv6() == is_v6);
        let (has_v4, has_v6) = (has_family(false), has_family(true));
        let keep_all = |pins, [v4, v6]: [bool; 2]| {
            keep_permits::<Ipv4>(pins, v4).and(keep_permits::<Ipv6>(pins, v6))
        };
        let pins = &self.pins.clone();
        let written = (|| {
            if has_v4 {
                keep_permits::<Ipv4>(pins, true)?;
            }
            if has_v6 {
                keep_permits::<Ipv6>(pins, true)?;
            }
            // A pod that is no longer isolated would be refused everything once its rows go.
            let loosened = self.subjects.iter().filter_map(|(&pod, &old)| {
                let new = subjects
                    .get(&pod)
                    .filter(|new| new.ifindex == old.ifindex)?;
                let isolated = old.isolated & new.isolated;
                Some((pod, Subject { isolated, ..old }))
            });
            self.set_subjects(loosened.collect(), false)?;
            match is_whole {
                true => self.write_all(rows),
                false => self.write_changes(changes),
            }
        })();
        if written.is_err() {
            self.set_paused(true)?;
        }
        self.set_subjects(subjects, is_whole)?;
        self.is_current = written.is_ok();
        written.and_then(|()| keep_all(pins, [has_v4, has_v6]))
    }

    /// Either way, each flow is judged again once there is no pause.
    fn set_paused(&mut self, is: bool) -> Result<()> {
        let last = self.maps.gate.get(&0, 0)?;
        let step = if is_paused(last) == is { 2 } else { 1 };
        Ok(self.maps.gate.set(0, last + step, 0)?)
    }

    fn write_changes(&mut self, changes: &Changes) -> Result<()> {
        let entries =
            (changes.rows.iter()).filter_map(|(&row, &[_, new])| Some((Entry::of(row)?, new)));
        let (added, removed): (Vec<_>, Vec<_>) = entries.partition(|(_, value)| value.is_some());
        if added.is_empty() && removed.is_empty() {
            return Ok(());
        }
        if changes.needs_pause {
            self.set_paused(true)?;
        }
        for (entry, value) in added.into_iter().chain(removed.into_iter().rev()) {
            match entry {
                Entry::Class(key) => put(&mut self.maps.classes, &key, value),
                Entry::Grant(key) => put(&mut self.maps.grants, &key, value),
                Entry::Port(key) => put(&mut self.maps.ports, &key, value),
            }?;
        }
        self.set_paused(false)
    }

    /// Another agent's rows have other numbers, so this needs a pause.
    fn write_all(&mut self, rows: &Rows) -> Result<()> {
        macro_rules! differences {
            ($trie:ident, $kind:ident) => {{
                let wanted = rows
                    .iter()
                    .filter_map(|(&row, &value)| match Entry::of(row)? {
                        Entry::$kind(key) => Some((key, value)),
                        _ => None,
                    });
                differences(&self.maps.$trie, wanted)?
            }};
        }
        let (classes, grants) = (differences!(classes, Class), differences!(grants, Grant));
        let ports = differences!(ports, Port);
        if classes.len() + grants.len() + ports.len() > 0 {
            self.set_paused(true)?;
        }
        (classes.iter()).try_for_each(|(key, value)| put(&mut self.maps.classes, key, *value))?;
        (grants.iter()).try_for_each(|(key, value)| put(&mut self.maps.grants, key, *value))?;
        (ports.iter()).try_for_each(|(key, value)| put(&mut self.maps.ports, key, *value))?;
        self.set_paused(false)
    }

    fn set_subjects(
        &mut self,
        wanted: BTreeMap<IpAddr, Subject>,
        checks_every_slot: bool,
    ) -> Result<()> {
        let diff = Diff::between(&self.subjects, &wanted);
        let isolated = wanted.iter().filter(|(_, subject)| subject.isolated != 0);
        let guarded = BTreeSet::from_iter(isolated.map(|(&pod, _)| slot_of(pod)));
        let touched = diff
            .write
            .iter()
            .chain(&diff.remove)
            .map(|&(pod, _)| slot_of(pod));
        // The guard first: a pod that has a row may be let onto the fast path.
        for slot in touched.chain((0..POD_SLOTS as u32).filter(|_| checks_every_slot)) {
            self.maps
                .guards
                .set(slot, u64::from(guarded.contains(&slot)), 0)?;
        }
        for &(pod, subject) in &diff.write {
            self.maps.pods.insert(wide(pod), subject, 0)?;
        }
        for &(pod, _) in &diff.remove {
            unless_absent(self.maps.pods.remove(&wide(pod)))?;
        }
        self.subjects = wanted;
        match diff.changes() {
            0 => Ok(()),
            _ => self.set_paused(is_paused(self.maps.gate.get(&0, 0)?)),
        }
    }
}
