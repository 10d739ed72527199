//! The pinned maps. Opening one checks its key and value sizes against this build's types.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use aya::Pod;
use aya::maps::lpm_trie::Key;
use aya::maps::{Array, HashMap, LpmTrie, Map, MapData, MapError, PerCpuArray};
use overlay_common::address::Ipv4;
use overlay_common::flows::{Dials, FlowKey, spill_slot};
use overlay_common::outcome::Outcome;
use overlay_common::tables::{self, Count, Peer, Settings};

use crate::compile::tables::ipv4;
use crate::model::paths::PinDir;
use crate::model::subnet::Subnet;

pub const TABLE_MAPS: [&str; 9] = [
    "settings",
    "peers_v4",
    "nodes_v4",
    "pods_v4",
    "routes_v4",
    "counters",
    "taps",
    "trace_events",
    "capture_events",
];
pub const FLOW_MAPS: [&str; 5] = [
    "stack_flows_v4",
    "dials_v4",
    "udp_ports",
    "spills",
    SWEPT_AT,
];
/// The one map whose name and layout never change: any release can turn another's fast path off.
const SWEPT_AT: &str = "swept_at";

pub(super) fn open<M: TryFrom<Map, Error = MapError>>(directory: &Path, name: &str) -> Result<M> {
    let path = directory.join(name);
    MapData::from_pin(&path)
        .and_then(Map::from_map_data)
        .and_then(M::try_from)
        .with_context(|| format!("cannot open the map {}", path.display()))
}

pub struct Tables {
    pub settings: Array<MapData, Settings>,
    pub peers: Peers,
    pub nodes: HashMap<MapData, Ipv4, u8>,
    pub pods: HashMap<MapData, Ipv4, tables::Pod>,
    counters: PerCpuArray<MapData, Count>,
}

impl Tables {
    pub fn open(pins: &PinDir) -> Result<Self> {
        let directory = pins.tables();
        Ok(Self {
            settings: open(&directory, "settings")?,
            peers: Peers(open(&directory, "peers_v4")?),
            nodes: open(&directory, "nodes_v4")?,
            pods: open(&directory, "pods_v4")?,
            counters: open(&directory, "counters")?,
        })
    }

    /// The sum over all CPUs.
    pub fn count(&self, outcome: Outcome) -> Result<Count> {
        let per_cpu = self.counters.get(&(outcome as u32), 0)?;
        Ok(Count {
            packets: per_cpu.iter().map(|count| count.packets).sum(),
            bytes: per_cpu.iter().map(|count| count.bytes).sum(),
        })
    }
}

pub struct Peers(LpmTrie<MapData, [u8; 4], Peer>);

impl Peers {
    pub fn rows(&self) -> Result<BTreeMap<Subnet, Peer>> {
        let row = |entry: Result<(Key<[u8; 4]>, Peer), MapError>| {
            let (key, peer) = entry?;
            let subnet = Subnet::around(key.data().into(), key.prefix_len() as u8);
            Ok((subnet.context("a prefix is too long")?, peer))
        };
        self.0.iter().map(row).collect()
    }

    /// Whether another node owns `address`.
    pub fn is_remote(&self, address: Ipv4) -> bool {
        let owner = self.0.get(&Key::new(32, address.octets), 0);
        owner.is_ok_and(|peer| peer.kind != Peer::LOCAL)
    }

    pub fn insert(&mut self, subnet: Subnet, peer: Peer) -> Result<(), MapError> {
        self.0.insert(&Self::key(subnet), peer, 0)
    }

    pub fn remove(&mut self, subnet: Subnet) -> Result<(), MapError> {
        unless_absent(self.0.remove(&Self::key(subnet)))
    }

    fn key(subnet: Subnet) -> Key<[u8; 4]> {
        Key::new(subnet.prefix().into(), ipv4(subnet.first()).octets)
    }
}

pub struct Flows {
    pub stack_flows: HashMap<MapData, FlowKey, u64>,
    pub dials: Array<MapData, Dials>,
    spills: Array<MapData, u64>,
    pub swept_at: SweptAt,
}

impl Flows {
    pub fn open(pins: &PinDir) -> Result<Self> {
        let directory = pins.flows();
        Ok(Self {
            stack_flows: open(&directory, "stack_flows_v4")?,
            dials: open(&directory, "dials_v4")?,
            spills: open(&directory, "spills")?,
            swept_at: SweptAt::open(&directory)?,
        })
    }

    /// Keeps a pod off the fast path until a sweep that begins after `time` has finished.
    pub fn spill(&mut self, pod: Ipv4, time: u64) -> Result<()> {
        Ok(self.spills.set(spill_slot(pod), time, 0)?)
    }

    pub fn is_spilled(&self, pod: Ipv4) -> Result<bool> {
        Ok(self.spills.get(&spill_slot(pod), 0)? >= self.swept_at.get()?)
    }
}

pub struct SweptAt(Array<MapData, u64>);

impl SweptAt {
    pub fn open(flows_directory: &Path) -> Result<Self> {
        open(flows_directory, SWEPT_AT).map(Self)
    }

    pub fn get(&self) -> Result<u64> {
        Ok(self.0.get(&0, 0)?)
    }

    pub fn set(&mut self, time: u64) -> Result<()> {
        Ok(self.0.set(0, time, 0)?)
    }

    /// Hands every packet to the kernel path, until the next sweep.
    pub fn stop_fast_path(&mut self) -> Result<()> {
        self.set(0)
    }
}

pub fn rows<K: Pod + Ord, V: Pod>(map: &HashMap<MapData, K, V>) -> Result<BTreeMap<K, V>> {
    Ok(map.iter().collect::<Result<_, _>>()?)
}

/// Removing a key that is not there succeeds.
pub fn unless_absent(result: Result<(), MapError>) -> Result<(), MapError> {
    result.or_else(|error| match &error {
        MapError::SyscallError(call) if call.io_error.raw_os_error() == Some(libc::ENOENT) => {
            Ok(())
        }
        _ => Err(error),
    })
}
