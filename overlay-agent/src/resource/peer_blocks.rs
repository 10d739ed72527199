//! The copy of the peers' subnets that spares a large cluster's packets the trie.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use aya::maps::{Array, MapData, MapError};
use overlay_common::address::{Address, Ipv4, Ipv6};
use overlay_common::blocks::{Block, SLOTS, Slot};
use overlay_common::tables::Peer;
use parking_lot::Mutex;

use super::{Context, Drift, Failures, Kind, Resource, RowDiff, Rows, ip_devices, note, programs};
use crate::kernel::maps::{BLOCK_MASKS, PEER_BLOCKS, open};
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
    // Of two subnets that want one slot, either may have it.
    drift: Drift::Never,
    ..Kind::named("the index of subnets")
};

#[derive(Default)]
pub struct PeerBlocks {
    devices: Mutex<IpDevices>,
    /// As last found, if no subnet was smaller.
    usual: Mutex<Option<Usual>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Slot(u32),
    Mask(Family),
}

fn block(subnet: Subnet) -> Block {
    Block {
        words: match subnet.first() {
            IpAddr::V4(first) => Ipv4::from(first).words(),
            IpAddr::V6(first) => Ipv6::from(first).words(),
        },
        size: u32::from(subnet.host_bits()) + 256,
    }
}

/// The commonest prefix length in each family.
type Usual = [Option<u8>; 2];

fn usual(owners: &BTreeMap<Subnet, Peer>) -> Usual {
    Family::ALL.map(|family| {
        let mut counts = BTreeMap::<_, usize>::new();
        for subnet in owners.keys().filter(|it| it.family() == family) {
            *counts.entry(subnet.prefix()).or_default() += 1;
        }
        let commonest = counts.into_iter().max_by_key(|&(_, count)| count);
        commonest.map(|(prefix, _)| prefix)
    })
}

/// Also returns whether no subnet is smaller than usual.
fn rows(usual: Usual, owners: &BTreeMap<Subnet, Peer>) -> (Rows<PeerBlocks>, bool) {
    let (mut rows, mut are_apart) = (Vec::new(), true);
    for (family, usual) in Family::ALL.into_iter().zip(usual) {
        let Some(mask) = usual.and_then(|it| Subnet::around(Subnet::everything(family).last(), it))
        else {
            continue;
        };
        let (usual, owner) = (mask.prefix(), Peer::default());
        rows.push((
            Key::Mask(family),
            Slot {
                block: block(mask),
                owner,
            },
        ));
        let of_family = || owners.iter().filter(|(it, _)| it.family() == family);
        // The trie decides where a smaller subnet lies inside, as when Calico lends an address.
        let smaller = of_family().filter(|(it, _)| it.prefix() > usual);
        let shared =
            BTreeSet::from_iter(smaller.flat_map(|(it, _)| Subnet::around(it.first(), usual)));
        are_apart &= shared.is_empty();
        let whole = of_family().filter(|(it, _)| it.prefix() == usual && !shared.contains(it));
        rows.extend(whole.map(|(&subnet, &owner)| {
            let block = block(subnet);
            (
                Key::Slot(block.slot(family == Family::V6)),
                Slot { block, owner },
            )
        }));
    }
    (rows.into_iter().collect(), are_apart)
}

struct Maps {
    slots: Array<MapData, Slot>,
    masks: Array<MapData, Block>,
}

impl Maps {
    fn open(cx: &Context) -> Result<Self> {
        let directory = cx.pinned.dir.tables();
        Ok(Self {
            slots: open(&directory, PEER_BLOCKS)?,
            masks: open(&directory, BLOCK_MASKS)?,
        })
    }

    fn set(&mut self, key: Key, new: Slot) -> Result<(), MapError> {
        let index = match key {
            Key::Mask(family) => return self.masks.set(family as u32, new.block, 0),
            Key::Slot(index) => index,
        };
        // The kernel copies it byte by byte, so no packet may match it meanwhile.
        for mut unmatched in [self.slots.get(&index, 0)?, new] {
            unmatched.block.size = 0;
            self.slots.set(index, unmatched, 0)?;
        }
        self.slots.set(index, new, 0)
    }
}

impl PeerBlocks {
    fn owners(&self, cx: &Context, peers: &[Arc<Remote>]) -> Option<BTreeMap<Subnet, Peer>> {
        // The running programs may be of a release that has no such maps.
        let local = (cx.desired.with_programs()).filter(|_| Maps::open(cx).is_ok())?;
        Some(match cx.desired.peers.len() {
            ..LEAST_PEERS => BTreeMap::new(),
            _ => MapTables::of_shared(local, peers, *self.devices.lock()).peers,
        })
    }
}

