//! Feeds each program damaged frames. Whatever one is, it must be forwarded right, dropped for a
//! counted reason, or passed on byte for byte.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use etherparse::{EtherType, IpEcn, IpNumber, Ipv4Header, Ipv4HeaderSlice, UdpHeader};
use overlay_common::outcome::{Action, Outcome};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestCaseResult, TestRunner};

use crate::decap::signed_link;
use crate::frames::{
    Flow, INNER_ETHERNET, INNER_IP, IP, Link, Packet, TRANSPORT, VXLAN, VXLAN_HEADER, VXLAN_PORT,
};
use crate::program::{Hook, Output, Verdict};
use crate::rig::{ALDER, BIRCH, CEDAR, PEERS, Rig, SERVICE, STRANGER};

/// For each program. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` ask for another run.
const CASES: u32 = 3000;
/// Newer kernels refuse to test-run an IPv4 frame without a whole IP header.
const SHORTEST_FRAME: usize = TRANSPORT;
const LONGEST_HEADERS: usize = INNER_IP + 40;

#[derive(Clone, Debug)]
enum Damage {
    FlipBit(Index, u8),
    SetByte(Index, u8),
    Truncate(Index),
    Append(Vec<u8>),
}

impl Damage {
    fn any() -> impl Strategy<Value = Self> {
        let byte = prop_oneof![any::<u8>(), select(&[0, 1, 2, 6, 17, 0x45, 0x46, 0xff][..])];
        prop_oneof![
            4 => (any::<Index>(), 0..8_u8).prop_map(|(at, bit)| Self::FlipBit(at, bit)),
            4 => (any::<Index>(), byte).prop_map(|(at, byte)| Self::SetByte(at, byte)),
            2 => any::<Index>().prop_map(Self::Truncate),
            1 => vec(any::<u8>(), 1..20).prop_map(Self::Append),
        ]
    }

    fn apply(&self, frame: &mut Vec<u8>) {
        let headers = frame.len().min(LONGEST_HEADERS);
        match self {
            Self::FlipBit(at, bit) => frame[at.index(headers)] ^= 1 << bit,
            Self::SetByte(at, byte) => frame[at.index(headers)] = *byte,
            Self::Truncate(at) => frame.truncate(at.index(frame.len()).max(SHORTEST_FRAME)),
            Self::Append(bytes) => frame.extend(bytes),
        }
    }
}

