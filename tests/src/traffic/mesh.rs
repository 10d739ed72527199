//! The standard check that a pod network works.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};

use crate::{EchoServer, Host, Namespace, Protocol, seen_as, transfer};

const TRANSFER_BYTES: usize = 10_000_000;

/// Sends one echo request, and waits two seconds at most.
pub fn ping(from: &Namespace, to: IpAddr) -> Result<()> {
    from.try_sh(&format!("ping -n -c 1 -W 2 {to}")).map(drop)
}

/// Ping, a UDP echo and a verified 10 MB TCP transfer pass, with the source address intact.
#[track_caller]
pub fn assert_reaches(from: &Host, to: &Host) {
    if let Err(error) = reach(from, to) {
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

fn reach(from: &Host, to: &Host) -> Result<()> {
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
    transfer(from, server.address, TRANSFER_BYTES).context("the TCP transfer")
}
