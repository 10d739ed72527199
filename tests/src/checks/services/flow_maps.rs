//! Reaches into a node's pinned flow maps, to bring about states that take long to reach by traffic.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use aya::maps::{Array, HashMap, Map, MapData, MapError};
use overlay_common::abi::{FLOWS_VERSION, MAX_STACK_FLOWS};
use overlay_common::address::Ipv4;
use overlay_common::flows::{FlowKey, Socket, spill_slot};
use overlay_common::wire::{PROTOCOL_TCP, PROTOCOL_UDP};

use super::Site;
use crate::checks::PATIENCE;
use crate::{Connection, Node, Pod, Protocol, wait_until};

/// Later than any sweep, which therefore leaves alone what bears it.
const FAR_FUTURE: u64 = u64::MAX / 2;

pub struct FlowMaps {
    stack_flows: HashMap<MapData, FlowKey, u64>,
    spills: Array<MapData, u64>,
    swept_at: Array<MapData, u64>,
    junk: u32,
    /// Sends nothing. Spilling it makes the agent sweep soon, and moves no flow.
    idler: Pod,
}

impl FlowMaps {
    pub fn open(node: &Node) -> Self {
        let pinned = |name: &str| {
            let path = format!("/sys/fs/bpf/overlay/flows-v{FLOWS_VERSION}/{name}");
            node.run(|| MapData::from_pin(path)).unwrap()
        };
        Self {
            stack_flows: Map::HashMap(pinned("stack_flows_v4")).try_into().unwrap(),
            spills: Map::Array(pinned("spills")).try_into().unwrap(),
            swept_at: Map::Array(pinned("swept_at")).try_into().unwrap(),
            junk: 0,
            idler: node.add_pod("idler"),
        }
    }

    /// Those of `near` and `far`.
    pub fn of(site: &Site) -> [Self; 2] {
        [&site.near, &site.far].map(Self::open)
    }

    /// Takes all the room that is left for translated flows.
    pub fn fill(&mut self) {
        loop {
            match self.stack_flows.insert(junk_key(self.junk), FAR_FUTURE, 0) {
                Ok(()) => self.junk += 1,
                Err(MapError::SyscallError(error))
                    if error.io_error.raw_os_error() == Some(libc::E2BIG) =>
                {
                    break;
                }
                Err(error) => panic!("cannot fill the flow map: {error:?}"),
            }
        }
        assert!(self.junk as usize > MAX_STACK_FLOWS / 2);
    }

    /// Gives back enough room for every flow of a test.
    pub fn make_room(&mut self) {
        for _ in 0..20_000 {
            self.junk -= 1;
            self.stack_flows.remove(&junk_key(self.junk)).unwrap();
        }
    }

    /// Whether the flow is recorded, as it looks after any translation to `backend`.
    pub fn holds(&self, connection: &Connection, backend: SocketAddr) -> bool {
        let protocol = match connection.protocol() {
            Protocol::Tcp => PROTOCOL_TCP,
            Protocol::Udp => PROTOCOL_UDP,
        };
        let [from, to] = [connection.local_address(), backend].map(|end| Socket {
            address: ipv4(end.ip()),
            port: end.port(),
        });
        let key = FlowKey::new(protocol, from, to);
        self.stack_flows.get(&key, 0).is_ok()
    }

    /// Keeps a pod on the kernel path, as a full map does, or lets it back.
    pub fn set_spilled(&mut self, pod: &Pod, spilled: bool) {
        let time = if spilled { FAR_FUTURE } else { 0 };
        self.set_spill_time(pod.address, time);
    }

    fn set_spill_time(&mut self, pod: IpAddr, time: u64) {
        self.spills.set(spill_slot(ipv4(pod)), time, 0).unwrap();
    }

    /// Returns once a sweep that began after this call has ended.
    pub fn sweep(&mut self) {
        let now = coarse_now();
        self.set_spill_time(self.idler.address, now);
        wait_until("a sweep", PATIENCE, || {
            self.swept_at.get(&0, 0).unwrap() > now
        });
    }
}

fn junk_key(number: u32) -> FlowKey {
    let socket = |address: u32| Socket {
        address: Ipv4Addr::from(address).into(),
        port: 1,
    };
    FlowKey::new(PROTOCOL_UDP, socket(number), socket(u32::MAX))
}

fn ipv4(address: IpAddr) -> Ipv4 {
    match address {
        IpAddr::V4(address) => address.into(),
        IpAddr::V6(_) => panic!("{address} is not IPv4"),
    }
}

fn coarse_now() -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the call only writes to `time`, which outlives it.
    let result = unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &raw mut time) };
    assert_eq!(result, 0);
    (time.tv_sec * 1_000_000_000 + time.tv_nsec).cast_unsigned()
}
