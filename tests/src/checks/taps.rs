//! Runs `overlayctl trace` and `capture`, and compares a capture with what the pod itself saw.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;

use nix::sys::signal::Signal;
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::RcvBufForce;
use socket2::{Domain, Socket, Type};

use super::PATIENCE;
use crate::{Daemon, Host, Node, product_binary, wait_for};

const FILE: &str = "/run/compared.pcap";

/// Returns once the tap is on. The arguments pass through a shell, so they may redirect.
pub fn listen(node: &Node, arguments: &str) -> Daemon {
    let mut command = node.command("sh");
    command.args(["-c", &format!("exec \"$0\" {arguments}")]);
    command.arg(product_binary("overlayctl"));
    let mut tap = Daemon::spawn(&format!("overlayctl {arguments}"), command);
    tap.wait_for_log("Listening", PATIENCE);
    tap
}

/// Waits for a good exit, and returns all that it printed.
#[track_caller]
pub fn finish(mut tap: Daemon) -> String {
    let status = wait_for("the exit", PATIENCE, || tap.exit_status().ok_or("it runs"));
    assert!(status.success(), "{status}");
    tap.log()
}

#[track_caller]
pub fn interrupt(mut tap: Daemon) -> String {
    tap.signal(Signal::SIGINT);
    finish(tap)
}

/// What was kept of each frame in a pcap file of this machine's byte order.
pub fn frames_in(node: &Node, path: &str) -> Vec<Vec<u8>> {
    let file = node.run(|| fs::read(path)).unwrap();
    let (mut rest, mut frames) = (&file[24..], Vec::new());
    while let Some(header) = rest.split_off(..16) {
        let kept = u32::from_ne_bytes(header[8..12].try_into().unwrap());
        frames.push(rest.split_off(..kept as usize).unwrap().to_vec());
    }
    frames
}

/// A capture with these flags has each frame that the pod sees during `traffic`, byte for byte, and
/// no frame more often than the pod saw it while the command ran.
#[track_caller]
pub fn assert_captures_all<T>(
    node: &Node,
    pod: &Host,
    flags: &str,
    traffic: impl FnOnce() -> T,
) -> T {
    let all = i32::from((libc::ETH_P_ALL as u16).to_be());
    let open = || Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(all.into()));
    let inside = pod.run(open).unwrap();
    setsockopt(&inside, RcvBufForce, &(64 << 20)).unwrap();
    let drain = || {
        let mut frame = vec![0; 65_000];
        let read = || (&inside).read(&mut frame).ok().map(|n| frame[..n].to_vec());
        // Loopback's have no MACs.
        Vec::from_iter(std::iter::from_fn(read).filter(|frame| frame[..12] != [0; 12]))
    };

    let capture = listen(node, &format!("capture {flags} > {FILE}"));
    let before = drain();
    let outcome = traffic();
    let during = drain();
    let log = interrupt(capture);
    let (captured, after) = (frames_in(node, FILE), drain());

    assert!(!during.is_empty(), "the pod saw no traffic");
    let summary = format!("{} packets shown, 0 lost", captured.len());
    assert!(log.contains(&summary), "not {summary}: {log}");
    let missed = surplus(&during, &captured);
    assert!(missed.is_empty(), "not captured: {missed:02x?}");
    let extra = surplus(&captured, &[before, during, after].concat());
    assert!(extra.is_empty(), "not seen by the pod: {extra:02x?}");
    outcome
}

/// The starts of a few frames that `these` has more often than `those`.
fn surplus(these: &[Vec<u8>], those: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let mut counts = BTreeMap::<_, i64>::new();
    for (frames, weight) in [(these, 1), (those, -1)] {
        for frame in frames {
            *counts.entry(frame).or_default() += weight;
        }
    }
    let more = counts.into_iter().filter(|&(_, count)| count > 0).take(3);
    (more.map(|(frame, _)| frame[..frame.len().min(80)].to_vec())).collect()
}
