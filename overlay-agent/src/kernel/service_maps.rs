//! The pinned maps for Services. They hold each other's keys, so they count only as a whole.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result};
use aya::Pod;
use aya::maps::{Array, HashMap, IterableMap, MapData, MapInfo};
use aya::programs::SchedClassifier;
use overlay_common::address::{Address, Ipv4, Ipv6};
use overlay_common::services::{
    self, Backend, BackendKey, FrontendKey, ORDERS_PER_REQUEST, Order, PROGRAM, Reply, Request,
    Translation, Tuple, gate,
};

use super::bpf::for_each_batch;
use super::maps::{name_in, open};
use super::sweep_program::{bytes_of, run};
use super::system::coarse_now;
use crate::model::family::Family;
use crate::model::paths::PinDir;
use crate::model::services::{Frontend, Protocol};

const GATE: &str = "service_gate";

pub fn pinned(pins: &PinDir) -> impl Iterator<Item = (String, PathBuf)> {
    let shared = [GATE, "frontends", "backends", "nat_ports", "nat_fragments"].map(String::from);
    let names = (shared.into_iter()).chain(Family::ALL.into_iter().flat_map(of_flows));
    names.map(|name| (name.clone(), pins.services().join(name)))
}

/// The names of a family's maps. Each takes 4 MiB when empty, so an unused family's are made tiny.
pub fn of_flows(family: Family) -> [String; 2] {
    ["nat_flows", "nat_replies"].map(|stem| name_in(family, stem))
}

pub fn has_room_for(pins: &PinDir, family: Family) -> bool {
    let is_large = |info: MapInfo| info.max_entries() as usize >= services::MAX_FLOWS;
    (of_flows(family).iter())
        .all(|name| MapInfo::from_pin(pins.services().join(name)).is_ok_and(is_large))
}

/// With the program's.
pub fn all_pins(pins: &PinDir) -> impl Iterator<Item = PathBuf> {
    (pinned(pins).map(|(_, path)| path)).chain([pins.services().join(PROGRAM)])
}

pub fn are_complete(pins: &PinDir) -> bool {
    all_pins(pins).all(|path| path.exists())
}

/// Says whether the programs take new flows. Its slots are in [`gate`].
pub struct Gate(Array<MapData, u64>);

impl Gate {
    pub fn open(pins: &PinDir) -> Result<Self> {
        open(&pins.services(), GATE).map(Self)
    }

    /// Whether this is still the pinned one, and the other pins are there too.
    pub fn is_pinned(&self, pins: &PinDir) -> bool {
        let pinned = MapInfo::from_pin(pins.services().join(GATE)).map(|info| info.id());
        are_complete(pins) && pinned.ok() == self.0.map().info().ok().map(|info| info.id())
    }

    pub fn get(&self, slot: u32) -> Result<u64> {
        Ok(self.0.get(&slot, 0)?)
    }

    pub fn set(&mut self, slot: u32, value: u64) -> Result<()> {
        Ok(self.0.set(slot, value, 0)?)
    }

    pub fn is_open(&self) -> Result<bool> {
        Ok(coarse_now()? < self.get(gate::OPEN_UNTIL)?)
    }

    /// Whether the programs know of each flow that kube-proxy has had since that time.
    pub fn is_seeded_after(&self, time: u64) -> Result<bool> {
        Ok(time.max(self.get(gate::MISSED_AT)?) < self.get(gate::SEEDED_AT)?)
    }

    /// Leaves new flows to kube-proxy until conntrack has been read again.
    pub fn ask_for_seeding(&mut self) -> Result<()> {
        self.set(gate::MISSED_AT, coarse_now()?)
    }
}

pub fn frontend_key(Frontend { address, protocol }: Frontend) -> FrontendKey {
    FrontendKey {
        address: wide(address.ip()),
        port: address.port(),
        protocol: protocol.number().into(),
    }
}

pub fn frontend_of(key: FrontendKey) -> Option<Frontend> {
    Some(Frontend {
        address: socket(key.address, key.port),
        protocol: Protocol::from_number(key.protocol.try_into().ok()?)?,
    })
}

pub fn wide(address: IpAddr) -> Ipv6 {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().into(),
        IpAddr::V6(address) => address.into(),
    }
}

pub fn socket(address: Ipv6, port: u16) -> SocketAddr {
    SocketAddr::new(Ipv6Addr::from(address).to_canonical(), port)
}

pub struct FrontendMaps {
    pub frontends: HashMap<MapData, FrontendKey, services::Frontend>,
    pub backends: HashMap<MapData, BackendKey, Backend>,
}

