//! `overlayctl trace` and `overlayctl capture`.

use std::fs::{self, File};
use std::net::UdpSocket;
use std::time::Duration;

use aya::maps::{Array, Map, MapData};
use nix::sys::signal::Signal;
use nix::time::{ClockId, clock_gettime};
use overlay_common::abi::TABLES_VERSION;
use overlay_common::tap::{CAPTURE, TRACE, Tap};
use overlay_tests::checks::taps::{finish, frames_in, interrupt, listen};
use overlay_tests::{
    Connection, EchoServer, Host, Node, NodeSpec, Offloads, Protocol, ping, transfer, wait_until,
};
use serde_json::{Value, json};

use crate::site::{FLAGS, TIMEOUT, assert_mentions, routed_pair, shell, start};
use crate::views::spoof;

const SINK: u16 = 7009;

/// The packets shown and lost, from the last line.
fn totals(log: &str) -> [u64; 2] {
    let words = log.lines().last().unwrap().split(' ');
    let numbers = Vec::from_iter(words.filter_map(|word| word.parse().ok()));
    numbers
        .try_into()
        .unwrap_or_else(|_| panic!("no totals in {log}"))
}

fn events(log: &str) -> Vec<Value> {
    log.lines().filter_map(|line| line.parse().ok()).collect()
}

#[test]
fn trace_shows_drops_and_hand_offs_with_names_and_obeys_its_filters() {
    let network = routed_pair();
    let visitor = network.fabric.add_visitor();
    let [alder, cedar] = &network.members;
    let node = &alder.node;
    let other = node.add_pod("other");
    let outside = [7000, 7001].map(|port| EchoServer::start(&visitor, port));
    let stir = || {
        spoof(&alder.pod, &cedar.pod);
        ping(&alder.pod, cedar.pod.address).unwrap();
        for (pod, server) in [(&alder.pod, &outside[0]), (&other, &outside[1])] {
            Connection::open(Protocol::Udp, pod, server.address)
                .unwrap()
                .echo(100)
                .unwrap();
        }
    };

    let trace = listen(node, "trace");
    stir();
    let text = interrupt(trace);
    assert_mentions(
        &text,
        &[
            "spoofed_source",
            "icmp 10.71.1.200 -> 10.71.3.2 (pod on cedar)",
            "sent by default/alder-pod",
        ],
    );
    assert_mentions(
        &text,
        &[
            "not_to_pod",
            "(default/alder-pod) -> 192.0.2.99:7000",
            " 0 lost",
        ],
    );
    assert!(
        !text.contains("cap "),
        "the fast path's packets are not traced"
    );

    let cases = [
        (
            "--drops",
            "reason",
            json!(["spoofed_source", "spoofed_source", "spoofed_source"]),
        ),
        (
            "--pod other --reason not_to_pod",
            "destination_port",
            json!([7001]),
        ),
        ("--port 7000", "source_name", json!(["default/alder-pod"])),
        ("--address 10.71.1.200 --count 1", "action", json!(["drop"])),
        // Its own address is nowhere in them.
        (
            "--pod 10.71.1.2 --drops",
            "sent_by",
            json!(vec!["default/alder-pod"; 3]),
        ),
        ("--pod other --drops", "sent_by", json!([])),
    ];
    let traces = (cases.each_ref())
        .map(|(filter, ..)| listen(node, &format!("trace --output json {filter}")));
    stir();
    for ((filter, field, values), trace) in cases.into_iter().zip(traces) {
        let events = events(&interrupt(trace));
        assert_eq!(
            Value::from_iter(events.iter().map(|event| event[field].clone())),
            values,
            "{filter}"
        );
    }
    let refusal = shell(node, "! overlayctl trace --reason typo 2>&1").unwrap();
    assert_mentions(&refusal, &["\"typo\"", "spoofed_source"]);
}

