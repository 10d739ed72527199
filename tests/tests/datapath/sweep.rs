//! The sweep's removals, and a packet at each point of one.

use std::net::SocketAddr;

use aya::Pod;
use aya::maps::{Array, HashMap, MapData};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use overlay_common::address::{Address, Ipv4, Ipv6};
use overlay_common::flows::{FlowKey, Socket, spill_slot};
use overlay_common::outcome::Outcome;
use overlay_common::sweep::{BATCH, DONE, PROGRAM, RENEWAL_PERIOD, Request, TOMBSTONE};
use overlay_common::wire::PROTOCOL_UDP;
use overlay_tests::Family;
use overlay_tests::checks::services::coarse_now;

use crate::flows::{from_birch, stack_to_tunnel};
use crate::frames::Flow;
use crate::maps::{self, flows_directory, tables_directory};
use crate::program::Hook;
use crate::rig::{Lane, Rig};

const LONG_AGO: u64 = 1;
const FAR_FUTURE: u64 = u64::MAX / 2;

/// UDP flows from `pa` to one of birch's pods, named by their source port.
struct Flows<'a, A> {
    lane: Lane<'a>,
    stamps: HashMap<MapData, FlowKey<A>, u64>,
    spills: Array<MapData, u64>,
}

impl<'a, A: Address> Flows<'a, A>
where
    FlowKey<A>: Pod,
{
    fn of(rig: &'a Rig) -> Self {
        let family = if A::IS_V6 { Family::V6 } else { Family::V4 };
        Self {
            lane: rig.lane((family, family)),
            stamps: maps::open(&flows_directory(), maps::flow_map::<A>()),
            spills: maps::open(&flows_directory(), "spills"),
        }
    }

    fn flow(&self, port: u16) -> Flow {
        let lane = &self.lane;
        lane.pa.to(lane.birch.pod(2)).with_client_port(port)
    }

    fn key(&self, port: u16) -> FlowKey<A> {
        let socket = |end: SocketAddr| Socket {
            address: A::from_ip(end.ip()).unwrap(),
            port: end.port(),
        };
        let Flow { from, to } = self.flow(port);
        FlowKey::new(PROTOCOL_UDP, socket(from), socket(to))
    }

    fn stamp(&self, port: u16) -> Option<u64> {
        self.stamps.get(&self.key(port), 0).ok()
    }

    fn set_stamp(&mut self, port: u16, stamp: u64) {
        self.stamps.insert(self.key(port), stamp, 0).unwrap();
    }

    fn send_request(&self, port: u16) {
        let request = stack_to_tunnel(&self.lane, &self.flow(port).udp());
        assert_eq!(self.lane.run(&request).counted, []);
    }

    fn outcome_of_reply(&self, port: u16) -> Outcome {
        let reply = from_birch(&self.lane, Hook::Wire, &self.flow(port).reversed().udp());
        self.lane.run(&reply).counted[0].0
    }

    fn remove_if_before(&self, ports: impl IntoIterator<Item = u16>, time: u64) {
        let keys = Vec::from_iter(ports.into_iter().map(|port| self.key(port)));
        let verb = match A::IS_V6 {
            true => Request::REMOVE_V6,
            false => Request::REMOVE_V4,
        };
        assert_eq!(ask(verb, 0, time, bytes_of(&keys)), DONE);
    }

    fn slot(&self) -> u32 {
        spill_slot(A::from_ip(self.lane.pa.address).unwrap())
    }

    fn spilled_at(&self) -> u64 {
        self.spills.get(&self.slot(), 0).unwrap()
    }

    fn renewed_entries_stay(mut self) {
        let (ports, renewed) = (1..=BATCH as u16, 7);
        ports
            .clone()
            .for_each(|port| self.set_stamp(port, LONG_AGO));
        // The sweep has now found that all of them ended.
        let cutoff = coarse_now() - RENEWAL_PERIOD;
        self.send_request(renewed);
        self.remove_if_before(ports.clone(), cutoff);
        for port in ports {
            let expected = match port == renewed {
                true => Outcome::Translated,
                false => Outcome::Decap,
            };
            assert_eq!(self.outcome_of_reply(port), expected, "port {port}");
        }
        assert_eq!(self.spilled_at(), 0);

        // A flow that begins again after its removal is simply recorded.
        self.send_request(1);
        assert_eq!(self.outcome_of_reply(1), Outcome::Translated);
    }

    fn any_packet_outlasts_a_running_sweep(mut self) {
        for age in [0, 1, 2, 3, 4, 5, 8].map(|quarters| quarters * RENEWAL_PERIOD / 4) {
            let began = coarse_now();
            self.set_stamp(1, began - age);
            self.send_request(1);
            self.remove_if_before([1], began - RENEWAL_PERIOD);
            assert!(self.stamp(1).is_some(), "a stamp that was {age} ns old");
        }
    }

    fn a_tombstone_spills(mut self) {
        self.set_stamp(1, TOMBSTONE);
        let sent = coarse_now();
        self.send_request(1);
        // Only the run that wrote the tombstone may finish the removal.
        self.remove_if_before([1], TOMBSTONE);
        assert_eq!(self.stamp(1), Some(TOMBSTONE));
        assert_eq!(self.outcome_of_reply(1), Outcome::Translated);
        self.stamps.remove(&self.key(1)).unwrap();
        assert_eq!(self.outcome_of_reply(1), Outcome::FlowsUnknown);
        assert!(self.spilled_at() >= sent);
    }

    fn times_only_rise(mut self) {
        for time in [LONG_AGO, FAR_FUTURE] {
            assert_eq!(ask(Request::SPILL, self.slot(), time, &[]), DONE);
            assert_eq!(self.spilled_at(), time);
        }
        assert_eq!(ask(Request::SPILL, self.slot(), coarse_now(), &[]), DONE);
        self.set_stamp(1, TOMBSTONE);
        self.send_request(1);
        assert_eq!(self.spilled_at(), FAR_FUTURE);

        self.set_stamp(2, FAR_FUTURE);
        self.send_request(2);
        assert_eq!(self.stamp(2), Some(FAR_FUTURE));
    }
}

