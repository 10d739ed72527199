//! `trace` and `capture`, by a pod's name.

use std::time::Duration;

use nix::sys::signal::Signal;
use overlay_tests::checks::assert_mentions;
use overlay_tests::{Connection, Daemon, Protocol, ping, wait_for, wait_until};

use super::Shop;
use crate::cluster::{ECHO_PORT, TIMEOUT};

fn running_taps(Shop { cluster, .. }: &Shop) -> usize {
    let count =
        |node: &crate::cluster::RealNode| node.processes("overlayctl\0--output=json\0trace").len();
    cluster.nodes.iter().map(count).sum()
}

pub fn interrupt(process: &mut Daemon) -> Option<i32> {
    process.signal(Signal::SIGINT);
    wait_for("its end", TIMEOUT, || {
        process.exit_status().ok_or("it runs")
    })
    .code()
}

pub fn o2_traces_run_side_by_side_and_end_with_their_clients(shop: &Shop) {
    let Shop { desk, web, db, .. } = shop;
    let mut traces = [
        "trace default/web --drops",
        "trace db --port 81 --count 1",
        "trace web --drops --output json",
    ]
    .map(|it| desk.spawn(it));
    for trace in &mut traces {
        trace.wait_for_log("Listening on 2 nodes", TIMEOUT);
    }
    assert_eq!(running_taps(shop), 6);
    assert!(
        Connection::open_with(Protocol::Tcp, web, 0, db.at(81), Duration::from_millis(200))
            .is_err()
    );
    for trace in &mut traces {
        trace.wait_for_log("policy_denied", TIMEOUT);
        assert_mentions(&trace.log(), &["birch", "default/web", "default/db"]);
    }
    let [interrupted, counted, killed] = &mut traces;
    assert_eq!(interrupt(interrupted), Some(0));
    eprintln!("{}", interrupted.log());
    counted.wait_for_log("1 packet shown", TIMEOUT);
    killed.kill();
    wait_until("the traces on the nodes to end", TIMEOUT, || {
        running_taps(shop) == 0
    });
    assert_mentions(
        &desk.text(2, "trace default/ghost"),
        &["no pod default/ghost"],
    );
    assert_mentions(
        &desk.text(2, "trace web --reason lost"),
        &["\"lost\" is unknown"],
    );
}

pub fn o3_a_capture_has_every_packet_of_the_pod(
    Shop {
        cluster,
        desk,
        web,
        db,
        service,
    }: &Shop,
) {
    let mut capture = desk.spawn("capture default/web > /run/web.pcap");
    capture.wait_for_log("Listening on alder", TIMEOUT);
    for to in [db.at(ECHO_PORT), *service] {
        Connection::open(Protocol::Tcp, web, to)
            .unwrap()
            .echo(100)
            .unwrap();
    }
    ping(web, cluster.visitor.address).unwrap();
    assert_eq!(interrupt(&mut capture), Some(0));
    assert_mentions(&capture.log(), &["0 lost"]);
    let (outside, cluster_ip) = (cluster.visitor.address, service.ip());
    let sources = |filter: &str| {
        desk.machine
            .sh(&format!(
                "tshark -nr /run/web.pcap -Y '{filter}' 2> /dev/null"
            ))
            .lines()
            .count()
    };
    for (far, kind) in [
        (db.address, "tcp.flags.syn == 1"),
        (cluster_ip, "tcp.flags.syn == 1"),
        (outside, "icmp"),
    ] {
        assert_eq!(
            ["src", "dst"].map(|side| sources(&format!("ip.{side} == {far} and {kind}"))),
            [1, 1],
            "{far}"
        );
    }
}