#[test]
fn trace_names_the_sender_of_a_refused_tunnel_packet() {
    let mut network = routed_pair();
    let [alder, cedar] = &mut network.members;
    cedar.node.write_nodes_file([cedar.node.spec.to_json()]);
    for datapath in ["--datapath=tc", "--datapath=xdp"] {
        cedar
            .agent
            .restart_with(&[&FLAGS[..], &[datapath]].concat());
        let trace = listen(
            &cedar.node,
            "trace -ojson --pod cedar-pod --drops --count 1",
        );
        alder.pod.sh("! ping -c 1 -W 0.05 10.71.3.2");
        let event = &events(&finish(trace))[0];
        let found = ["reason", "sender", "source", "destination_name"].map(|field| &event[field]);
        assert_eq!(
            found,
            [
                "unknown_node",
                "192.0.2.11",
                "10.71.1.2",
                "default/cedar-pod"
            ]
        );
    }
}

#[test]
fn tshark_reads_a_capture_of_both_directions() {
    let mut network = routed_pair();
    let [alder, cedar] = &mut network.members;
    alder.node.set_offloads(Offloads::Off);
    cedar
        .agent
        .restart_with(&[&FLAGS[..], &["--datapath=xdp"]].concat());
    let neighbour = alder.node.add_pod("neighbour");
    let server = EchoServer::start(&cedar.pod, 7000);
    let captures = [&alder.node, &cedar.node]
        .map(|node| (node, listen(node, "capture --write /run/all.pcap")));
    ping(&alder.pod, cedar.pod.address).unwrap();
    ping(&alder.pod, neighbour.address).unwrap();
    transfer(&alder.pod, server.address, 100_000).unwrap();

    for (node, capture) in captures {
        let [shown, lost] = totals(&interrupt(capture));
        assert_eq!(node.sh("stat -c %a /run/all.pcap"), "600\n");
        let decoded = node.sh(
            "tshark -n -r /run/all.pcap -o ip.check_checksum:TRUE -T fields -E separator=, \
             -e ip.checksum.status -e ip.src -e ip.dst -e icmp.type -e tcp.len -e _ws.malformed",
        );
        let rows: Vec<Vec<&str>> = decoded
            .lines()
            .map(|line| line.split(',').collect())
            .collect();
        assert_eq!((rows.len() as u64, lost), (shown, 0));
        assert!(
            rows.iter().all(|row| row[0] == "1" && row[5].is_empty()),
            "{decoded}"
        );
        assert_mentions(
            &decoded,
            &["10.71.1.2,10.71.3.2,8,", "10.71.3.2,10.71.1.2,0,"],
        );
        assert_eq!(
            decoded.contains("10.71.1.2,10.71.1.3,8,"),
            node.name() == "alder"
        );
        let payload: u64 = rows
            .iter()
            .filter_map(|row| row[4].parse::<u64>().ok())
            .sum();
        assert!(payload >= 200_000, "{decoded}");
    }

    let piped = format!(
        "overlayctl capture --pod 10.71.3.2 --count 1 --snap-length 64 --seconds 30 2>/run/said \
         | tshark -n -r - -T fields -e ip.dst -e frame.len -e frame.cap_len &
         until grep -q Listening /run/said; do sleep 0.1; done
         nsenter --net={} sh -c 'ping -c 1 10.71.1.3; ping -c 1 10.71.3.2' >/dev/null; wait",
        alder.pod.sandbox.netns_path
    );
    assert_eq!(shell(&alder.node, &piped).unwrap(), "10.71.3.2\t98\t64\n");
    let said = alder.node.read("/run/said").unwrap();
    assert_mentions(&said, &["No pod on this node has 10.71.3.2"]);

    // What one captured pod sends to another is there once.
    let server = EchoServer::start(&neighbour, 7000);
    let flags = "--pod alder-pod --pod neighbour --pod 10.71.1.3 --port 7000";
    let capture = listen(&alder.node, &format!("capture {flags} > /run/two.pcap"));
    for from in [&*alder.pod, &cedar.pod] {
        let flow = Connection::open(Protocol::Udp, from, server.address).unwrap();
        flow.echo(100).unwrap();
    }
    assert_eq!(totals(&interrupt(capture)), [4, 0]);

    let read_only = "mkdir /run/ro; mount -t tmpfs -o ro none /run/ro
                     ! overlayctl capture --pod neighbour --write /run/ro/x.pcap 2>&1";
    assert_mentions(
        &shell(&alder.node, read_only).unwrap(),
        &[
            "/run/ro/x.pcap",
            "`kubectl overlay capture NAMESPACE/POD > FILE`",
        ],
    );
}

