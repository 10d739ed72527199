//! Devices that only the guest has: virtio-net as the wire, and netkit in place of a pod's veth.

use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, Map, MapData};
use aya::programs::SchedClassifier;
use aya_obj::generated::bpf_attach_type::BPF_NETKIT_PEER;
use overlay_common::address::{Address, Ipv4};
use overlay_common::tables;
use overlay_tests::{Guest, NIC, Node, NodeSpec, Pod};

use crate::frames::Device;
use crate::options::Options;
use crate::report::Report;
use crate::row::{Route, Row};
use crate::testbed::Testbed;
use crate::{assembler, pins, throughput};

const ON_VIRTIO: [Row; 3] = [Row::Flannel, Row::Tc, Row::Xdp];
/// One for each of those rows.
pub const WIRES: usize = ON_VIRTIO.len();

pub fn measure_virtio(options: &Options, report: &mut Report) -> Result<()> {
    measure(Route::OverVirtio, &ON_VIRTIO, options, report)
}

pub fn measure_netkit(options: &Options, report: &mut Report) -> Result<()> {
    let rows = [Row::Flannel, Row::Tc, Row::Netkit, Row::Host];
    measure(Route::Netkit, &rows, options, report)
}

fn measure(route: Route, rows: &[Row], options: &Options, report: &mut Report) -> Result<()> {
    if !Guest::is_this_machine() {
        report.note("The sections on virtio-net and netkit need --guest, and are left out.");
        return Ok(());
    }
    report.note(crate::guest::EMULATED);
    let build = |&row: &Row| Testbed::build(row, route, None, &options.scale);
    let testbeds: Vec<_> = rows.iter().map(build).collect::<Result<_>>()?;
    throughput::measure(route, &testbeds, options, report)
}

/// Two nodes, each with one end of the row's wire.
pub fn on_virtio(specs: [&NodeSpec; 2], row: Row) -> Result<[Node; 2]> {
    let wire = (ON_VIRTIO.iter().position(|&it| it == row)).context("it has no wire")?;
    let nodes = Node::back_to_back(specs);
    nodes[0].sh(&format!("ip link delete {NIC}"));
    for (end, node) in nodes.iter().enumerate() {
        let (name, path) = (format!("eth{}", 2 * wire + end), node.net_path());
        let mut ip = std::process::Command::new("ip");
        ensure!(
            ip.args(["link", "set", &name, "netns"])
                .arg(path)
                .status()?
                .success(),
            "the guest has no {name}; delete the cache's `guests/6.12`, to fetch virtio_net"
        );
        node.sh(&format!(
            "ip link set {name} name {NIC}
             ip link set {NIC} up
             ip address add {}/24 dev {NIC}",
            node.address
        ));
    }
    Ok(nodes)
}

/// Runs the pinned `overlay_pod` as the pod sends, where a veth would first queue the packet. The
/// node's agent must have stopped.
pub fn use_netkit(node: &Node, pod: &Pod) -> Result<()> {
    const DEVICE: &str = "kit";
    pod.sh("ip link delete eth0");
    node.sh(&format!(
        "ip link add {DEVICE} up mtu 1450 type netkit
         ip link set nk0 netns {}",
        pod.net_path().display()
    ));
    pod.sh(&format!(
        "ip link set nk0 up mtu 1450
         ip address add {}/32 dev nk0
         ip route add default dev nk0",
        pod.address
    ));
    let ifindex = Device::of(node, DEVICE).index;
    let address = Ipv4::from_ip(pod.address).context("the pod has no IPv4 address")?;
    node.run(|| {
        let map = Map::from_map_data(MapData::from_pin(pins::tables().join("pods_v4"))?)?;
        let mut pods = HashMap::<_, Ipv4, tables::Pod>::try_from(map)?;
        let row = pods.get(&address, 0)?;
        pods.insert(address, tables::Pod { ifindex, ..row }, 0)?;
        let program = SchedClassifier::from_pin(pins::tables().join("overlay_pod"))?;
        assembler::attach(program.fd()?.as_fd(), ifindex, BPF_NETKIT_PEER)
    })
}
