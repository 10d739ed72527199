//! What becomes of the frames that a pod sends.

use std::net::{IpAddr, Ipv4Addr};

use etherparse::{EtherType, IpEcn, TcpHeader, UdpHeader};
use ipnetwork::IpNetwork;
use overlay_common::outcome::Outcome::*;
use overlay_tests::Family;

use crate::address;
use crate::frames::{
    Flow, IP, Packet, arp_request, ether_type, header_length, with_bad_checksum, with_bad_version,
};
use crate::kinds::{carried, not_carried};
use crate::maps;
use crate::peers::{NARROW_MTU, Peer, Way};
use crate::program::Verdict;
use crate::rig::{Lane, POD_MTU};
use crate::table::{Row, row};

/// `pa` sends a packet, which leaves for `peer` one hop older.
pub fn tunnelled(lane: &Lane, description: &str, packet: Packet, peer: Peer) -> Row {
    row(description, lane.pa.sends(&packet)).gets_tunnelled(lane.tunnel_to(peer), packet.routed())
}

/// `pa` sends a packet, which `pb` gets as if the host had routed it.
pub fn delivered(lane: &Lane, description: &str, packet: Packet) -> Row {
    let frame = lane.pb.downlink().frame(&packet.routed());
    row(description, lane.pa.sends(&packet)).becomes(Verdict::Redirect, frame, Some(Local))
}

pub fn to_other_nodes(lane: &Lane) -> Vec<Row> {
    let &Lane {
        pa, birch, cedar, ..
    } = lane;
    let flow = pa.to(birch.pod(2));
    let kinds = carried(flow).into_iter();
    let mut rows: Vec<_> = kinds
        .map(|(kind, packet)| tunnelled(lane, kind, packet, birch))
        .collect();
    rows.push(tunnelled(
        lane,
        "through the router",
        pa.to(cedar.pod(2)).udp(),
        cedar,
    ));
    // RFC 3168, section 9.1.1. The outer DSCP stays zero.
    for (inner, outer) in [
        (IpEcn::NotEct, IpEcn::NotEct),
        (IpEcn::Ect0, IpEcn::Ect0),
        (IpEcn::Ect1, IpEcn::Ect1),
        (IpEcn::CongestionExperienced, IpEcn::Ect0),
    ] {
        let packet = flow.tcp().with_ecn(inner);
        let tunnel = lane.tunnel_to(birch).with(|tunnel| tunnel.ecn = outer);
        let row = row(format!("{inner:?} inside"), pa.sends(&packet));
        rows.push(row.gets_tunnelled(tunnel, packet.routed()));
    }
    rows
}

/// Over IPv6, flannel drops a tunnel packet that has no UDP checksum.
pub fn to_flannel(lane: &Lane) -> Vec<Row> {
    let peer = lane.peer(Way::Flannel);
    let packet = lane.pa.to(peer.pod(2)).udp();
    vec![match lane.underlay {
        Family::V4 => tunnelled(lane, "the fast path", packet, peer),
        Family::V6 => {
            row("the kernel's device", lane.pa.sends(&packet)).gets_handed_on(KernelPathPeer)
        }
    }]
}

/// An address in a range of the lane's own, since the programs cache a route for a moment.
fn spare(lane: &Lane, [high, low]: [u8; 2]) -> IpAddr {
    let v4 = Ipv4Addr::new(172, lane.underlay.pick(20, 21), high, low);
    let v6 = 0x2001_0db8_0072 << 80 | u128::from(v4.to_bits());
    lane.pods.pick(v4.into(), v6.to_be_bytes().into())
}

fn nest_subnets(lane: &Lane) {
    for (start, host_bits, like) in [
        ([0, 0], 16, lane.birch.pod(2)),
        ([8, 64], 6, lane.cedar.pod(2)),
        ([8, 100], 0, lane.birch.pod(2)),
        ([9, 0], 8, address::host(lane.pods)),
    ] {
        let subnet = IpNetwork::new(spare(lane, start), lane.pods.pick(32, 128) - host_bits);
        maps::give_subnet(subnet.expect("a prefix that fits"), like);
    }
}