/// How much longer the programs will copy packets to a reader.
fn time_left_on_taps(node: &Node) -> Duration {
    let taps = node.json("bpftool --json map dump pinned /sys/fs/bpf/overlay/tables-v*/taps");
    let ends = (taps.as_array().unwrap().iter())
        .map(|tap| tap["formatted"]["value"]["until"].as_u64().unwrap());
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap();
    Duration::from_nanos(ends.max().unwrap()).saturating_sub(now.into())
}

#[test]
fn nothing_is_copied_without_a_reader_even_if_the_last_was_killed() {
    let network = start([NodeSpec::alder()]);
    let node = &network.members[0].node;
    for arguments in ["trace", "capture --write /run/idle.pcap"] {
        assert_eq!(time_left_on_taps(node), Duration::ZERO);
        let tap = listen(node, arguments);
        wait_until("the tap to be on", TIMEOUT, || {
            !time_left_on_taps(node).is_zero()
        });
        interrupt(tap);
    }
    assert_eq!(time_left_on_taps(node), Duration::ZERO);

    // No packet has to come for either end of a pipe to be missed.
    for command in ["trace --port 1", "capture --port 1"] {
        for (name, redirection) in [("in", "--until-stdin-closes >/dev/null <"), ("out", ">")] {
            let other_end = fifo(node, name);
            let tap = listen(node, &format!("{command} {redirection} /run/{name}"));
            drop(other_end);
            assert_eq!(totals(&finish(tap)), [0, 0]);
            assert_eq!(time_left_on_taps(node), Duration::ZERO);
        }
    }
    assert!(!has_ring(node));
    listen(node, "trace").kill();
    assert!(time_left_on_taps(node) <= Duration::from_secs(3));
    interrupt(listen(node, "trace"));
    assert!(!has_ring(node));
}

/// Makes a named pipe under /run, and holds both its ends.
fn fifo(node: &Node, name: &str) -> File {
    let path = format!("/run/{name}");
    node.sh(&format!("rm -f {path}; mkfifo {path}"));
    let open = || File::options().read(true).write(true).open(path);
    node.run(open).unwrap()
}

fn has_ring(node: &Node) -> bool {
    let pins = node.sh("ls /sys/fs/bpf/overlay/tables-v*");
    pins.lines().any(|name| name.ends_with("_ring"))
}

