//! Some NICs supply the sum of a whole packet, which must follow each change that a program makes.
//!
//! A test run can check that since Linux 6.11, so the guests leave this module out.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use aya::programs::SchedClassifier;
use aya_obj::generated::{bpf_attr, bpf_cmd};
use etherparse::IpEcn;
use overlay_common::outcome::Outcome::{self, Decap, DirectIn};

use crate::frames::{Flow, IP, Packet};
use crate::maps::tables_directory;
use crate::peers::Way;
use crate::program::{Hook, IFINDEX};
use crate::rig::{ALIKE, ALL, Rig};
use crate::services;

/// The kernel sums the packet before and after the run, and answers EBADMSG if its sum is stale.
const BPF_F_TEST_SKB_CHECKSUM_COMPLETE: u32 = 1 << 2;

/// aya's test runs take no such flag.
fn run_with_sum(ifindex: u32, frame: &[u8]) -> io::Result<()> {
    let program = SchedClassifier::from_pin(tables_directory().join("overlay_wire")).unwrap();
    let mut context = [0; IFINDEX + 1];
    context[IFINDEX] = ifindex;
    // SAFETY: the union holds only integers, for which zeroes are valid.
    let mut attributes: bpf_attr = unsafe { std::mem::zeroed() };
    attributes.test.prog_fd = program.fd().unwrap().as_fd().as_raw_fd() as u32;
    attributes.test.flags = BPF_F_TEST_SKB_CHECKSUM_COMPLETE;
    attributes.test.data_in = frame.as_ptr() as u64;
    attributes.test.data_size_in = frame.len() as u32;
    attributes.test.ctx_in = context.as_ptr() as u64;
    attributes.test.ctx_size_in = size_of_val(&context) as u32;
    let (command, size) = (bpf_cmd::BPF_PROG_TEST_RUN as u32, size_of::<bpf_attr>());
    // SAFETY: the attributes, and the buffers that they name, have these sizes and outlive the call.
    match unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut attributes, size) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[track_caller]
fn assert_keeps_sum(rig: &Rig, frame: &[u8], outcome: Outcome) {
    let (result, counted) = rig.counters.during(|| run_with_sum(rig.nic.ifindex, frame));
    result.unwrap_or_else(|error| panic!("{outcome:?} of {frame:02x?}: {error}"));
    let counted = Vec::from_iter(counted.iter().map(|&(outcome, _)| outcome));
    assert_eq!(counted, [outcome], "{frame:02x?}");
}

#[test]
fn delivery_keeps_the_sum_from_the_nic_right() {
    Rig::shared(|rig| {
        for lane in rig.lanes(ALL) {
            let flow = Flow::new(lane.birch.pod(2), lane.pa.address);
            let packet = flow.udp().with_ecn(IpEcn::Ect0);
            // Undoing a Service's translation changes an address, a port and the checksums.
            services::serve_all(&lane);
            let (sent, on_wire) = services::flows(&lane, services::REMOTE);
            for (request, reply) in [
                (sent.syn(), on_wire.reversed().tcp()),
                (sent.udp(), on_wire.reversed().udp()),
            ] {
                rig.run(&lane.pa.sends(&request));
                let frame = lane.tunnel_from(lane.birch).frame(&reply);
                let undone = Packet::parse(
                    lane.pods,
                    &rig.run(&Hook::Wire.gets(frame.clone())).frame[IP..],
                );
                assert_eq!(undone.unwrap().body[..2], services::REMOTE.to_be_bytes());
                assert_keeps_sum(rig, &frame, Decap);
            }
            rig.forget_flows();
            // A congestion mark changes a second field of the inner header.
            for ecn in [IpEcn::NotEct, IpEcn::CongestionExperienced] {
                let tunnel = lane.tunnel_from(lane.birch).with(|tunnel| tunnel.ecn = ecn);
                assert_keeps_sum(rig, &tunnel.frame(&packet), Decap);
            }
        }
        for lane in rig.lanes(ALIKE) {
            let peer = lane.peer(Way::Direct);
            let packet = Flow::new(peer.pod(2), lane.pa.address).udp();
            assert_keeps_sum(rig, &lane.link_to(peer).reversed().frame(&packet), DirectIn);
        }
    });
}
