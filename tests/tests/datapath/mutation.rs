//! Feeds each program damaged frames. Whatever one is, it must be forwarded right, dropped for a
//! counted reason, or passed on byte for byte.

use std::cell::RefCell;
use std::collections::BTreeMap;

use etherparse::{IpEcn, Ipv4Header, Ipv6Header, TcpHeader};
use overlay_common::outcome::Outcome::*;
use overlay_common::outcome::{Action, Outcome};
use overlay_tests::Family;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestCaseResult, TestRunner};

use crate::address;
use crate::frames::{Flow, INNER_IP, IP, Packet, TRANSPORT, family_of, offset};
use crate::oracle::{self, Run};
use crate::peers::Way;
use crate::program::{Hook, Verdict};
use crate::rig::{ALIKE, ALL, Rig};

/// For each program. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` ask for another run.
const CASES: u32 = 4000;

#[derive(Clone, Debug)]
enum Damage {
    FlipBit(Index, u8),
    SetByte(Index, u8),
    Truncate(Index),
    Append(Vec<u8>),
}

impl Damage {
    fn any() -> impl Strategy<Value = Self> {
        let byte = prop_oneof![
            any::<u8>(),
            select(&[0, 1, 2, 6, 17, 44, 58, 0x45, 0x46, 0xff][..])
        ];
        prop_oneof![
            4 => (any::<Index>(), 0..8_u8).prop_map(|(at, bit)| Self::FlipBit(at, bit)),
            4 => (any::<Index>(), byte).prop_map(|(at, byte)| Self::SetByte(at, byte)),
            2 => any::<Index>().prop_map(Self::Truncate),
            1 => vec(any::<u8>(), 1..20).prop_map(Self::Append),
        ]
    }

    fn apply(&self, frame: &mut Vec<u8>, family: Family) {
        let headers = offset(family, INNER_IP) + Ipv6Header::LEN + TcpHeader::MIN_LEN;
        let headers = frame.len().min(headers);
        // Newer kernels refuse to test-run an IP frame without a whole IP header.
        let shortest = offset(family, TRANSPORT);
        match self {
            Self::FlipBit(at, bit) => frame[at.index(headers)] ^= 1 << bit,
            Self::SetByte(at, byte) => frame[at.index(headers)] = *byte,
            Self::Truncate(at) => frame.truncate(at.index(frame.len()).max(shortest)),
            Self::Append(bytes) => frame.extend(bytes),
        }
    }
}

/// Half of the frames get their first IPv4 checksum mended, so that the damage reaches later checks.
fn damaged(frames: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let parts = (select(frames), vec(Damage::any(), 1..4), any::<bool>());
    parts.prop_map(|(mut frame, damages, mend)| {
        let family = family_of(&frame).expect("an IP frame");
        damages
            .iter()
            .for_each(|damage| damage.apply(&mut frame, family));
        if let (true, Ok((ip, _))) = (mend, Ipv4Header::from_slice(&frame[IP..])) {
            frame[IP + 10..IP + 12].copy_from_slice(&ip.calc_header_checksum().to_be_bytes());
        }
        frame
    })
}

fn packets_of(flow: Flow) -> [Packet; 6] {
    [
        flow.udp(),
        flow.udp_with(&[]).with_ttl(2),
        flow.tcp().with_ecn(IpEcn::Ect0),
        flow.syn(),
        flow.echo_request(),
        flow.udp().with_options(),
    ]
}

/// Checks what holds for every program, and then `judge`. Each of `must_see` has to come up, or
/// the frames would prove little.
fn feed(
    rig: &Rig,
    hook: Hook,
    frames: Vec<Vec<u8>>,
    must_see: &[Outcome],
    judge: impl Fn(&Run) -> TestCaseResult,
) {
    let mut config = Config {
        failure_persistence: None,
        ..Config::default()
    };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = CASES;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(8472);
    }
    let seen = RefCell::new(BTreeMap::new());
    let result = TestRunner::new(config).run(&damaged(frames), |frame| {
        let output = rig.run(&hook.gets(frame.clone()));
        let outcome = match output.counted[..] {
            [] => None,
            [(outcome, count)] if (count.packets, count.bytes) == (1, frame.len() as u64) => {
                Some(outcome)
            }
            _ => return Err(TestCaseError::fail(format!("miscounted: {output:?}"))),
        };
        *seen.borrow_mut().entry(outcome).or_insert(0) += 1;
        let action = outcome.map(Outcome::action);
        let verdict = match action {
            Some(Action::Fast) if hook != Hook::Xdp => Verdict::Redirect,
            Some(Action::Drop) => Verdict::Drop,
            _ => Verdict::Next,
        };
        prop_assert_eq!(output.verdict, verdict, "for {:?}", outcome);
        if action != Some(Action::Fast) {
            prop_assert_eq!(&output.frame, &frame, "changed, for {:?}", outcome);
        }
        judge(&Run {
            hook,
            frame: &frame,
            left: &output.frame,
            action,
        })
    });
    result.unwrap_or_else(|error| panic!("{error}"));
    let seen = seen.into_inner();
    println!("{hook:?}: {seen:?}");
    for &outcome in must_see {
        assert!(
            seen.contains_key(&Some(outcome)),
            "no frame led to {outcome:?}"
        );
    }
}

