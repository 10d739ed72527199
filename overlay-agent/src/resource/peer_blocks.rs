//! The hashed copy of the peers' subnets, which spares a large cluster's packets the trie.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use aya::maps::{Array, HashMap, MapData};
use overlay_common::address::{Address, Ipv4, Ipv6};
use overlay_common::blocks::{Block, MAX_BLOCKS};
use overlay_common::tables::Peer;
use parking_lot::Mutex;

use super::{Context, Failures, Kind, Resource, RowDiff, Rows, ip_devices, note, programs};
use crate::kernel::maps::{BLOCK_MASKS, PEER_BLOCKS, open, unless_absent};
use crate::model::code::Code;
use crate::model::desired::{Feature, Input};
use crate::model::family::Family;
use crate::model::subnet::Subnet;
use crate::model::tables::MapTables;
use crate::model::transport::{IpDevices, Remote};

/// With fewer, the trie is as quick.
const LEAST_PEERS: usize = 16;

pub static KIND: Kind = Kind {
    inputs: &[Input::Peers],
    after: &[&programs::KIND],
    protects: Some(Feature::Forwarding),
    finding: Some((Code::MapDrift, "the eBPF maps do not match the cluster")),
    ..Kind::named("hashed subnets")
};

#[derive(Default)]
pub struct PeerBlocks {
    devices: Mutex<IpDevices>,
    /// Whether each peer's rows were last found to depend on no other's.
    are_apart: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Block(Block),
    Mask(Family),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    Owner(Peer),
    Mask(Block),
}

fn words(address: IpAddr) -> [u32; 4] {
    match address {
        IpAddr::V4(address) => Ipv4::from(address).words(),
        IpAddr::V6(address) => Ipv6::from(address).words(),
    }
}

fn block(subnet: Subnet) -> Block {
    Block {
        words: words(subnet.first()),
        size: u32::from(subnet.host_bits()) + subnet.family().pick(1, 256),
    }
}

/// `own` gives the usual size of each family. Also returns whether no subnet is smaller.
fn rows(own: &[Subnet], owners: &BTreeMap<Subnet, Peer>) -> (Rows<PeerBlocks>, bool) {
    let (mut rows, mut are_apart) = (Vec::new(), true);
    for family in Family::ALL {
        let Some(usual) = Subnet::only(family, own).iter().map(|it| it.prefix()).min() else {
            continue;
        };
        let of_family = || owners.iter().filter(|(it, _)| it.family() == family);
        // The trie decides where a smaller subnet lies inside, as when Calico lends an address.
        let smaller = of_family().filter(|(it, _)| it.prefix() > usual);
        let shared =
            BTreeSet::from_iter(smaller.flat_map(|(it, _)| Subnet::around(it.first(), usual)));
        are_apart &= shared.is_empty();
        let whole = of_family().filter(|(it, _)| it.prefix() == usual && !shared.contains(it));
        let whole = whole.take(MAX_BLOCKS / 2);
        rows.extend(whole.map(|(&it, &owner)| (Key::Block(block(it)), Value::Owner(owner))));
        let mask = Subnet::around(Subnet::everything(family).last(), usual);
        rows.extend(mask.map(|mask| (Key::Mask(family), Value::Mask(block(mask)))));
    }
    (rows.into_iter().collect(), are_apart)
}

struct Maps {
    blocks: HashMap<MapData, Block, Peer>,
    masks: Array<MapData, Block>,
}

impl Maps {
    fn open(cx: &Context) -> Result<Self> {
        let directory = cx.pinned.dir.tables();
        Ok(Self {
            blocks: open(&directory, PEER_BLOCKS)?,
            masks: open(&directory, BLOCK_MASKS)?,
        })
    }
}

impl PeerBlocks {
    fn compile(&self, cx: &Context, peers: &[Arc<Remote>]) -> Option<(Rows<Self>, bool)> {
        // The running programs may be of a release that has no such maps.
        let local = (cx.desired.with_programs()).filter(|_| Maps::open(cx).is_ok())?;
        let count = cx.desired.peers.len();
        if count < LEAST_PEERS {
            return Some((Rows::<Self>::new(), false));
        }
        let tables = MapTables::of_shared(local, peers, *self.devices.lock());
        Some(rows(&local.subnets, &tables.peers))
    }
}

