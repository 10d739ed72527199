//! The pinned maps. Opening one checks its key and value sizes against this build's types. A map
//! that exists once for each address family is one table here.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aya::Pod;
use aya::maps::lpm_trie::Key;
use aya::maps::{Array, HashMap, LpmTrie, Map, MapData, MapError, PerCpuArray};
use overlay_common::address::{Address, Ipv4, Ipv6};
use overlay_common::flows::{Dials, FlowKey, Socket, spill_slot};
use overlay_common::outcome::Outcome;
use overlay_common::services::{Tuple, narrow, widen};
use overlay_common::tables::{self, Count, Peer, Settings};

use super::sweep_program::SweepProgram;
use crate::model::family::Family;
use crate::model::paths::PinDir;
use crate::model::subnet::Subnet;

/// The flag of an update that fails if the key is absent.
const BPF_EXIST: u32 = 2;

/// The one map whose name and layout never change: any release can turn another's fast path off.
const SWEPT_AT: &str = "swept_at";

pub(crate) const TAP_RINGS: &str = "tap_rings";
pub(crate) const PEER_BLOCKS: &str = "peer_blocks";
pub(crate) const BLOCK_MASKS: &str = "block_masks";
/// In the tables directory. Release 0.1.0 lacks them, and its pins count as complete all the same.
pub(crate) const NEWER: [&str; 3] = [TAP_RINGS, PEER_BLOCKS, BLOCK_MASKS];

/// The name of every map that forwarding needs, and where it is pinned.
pub fn pinned(pins: &PinDir) -> impl Iterator<Item = (String, PathBuf)> {
    let within = |directory: PathBuf, shared: &[&str], twins: &[&str]| {
        let twins = twins
            .iter()
            .flat_map(|stem| Family::ALL.map(|family| name_in(family, stem)));
        let names = shared.iter().map(|&name| name.to_owned()).chain(twins);
        Vec::from_iter(names.map(|name| (name.clone(), directory.join(name))))
    };
    let tables = within(
        pins.tables(),
        &["settings", "counters", "taps"],
        &["peers", "nodes", "pods", "routes"],
    );
    let flows = within(
        pins.flows(),
        &["udp_ports", "spills", SWEPT_AT],
        &["stack_flows", "dials"],
    );
    tables.into_iter().chain(flows)
}

pub fn name_in(family: Family, stem: &str) -> String {
    format!("{stem}_{}", family.suffix())
}

pub(crate) fn open<M: TryFrom<Map, Error = MapError>>(directory: &Path, name: &str) -> Result<M> {
    let path = directory.join(name);
    MapData::from_pin(&path)
        .and_then(Map::from_map_data)
        .and_then(M::try_from)
        .with_context(|| {
            let is_root = nix::unistd::geteuid().is_root();
            let fix = if is_root {
                "`overlayctl doctor` says why"
            } else {
                "run as root"
            };
            format!("cannot open the map {}; {fix}", path.display())
        })
}

pub struct Tables {
    pub settings: Array<MapData, Settings>,
    pub peers: Peers,
    pub nodes: ByAddress<u8>,
    pub pods: ByAddress<tables::Pod>,
    counters: PerCpuArray<MapData, Count>,
}

impl Tables {
    pub fn open(pins: &PinDir) -> Result<Self> {
        Self::open_in(&pins.tables())
    }

    /// Opens the tables directory of any release whose layouts match this build's.
    pub(crate) fn open_in(directory: &Path) -> Result<Self> {
        Ok(Self {
            settings: open(directory, "settings")?,
            peers: Twins::open(directory, "peers")?,
            nodes: Twins::open(directory, "nodes")?,
            pods: Twins::open(directory, "pods")?,
            counters: open(directory, "counters")?,
        })
    }

    /// The sum over all CPUs.
    pub fn count(&self, outcome: Outcome) -> Result<Count> {
        self.count_in(outcome as u32)
    }