#[test]
fn damaged_frames_from_a_pod_are_forwarded_right_dropped_or_untouched() {
    Rig::shared(|rig| {
        let mut frames = Vec::new();
        for lane in rig.lanes(ALL) {
            let remote = [Way::OnLink, Way::Routed, Way::Direct].map(|way| lane.peer(way).pod(2));
            for to in remote
                .into_iter()
                .chain([lane.pb.address, address::service(lane.pods)])
            {
                frames
                    .extend(packets_of(lane.pa.to(to)).map(|packet| lane.pa.uplink.frame(&packet)));
            }
        }
        let must_see = [
            Encap,
            DirectOut,
            Local,
            NotToPod,
            Malformed,
            Fragment,
            SpoofedSource,
            NotIp,
        ];
        let hook = rig.lane(ALL[0]).pa.hook();
        feed(rig, hook, frames, &must_see, |run| {
            oracle::from_pa(rig, run)
        });
    });
}

#[test]
fn damaged_frames_at_tc_are_delivered_right_dropped_or_untouched() {
    let must_see = [
        Decap,
        DirectIn,
        NotToPod,
        Malformed,
        WrongVtepMac,
        UnknownNode,
        WrongNode,
    ];
    Rig::shared(|rig| feed_the_nic(rig, Hook::Wire, &must_see));
}

#[test]
fn damaged_frames_at_xdp_are_stripped_right_dropped_or_untouched() {
    Rig::shared(|rig| feed_the_nic(rig, Hook::Xdp, &[DecapXdp, UnknownNode, WrongNode]));
}

fn feed_the_nic(rig: &Rig, hook: Hook, must_see: &[Outcome]) {
    let mut frames = Vec::new();
    for lane in rig.lanes(ALL) {
        let (birch, cedar) = (rig.tunnel_from(lane.birch), rig.tunnel_from(lane.cedar));
        let congested = cedar.with(|tunnel| tunnel.ecn = IpEcn::CongestionExperienced);
        let stranger =
            birch.with(|tunnel| tunnel.outer.from.set_ip(address::stranger(lane.underlay)));
        let from = |way| packets_of(Flow::new(lane.peer(way).pod(2), lane.pa.address));
        for (tunnel, way) in [
            (birch, Way::OnLink),
            (congested, Way::Routed),
            (stranger, Way::OnLink),
            (birch, Way::Routed),
        ] {
            frames.extend(from(way).map(|packet| tunnel.frame(&packet)));
        }
        frames.extend(from(Way::Direct).map(|packet| birch.link.frame(&packet)));
    }
    feed(rig, hook, frames, must_see, |run| {
        oracle::from_the_wire(rig, run)
    });
}

#[test]
fn damaged_frames_from_the_stack_are_untouched() {
    Rig::shared(|rig| {
        let mut frames = Vec::new();
        for lane in rig.lanes(ALIKE) {
            for from in [
                lane.pa.address,
                lane.birch.pod(2),
                address::stranger(lane.pods),
            ] {
                for to in [lane.pb.address, lane.peer(Way::Direct).pod(2)] {
                    let packets = packets_of(Flow::new(from, to));
                    frames.extend(packets.map(|packet| lane.pb.downlink().frame(&packet)));
                }
            }
        }
        let ifindex = rig.lane(ALL[0]).pb.ifindex;
        for hook in [Hook::Stack { ifindex }, Hook::NicExit] {
            feed(rig, hook, frames.clone(), &[], |run| {
                prop_assert_eq!(run.action, None);
                Ok(())
            });
        }
    });
}