macro_rules! in_both_families {
    ($($test:ident: $check:ident,)+) => {$(
        #[test]
        fn $test() {
            Rig::shared(|rig| Flows::<Ipv4>::of(rig).$check());
            Rig::shared(|rig| Flows::<Ipv6>::of(rig).$check());
        }
    )+};
}

in_both_families! {
    s1_an_entry_that_a_packet_renews_before_its_removal_stays: renewed_entries_stay,
    s1_a_packet_keeps_its_entry_whatever_the_age_of_the_stamp: any_packet_outlasts_a_running_sweep,
    s1_a_packet_in_the_midst_of_a_removal_moves_its_pod_to_the_kernel_path: a_tombstone_spills,
    s1_neither_the_agent_nor_a_packet_lowers_a_later_time: times_only_rise,
}

#[test]
fn the_sweep_program_refuses_an_unknown_verb_or_slot() {
    Rig::shared(|_| {
        assert_ne!(ask(0, 0, LONG_AGO, &[]), DONE);
        assert_ne!(ask(Request::SPILL, u32::MAX, LONG_AGO, &[]), DONE);
    });
}

fn ask(verb: u32, slot: u32, time: u64, keys: &[u8]) -> u32 {
    let request = Request {
        padding: [0; _],
        verb,
        slot,
        time,
    };
    let program = SchedClassifier::from_pin(tables_directory().join(PROGRAM)).expect(PROGRAM);
    let result = program.test_run(TestRunOptions {
        data_in: Some(&[bytes_of(&[request]), keys].concat()),
        ..TestRunOptions::new()
    });
    result.unwrap().return_value
}

fn bytes_of<T: Pod>(values: &[T]) -> &[u8] {
    // SAFETY: the length is the slice's, and the types that go in maps have no padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}
