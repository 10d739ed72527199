//! The packets that the programs are timed on.

use std::net::{IpAddr, Ipv4Addr};

use overlay_tests::{Family, NIC, Node, NodeSpec, Pod, VXLAN_DEVICE};

use crate::frames::{Device, STRANGER};
use crate::made_up;

pub const POD: &str = "overlay_pod";
pub const WIRE: &str = "overlay_wire";
pub const XDP: &str = "overlay_xdp";
pub const STACK: &str = "overlay_stack";
pub const DIRECT: &str = "overlay_direct";

/// Cases whose sum is a packet's way through both nodes.
pub const ONE_PEER_AT_A_TIME: [&str; 2] = ["encapsulate", "decapsulate"];
pub const A_NEW_PEER_EACH_TIME: [&str; 2] = ["encapsulate, scattered", "decapsulate, scattered"];

const SERVICE: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 96, 0, 10));

pub struct Case {
    pub program: &'static str,
    pub what: &'static str,
    /// The counter that proves that the frames went the way that is meant.
    pub counter: Option<&'static str>,
    pub device: Device,
    /// Taken in turn.
    pub frames: Vec<Vec<u8>>,
}

type Fields = (
    &'static str,
    &'static str,
    Option<&'static str>,
    Device,
    Vec<Vec<u8>>,
);

impl From<Fields> for Case {
    fn from((program, what, counter, device, frames): Fields) -> Self {
        Self {
            program,
            what,
            counter,
            device,
            frames,
        }
    }
}

/// With `subnets` made-up subnets, each behind the node at `owner`.
pub fn in_ipv4(
    node: &Node,
    pods: &[Pod; 2],
    subnets: u32,
    owner: impl Fn(u32) -> IpAddr,
) -> Vec<Case> {
    let [nic, tunnel, veth] = devices(node, &pods[0]);
    let (own, [pod, neighbour]) = (node.address, pods.each_ref().map(|pod| pod.address));
    let remote = |subnet| made_up::in_subnet(subnet, 2).into();
    let outward = |subnet| veth.gets(pod, remote(subnet));
    let from = |sender, subnet| nic.gets_tunnelled(sender, own, &tunnel.gets(remote(subnet), pod));
    let inward = |subnet| from(owner(subnet), subnet);
    // A prime stride, so that one packet's way through the trie does not warm the next one's.
    let scattered = || (0..subnets).map(|turn| turn * 7919 % subnets);
    let [encapsulate, decapsulate] = ONE_PEER_AT_A_TIME;
    let [scatter, gather] = A_NEW_PEER_EACH_TIME;
    #[rustfmt::skip]
    let cases = [
        (POD, encapsulate, Some("encap"), veth, vec![outward(0)]),
        (POD, scatter, Some("encap"), veth, scattered().map(outward).collect()),
        (POD, "to a pod on this node", Some("local"), veth, vec![veth.gets(pod, neighbour)]),
        (POD, "to a Service that kube-proxy has", Some("not_to_pod"), veth, vec![veth.gets(pod, SERVICE)]),
        (WIRE, decapsulate, Some("decap"), nic, vec![inward(0)]),
        (WIRE, gather, Some("decap"), nic, scattered().map(inward).collect()),
        (WIRE, "refuse a stranger", Some("unknown_node"), nic, vec![from(STRANGER, 0)]),
        (WIRE, "pass the host's own traffic", None, nic, vec![nic.gets(STRANGER, own)]),
        (XDP, decapsulate, Some("decap_xdp"), nic, vec![inward(0)]),
        (XDP, "refuse a stranger", Some("unknown_node"), nic, vec![from(STRANGER, 0)]),
        (STACK, "record a translated flow", None, tunnel, vec![tunnel.gets(neighbour, remote(0))]),
    ];
    cases.map(Case::from).into()
}

/// For dual-stack pods and direct routing, with one peer on the link and one beyond a router.
pub fn in_the_variants(node: &Node, pod: &Pod, [near, far]: [&NodeSpec; 2]) -> Vec<Case> {
    let [nic, tunnel, veth] = devices(node, pod);
    let (own, [v4, v6]) = (
        node.address,
        Family::BOTH.map(|family| pod.using(family).address),
    );
    let pod_of = |peer: &NodeSpec, family| {
        let range = peer.pod_cidr_in(family).expect("the peer is dual-stack");
        range.iter().nth(2).expect("the range holds a pod")
    };
    let (near_v4, far_v6) = (pod_of(near, Family::V4), pod_of(far, Family::V6));
    let tunnelled = nic.gets_tunnelled(far.address, own, &tunnel.gets(far_v6, v6));
    #[rustfmt::skip]
    let cases = [
        (POD, "encapsulate IPv6", Some("encap"), veth, vec![veth.gets(v6, far_v6)]),
        (POD, "route directly", Some("direct_out"), veth, vec![veth.gets(v4, near_v4)]),
        (WIRE, "decapsulate IPv6", Some("decap"), nic, vec![tunnelled]),
        (WIRE, "deliver directly", Some("direct_in"), nic, vec![nic.gets(near_v4, v4)]),
        (WIRE, "pass the host's own traffic", None, nic, vec![nic.gets(STRANGER, own)]),
        (DIRECT, "pass the host's own traffic", None, nic, vec![nic.gets(own, STRANGER)]),
    ];
    cases.map(Case::from).into()
}

fn devices(node: &Node, pod: &Pod) -> [Device; 3] {
    [NIC, VXLAN_DEVICE, &pod.host_device()].map(|name| Device::of(node, name))
}