pub fn longest_prefix(lane: &Lane) -> Vec<Row> {
    let &Lane {
        pa, birch, cedar, ..
    } = lane;
    let to = |description, address, peer| tunnelled(lane, description, pa.to(address).udp(), peer);
    let not_a_pod = |description, address| {
        row(description, pa.sends(&pa.to(address).udp())).gets_handed_on(NotToPod)
    };
    let spare = |end| spare(lane, end);
    vec![
        to(
            "the last address of a subnet",
            birch.subnet().broadcast(),
            birch,
        ),
        to("the first of the next", cedar.pod(0), cedar),
        not_a_pod("nobody's subnet", address::unassigned(lane.pods)),
        to("a wide subnet", spare([7, 1]), birch).after(nest_subnets),
        to("just before a block in it", spare([8, 63]), birch),
        to("the start of the block", spare([8, 64]), cedar),
        to("one address in the block", spare([8, 100]), birch),
        to("the end of the block", spare([8, 127]), cedar),
        to("just after the block", spare([8, 128]), birch),
        not_a_pod("this node's own part of the subnet", spare([9, 2])),
    ]
}

pub fn to_this_node(lane: &Lane) -> Vec<Row> {
    let &Lane { pa, pb, .. } = lane;
    let flow = pa.to(pb.address);
    let kinds = carried(flow).into_iter();
    let mut rows: Vec<_> = kinds
        .map(|(kind, packet)| delivered(lane, kind, packet))
        .collect();
    let congested = flow.tcp().with_ecn(IpEcn::CongestionExperienced);
    rows.extend([
        delivered(lane, "DSCP and ECN stay", congested),
        delivered(lane, "a GSO packet", flow.tcp_with(&[7; 3000])).with_gso_size(1300),
    ]);
    if lane.pods == Family::V4 {
        let sent = with_bad_checksum(pa.uplink.frame(&flow.udp()), IP);
        let arriving = with_bad_checksum(pb.downlink().frame(&flow.udp().routed()), IP);
        let row = row("a bad checksum stays bad", pa.hook().gets(sent));
        rows.push(row.becomes(Verdict::Redirect, arriving, Some(Local)));
    }
    rows
}

pub fn sizes(lane: &Lane) -> Vec<Row> {
    let narrowest = NARROW_MTU - lane.underlay.vxlan_overhead();
    let mut rows = Vec::new();
    for (way, mtu) in [
        (Way::OnLink, POD_MTU),
        (Way::Narrow, narrowest),
        (Way::NarrowUnlocked, narrowest),
    ] {
        let peer = lane.peer(way);
        let flow = lane.pa.to(peer.pod(2));
        let sent =
            |what: &str, packet: &Packet| row(format!("{way:?}: {what}"), lane.pa.sends(packet));
        rows.extend([
            tunnelled(
                lane,
                &format!("{way:?}: all that fits"),
                flow.udp_of(mtu),
                peer,
            ),
            sent("a byte more", &flow.udp_of(mtu + 1)).gets_handed_on(TooBig),
        ]);
        // A test run can set a segment size but no GSO type, and the kernel resizes no such packet.
        // So `CannotResize` shows that the size was accepted.
        for (kind, packet, header) in [
            ("TCP", flow.tcp_with(&[7; 3000]), TcpHeader::MIN_LEN),
            ("UDP", flow.udp_with(&[7; 3000]), UdpHeader::LEN),
        ] {
            let fitting = mtu - header_length(lane.pods) - header;
            for (size, outcome) in [(fitting, CannotResize), (fitting + 1, TooBig)] {
                let row = sent(&format!("{kind} segments of {size}"), &packet);
                rows.push(row.with_gso_size(size).gets_handed_on(outcome));
            }
        }
    }
    rows
}

