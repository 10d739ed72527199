//! The standard check that a pod network works.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};

use crate::{EchoServer, Host, Namespace, Protocol, seen_as, transfer};

const TRANSFER_BYTES: usize = 10_000_000;
/// A veth under XDP queues 256 frames, and drops anyone's when a transfer outruns its reader.
const GENTLE_BYTES: usize = 100_000;

/// Sends one echo request, and waits two seconds at most.
pub fn ping(from: &Namespace, to: IpAddr) -> Result<()> {
    from.try_sh(&format!("ping -n -c 1 -W 2 {to}")).map(drop)
}

/// Ping, a UDP echo and a verified 10 MB TCP transfer pass, with the source address intact.
#[track_caller]
pub fn assert_reaches(from: &Host, to: &Host) {
    assert_carries(from, to, TRANSFER_BYTES);
}

/// [`assert_reaches`] both ways, with too little traffic to cost a lossless stream a packet.
#[track_caller]
pub fn assert_talk(one: &Host, other: &Host) {
    assert_carries(one, other, GENTLE_BYTES);
    assert_carries(other, one, GENTLE_BYTES);
}

#[track_caller]
fn assert_carries(from: &Host, to: &Host, bytes: usize) {
    if let Err(error) = reach(from, to, bytes) {
        panic!("{} does not reach {}: {error:#}", from.name(), to.name());
    }
}

/// [`assert_reaches`] between all hosts, both ways.
#[track_caller]
pub fn assert_mesh(hosts: &[&Host]) {
    assert!(hosts.len() >= 2, "a mesh needs two hosts");
    for (index, first) in hosts.iter().enumerate() {
        for second in &hosts[index + 1..] {
            assert_reaches(first, second);
            assert_reaches(second, first);
        }
    }
}

fn reach(from: &Host, to: &Host, bytes: usize) -> Result<()> {
    ping(from, to.address)?;
    let server = EchoServer::start(to, 0);
    for protocol in Protocol::BOTH {
        let name = protocol.name();
        let seen = seen_as(protocol, from, server.address).context(name)?;
        ensure!(
            seen == from.address,
            "{name} from {} arrives from {seen}",
            from.address
        );
    }
    transfer(from, server.address, bytes).context("the TCP transfer")
}