    pub(crate) fn count_in(&self, slot: u32) -> Result<Count> {
        let per_cpu = self.counters.get(&slot, 0)?;
        Ok(Count {
            packets: per_cpu.iter().map(|count| count.packets).sum(),
            bytes: per_cpu.iter().map(|count| count.bytes).sum(),
        })
    }
}

pub struct Twins<V4, V6> {
    v4: V4,
    v6: V6,
}

impl<V4: TryFrom<Map, Error = MapError>, V6: TryFrom<Map, Error = MapError>> Twins<V4, V6> {
    fn open(directory: &Path, stem: &str) -> Result<Self> {
        Ok(Self {
            v4: open(directory, &name_in(Family::V4, stem))?,
            v6: open(directory, &name_in(Family::V6, stem))?,
        })
    }
}

pub type ByAddress<V> = Twins<HashMap<MapData, Ipv4, V>, HashMap<MapData, Ipv6, V>>;

impl<V: Pod> ByAddress<V> {
    pub fn rows(&self) -> Result<BTreeMap<IpAddr, V>> {
        let v4 = self
            .v4
            .iter()
            .map(|row| row.map(|(key, value)| (key.into(), value)));
        let v6 = self
            .v6
            .iter()
            .map(|row| row.map(|(key, value)| (key.into(), value)));
        Ok(v4.chain(v6).collect::<Result<_, _>>()?)
    }

    pub fn get(&self, address: IpAddr) -> Option<V> {
        match address {
            IpAddr::V4(address) => self.v4.get(&address.into(), 0).ok(),
            IpAddr::V6(address) => self.v6.get(&address.into(), 0).ok(),
        }
    }

    pub fn insert(&mut self, address: IpAddr, value: V) -> Result<(), MapError> {
        match address {
            IpAddr::V4(address) => self.v4.insert(Ipv4::from(address), value, 0),
            IpAddr::V6(address) => self.v6.insert(Ipv6::from(address), value, 0),
        }
    }

    /// Changes a row, but never brings back one that has been removed.
    pub(crate) fn replace(&mut self, address: IpAddr, value: V) -> Result<(), MapError> {
        let flags = BPF_EXIST.into();
        unless_absent(match address {
            IpAddr::V4(address) => self.v4.insert(Ipv4::from(address), value, flags),
            IpAddr::V6(address) => self.v6.insert(Ipv6::from(address), value, flags),
        })
    }

    pub fn remove(&mut self, address: IpAddr) -> Result<(), MapError> {
        unless_absent(match address {
            IpAddr::V4(address) => self.v4.remove(&address.into()),
            IpAddr::V6(address) => self.v6.remove(&address.into()),
        })
    }
}

pub type Peers = Twins<LpmTrie<MapData, [u8; 4], Peer>, LpmTrie<MapData, [u8; 16], Peer>>;

impl Peers {
    pub fn rows(&self) -> Result<BTreeMap<Subnet, Peer>> {
        fn row<K: Pod + Into<IpAddr>>(
            entry: Result<(Key<K>, Peer), MapError>,
        ) -> Result<(Subnet, Peer)> {
            let (key, peer) = entry?;
            let subnet = Subnet::around(key.data().into(), key.prefix_len() as u8);
            Ok((subnet.context("a prefix is too long")?, peer))
        }
        self.v4
            .iter()
            .map(row)
            .chain(self.v6.iter().map(row))
            .collect()
    }

    /// Whether another node owns `address`.
    pub fn is_remote(&self, address: IpAddr) -> bool {
        let owner = match address {
            IpAddr::V4(address) => self.v4.get(&Key::new(32, address.octets()), 0),
            IpAddr::V6(address) => self.v6.get(&Key::new(128, address.octets()), 0),
        };
        owner.is_ok_and(|peer| peer.kind != Peer::LOCAL)
    }

