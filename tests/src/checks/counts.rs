//! Tells from a node's counters which way its packets took.

use std::net::SocketAddr;

use crate::{Connection, Datapath, EchoServer, Family, Host, Node, Protocol, transfer};

const DATAGRAMS: usize = 50;

/// How packets get from one pod to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    SameNode,
    Tunnel,
    Direct,
    /// To and from flannel over IPv6: the kernel sends, and the fast path receives.
    KernelOut,
}

/// What a node's kernel and programs have counted, in both families.
#[derive(Debug)]
pub struct Counts {
    /// Packets through the kernel's VXLAN devices, either way.
    pub vxlan_device: u64,
    pub forwarded: u64,
    programs: [u64; OUTCOMES.len()],
}

const OUTCOMES: [&str; 7] = [
    "encap",
    "decap",
    "decap_xdp",
    "local",
    "direct_out",
    "direct_in",
    "kernel_path_peer",
];

impl Counts {
    pub fn read(node: &Node) -> Self {
        let status = node.status();
        let devices = Family::BOTH.map(Family::vxlan_device).into_iter();
        let devices = devices.filter(|device| node.exists(format!("/sys/class/net/{device}")));
        Self {
            vxlan_device: devices
                .map(|name| node.device_counters(name).packets())
                .sum(),
            forwarded: node.stack_counter("IpForwDatagrams")
                + node.stack_counter("Ip6OutForwDatagrams"),
            programs: OUTCOMES.map(|outcome| status.packets(outcome)),
        }
    }

    pub fn since(self, before: &Self) -> Self {
        Self {
            vxlan_device: self.vxlan_device - before.vxlan_device,
            forwarded: self.forwarded - before.forwarded,
            programs: std::array::from_fn(|at| self.programs[at] - before.programs[at]),
        }
    }

    /// The counters of that way rose by an [`exchange`]'s worth, and all others stood still.
    #[track_caller]
    pub fn assert_only(&self, way: Way, datapath: Datapath, case: &str) {
        let decap = match datapath {
            Datapath::Xdp => "decap_xdp",
            _ => "decap",
        };
        let used: &[&str] = match (way, datapath) {
            (Way::SameNode | Way::Direct, Datapath::Kernel) => &["forwarded"],
            (Way::Tunnel | Way::KernelOut, Datapath::Kernel) => &["forwarded", "vxlan_device"],
            (Way::SameNode, _) => &["local"],
            (Way::Tunnel, _) => &["encap", decap],
            (Way::Direct, _) => &["direct_out", "direct_in"],
            (Way::KernelOut, _) => &["kernel_path_peer", "forwarded", "vxlan_device", decap],
        };
        let kernel = [
            ("forwarded", self.forwarded),
            ("vxlan_device", self.vxlan_device),
        ];
        let counts = Vec::from_iter(OUTCOMES.into_iter().zip(self.programs).chain(kernel));
        let is_right = |(name, count): &(&str, u64)| match used.contains(name) {
            true => *count > DATAGRAMS as u64,
            false => *count == 0,
        };
        assert!(
            counts.iter().all(is_right),
            "{case} should count as {used:?} alone: {counts:?}"
        );
    }
}

/// Runs TCP and UDP of many sizes between two pods, and returns what each node counted meanwhile.
#[track_caller]
pub fn exchange<const N: usize>(from: &Host, to: &Host, nodes: [&Node; N]) -> [Counts; N] {
    let server = EchoServer::start(to, 0);
    exchange_through(from, server.address, to, nodes)
}

/// The same with an echo server on `to` that `address` leads to.
#[track_caller]
pub fn exchange_through<const N: usize>(
    from: &Host,
    address: SocketAddr,
    to: &Host,
    nodes: [&Node; N],
) -> [Counts; N] {
    let headers = from.family().pick(28, 48);
    let largest_unfragmented = from.mtu("eth0").min(to.mtu("eth0")) - headers;
    let before = nodes.map(Counts::read);
    let run = || {
        transfer(from, address, 2_000_000)?;
        let flow = Connection::open(Protocol::Udp, from, address)?;
        assert_eq!(flow.seen_as()?, flow.local_address());
        let step = largest_unfragmented / DATAGRAMS;
        (0..DATAGRAMS).try_for_each(|count| flow.echo(largest_unfragmented - count * step))
    };
    if let Err(error) = run() {
        panic!("from {} to {}: {error}", from.address, to.address);
    }
    std::array::from_fn(|index| Counts::read(nodes[index]).since(&before[index]))
}
