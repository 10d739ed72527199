//! Judges what a program did with any frame at all, by the rules that the kernel would apply.

use std::net::IpAddr;

use etherparse::{IpEcn, IpNumber, Ipv4Header, TcpHeader, UdpHeader};
use overlay_common::outcome::Action;
use overlay_tests::Family;
use proptest::prelude::*;
use proptest::test_runner::TestCaseResult;

use crate::address;
use crate::decap::signed_link;
use crate::frames::{
    INNER_ETHERNET, INNER_IP, IP, Link, Packet, TRANSPORT, VXLAN, VXLAN_HEADER, VXLAN_PORT,
    ether_type, family_of, header_length, offset,
};
use crate::peers::Peer;
use crate::program::Hook;
use crate::rig::Rig;

pub struct Run<'a> {
    pub hook: Hook,
    pub frame: &'a [u8],
    /// What the program left of the frame.
    pub left: &'a [u8],
    pub action: Option<Action>,
}

fn required<T>(value: Option<T>, failure: &str) -> Result<T, TestCaseError> {
    value.ok_or_else(|| TestCaseError::fail(failure.to_owned()))
}

/// The source and the destination of an IP frame, however broken the rest of its header is.
fn addresses(frame: &[u8]) -> Option<[IpAddr; 2]> {
    let family = family_of(frame)?;
    let header = frame[IP..].get(..header_length(family))?;
    let pair = &header[family.pick(12, 8)..];
    let address = |octets: &[u8]| match family {
        Family::V4 => Some(IpAddr::from(*octets.first_chunk::<4>()?)),
        Family::V6 => Some(IpAddr::from(*octets.first_chunk::<16>()?)),
    };
    Some([address(pair)?, address(&pair[pair.len() / 2..])?])
}

/// A pod's packet that may skip the kernel: plain, whole, and with a hop left.
struct Forwardable<'a> {
    bytes: &'a [u8],
    packet: Packet,
    source: IpAddr,
    destination: IpAddr,
}

impl<'a> Forwardable<'a> {
    fn in_frame(frame: &'a [u8]) -> Result<Self, TestCaseError> {
        let [source, destination] = required(addresses(frame), "no IP frame")?;
        let (family, bytes) = (Family::of(source), &frame[IP..]);
        let packet = required(Packet::parse(family, bytes), "no IP header")?;
        prop_assert!(
            packet.has_protocol_next() && !packet.has_more_fragments() && packet.ttl() > 1
        );
        prop_assert!(packet.stated_length() <= bytes.len());
        let (icmp, echoes) =
            family.pick((IpNumber::ICMP, [0, 8]), (IpNumber::IPV6_ICMP, [128, 129]));
        let body = &packet.body;
        match packet.protocol() {
            IpNumber::TCP => prop_assert!(body.len() >= TcpHeader::MIN_LEN),
            IpNumber::UDP => prop_assert!(body.len() >= UdpHeader::LEN),
            other => prop_assert!(other == icmp && body.len() >= 8 && echoes.contains(&body[0])),
        }
        Ok(Self {
            bytes,
            packet,
            source,
            destination,
        })
    }

    fn without_padding(self) -> Result<Self, TestCaseError> {
        prop_assert_eq!(self.packet.stated_length(), self.bytes.len());
        Ok(self)
    }

    /// One hop on, with `ecn`. An IPv4 packet takes its checksum from `sent`, which must be as
    /// right or as wrong as it was: the receiver then judges it as the kernel's router would have.
    fn routed(&self, ecn: IpEcn, sent: &[u8]) -> Result<Vec<u8>, TestCaseError> {
        let (family, mut routed) = (self.packet.family(), self.bytes.to_vec());
        let (ecn_shift, ttl) = family.pick((0, 8), (4, 7));
        routed[1] = routed[1] & !(0b11 << ecn_shift) | ecn.value() << ecn_shift;
        routed[ttl] -= 1;
        if family == Family::V4 {
            prop_assert_eq!(checksum_error(sent), checksum_error(self.bytes));
            routed[10..12].copy_from_slice(&sent[10..12]);
        }
        Ok(routed)
    }

    /// `left` must be this packet, routed onto `link` with no tunnel.
    fn check_bare(&self, link: Link, ecn: IpEcn, left: &[u8]) -> TestCaseResult {
        let routed = self.routed(ecn, &left[IP..])?;
        prop_assert_eq!(
            left,
            link.frame_of(ether_type(self.packet.family()), &routed)
        );
        Ok(())
    }
}

/// Zero if the checksum of a plain IPv4 header is right.
fn checksum_error(packet: &[u8]) -> u32 {
    let words = packet[..Ipv4Header::MIN_LEN].as_chunks().0.iter();
    let sum: u32 = words.map(|&word| u32::from(u16::from_be_bytes(word))).sum();
    sum % 0xffff
}