#[test]
fn readers_that_are_stopped_killed_or_blocked_cost_the_others_nothing() {
    const BURST: u64 = 500;
    /// Together they are more than the ring holds.
    const BURSTS: u64 = 14;
    let mut network = routed_pair();
    let [alder, cedar] = &mut network.members;
    let node = &alder.node;
    ping(&cedar.pod, alder.pod.address).unwrap();
    let capture = |flags: &str| listen(node, &format!("capture --port {SINK} {flags}"));
    let (stdin, _unread) = (fifo(node, "in"), fifo(node, "out"));
    let short = capture("--snap-length 64 > /run/64");
    let long = capture("--pod alder-pod > /run/1242");
    let blocked = capture("--until-stdin-closes < /run/in > /run/out");
    let [mut stopped, mut killed] = ["> /run/stopped", "> /dev/null"].map(capture);
    stopped.signal(Signal::SIGSTOP);
    stopped.wait_for_state('T');
    killed.kill();

    let size = |path: &str| node.run(|| fs::metadata(path)).unwrap().len();
    for burst in 1..=BURSTS {
        flood(&cedar.pod, &alder.pod, BURST);
        for kept in [64, 1242] {
            wait_until("the burst to be written", TIMEOUT, || {
                size(&format!("/run/{kept}")) == 24 + burst * BURST * (16 + kept)
            });
        }
    }
    drop(stdin);
    let [shown, lost] = totals(&finish(blocked));
    assert!(
        shown > 0 && shown + lost >= BURST * BURSTS,
        "{shown} {lost}"
    );
    for reader in [short, long] {
        assert_eq!(totals(&interrupt(reader)), [BURST * BURSTS, 0]);
    }

    // The one that was left behind goes on from the present, also in maps that are made anew.
    stopped.signal(Signal::SIGCONT);
    let wait_for_more = || {
        let before = size("/run/stopped");
        wait_until("a packet to be written", TIMEOUT, || {
            flood(&cedar.pod, &alder.pod, 1);
            size("/run/stopped") > before
        });
    };
    wait_for_more();
    for datapath in ["--datapath=kernel", "--datapath=tc"] {
        alder
            .agent
            .restart_with(&[&FLAGS[..], &[datapath]].concat());
    }
    wait_for_more();
    let [_, lost] = totals(&interrupt(stopped));
    assert!(lost > 0);
    let frames = frames_in(node, "/run/stopped");
    assert!(frames.iter().all(|frame| frame[42..] == [0; 1200]));
    assert!(!has_ring(node));
}

/// A stopped reader does not renew its tap, which on a busy machine would end before a flood does.
fn keep_tap_on(node: &Node, index: u32) {
    let path = format!("/sys/fs/bpf/overlay/tables-v{TABLES_VERSION}/taps");
    let map = Map::Array(node.run(|| MapData::from_pin(path)).unwrap());
    let mut taps = Array::<_, Tap>::try_from(map).unwrap();
    let mut tap = taps.get(&index, 0).unwrap();
    assert_ne!(tap.until, 0, "the reader says that it listens");
    tap.until += TIMEOUT.as_nanos() as u64;
    taps.set(index, tap, 0).unwrap();
}

/// Sends frames of 1,242 bytes to a socket that does not answer.
fn flood(from: &Host, to: &Host, packets: u64) {
    let sink = to.run(|| UdpSocket::bind(to.at(SINK))).unwrap();
    let socket = from.run(|| UdpSocket::bind(from.at(0))).unwrap();
    for _ in 0..packets {
        socket
            .send_to(&[0; 1200], sink.local_addr().unwrap())
            .unwrap();
    }
}

#[test]
fn a_reader_that_falls_behind_reports_what_it_lost() {
    let network = routed_pair();
    let visitor = network.fabric.add_visitor();
    let [alder, cedar] = &network.members;
    for (arguments, index, target, packets) in [
        (
            "capture --write /run/flood.pcap",
            CAPTURE,
            &*cedar.pod,
            8_000,
        ),
        ("trace --reason not_to_pod", TRACE, &visitor, 40_000),
    ] {
        ping(&alder.pod, target.address).unwrap();
        let mut tap = listen(&alder.node, arguments);
        tap.signal(Signal::SIGSTOP);
        tap.wait_for_state('T');
        keep_tap_on(&alder.node, index);
        flood(&alder.pod, target, packets);
        tap.signal(Signal::SIGCONT);
        let [shown, lost] = totals(&interrupt(tap));
        assert!(shown > 0 && lost > 0, "{shown} shown, {lost} lost");
        // The peer's probes are handed to the kernel too, and a few may be among the lost.
        assert!(
            (packets..packets + 50).contains(&(shown + lost)),
            "{shown} shown, {lost} lost"
        );
    }
}
