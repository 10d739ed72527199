//! The maps for Services, filled as an agent would.

use std::net::{IpAddr, SocketAddr};

use aya::Pod;
use aya::maps::{Array, HashMap, MapData};
use overlay_common::address::{Ipv4, Ipv6};
use overlay_common::flows::Socket;
use overlay_common::services::{
    Backend, BackendKey, Frontend, FrontendKey, Reply, Translation, Tuple, gate,
};
use overlay_common::wire::{PROTOCOL_TCP, PROTOCOL_UDP};
use overlay_tests::checks::services::NatMaps;

use crate::maps;

fn open<M: TryFrom<aya::maps::Map, Error = aya::maps::MapError>>(name: &str) -> M {
    maps::open(NatMaps::directory().as_ref(), name)
}

fn wide(address: IpAddr) -> Ipv6 {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().into(),
        IpAddr::V6(address) => address.into(),
    }
}

pub fn set_gate(slot: u32, time: u64) {
    (open::<Array<_, u64>>("service_gate").set(slot, time, 0)).expect("a slot");
}

/// Gives a frontend one backend, for TCP and UDP, and opens the gate.
pub fn serve(frontend: SocketAddr, backend: SocketAddr) {
    let (list, port) = (frontend.port().into(), backend.port().into());
    let row = Backend {
        address: wide(backend.ip()),
        port,
    };
    let mut backends: HashMap<_, _, Backend> = open("backends");
    (backends.insert(BackendKey { list, index: 0 }, row, 0)).expect("room");
    for protocol in [PROTOCOL_TCP, PROTOCOL_UDP] {
        let key = FrontendKey {
            address: wide(frontend.ip()),
            port: frontend.port(),
            protocol: protocol.into(),
        };
        let row = Frontend {
            list,
            count: 1,
            since: 0,
        };
        (open::<HashMap<_, _, Frontend>>("frontends").insert(key, row, 0)).expect("room");
    }
    set_gate(gate::OPEN_UNTIL, u64::MAX);
    set_gate(gate::SEEDED_AT, u64::MAX);
    // The agent that loaded the programs knew no Services, and may have been stopped in mid-round.
    set_gate(gate::DRAINING, 0);
}

/// Sets these flags on every flow.
pub fn flag_flows(flags: u64) {
    fn flag<K: Pod>(name: &str, flags: u64) {
        let mut map: HashMap<MapData, K, Translation> = open(name);
        for (key, flow) in Vec::from_iter(map.iter().flatten()) {
            let state = flow.state | flags;
            (map.insert(key, Translation { state, ..flow }, 0)).expect("a listed flow");
        }
    }
    flag::<Tuple<Ipv4>>("nat_flows_v4", flags);
    flag::<Tuple<Ipv6>>("nat_flows_v6", flags);
}

pub fn forget_all() {
    fn empty<K: Pod, V: Pod>(name: &str) -> Vec<(K, V)> {
        let mut map: HashMap<MapData, K, V> = open(name);
        let rows = Vec::from_iter(map.iter().flatten());
        rows.iter()
            .for_each(|(key, _)| map.remove(key).expect("a listed key"));
        rows
    }
    fn slots<A: overlay_common::address::Address>((key, reply): (Tuple<A>, Reply)) -> [u32; 2] {
        [key.destination_port, reply.pod_port].map(|port| Socket { port, ..key.to() }.port_slot())
    }
    empty::<FrontendKey, Frontend>("frontends");
    empty::<Tuple<Ipv4>, Translation>("nat_flows_v4");
    empty::<Tuple<Ipv6>, Translation>("nat_flows_v6");
    let v4 = empty("nat_replies_v4").into_iter().flat_map(slots::<Ipv4>);
    for slot in v4.chain(empty("nat_replies_v6").into_iter().flat_map(slots::<Ipv6>)) {
        (open::<Array<_, u64>>("nat_ports").set(slot, 0, 0)).expect("a slot");
    }
}