pub fn senders(lane: &Lane) -> Vec<Row> {
    let &Lane {
        pods,
        pa,
        pb,
        birch,
        ..
    } = lane;
    let mut rows = Vec::new();
    for destination in [
        birch.pod(2),
        lane.peer(Way::Direct).pod(2),
        pb.address,
        address::service(pods),
    ] {
        let from = |source| {
            let input = pa.sends(&Flow::new(source, destination).udp());
            row(format!("{source} to {destination}"), input)
        };
        for source in [
            pb.address,
            address::vacant(pods),
            address::host(pods),
            birch.pod(3),
            address::alder(pods),
        ] {
            rows.push(from(source).gets_dropped(SpoofedSource));
        }
        // IPv6 needs these for neighbour discovery, and the host forwards nothing from them.
        for source in [pods.unspecified(), address::link_local(pods, 7)] {
            rows.push(match pods {
                Family::V4 => from(source).gets_dropped(SpoofedSource),
                Family::V6 => from(source).gets_handed_on(OtherProtocol),
            });
        }
        if pods == Family::V6 {
            let just_past_link_local = [0xfec0, 0, 0, 0, 0, 0, 0, 7].into();
            rows.push(from(just_past_link_local).gets_dropped(SpoofedSource));
        }
    }
    let forged = pb.to(birch.pod(2));
    for (kind, packet, _) in not_carried(forged) {
        rows.push(row(format!("forged, {kind}"), pa.sends(&packet)).gets_dropped(SpoofedSource));
    }
    let tag = [[0, 0], ether_type(pods).0.to_be_bytes()];
    let tagged = [tag.as_flattened(), &forged.udp().bytes()].concat();
    for kind in [
        EtherType::VLAN_TAGGED_FRAME,
        EtherType::PROVIDER_BRIDGING,
        EtherType(0x88b5),
    ] {
        let input = pa.hook().gets(pa.uplink.frame_of(kind, &tagged));
        rows.push(row(format!("{kind:?}"), input).gets_dropped(NotIp));
    }
    rows
}

pub fn hand_offs(lane: &Lane) -> Vec<Row> {
    let &Lane {
        pods, pa, limited, ..
    } = lane;
    let mut rows = Vec::new();
    for destination in [
        lane.birch.pod(2),
        lane.peer(Way::Direct).pod(2),
        lane.pb.address,
    ] {
        let kinds = not_carried(pa.to(destination)).into_iter();
        let kinds = kinds.map(|(kind, packet, reason)| (kind, pa.sends(&packet), reason));
        let udp = pa.to(destination).udp();
        let other_version = with_bad_version(pa.uplink.frame(&udp), IP);
        for (kind, input, reason) in kinds.chain([
            (
                "an IP length too short",
                pa.sends(&udp.with_length_off_by(-1)),
                Malformed,
            ),
            (
                "another IP version",
                pa.hook().gets(other_version),
                Malformed,
            ),
            (
                "a limited pod",
                limited.sends(&limited.to(destination).udp()),
                KernelPathPod,
            ),
        ]) {
            rows.push(row(format!("{kind} to {destination}"), input).gets_handed_on(reason));
        }
    }
    let to = |address| row(format!("to {address}"), pa.sends(&pa.to(address).udp()));
    for address in [
        address::service(pods),
        address::host(pods),
        address::vacant(pods),
        address::alder(pods),
        Peer {
            underlay: pods,
            ..lane.birch
        }
        .address(),
        address::stranger(pods),
        address::link_local(pods, 1),
        address::everyone(pods),
    ] {
        rows.push(to(address).gets_handed_on(NotToPod));
    }
    let arp = pa
        .uplink
        .frame_of(EtherType::ARP, &arp_request(pa.uplink.from));
    rows.extend([
        to(limited.address).gets_handed_on(KernelPathPod),
        to(lane.peer(Way::CutOff).pod(2)).gets_handed_on(NoUnderlayRoute),
        to(lane.peer(Way::BehindVpn).pod(2)).gets_handed_on(KernelPathPeer),
        row("ARP", pa.hook().gets(arp)).gets_handed_on(OtherProtocol),
    ]);
    rows
}
