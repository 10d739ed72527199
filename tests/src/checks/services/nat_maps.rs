//! Reaches into a node's pinned maps for Services, to see who has a flow and to bring about states
//! that take long to reach by traffic.

use std::net::SocketAddr;

use aya::maps::{Array, HashMap, Map, MapData, MapError};
use overlay_common::address::{Address, Ipv4, Ipv6};
use overlay_common::flows::Socket;
use overlay_common::services::{MAX_FLOWS, Translation, Tuple, VERSION, flag, gate};
use overlay_common::wire::{PROTOCOL_TCP, PROTOCOL_UDP};

use super::coarse_now;
use crate::checks::PATIENCE;
use crate::{Connection, Node, Protocol, wait_until};

pub struct NatMaps {
    gate: Array<MapData, u64>,
    v4: HashMap<MapData, Tuple<Ipv4>, Translation>,
    v6: HashMap<MapData, Tuple<Ipv6>, Translation>,
    junk: u32,
}

impl NatMaps {
    pub fn directory() -> String {
        format!("/sys/fs/bpf/overlay/flows-v{VERSION}-services")
    }

    pub fn open(node: &Node) -> Self {
        fn pinned<M: TryFrom<Map, Error = MapError>>(name: &str) -> M {
            let map = MapData::from_pin(format!("{}/{name}", NatMaps::directory()));
            (map.and_then(Map::from_map_data).and_then(M::try_from)).expect(name)
        }
        node.run(|| Self {
            gate: pinned("service_gate"),
            v4: pinned("nat_flows_v4"),
            v6: pinned("nat_flows_v6"),
            junk: 0,
        })
    }

    /// For a killed agent. The programs go on taking flows, and none gets a copy in conntrack.
    pub fn hold_gate_open(&mut self) {
        for slot in [gate::OPEN_UNTIL, gate::SEEDED_AT] {
            self.gate.set(slot, u64::MAX, 0).unwrap();
        }
    }

    pub fn wait_until_gate_closes(&self) {
        wait_until("the heartbeat to end", PATIENCE, || {
            self.gate.get(&gate::OPEN_UNTIL, 0).unwrap() < coarse_now()
        });
    }

    pub fn entry(
        &self,
        protocol: Protocol,
        from: SocketAddr,
        to: SocketAddr,
    ) -> Option<Translation> {
        fn key<A: Address>(protocol: u8, ends: [SocketAddr; 2]) -> Tuple<A> {
            let [from, to] = ends.map(|end| Socket {
                address: A::from_ip(end.ip()).expect("one family"),
                port: end.port(),
            });
            Tuple::new(protocol, from, to)
        }
        let protocol = match protocol {
            Protocol::Tcp => PROTOCOL_TCP,
            Protocol::Udp => PROTOCOL_UDP,
        };
        match from.is_ipv4() {
            true => self.v4.get(&key(protocol, [from, to]), 0).ok(),
            false => self.v6.get(&key(protocol, [from, to]), 0).ok(),
        }
    }

    /// The [`flag`]s of the connection's entry, if the programs translate it.
    pub fn flags(&self, connection: &Connection) -> Option<u64> {
        let to = connection.socket.peer_addr().unwrap().as_socket().unwrap();
        let entry = self.entry(connection.protocol(), connection.local_address(), to);
        (entry.map(|entry| entry.state & flag::ALL)).filter(|flags| flags & flag::KUBE_PROXY == 0)
    }

    /// Keeps the connections busy until conntrack has a copy of each.
    pub fn wait_for_copies(&self, connections: &[Connection]) {
        wait_until("copies in conntrack", PATIENCE, || {
            super::assert_work(connections);
            (connections.iter()).all(|one| self.flags(one).expect("ours") & flag::COPIED != 0)
        });
    }

    pub fn len(&self) -> usize {
        self.v4.keys().count() + self.v6.keys().count()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Takes all the room that is left for IPv4 flows, with entries that the agent leaves alone.
    pub fn fill(&mut self) {
        let entry = Translation {
            state: flag::KUBE_PROXY | flag::REMOVING,
            ..Translation::default()
        };
        while self.v4.insert(junk(self.junk), entry, 0).is_ok() {
            self.junk += 1;
        }
        assert!(self.junk as usize > MAX_FLOWS / 2);
    }

    pub fn make_room(&mut self) {
        for number in 0..std::mem::take(&mut self.junk) {
            self.v4.remove(&junk(number)).unwrap();
        }
    }
}

fn junk(protocol: u32) -> Tuple<Ipv4> {
    Tuple {
        protocol,
        ..Tuple::default()
    }
}