pub fn from_pa(rig: &Rig, run: &Run) -> TestCaseResult {
    let action = required(run.action, "all that a pod sends is counted")?;
    if let Some([source, _]) = addresses(run.frame)
        && action != Action::Drop
    {
        let family = Family::of(source);
        let stays_on_link = matches!(source, IpAddr::V6(source) if source.is_unicast_link_local() || source.is_unspecified());
        let is_own = source == rig.lane((family, family)).pa.address;
        prop_assert!(
            is_own || stays_on_link && action == Action::Kernel,
            "a forged source"
        );
    }
    if action != Action::Fast {
        return Ok(());
    }
    let sent = Forwardable::in_frame(run.frame)?.without_padding()?;
    let ecn = sent.packet.ecn();
    if let Some(pod) = rig.fast_pod_at(sent.destination) {
        return sent.check_bare(pod.downlink(), ecn, run.left);
    }
    let owner = required(Peer::owner_of(sent.destination), "sent to nobody's subnet")?;
    if owner.is_direct() {
        return sent.check_bare(rig.link_to(owner), ecn, run.left);
    }
    let mut tunnel = rig.tunnel_to(owner).as_chosen_in(run.left);
    tunnel.ecn = match ecn {
        IpEcn::CongestionExperienced => IpEcn::Ect0,
        other => other,
    };
    let inner = sent.routed(ecn, &run.left[offset(owner.underlay, INNER_IP)..])?;
    let outer = tunnel.packet_of(ether_type(owner.pods), &inner);
    prop_assert_eq!(run.left, tunnel.link.frame(&outer));
    Ok(())
}

pub fn from_the_wire(rig: &Rig, run: &Run) -> TestCaseResult {
    // XDP does not know the NIC's MAC. It keeps the frame's, for TC to judge.
    let is_for_us = run.hook == Hook::Xdp || run.frame[..6] == rig.nic.mac;
    if let Some([source, destination]) = addresses(run.frame).filter(|_| is_for_us) {
        if let Some(outer) = our_tunnel(run.frame, destination) {
            return through_the_tunnel(rig, run, &outer, source);
        }
        let is_direct = Peer::owner_of(source).is_some_and(Peer::is_direct);
        if run.hook == Hook::Wire && is_direct && rig.pod_addresses().any(|pod| pod == destination)
        {
            return from_a_direct_peer(rig, run);
        }
    }
    prop_assert_eq!(run.action, None, "foreign traffic was counted");
    Ok(())
}

fn from_a_direct_peer(rig: &Rig, run: &Run) -> TestCaseResult {
    if run.action == Some(Action::Kernel) {
        return Ok(());
    }
    prop_assert_eq!(run.action, Some(Action::Fast));
    let came = Forwardable::in_frame(run.frame)?;
    let pod = required(
        rig.fast_pod_at(came.destination),
        "delivered to a limited pod",
    )?;
    came.check_bare(pod.downlink(), came.packet.ecn(), run.left)
}

fn through_the_tunnel(rig: &Rig, run: &Run, outer: &Packet, sender: IpAddr) -> TestCaseResult {
    let underlay = outer.family();
    if sender != address::alder(underlay)
        && Peer::all(underlay).all(|peer| peer.address() != sender)
    {
        prop_assert_eq!(run.action, Some(Action::Drop), "a stranger got in");
    }
    prop_assert!(
        run.action.is_some() || run.hook == Hook::Xdp,
        "a tunnel packet went uncounted"
    );
    if run.action != Some(Action::Fast) {
        return Ok(());
    }
    check_framing(rig, run.frame, outer)?;
    let inner =
        Forwardable::in_frame(&run.frame[offset(underlay, INNER_ETHERNET)..])?.without_padding()?;
    let owner = Peer::owner_of(inner.source).map(Peer::address);
    prop_assert_eq!(owner, Some(sender), "a forged source");
    let pod = required(
        rig.fast_pod_at(inner.destination),
        "delivered, but to no pod",
    )?;
    let ecn = match (outer.ecn(), inner.packet.ecn()) {
        (IpEcn::CongestionExperienced, IpEcn::NotEct) => {
            return Err(TestCaseError::fail("congestion was lost"));
        }
        (outer @ IpEcn::CongestionExperienced, _) | (outer @ IpEcn::Ect1, IpEcn::Ect0) => outer,
        (_, inner) => inner,
    };
    let to = *run.frame.first_chunk().expect("a MAC");
    let link = match run.hook {
        Hook::Xdp => Link {
            to,
            ..signed_link(rig)
        },
        _ => pod.downlink(),
    };
    inner.check_bare(link, ecn, run.left)
}

/// The outer packet of a frame that is VXLAN for this node's address, port and VNI.
fn our_tunnel(frame: &[u8], destination: IpAddr) -> Option<Packet> {
    let underlay = Family::of(destination);
    let outer = Packet::parse(underlay, &frame[IP..])?;
    let (udp, rest) = UdpHeader::from_slice(&outer.body).ok()?;
    let is_ours = outer.has_protocol_next()
        && (outer.protocol(), destination) == (IpNumber::UDP, address::alder(underlay))
        && udp.destination_port == VXLAN_PORT
        && rest.get(..VXLAN_HEADER.len())?[4..7] == VXLAN_HEADER[4..7];
    is_ours.then_some(outer)
}

/// What the kernel's IP, UDP and VXLAN layers would have insisted on.
fn check_framing(rig: &Rig, frame: &[u8], outer: &Packet) -> TestCaseResult {
    let underlay = outer.family();
    let from = |header| &frame[offset(underlay, header)..];
    let (udp, _) = UdpHeader::from_slice(from(TRANSPORT)).map_err(TestCaseError::from)?;
    prop_assert!(underlay == Family::V6 || checksum_error(&frame[IP..]) == 0);
    prop_assert!(!outer.has_more_fragments());
    prop_assert_eq!(outer.stated_length(), frame.len() - IP);
    prop_assert_eq!(usize::from(udp.length), from(TRANSPORT).len());
    prop_assert!(from(VXLAN).starts_with(&VXLAN_HEADER));
    prop_assert!(from(INNER_ETHERNET).starts_with(&rig.tunnel_device(underlay).mac));
    Ok(())
}
