//! Quick questions about a running network: does it carry packets, by which path, and what does
//! the agent complain of.

use std::fmt::Debug;
use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use crate::{
    Agent, Connection, Daemon, Datapath, EchoServer, Fabric, Host, Member, NIC, NODES_FILE, Node,
    NodeSpec, Protocol, wait_for, wait_until,
};
use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub const PATIENCE: Duration = Duration::from_secs(30);
/// Says nothing of speed, which is the benchmark's matter. It is only too short for an agent that
/// leaves the work to its audit, which comes every 30 s.
pub const BEFORE_AUDIT: Duration = Duration::from_secs(20);
const ATTEMPT: Duration = Duration::from_millis(250);

pub fn pair() -> [NodeSpec; 2] {
    [NodeSpec::alder(), NodeSpec::birch()]
}

/// Gives a node that the test has wired up its agent and a pod.
pub fn join(node: Node, cluster: &[NodeSpec], flags: &[&str]) -> Member {
    node.write_nodes_file(cluster.iter().map(NodeSpec::to_json));
    let agent = Agent::start(&node, &[&["--nodes-file", NODES_FILE], flags].concat());
    let pod = node.add_pod(&format!("on-{}", node.name()));
    Member { pod, agent, node }
}

/// One datagram each way, on a new flow. It gives up soon, so that it can be polled.
pub fn exchange(from: &Host, to: &Host, length: usize) -> Result<()> {
    let server = EchoServer::start(to, 0);
    let connection = Connection::open_with(Protocol::Udp, from, 0, server.address, ATTEMPT)?;
    (connection.echo(length)).with_context(|| format!("{length} bytes, {connection}"))
}

#[track_caller]
pub fn wait_for_exchange(from: &Host, to: &Host, length: usize) {
    wait_for("an echo", PATIENCE, || exchange(from, to, length));
}

/// The packets that a node's programs have wrapped and unwrapped.
pub fn tunnelled(node: &Node) -> [u64; 2] {
    let status = node.status();
    let unwrapped = status.packets("decap") + status.packets("decap_xdp");
    [status.packets("encap"), unwrapped]
}

/// Waits until `member`'s programs carry both directions of an exchange with `other`.
#[track_caller]
pub fn wait_for_fast_path(member: &Member, other: &Host) {
    let what = format!("the fast path of {}", member.node.name());
    wait_for(&what, PATIENCE, || {
        let before = tunnelled(&member.node);
        exchange(&member.pod, other, 64)?;
        let after = tunnelled(&member.node);
        ensure!(
            after[0] > before[0] && after[1] > before[1],
            "the kernel carried it: {}",
            member.node.overlayctl(&["status"])
        );
        Ok(())
    });
}

/// Polls `attempt`, prints how long that took, and fails after [`BEFORE_AUDIT`].
#[track_caller]
pub fn timed(what: &str, attempt: impl FnMut() -> Result<()>) -> Duration {
    let start = Instant::now();
    wait_for(what, BEFORE_AUDIT, attempt);
    let taken = start.elapsed();
    println!("{what}: {} ms", taken.as_millis());
    taken
}

pub fn repairs(agent: &Agent) -> Vec<String> {
    let log = agent.log();
    let lines = log.lines().filter(|line| line.contains("Repaired"));
    lines.map(str::to_owned).collect()
}

/// The message and fix of a problem that `overlayctl status` lists.
pub fn problem(node: &Node, code: &str) -> Option<(String, String)> {
    let status = status_json(node);
    let problems = status["problems"].as_array().expect("a list of problems");
    let found = problems.iter().find(|problem| problem["code"] == code)?;
    let text = |field: &str| found[field].as_str().expect("text").to_owned();
    Some((text("message"), text("fix")))
}

#[track_caller]
pub fn wait_for_problem(node: &Node, code: &str) -> (String, String) {
    wait_for(code, PATIENCE, || {
        problem(node, code).ok_or_else(|| node.overlayctl(&["status"]))
    })
}

