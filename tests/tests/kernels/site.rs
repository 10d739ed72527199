//! What the guests' tests share. Sizes and waits suit an emulated processor.

use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

use overlay_tests::Datapath::{Tc, Xdp};
use overlay_tests::{
    Connection, EchoServer, Host, Member, Network, Node, Protocol, Stack, Status, VXLAN_DEVICE,
    transfer,
};
use serde_json::Value;

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const TRANSFER_BYTES: usize = 500_000;

/// Runs `work` alone on alder, which uses TC, and birch, which uses XDP. Both are dual-stack.
pub fn on_shared_network(work: impl FnOnce(&mut Member, &mut Member)) {
    static NETWORK: LazyLock<Mutex<Network<2>>> =
        LazyLock::new(|| Mutex::new(Network::start_with([Stack::DUAL; 2], [Tc, Xdp], &[])));
    let mut network = NETWORK.lock().unwrap_or_else(PoisonError::into_inner);
    let [alder, birch] = &mut network.members;
    work(alder, birch);
}

/// TCP and UDP both pass unharmed, there and back, with the source address intact.
#[track_caller]
pub fn assert_exchange(from: &Host, to: &Host) {
    let server = EchoServer::start(to, 0);
    let datagrams = Connection::open(Protocol::Udp, from, server.address).unwrap();
    assert_eq!(datagrams.seen_as().expect("UDP").ip(), from.address);
    datagrams.echo(1200).expect("a large datagram");
    transfer(from, server.address, TRANSFER_BYTES).expect("TCP");
}

/// What a node's programs and tunnel device carried during some work.
pub struct Carried {
    before: Status,
    after: Status,
    pub kernel_packets: u64,
}

impl Carried {
    pub fn during<const N: usize>(nodes: [&Node; N], work: impl FnOnce()) -> [Self; N] {
        let read = |node: &Node| (node.status(), tunnel_packets(node));
        let earlier = nodes.map(|node| (node, read(node)));
        work();
        earlier.map(|(node, (before, kernel_before))| {
            let (after, kernel_after) = read(node);
            Self {
                before,
                after,
                kernel_packets: kernel_after - kernel_before,
            }
        })
    }

    pub fn packets(&self, counter: &str) -> u64 {
        self.after.packets(counter) - self.before.packets(counter)
    }

    pub fn bytes(&self, counter: &str) -> u64 {
        self.after.counters[counter].bytes - self.before.counters[counter].bytes
    }

    /// The counters that moved, and their packets.
    pub fn summary(&self) -> String {
        let names = self.after.counters.keys();
        let counts = names.map(|name| (name, self.packets(name)));
        let moved: Vec<_> = counts.filter(|&(_, packets)| packets > 0).collect();
        format!("{moved:?}, and {} by {VXLAN_DEVICE}", self.kernel_packets)
    }

    /// A whole transfer left by the fast path and came back through the counter `decap`.
    #[track_caller]
    pub fn assert_fast(&self, decap: &str) {
        let least = self.bytes("encap").min(self.bytes(decap));
        assert!(
            least >= TRANSFER_BYTES as u64 && self.kernel_packets == 0,
            "not all by encap and {decap}: {}",
            self.summary()
        );
    }
}

fn tunnel_packets(node: &Node) -> u64 {
    let table = node.read("/proc/thread-self/net/dev").unwrap();
    let prefix = format!("{VXLAN_DEVICE}:");
    let row = (table.lines()).find_map(|line| line.trim().strip_prefix(&prefix));
    let columns: Vec<_> = row.expect("the tunnel").split_whitespace().collect();
    let [received, sent] = [1, 9].map(|column| columns[column].parse::<u64>().unwrap());
    received + sent
}

/// The message of the problem with this code in `overlayctl status`.
#[track_caller]
pub fn problem(node: &Node, code: &str) -> String {
    let status: Value = node.overlayctl_json("status");
    let problems = status["problems"].as_array().unwrap();
    let found = problems.iter().find(|problem| problem["code"] == code);
    let found = found.unwrap_or_else(|| panic!("no {code} in {problems:?}"));
    found["message"].as_str().unwrap().to_owned()
}
