//! Two real hosts. It measures whatever network they have, and changes nothing on either.

mod client;
mod server;

use std::fs;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result};

pub use client::measure;
pub use server::serve;

/// The way to one server.
#[derive(Clone)]
pub struct Remote {
    name: String,
    address: SocketAddr,
    /// The network namespace to send from, such as a pod's.
    namespace: Option<PathBuf>,
}

impl FromStr for Remote {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, rest) = text.split_once('=').context("it has no NAME=")?;
        let (address, namespace) = match rest.split_once('@') {
            Some((address, path)) => (address, Some(path.into())),
            None => (rest, None),
        };
        Ok(Self {
            name: name.to_owned(),
            address: address.parse()?,
            namespace,
        })
    }
}

// The first byte of a connection's first message says what the server is to do.
/// Send each message back.
const ECHO: u8 = b'e';
/// Send the message back and close.
const ECHO_ONCE: u8 = b'1';
/// Read to the end, then close.
const SINK: u8 = b's';
/// Answer with two numbers: the datagrams received, and [`busy_ticks`].
const COUNTERS: u8 = b'c';

/// The unit of `/proc/stat` on every architecture that eBPF runs on.
const TICKS_PER_SECOND: f64 = 100.0;

/// The time that all of this machine's cores have worked, since a NIC's softirqs run on any.
fn busy_ticks() -> io::Result<u64> {
    // user, nice, system, irq and softirq.
    const BUSY_COLUMNS: [usize; 5] = [1, 2, 3, 6, 7];
    let statistics = fs::read_to_string("/proc/stat")?;
    let columns: Vec<_> = statistics.split_whitespace().take(8).collect();
    let ticks = BUSY_COLUMNS.map(|column| columns.get(column)?.parse::<u64>().ok());
    let total: Option<u64> = ticks.into_iter().sum();
    total.ok_or_else(|| io::Error::other("cannot read /proc/stat"))
}