/// For an agent that was started by hand, whose HTTP port may be another.
#[track_caller]
pub fn wait_for_ready_status(node: &Node, agent: &mut Daemon) {
    agent.wait_for("a ready status", super::PATIENCE, |_| {
        let status: Value = node.try_overlayctl(&["status", "--output=json"])?.parse()?;
        ensure!(status["ready"] == true, "{status}");
        Ok(())
    });
}

#[track_caller]
pub fn assert_datapath(node: &Node, datapath: Datapath) {
    let status = node.status();
    assert_eq!((status.ready, status.datapath), (true, Some(datapath)));
}

/// A counter of `/proc/net/snmp` or `/proc/net/netstat`, named as `nstat` does.
pub fn kernel_counter(host: &Host, name: &str) -> u64 {
    let listing = host.json(&format!("nstat -asjz {name}"));
    listing["kernel"][name].as_u64().expect("a known counter")
}

#[track_caller]
pub fn assert_refused(node: &Node, reason: &str, what: &str, send: impl FnOnce()) {
    let drops = || {
        let listing = node.json(&format!("nft -j list counter inet overlay {reason}"));
        let by_kernel = listing["nftables"][1]["counter"]["packets"].as_u64();
        by_kernel.unwrap() + node.status().packets(reason)
    };
    let before = drops();
    send();
    wait_until(&format!("{reason} for {what}"), PATIENCE, || {
        drops() > before
    });
}

/// Waits until both the kernel path and, if `datapath` has one, the fast path carry packets.
#[track_caller]
pub fn assert_carries(member: &Member, other: &Member, datapath: Datapath) {
    // Fragments take the kernel path on every datapath.
    wait_for_exchange(&member.pod, &other.pod, 3000);
    if datapath != Datapath::Kernel {
        wait_for_fast_path(member, &other.pod);
    }
}

/// Runs the variants of a test that mostly waits. Each thread is named after its variant.
pub fn side_by_side<T: Debug + Send>(
    variants: impl IntoIterator<Item = T>,
    test: impl Fn(T) + Sync,
) {
    thread::scope(|scope| {
        for variant in variants {
            let named = thread::Builder::new().name(format!("{variant:?}"));
            named.spawn_scoped(scope, || test(variant)).unwrap();
        }
    });
}

pub fn status_json(node: &Node) -> Value {
    node.overlayctl_json("status")
}

/// What one `ping` prints, whether or not it is answered.
pub fn ping_output(from: &Host, options: &str, to: &Host) -> String {
    from.sh(&format!(
        "ping -n -c 1 -W 5 {options} {} 2>&1 || true",
        to.address
    ))
}

pub fn list_nodes(members: &[Member], cluster: &[NodeSpec]) {
    for member in members {
        member
            .node
            .write_nodes_file(cluster.iter().map(NodeSpec::to_json));
    }
}

/// Gives a node another address on the first switch, as a new DHCP lease would.
pub fn renumber(node: &Node, address: IpAddr) {
    node.sh(&format!(
        "ip -4 address flush dev {NIC}
         ip address add {address}/24 dev {NIC}
         ip route replace default via 192.0.2.1"
    ));
}

/// Sets the MTU of a node's NIC, and of the switch port that faces it.
pub fn set_mtu(fabric: &Fabric, node: &Node, mtu: u32) {
    fabric.sh(&format!("ip link set {} mtu {mtu}", node.name()));
    node.sh(&format!("ip link set {NIC} mtu {mtu}"));
}

#[track_caller]
pub fn wait_for_pod_mtu(member: &Member, mtu: u64) {
    timed(&format!("a pod MTU of {mtu}"), || {
        let held = &member.pod.json("ip -j link show dev eth0")[0]["mtu"];
        ensure!(*held == mtu, "it is {held}");
        // The status comes last, when the tunnel and the maps have it too.
        let shown = &status_json(&member.node)["mtu"];
        ensure!(*shown == mtu, "the status has {shown}");
        Ok(())
    });
}
