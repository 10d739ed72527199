//! What a table cannot say about a tunnel packet's outer headers.

use std::collections::BTreeSet;
use std::io::Write;

use etherparse::EtherType;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use overlay_common::outcome::Outcome::Encap;
use overlay_tests::checks::PATIENCE;
use overlay_tests::{Family, wait_until};
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};

use crate::frames::{Flow, Packet, outer_id_and_port};
use crate::program::Verdict;
use crate::rig::{ALIKE, ALL, Lane, Rig};

fn outer_id_and_port_of(lane: &Lane, packet: &Packet) -> (u16, u16) {
    let output = lane.run(&lane.pa.sends(packet));
    assert_eq!(output.verdict, Verdict::Redirect);
    outer_id_and_port(&output.frame).expect("a tunnel packet")
}

#[test]
fn the_outer_source_port_is_a_hash_of_the_flow() {
    Rig::shared(|rig| {
        for lane in rig.lanes(ALIKE) {
            let port = |packet| outer_id_and_port_of(&lane, &packet).1;
            let flow = lane.pa.to(lane.birch.pod(2));
            assert_eq!(port(flow.tcp()), port(flow.tcp_with(&[1; 500]).with_ttl(9)));

            let variations: [&dyn Fn(u8) -> Flow; 3] = [
                &|step| flow.with_client_port(30_000 + u16::from(step)),
                &|step| flow.reversed().with_client_port(u16::from(step)).reversed(),
                &|step| lane.pa.to(lane.birch.pod(step)),
            ];
            for vary in variations {
                let ports: BTreeSet<_> = (2..52).map(|step| port(vary(step).udp())).collect();
                assert!(ports.len() >= 48, "50 flows share {} ports", ports.len());
                assert!(
                    ports.iter().all(|&port| port >= 49_152),
                    "RFC 7348's range: {ports:?}"
                );
            }
        }
    });
}

/// The receiver's GRO merges only IPv4 packets whose ids count up.
#[test]
fn outer_ids_count_up_on_one_cpu() {
    Rig::shared(|rig| {
        let mut this_cpu = CpuSet::new();
        this_cpu
            .set(sched_getcpu().expect("a CPU"))
            .expect("room in the set");
        sched_setaffinity(Pid::from_raw(0), &this_cpu).expect("this thread stays on its CPU");
        for lane in rig.lanes(ALL).filter(|lane| lane.underlay == Family::V4) {
            let packet = lane.pa.to(lane.birch.pod(2)).tcp();
            let ids: Vec<_> = (0..100)
                .map(|_| outer_id_and_port_of(&lane, &packet).0)
                .collect();
            assert!(
                ids.windows(2)
                    .all(|pair| pair[1] == pair[0].wrapping_add(1)),
                "{ids:?}"
            );
        }
    });
}

/// The kernel moves a frame's first tag out of its bytes before TC runs, which a test run does not
/// do. A redirect would put that tag on the tunnel packet, and so on the node's own switch port.
#[test]
fn a_vlan_tag_from_a_pod_does_not_reach_the_wire() {
    Rig::shared(|rig| {
        let Lane { pa, birch, .. } = rig.lane((Family::V4, Family::V4));
        let packet = pa.to(birch.pod(2)).udp().bytes();
        let tagged = [&[0, 42, 0x08, 0][..], &packet].concat();
        let frame = pa.uplink.frame_of(EtherType::VLAN_TAGGED_FRAME, &tagged);
        let socket = rig.local_pods[0].sandbox.namespace.run(raw_socket_on_eth0);
        let ((), counted) = rig.counters.during(|| {
            let before = rig.counters.packets();
            (&socket).write_all(&frame).expect("the frame is sent");
            wait_until("the frame to be counted", PATIENCE, || {
                rig.counters.packets() > before
            });
        });
        assert!(
            matches!(counted[..], [(outcome, _)] if outcome != Encap),
            "{counted:?}"
        );
    });
}

fn raw_socket_on_eth0() -> Socket {
    let ifindex = nix::net::if_::if_nametoindex("eth0").expect("the pod has eth0");
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: the storage has room for any address, and holds one of the stated family and size.
    let address = unsafe {
        let link: &mut libc::sockaddr_ll = storage.view_as();
        (link.sll_family, link.sll_ifindex) = (libc::AF_PACKET as u16, ifindex.cast_signed());
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32)
    };
    let socket = Socket::new(Domain::PACKET, Type::RAW, None).expect("a packet socket");
    socket.bind(&address).expect("eth0 takes it");
    socket
}
