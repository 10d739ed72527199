//! The traffic that runs through the chaos. Packets may be lost or late, and never wrong.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::{Connection, Dice, EchoServer, Host, Protocol};

/// With the sizes below, this bounds each flow to under 2 MB a second.
const PAUSE: Duration = Duration::from_millis(20);
const LARGEST_CHUNK: usize = 32_768;
const LARGEST_DATAGRAM: usize = 4000;
/// TCP backs off while a node is cut off, and may stay silent for as long again.
pub const STALL_LIMIT: Duration = Duration::from_secs(120);

/// As `cargo xtask soak` gives them, else short and always the same.
pub fn seed_and_seconds() -> (u64, u64) {
    let setting = |name, default| {
        let parse = |text: String| (text.parse()).unwrap_or_else(|_| panic!("{name} is no number"));
        std::env::var(name).map_or(default, parse)
    };
    let (seed, seconds) = (
        setting("OVERLAY_SOAK_SEED", 1),
        setting("OVERLAY_SOAK_SECONDS", 20),
    );
    println!("to repeat: cargo xtask soak --seed {seed} --seconds {seconds}");
    (seed, seconds)
}

/// One flow to an echo server, on a thread of its own.
pub struct Flow {
    pub name: String,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<Result<()>>>,
}

#[derive(Default)]
struct Shared {
    verified_bytes: AtomicU64,
    is_stopped: AtomicBool,
}

impl Flow {
    /// A TCP flow is one connection, which must last to the end.
    pub fn start(protocol: Protocol, from: &Host, to: &Host, seed: u64) -> Self {
        let server = EchoServer::start(to, 0);
        Self::run(protocol, from, server.address, Some(server), seed)
    }

    /// The same to a server that is there already, such as behind a Service.
    pub fn to_address(protocol: Protocol, from: &Host, to: SocketAddr, seed: u64) -> Self {
        Self::run(protocol, from, to, None, seed)
    }

    fn run(
        protocol: Protocol,
        from: &Host,
        to: SocketAddr,
        server: Option<EchoServer>,
        seed: u64,
    ) -> Self {
        let name = format!("{} from {} to {to}", protocol.name(), from.name());
        let connection = open(protocol, from, to).expect(&name);
        let shared = Arc::new(Shared::default());
        let progress = Arc::clone(&shared);
        let thread = thread::spawn(move || {
            let (_server, mut dice) = (server, Dice(seed));
            while !progress.is_stopped.load(Relaxed) {
                let verified = match protocol {
                    Protocol::Tcp => echo_chunk(&connection, &mut dice)?,
                    Protocol::Udp => echo_datagram(&connection, &mut dice)?,
                };
                progress.verified_bytes.fetch_add(verified as u64, Relaxed);
                thread::sleep(PAUSE);
            }
            Ok(())
        });
        Self {
            name,
            shared,
            thread: Some(thread),
        }
    }

    /// Panics if the flow has met a wrong byte or a reset.
    pub fn verified_bytes(&mut self) -> u64 {
        if let Some(ended) = self.thread.take_if(|thread| thread.is_finished()) {
            panic!("{} ended: {:?}", self.name, ended.join());
        }
        self.shared.verified_bytes.load(Relaxed)
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, Relaxed);
    }
}

fn open(protocol: Protocol, from: &Host, to: SocketAddr) -> io::Result<Connection> {
    let connection = Connection::open_with(protocol, from, 0, to, STALL_LIMIT)?;
    connection
        .socket
        .set_nonblocking(protocol == Protocol::Udp)?;
    Ok(connection)
}

fn echo_chunk(connection: &Connection, dice: &mut Dice) -> Result<usize> {
    let length = 1 + dice.below(LARGEST_CHUNK);
    let (sent, mut received) = (dice.bytes(length), vec![0; length]);
    (&connection.socket)
        .write_all(&sent)
        .context("cannot send")?;
    (&connection.socket)
        .read_exact(&mut received)
        .context("cannot receive")?;
    ensure!(received == sent, "a corrupt byte");
    Ok(length)
}

/// A datagram starts with the seed that gives its length and the rest of it.
fn datagram(seed: u64) -> Vec<u8> {
    let mut dice = Dice(seed);
    let length = dice.below(LARGEST_DATAGRAM - 8);
    [seed.to_le_bytes().to_vec(), dice.bytes(length)].concat()
}

/// Sends one, and checks whichever have come back. An ICMP error is a loss like any other.
fn echo_datagram(connection: &Connection, dice: &mut Dice) -> Result<usize> {
    let _ = connection.socket.send(&datagram(dice.roll()));
    let (mut buffer, mut verified) = ([0; LARGEST_DATAGRAM + 1], 0);
    loop {
        match (&connection.socket).read(&mut buffer) {
            Ok(length) => {
                let seed = u64::from_le_bytes(*buffer.first_chunk().expect("eight bytes"));
                ensure!(buffer[..length] == datagram(seed), "a corrupt byte");
                verified += length;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(verified),
            Err(_) => {}
        }
    }
}