impl Resource for PeerBlocks {
    type Key = Key;
    type Value = Value;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        *self.devices.lock() = ip_devices::indexes(&cx.desired);
        let (rows, are_apart) = self.compile(cx, &cx.desired.peers).unzip();
        let has_room = rows
            .as_ref()
            .is_some_and(|rows| rows.len() < MAX_BLOCKS / 2);
        self.are_apart
            .store(are_apart == Some(true) && has_room, Relaxed);
        Ok(rows)
    }

    fn rows_of(&self, cx: &Context, peers: &[Arc<Remote>]) -> Option<Rows<Self>> {
        let (rows, are_apart) = self.compile(cx, peers)?;
        let has_room = cx.desired.peers.len() < MAX_BLOCKS / 4 * 3 / 2;
        (are_apart && has_room && self.are_apart.load(Relaxed)).then_some(rows)
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let (maps, mut rows) = (Maps::open(cx)?, Vec::new());
        for row in maps.blocks.iter() {
            rows.push(row.map(|(block, owner)| (Key::Block(block), Value::Owner(owner)))?);
        }
        for family in Family::ALL {
            let mask = maps.masks.get(&(family as u32), 0)?;
            rows.extend((mask.size != 0).then_some((Key::Mask(family), Value::Mask(mask))));
        }
        Ok(rows.into_iter().collect())
    }

    /// It deletes first, to make room. The trie answers meanwhile.
    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let (mut maps, mut failures) = (Maps::open(cx)?, Vec::new());
        let removals = diff.remove.iter().map(|(key, _)| (key, None));
        for (key, value) in removals.chain(diff.write.iter().map(|(key, it)| (key, Some(it)))) {
            let outcome = match (key, value) {
                (Key::Block(block), Some(Value::Owner(owner))) => {
                    maps.blocks.insert(block, owner, 0)
                }
                (Key::Block(block), _) => unless_absent(maps.blocks.remove(block)),
                (&Key::Mask(family), Some(Value::Mask(mask))) => {
                    maps.masks.set(family as u32, mask, 0)
                }
                (&Key::Mask(family), _) => maps.masks.set(family as u32, Block::default(), 0),
            };
            note(&mut failures, key, outcome.map_err(Into::into));
        }
        Ok(failures)
    }

    async fn may_have_drifted(&self, cx: &Context) -> bool {
        self.devices.lock().wireguard != ip_devices::indexes(&cx.desired).wireguard
    }

    fn is_own_change(cx: &Context, held: &Value, wanted: &Value) -> bool {
        let (Value::Owner(held), Value::Owner(wanted)) = (*held, *wanted) else {
            return false;
        };
        super::peer_maps::PeerMaps::is_own_change(cx, &Some(held), &Some(wanted))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn subnet(third: u8, last: u8, prefix: u8) -> Subnet {
        Subnet::around([10, 0, third, last].into(), prefix).unwrap()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_answer_of_the_hash_is_the_tries(
            parts in prop::collection::vec((0..4_u8, 0..=255_u8, prop::sample::select(&[22_u8, 26, 26, 28, 32][..])), 0..12),
        ) {
            let owners = BTreeMap::from_iter((0..).zip(parts).map(|(link, (third, last, prefix))| {
                (subnet(third, last, prefix), Peer { link, ..Peer::default() })
            }));
            let (rows, are_apart) = rows(&[subnet(9, 0, 26), subnet(9, 99, 32)], &owners);
            let Value::Mask(mask) = rows[&Key::Mask(Family::V4)] else { panic!("no mask") };
            for address in (0..1024_u32).map(|host| std::net::Ipv4Addr::from_bits((10 << 24) + host)) {
                let holders = owners.iter().filter(|(it, _)| it.contains(address.into()));
                let longest = holders.max_by_key(|(it, _)| it.prefix());
                match rows.get(&Key::Block(mask.around(&Ipv4::from(address)))) {
                    Some(&found) => prop_assert_eq!(Some(found), longest.map(|(_, &it)| Value::Owner(it))),
                    None => prop_assert!(!are_apart || longest.is_none_or(|(it, _)| it.prefix() != 26)),
                }
            }
        }
    }
}