impl FrontendMaps {
    pub fn open(pins: &PinDir) -> Result<Self> {
        Ok(Self {
            frontends: open(&pins.services(), "frontends")?,
            backends: open(&pins.services(), "backends")?,
        })
    }

    pub fn rows(&self) -> Result<Vec<(FrontendKey, services::Frontend)>> {
        let mut rows = Vec::new();
        for_each_batch(&self.frontends, |batch| {
            rows.extend(batch);
            Ok(())
        })?;
        Ok(rows)
    }

    /// Each list's backends with their indexes, in order.
    pub fn lists(&self) -> Result<BTreeMap<u64, Vec<(u64, SocketAddr)>>> {
        let mut lists = BTreeMap::<u64, Vec<_>>::new();
        for_each_batch(&self.backends, |batch| {
            for (BackendKey { list, index }, Backend { address, port }) in batch {
                (lists.entry(list).or_default()).push((index, socket(address, port as u16)));
            }
            Ok(())
        })?;
        lists.values_mut().for_each(|list| list.sort_unstable());
        Ok(lists)
    }
}

/// An address family whose flows the maps hold.
pub trait Keyed: Address {
    type Key: Pod + From<Tuple<Self>> + Into<Tuple<Self>>;
    type Order: Pod + From<Order<Self>>;
    const FAMILY: Family = if Self::IS_V6 { Family::V6 } else { Family::V4 };
}

impl Keyed for Ipv4 {
    type Key = Tuple<Self>;
    type Order = Order<Self>;
}

impl Keyed for Ipv6 {
    type Key = Tuple<Self>;
    type Order = Order<Self>;
}

/// A row of the map of flows, as it was read.
pub type Row<A> = (Tuple<A>, Translation);

/// One family's flows.
pub struct FlowTable<A: Keyed> {
    flows: HashMap<MapData, A::Key, Translation>,
    replies: HashMap<MapData, A::Key, Reply>,
    program: SchedClassifier,
}

impl<A: Keyed> FlowTable<A> {
    pub fn open(pins: &PinDir) -> Result<Self> {
        let directory = pins.services();
        let program = SchedClassifier::from_pin(directory.join(PROGRAM));
        let [flows, replies] = of_flows(A::FAMILY);
        Ok(Self {
            flows: open(&directory, &flows)?,
            replies: open(&directory, &replies)?,
            program: program.with_context(|| format!("cannot open the eBPF program {PROGRAM}"))?,
        })
    }

    pub fn for_each_batch(&self, mut visit: impl FnMut(Vec<Row<A>>) -> Result<()>) -> Result<()> {
        for_each_batch(&self.flows, |batch| {
            visit((batch.into_iter().map(|(key, flow)| (key.into(), flow))).collect())
        })
    }

    pub fn get(&self, key: Tuple<A>) -> Option<Translation> {
        self.flows.get(&key.into(), 0).ok()
    }

    /// When the backend last sent.
    pub fn answered_at(&self, (key, flow): &Row<A>) -> u64 {
        let reply = self.replies.get(&flow.on_wire(key).reversed().into(), 0);
        reply.map_or(0, |reply| reply.seen)
    }

    /// A backend's reply as its pod sees it, if it is of one of these flows.
    pub fn reply_for_pod(&self, key: Tuple<A>) -> Option<Tuple<A>> {
        Some(self.replies.get(&key.into(), 0).ok()?.for_pod(&key))
    }

    /// It never replaces an entry. False if there is no room.
    pub fn add(&mut self, key: Tuple<A>, flow: Translation) -> bool {
        super::maps::add_new(&mut self.flows, key.into(), flow)
    }

    /// Changes the flags of each flow that has not been replaced since it was read, and returns
    /// those as they are now. A removal also needs the same flags, and no later packet.
    pub fn change(&self, rows: &[Row<A>], set: u64, clear: u64) -> Result<Vec<Row<A>>> {
        let request = Request {
            is_v6: A::IS_V6.into(),
            set: set as u16,
            clear: clear as u16,
            ..Request::default()
        };
        let mut changed = Vec::new();
        for rows in rows.chunks(ORDERS_PER_REQUEST) {
            let order = |&(key, Translation { state, seen, .. }): &Row<A>| {
                A::Order::from(Order { state, seen, key })
            };
            let orders = Vec::from_iter(rows.iter().map(order));
            let input = [bytes_of(&[request]), bytes_of(&orders)].concat();
            let done = run(&self.program, PROGRAM, &input)?;
            for (_, &(key, flow)) in (0..).zip(rows).filter(|(bit, _)| done >> bit & 1 != 0) {
                let state = flow.state & !clear | set;
                changed.push((key, Translation { state, ..flow }));
            }
        }
        Ok(changed)
    }
}