impl Resource for PeerBlocks {
    type Key = Key;
    /// A mask has no owner.
    type Value = Slot;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        *self.devices.lock() = ip_devices::indexes(&cx.desired);
        Ok(self.owners(cx, &cx.desired.peers).map(|owners| {
            let usual = usual(&owners);
            let (rows, are_apart) = rows(usual, &owners);
            *self.usual.lock() = (are_apart && !rows.is_empty()).then_some(usual);
            rows
        }))
    }

    fn rows_of(&self, cx: &Context, peers: &[Arc<Remote>]) -> Option<Rows<Self>> {
        let usual = (*self.usual.lock()).filter(|_| cx.desired.peers.len() >= LEAST_PEERS)?;
        let (rows, are_apart) = rows(usual, &self.owners(cx, peers)?);
        are_apart.then_some(rows)
    }

    async fn read(&self, cx: &Context, wanted: &Rows<Self>) -> Result<Rows<Self>> {
        let (maps, mut rows) = (Maps::open(cx)?, Vec::new());
        for family in Family::ALL {
            let (block, owner) = (maps.masks.get(&(family as u32), 0)?, Peer::default());
            // With no mask, the programs look at no slot.
            if block.size != 0 || wanted.contains_key(&Key::Mask(family)) {
                rows.push((Key::Mask(family), Slot { block, owner }));
                for index in (0..SLOTS).map(|index| index + SLOTS * family as u32) {
                    rows.push((Key::Slot(index), maps.slots.get(&index, 0)?));
                    rows.pop_if(|(_, slot)| slot.block.size == 0);
                }
            }
        }
        Ok(rows.into_iter().collect())
    }

    /// It deletes first, so that a new mask shows no old slot. The trie answers meanwhile.
    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let (mut maps, mut failures) = (Maps::open(cx)?, Vec::new());
        let removals = diff.remove.iter().map(|&(key, _)| (key, Slot::default()));
        for (key, slot) in removals.chain(diff.write.iter().copied()) {
            note(&mut failures, &key, maps.set(key, slot).map_err(Into::into));
        }
        Ok(failures)
    }

    async fn may_have_drifted(&self, cx: &Context) -> bool {
        self.devices.lock().wireguard != ip_devices::indexes(&cx.desired).wireguard
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use proptest::prelude::*;

    use super::*;

    /// As the programs look it up.
    fn owner_of<A: Address>(rows: &Rows<PeerBlocks>, address: A) -> Option<Peer> {
        let block = rows[&Key::Mask(Family::of(address.into()))]
            .block
            .around(&address);
        let slot = rows.get(&Key::Slot(block.slot(A::IS_V6)))?;
        slot.block.matches(&block).then_some(slot.owner)
    }

    fn numbered(subnets: impl Iterator<Item = Subnet>) -> BTreeMap<Subnet, Peer> {
        let owners = (0..).map(|link| Peer {
            link,
            ..Peer::default()
        });
        subnets.zip(owners).collect()
    }

    #[test]
    fn each_of_thousands_of_neighbouring_subnets_has_a_slot() {
        let texts = (0..5000).flat_map(|n| {
            [
                format!("10.{}.{}.0/24", n / 256, n % 256),
                format!("fd71:0:0:{n:x}::/64"),
            ]
        });
        let owners = numbered(texts.map(|text| text.parse().unwrap()));
        let (rows, _) = rows(usual(&owners), &owners);
        for (subnet, &owner) in &owners {
            let found = match subnet.last() {
                IpAddr::V4(last) => owner_of(&rows, Ipv4::from(last)),
                IpAddr::V6(last) => owner_of(&rows, Ipv6::from(last)),
            };
            assert_eq!(found, Some(owner), "{subnet}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// The two networks want the same slots.
        #[test]
        fn any_answer_is_the_tries(
            parts in prop::collection::vec((10..12_u32, 0..256_u32, prop::sample::select(&[22_u8, 26, 26, 28, 32][..])), 1..12),
        ) {
            let address = |network: u32, host| Ipv4Addr::from_bits((network << 24) + host);
            let subnets = parts.into_iter().flat_map(|(network, host, prefix)| Subnet::around(address(network, host).into(), prefix));
            let owners = numbered(subnets);
            let (rows, _) = rows(usual(&owners), &owners);
            for address in (0..256).flat_map(|host| [10, 11].map(|network| address(network, host))) {
                let holders = owners.iter().filter(|(it, _)| it.contains(address.into()));
                let longest = holders.max_by_key(|(it, _)| it.prefix()).map(|(_, &owner)| owner);
                let found = owner_of(&rows, Ipv4::from(address));
                prop_assert!(found.is_none() || found == longest);
            }
        }
    }
}
