//! Cilium's tunnel mode with eBPF host routing: TC redirects around a metadata VXLAN device. The
//! nodes have no route to any pod, so whatever arrives was carried by the program.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Result, bail};
use aya::programs::{SchedClassifier, TcAttachType, tc};
use aya_obj::generated::bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS;
use overlay_tests::{Host, Node, VXLAN_DEVICE};

use super::{MTU, POD_DEVICES, masquerade_and_untrack_the_tunnel, routed_pod, subnet};
use crate::assembler::Argument::{Constant, Pointer};
use crate::assembler::Width::{Half, Word};
use crate::assembler::{
    self, Code, Register, STACK, call, exit, exit_with, if_at_most, if_equal, load, mask, set,
    store,
};
use crate::frames::{Device, VXLAN_PORT};

const PIN: &str = "/sys/fs/bpf/cilium_shape";

const SET_TUNNEL_KEY: u32 = 21;
const REDIRECT: u32 = 23;
const CHANGE_TYPE: u32 = 32;
const REDIRECT_PEER: u32 = 155;

const CONTEXT: Register = Register(6);
const FRAME: Register = Register(7);
const FIELD: Register = Register(8);
const FRAME_END: Register = Register(9);

/// Returns the client's and the server's pod, on the nodes that `homes` names.
pub fn cilium(nodes: &[Node; 2], homes: [usize; 2]) -> Result<[Host; 2]> {
    let pods = [0, 1].map(|side| routed_pod(nodes, homes, side));
    for (index, node) in nodes.iter().enumerate() {
        node.sh(&format!(
            "ip link add {VXLAN_DEVICE} up mtu {MTU} type vxlan external \
                 dstport {VXLAN_PORT} nolearning"
        ));
        masquerade_and_untrack_the_tunnel(node);
        let (mut devices, mut routes) = (vec![VXLAN_DEVICE], Vec::new());
        for side in (0..2).filter(|&side| homes[side] == index) {
            let (pod, address) = &pods[side];
            let veth = Device::of(node, POD_DEVICES[side]);
            routes.push(to_pod(*address, veth.index, Device::of(pod, "eth0").mac));
            devices.push(POD_DEVICES[side]);
        }
        let tunnel = Device::of(node, VXLAN_DEVICE);
        routes.push(to_peer(&nodes[1 - index], tunnel.index)?);
        node.run(|| attach(&by_destination(routes.concat()), &devices))?;
    }
    Ok(pods.map(|(pod, _)| pod))
}

fn attach(code: &Code, devices: &[&str]) -> Result<()> {
    assembler::pin(BPF_PROG_TYPE_SCHED_CLS, code, PIN)?;
    let mut program = SchedClassifier::from_pin(PIN)?;
    for device in devices {
        // aya uses tcx where there is one, as Cilium does, and else this.
        tc::qdisc_add_clsact(device)?;
        let link = program.attach(device, TcAttachType::Ingress)?;
        // It ends with the device.
        std::mem::forget(program.take_link(link)?);
    }
    Ok(())
}

/// Runs `routes` with an IPv4 packet's destination in `FIELD`, and lets all else pass.
fn by_destination(routes: Code) -> Code {
    const SKB_DATA: i16 = 76;
    const SKB_DATA_END: i16 = 80;
    const ETHERTYPE: i16 = 12;
    const DESTINATION: i16 = 30;
    let if_ipv4 = [
        load(Half, FIELD, FRAME, ETHERTYPE),
        if_equal(
            FIELD,
            0x0800_u16.to_be().into(),
            &[load(Word, FIELD, FRAME, DESTINATION), routes],
        ),
    ];
    [
        set(CONTEXT, Pointer(Register(1), 0)),
        load(Word, FRAME, CONTEXT, SKB_DATA),
        load(Word, FRAME_END, CONTEXT, SKB_DATA_END),
        set(FIELD, Pointer(FRAME, i32::from(DESTINATION) + 4)),
        if_at_most(FIELD, FRAME_END, &if_ipv4),
        exit_with(0),
    ]
    .concat()
}

fn to_pod(address: Ipv4Addr, veth: u32, [a, b, c, d, e, f]: [u8; 6]) -> Code {
    const PACKET_HOST: u32 = 0;
    let deliver = [
        store(Word, FRAME, 0, u32::from_ne_bytes([a, b, c, d])),
        store(Half, FRAME, 4, u16::from_ne_bytes([e, f]).into()),
        call(CHANGE_TYPE, &[Pointer(CONTEXT, 0), Constant(PACKET_HOST)]),
        call(REDIRECT_PEER, &[Constant(veth), Constant(0)]),
        exit(),
    ];
    if_equal(FIELD, address.to_bits().to_be(), &deliver)
}

fn to_peer(peer: &Node, tunnel: u32) -> Result<Code> {
    const ZERO_CHECKSUM: u32 = 2;
    let IpAddr::V4(endpoint) = peer.address else {
        bail!("the Cilium shape needs an IPv4 underlay");
    };
    // `struct bpf_tunnel_key`: the VNI, four words of address, TOS and TTL, and the flow label.
    let ttl = u32::from_ne_bytes([0, 64, 0, 0]);
    let key = [1, endpoint.to_bits(), 0, 0, 0, ttl, 0];
    let size = size_of_val(&key) as i16;
    let words = (-size..).step_by(4).zip(key);
    let arguments = [
        Pointer(CONTEXT, 0),
        Pointer(STACK, (-size).into()),
        Constant(size as u32),
        Constant(ZERO_CHECKSUM),
    ];
    let send = [
        (words.flat_map(|(offset, word)| store(Word, STACK, offset, word))).collect(),
        call(SET_TUNNEL_KEY, &arguments),
        call(REDIRECT, &[Constant(tunnel), Constant(0)]),
        exit(),
    ];
    let subnet = subnet(peer);
    Ok([
        mask(FIELD, subnet.mask().to_bits().to_be()),
        if_equal(FIELD, subnet.network().to_bits().to_be(), &send),
    ]
    .concat())
}