    pub fn insert(&mut self, subnet: Subnet, peer: Peer) -> Result<(), MapError> {
        let prefix = subnet.prefix().into();
        match subnet.first() {
            IpAddr::V4(first) => self.v4.insert(&Key::new(prefix, first.octets()), peer, 0),
            IpAddr::V6(first) => self.v6.insert(&Key::new(prefix, first.octets()), peer, 0),
        }
    }

    pub fn remove(&mut self, subnet: Subnet) -> Result<(), MapError> {
        let prefix = subnet.prefix().into();
        unless_absent(match subnet.first() {
            IpAddr::V4(first) => self.v4.remove(&Key::new(prefix, first.octets())),
            IpAddr::V6(first) => self.v6.remove(&Key::new(prefix, first.octets())),
        })
    }
}

pub struct Flows {
    pub v4: FlowMaps<Ipv4>,
    pub v6: FlowMaps<Ipv6>,
    spills: Array<MapData, u64>,
    pub swept_at: SweptAt,
    tables_directory: PathBuf,
}

pub struct FlowMaps<A>
where
    Dials<A>: Pod,
{
    pub stack_flows: HashMap<MapData, FlowKey<A>, u64>,
    pub dials: Array<MapData, Dials<A>>,
}

impl Flows {
    pub fn open(pins: &PinDir) -> Result<Self> {
        let directory = pins.flows();
        let (flows, dials) = (
            Twins::open(&directory, "stack_flows")?,
            Twins::open(&directory, "dials")?,
        );
        Ok(Self {
            v4: FlowMaps {
                stack_flows: flows.v4,
                dials: dials.v4,
            },
            v6: FlowMaps {
                stack_flows: flows.v6,
                dials: dials.v6,
            },
            spills: open(&directory, "spills")?,
            swept_at: SweptAt::open(&directory)?,
            tables_directory: pins.tables(),
        })
    }

    /// Sends a flow's packets through the host stack. False if there is no room.
    pub(crate) fn record<A: Address>(&mut self, flow: &Tuple<A>, now: u64) -> bool {
        fn key<A: Address, B: Address>(flow: &Tuple<A>) -> FlowKey<B> {
            let [from, to] = [flow.from(), flow.to()].map(|Socket { address, port }| {
                let address = narrow(&widen(address));
                Socket { address, port }
            });
            FlowKey::new(flow.protocol as u8, from, to)
        }
        match A::IS_V6 {
            true => add_new(&mut self.v6.stack_flows, key(flow), now),
            false => add_new(&mut self.v4.stack_flows, key(flow), now),
        }
    }

    pub(crate) fn sweep_program(&self) -> Option<SweepProgram> {
        SweepProgram::open(&self.tables_directory)
    }

    /// Keeps a pod off the fast path until a sweep that begins after `time` has finished. It
    /// never replaces a later time.
    pub fn spill(&mut self, pod: IpAddr, time: u64) -> Result<()> {
        let slot = spill_slot_of(pod);
        match self.sweep_program() {
            Some(program) => program.spill(slot, time),
            None => Ok((self.spills).set(slot, self.spills.get(&slot, 0)?.max(time), 0)?),
        }
    }

    pub fn is_spilled(&self, pod: IpAddr) -> Result<bool> {
        Ok(self.spills.get(&spill_slot_of(pod), 0)? >= self.swept_at.get()?)
    }
}

pub(crate) fn spill_slot_of(pod: IpAddr) -> u32 {
    match pod {
        IpAddr::V4(pod) => spill_slot(Ipv4::from(pod)),
        IpAddr::V6(pod) => spill_slot(Ipv6::from(pod)),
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

/// Leaves an entry that is there alone. False if there is no room.
pub(crate) fn add_new<K: Pod, V: Pod>(map: &mut HashMap<MapData, K, V>, key: K, value: V) -> bool {
    const BPF_NOEXIST: u64 = 1;
    match map.insert(key, value, BPF_NOEXIST) {
        Err(MapError::SyscallError(call)) => call.io_error.raw_os_error() == Some(libc::EEXIST),
        other => other.is_ok(),
    }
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
