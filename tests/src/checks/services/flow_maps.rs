//! Reaches into a node's pinned flow maps, to bring about states that take long to reach by traffic.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use aya::maps::{Array, HashMap, Map, MapData, MapError};
use overlay_common::abi::{FLOWS_VERSION, MAX_STACK_FLOWS};
use overlay_common::address::{Address, Ipv4, Ipv6};
use overlay_common::flows::{FlowKey, Socket, spill_slot};
use overlay_common::wire::{PROTOCOL_TCP, PROTOCOL_UDP};

use super::Site;
use crate::checks::PATIENCE;
use crate::{Connection, Family, Node, Pod, Protocol, wait_until};

/// Later than any sweep, which therefore leaves alone what bears it.
const FAR_FUTURE: u64 = u64::MAX / 2;

/// A protocol, and the two ends.
type Flow = (u8, [SocketAddr; 2]);

/// The map of translated flows, whichever family its keys are of.
trait StackFlows {
    fn add(&mut self, flow: Flow) -> Result<(), MapError>;
    fn forget(&mut self, flow: Flow);
    fn has(&self, flow: Flow) -> bool;
}

impl<A: Address> StackFlows for HashMap<MapData, FlowKey<A>, u64>
where
    FlowKey<A>: aya::Pod,
{
    fn add(&mut self, flow: Flow) -> Result<(), MapError> {
        self.insert(key(flow), FAR_FUTURE, 0)
    }

    fn forget(&mut self, flow: Flow) {
        self.remove(&key(flow)).unwrap();
    }

    fn has(&self, flow: Flow) -> bool {
        self.get(&key(flow), 0).is_ok()
    }
}

/// Those of the family that the node goes by.
pub struct FlowMaps {
    family: Family,
    stack_flows: Box<dyn StackFlows>,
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
        let family = node.family();
        let flows = Map::HashMap(pinned(family.pick("stack_flows_v4", "stack_flows_v6")));
        Self {
            family,
            stack_flows: match family {
                Family::V4 => Box::new(HashMap::<_, FlowKey<Ipv4>, u64>::try_from(flows).unwrap()),
                Family::V6 => Box::new(HashMap::<_, FlowKey<Ipv6>, u64>::try_from(flows).unwrap()),
            },
            spills: Map::Array(pinned("spills")).try_into().unwrap(),
            swept_at: Map::Array(pinned("swept_at")).try_into().unwrap(),
            junk: 0,
            idler: node.add_pod("idler"),
        }
    }

    /// Deletes the pod that [`Self::open`] added.
    pub fn close(self) {
        self.idler.delete().expect("DEL");
    }

    /// Those of `near` and `far`.
    pub fn of(site: &Site) -> [Self; 2] {
        [&site.near, &site.far].map(Self::open)
    }

    /// Takes all the room that is left for translated flows.
    pub fn fill(&mut self) {
        loop {
            match self.stack_flows.add(self.junk_flow()) {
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

    /// Gives back all that [`Self::fill`] took, which also makes sweeps quick again.
    pub fn make_room(&mut self) {
        while self.junk > 0 {
            self.junk -= 1;
            self.stack_flows.forget(self.junk_flow());
        }
    }

    /// Whether the flow is recorded, as it looks after any translation to `backend`.
    pub fn holds(&self, connection: &Connection, backend: SocketAddr) -> bool {
        let protocol = match connection.protocol() {
            Protocol::Tcp => PROTOCOL_TCP,
            Protocol::Udp => PROTOCOL_UDP,
        };
        (self.stack_flows).has((protocol, [connection.local_address(), backend]))
    }

    /// Keeps a pod on the kernel path, as a full map does, or lets it back.
    pub fn set_spilled(&mut self, pod: &Pod, spilled: bool) {
        let time = if spilled { FAR_FUTURE } else { 0 };
        self.set_spill_time(pod.address, time);
    }

    fn set_spill_time(&mut self, pod: IpAddr, time: u64) {
        let slot = match pod {
            IpAddr::V4(address) => spill_slot(Ipv4::from(address)),
            IpAddr::V6(address) => spill_slot(Ipv6::from(address)),
        };
        self.spills.set(slot, time, 0).unwrap();
    }

    fn junk_flow(&self) -> Flow {
        let ends = [self.junk, u32::MAX].map(|number| {
            let address = Ipv4Addr::from(number);
            SocketAddr::new(
                self.family
                    .pick(address.into(), address.to_ipv6_mapped().into()),
                1,
            )
        });
        (PROTOCOL_UDP, ends)
    }

    /// Makes the agent sweep soon.
    pub fn ask_for_sweep(&mut self) {
        self.set_spill_time(self.idler.address, coarse_now());
    }

    /// Returns once a sweep that began after this call has ended.
    pub fn sweep(&mut self) {
        let now = coarse_now();
        self.ask_for_sweep();
        wait_until("a sweep", PATIENCE, || {
            self.swept_at.get(&0, 0).unwrap() > now
        });
    }
}

fn key<A: Address>((protocol, ends): Flow) -> FlowKey<A> {
    let [from, to] = ends.map(|end| Socket {
        address: A::from_ip(end.ip()).expect("the flow is of the map's family"),
        port: end.port(),
    });
    FlowKey::new(protocol, from, to)
}

/// The clock of the stamps in the maps.
pub fn coarse_now() -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the call only writes to `time`, which outlives it.
    let result = unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &raw mut time) };
    assert_eq!(result, 0);
    (time.tv_sec * 1_000_000_000 + time.tv_nsec).cast_unsigned()
}