/// Half of the frames get their first IP checksum mended, so that the damage reaches later checks.
fn damaged(frames: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let parts = (select(frames), vec(Damage::any(), 1..4), any::<bool>());
    parts.prop_map(|(mut frame, damages, mend)| {
        damages.iter().for_each(|damage| damage.apply(&mut frame));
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
    judge: impl Fn(&[u8], &Output, Option<Action>) -> TestCaseResult,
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
        judge(&frame, &output, action)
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

fn is_ipv4(frame: &[u8]) -> bool {
    frame[IP - 2..IP] == EtherType::IPV4.0.to_be_bytes()
}

/// The header of a packet that may skip the kernel: plain, whole, and with a hop left.
fn forwardable(packet: &[u8]) -> Result<Ipv4Header, TestCaseError> {
    let (ip, body) = Ipv4Header::from_slice(packet).map_err(TestCaseError::from)?;
    prop_assert!(ip.options.is_empty() && !ip.is_fragmenting_payload() && ip.time_to_live > 1);
    prop_assert_eq!(usize::from(ip.total_len), packet.len());
    match ip.protocol {
        IpNumber::TCP => prop_assert!(body.len() >= 20),
        IpNumber::UDP => prop_assert!(body.len() >= 8),
        IpNumber::ICMP => prop_assert!(body.len() >= 8 && matches!(body[0], 0 | 8)),
        other => prop_assert!(false, "{:?} took the fast path", other),
    }
    Ok(ip)
}

/// Zero if the checksum of a plain IP header is right.
fn checksum_error(packet: &[u8]) -> u32 {
    let words = packet[..Ipv4Header::MIN_LEN].as_chunks().0.iter();
    words
        .map(|&word| u32::from(u16::from_be_bytes(word)))
        .sum::<u32>()
        % 0xffff
}

/// `packet` one hop on, with `ecn`. It takes its checksum from `sent`, which must be as right or
/// as wrong as it was: the receiver then judges it as the kernel's router would have.
fn routed(packet: &[u8], ecn: IpEcn, sent: &[u8]) -> Result<Vec<u8>, TestCaseError> {
    prop_assert_eq!(
        checksum_error(sent),
        checksum_error(packet),
        "the checksum's error changed"
    );
    let mut routed = packet.to_vec();
    routed[1] = routed[1] & !0b11 | ecn.value();
    routed[8] -= 1;
    routed[10..12].copy_from_slice(&sent[10..12]);
    Ok(routed)
}

#[test]
fn damaged_frames_from_a_pod_are_forwarded_right_dropped_or_untouched() {
    use Outcome::*;
    Rig::shared(|rig| {
        let pa = &rig.pa;
        let flows = [BIRCH.pod(2), CEDAR.pod(2), rig.pb.address, SERVICE].map(|to| pa.to(to));
        let frames = flows
            .into_iter()
            .flat_map(packets_of)
            .map(|packet| pa.uplink.frame(&packet));
        let must_see = [
            Encap,
            Local,
            NotToPod,
            Malformed,
            Fragment,
            SpoofedSource,
            NotIp,
        ];
        feed(
            rig,
            pa.hook(),
            frames.collect(),
            &must_see,
            |frame, output, action| {
                prop_assert!(action.is_some(), "all that a pod sends is counted");
                if action != Some(Action::Drop) && is_ipv4(frame) {
                    prop_assert_eq!(
                        &frame[IP + 12..IP + 16],
                        pa.address.octets(),
                        "a forged source"
                    );
                }
                if action == Some(Action::Fast) {
                    prop_assert!(is_ipv4(frame));
                    prop_assert_eq!(&output.frame, &forwarded(rig, &frame[IP..], &output.frame)?);
                }
                Ok(())
            },
        );
    });
}

/// The frame that must carry a pod's `packet`, given the free choices in the one that was `sent`.
fn forwarded(rig: &Rig, packet: &[u8], sent: &[u8]) -> Result<Vec<u8>, TestCaseError> {
    let ip = forwardable(packet)?;
    let destination = Ipv4Addr::from(ip.destination);
    if let Some(pod) = [&rig.pa, &rig.pb]
        .into_iter()
        .find(|pod| pod.address == destination)
    {
        return Ok(pod
            .downlink()
            .frame_of(EtherType::IPV4, &routed(packet, ip.ecn, &sent[IP..])?));
    }
    let owner = PEERS.into_iter().find(|peer| peer.owns(destination));
    let owner = owner.ok_or_else(|| TestCaseError::fail(format!("{destination} is nobody's")))?;
    let mut tunnel = rig.tunnel_to(owner).as_chosen_in(sent);
    tunnel.ecn = match ip.ecn {
        IpEcn::CongestionExperienced => IpEcn::Ect0,
        other => other,
    };
    let inner = routed(packet, ip.ecn, &sent[INNER_IP..])?;
    Ok(tunnel
        .link
        .frame(&tunnel.packet_of(EtherType::IPV4, &inner)))
}

#[test]
fn damaged_frames_at_tc_are_delivered_right_dropped_or_untouched() {
    use Outcome::*;
    let must_see = [
        Decap,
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
    use Outcome::*;
    Rig::shared(|rig| feed_the_nic(rig, Hook::Xdp, &[DecapXdp, UnknownNode, WrongNode]));
}

fn feed_the_nic(rig: &Rig, hook: Hook, must_see: &[Outcome]) {
    let (birch, cedar) = (rig.tunnel_from(BIRCH), rig.tunnel_from(CEDAR));
    let tunnels = [
        (birch, BIRCH),
        (
            cedar.with(|tunnel| tunnel.ecn = IpEcn::CongestionExperienced),
            CEDAR,
        ),
        (
            birch.with(|tunnel| tunnel.outer.from.set_ip(STRANGER)),
            BIRCH,
        ),
    ];
    let frames = tunnels.into_iter().flat_map(|(tunnel, peer)| {
        packets_of(Flow::new(peer.pod(2), rig.pa.address)).map(|packet| tunnel.frame(&packet))
    });
    let signed = signed_link(rig);
    feed(
        rig,
        hook,
        frames.collect(),
        must_see,
        |frame, output, action| {
            // XDP does not know the NIC's MAC. It keeps the frame's, for TC to judge.
            let to: [u8; 6] = frame[..6].try_into().expect("six bytes");
            let Some(outer) = our_tunnel(frame).filter(|_| hook == Hook::Xdp || to == rig.nic_mac)
            else {
                prop_assert_eq!(action, None, "foreign traffic was counted");
                return Ok(());
            };
            let sender = PEERS
                .into_iter()
                .find(|peer| peer.address == outer.source_addr());
            if sender.is_none() && outer.source_addr() != ALDER {
                prop_assert_eq!(action, Some(Action::Drop), "a stranger got in");
            }
            prop_assert!(
                action.is_some() || hook == Hook::Xdp,
                "a tunnel packet went uncounted"
            );
            if action != Some(Action::Fast) {
                return Ok(());
            }
            check_framing(rig, frame, &outer)?;
            let ip = forwardable(&frame[INNER_IP..])?;
            prop_assert!(
                sender.is_some_and(|peer| peer.owns(ip.source.into())),
                "a forged source"
            );
            let pod = [&rig.pa, &rig.pb]
                .into_iter()
                .find(|pod| pod.address.octets() == ip.destination);
            let pod = pod.ok_or_else(|| TestCaseError::fail("delivered, but to no pod"))?;
            let ecn = match (outer.ecn(), ip.ecn) {
                (IpEcn::CongestionExperienced, IpEcn::NotEct) => {
                    return Err(TestCaseError::fail("congestion was lost"));
                }
                (outer @ IpEcn::CongestionExperienced, _) | (outer @ IpEcn::Ect1, IpEcn::Ect0) => {
                    outer
                }
                (_, inner) => inner,
            };
            let link = if hook == Hook::Xdp {
                Link { to, ..signed }
            } else {
                pod.downlink()
            };
            let packet = routed(&frame[INNER_IP..], ecn, &output.frame[IP..])?;
            prop_assert_eq!(&output.frame, &link.frame_of(EtherType::IPV4, &packet));
            Ok(())
        },
    );
}

/// The outer header of a frame that is VXLAN for this node's address, port and VNI.
fn our_tunnel(frame: &[u8]) -> Option<Ipv4HeaderSlice<'_>> {
    let outer = Ipv4HeaderSlice::from_slice(&frame[IP..]).ok()?;
    let (udp, rest) = UdpHeader::from_slice(&frame[TRANSPORT..]).ok()?;
    let is_ours = is_ipv4(frame)
        && outer.options().is_empty()
        && outer.fragments_offset().value() == 0
        && (outer.protocol(), outer.destination_addr()) == (IpNumber::UDP, ALDER)
        && udp.destination_port == VXLAN_PORT
        && rest.get(..VXLAN_HEADER.len())?[4..7] == VXLAN_HEADER[4..7];
    is_ours.then_some(outer)
}

/// What the kernel's IP, UDP and VXLAN layers would have insisted on.
fn check_framing(rig: &Rig, frame: &[u8], outer: &Ipv4HeaderSlice) -> TestCaseResult {
    let (udp, _) = UdpHeader::from_slice(&frame[TRANSPORT..]).map_err(TestCaseError::from)?;
    prop_assert_eq!(checksum_error(outer.slice()), 0);
    prop_assert!(!outer.is_fragmenting_payload());
    prop_assert_eq!(usize::from(outer.total_len()), frame.len() - IP);
    prop_assert_eq!(usize::from(udp.length), frame.len() - TRANSPORT);
    prop_assert_eq!(&frame[VXLAN..INNER_ETHERNET], VXLAN_HEADER);
    prop_assert_eq!(&frame[INNER_ETHERNET..][..6], rig.vtep_mac);
    prop_assert!(is_ipv4(&frame[INNER_ETHERNET..]));
    Ok(())
}

#[test]
fn damaged_frames_from_the_stack_are_untouched() {
    Rig::shared(|rig| {
        let flows =
            [rig.pa.address, BIRCH.pod(2), STRANGER].map(|from| Flow::new(from, rig.pb.address));
        let frames = flows
            .into_iter()
            .flat_map(packets_of)
            .map(|packet| rig.pb.downlink().frame(&packet));
        let hook = Hook::Stack {
            ifindex: rig.pb.ifindex,
        };
        feed(rig, hook, frames.collect(), &[], |_, output, _| {
            prop_assert_eq!(output.verdict, Verdict::Next);
            Ok(())
        });
    });
}
