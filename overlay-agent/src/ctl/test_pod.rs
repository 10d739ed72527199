//! `overlayctl test-pod`: the server and the client in the pods of `kubectl overlay test`.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::{Subcommand, value_parser};
use socket2::{Domain, Socket, Type};

use super::render::{Format, emit};
use crate::desk::trial::{DENIED_PORT, Failures, PORT, SINK_PORT, Speed, Trial};
use crate::model::family::Family;
use crate::model::subnet::listed;

const TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(200);
const CHUNK: usize = 64 << 10;

#[derive(Subcommand)]
pub enum Role {
    Serve,
    Try {
        /// How long a trial may go on failing, as it does while a Service or policy is new
        #[arg(long, value_parser = value_parser!(u64).range(..=600))]
        seconds: u64,
        /// As JSON
        trials: String,
    },
    Speed {
        #[arg(long, value_parser = value_parser!(u64).range(1..=600))]
        seconds: u64,
        server: IpAddr,
    },
}

pub fn run(role: Role) -> Result<()> {
    let json = match role {
        Role::Serve => return serve().context("cannot listen"),
        Role::Try { seconds, trials } => {
            let trials: Vec<Trial> = serde_json::from_str(&trials).context(
                "cannot read the trials; use the kubectl-overlay of the agents' release",
            )?;
            serde_json::to_string(&try_all(&trials, Duration::from_secs(seconds)))?
        }
        Role::Speed { seconds, server } => {
            let speed = measure(server, Duration::from_secs(seconds));
            serde_json::to_string(&speed.with_context(|| format!("cannot measure to {server}"))?)?
        }
    };
    emit(&json, Format::Json).map(drop)
}

/// In both families, where the kernel has both.
fn bind(kind: Type, port: u16) -> io::Result<Socket> {
    let (socket, family) = match Socket::new(Domain::IPV6, kind, None) {
        Ok(socket) => socket.set_only_v6(false).map(|()| (socket, Family::V6))?,
        Err(_) => (Socket::new(Domain::IPV4, kind, None)?, Family::V4),
    };
    socket.bind(&SocketAddr::new(family.unspecified(), port).into())?;
    Ok(socket)
}

fn serve() -> io::Result<()> {
    for port in [PORT, DENIED_PORT, SINK_PORT] {
        let (stream, datagrams) = (bind(Type::STREAM, port)?, bind(Type::DGRAM, port)?);
        stream.listen(1024)?;
        let (listener, datagrams) = (TcpListener::from(stream), UdpSocket::from(datagrams));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                thread::spawn(move || answer(stream, port != SINK_PORT));
            }
        });
        thread::spawn(move || {
            let mut buffer = vec![0; CHUNK];
            loop {
                let received = datagrams.recv_from(&mut buffer);
                let _ =
                    received.and_then(|(length, from)| datagrams.send_to(&buffer[..length], from));
            }
        });
    }
    loop {
        thread::park();
    }
}

fn answer(mut stream: TcpStream, echoes: bool) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(10 * TIMEOUT))?;
    let (mut buffer, mut total) = (vec![0; CHUNK], 0_u64);
    loop {
        match stream.read(&mut buffer)? {
            0 => return stream.write_all(&total.to_be_bytes()),
            length if echoes => stream.write_all(&buffer[..length])?,
            length => total += length as u64,
        }
    }
}

fn try_all(trials: &[Trial], patience: Duration) -> Failures {
    let deadline = Instant::now() + patience;
    let persist = |trial| loop {
        match attempt(trial) {
            Err(_) if Instant::now() < deadline => thread::sleep(PAUSE),
            outcome => return outcome.err().map(|error| describe(&error)),
        }
    };
    thread::scope(|scope| {
        let running = Vec::from_iter(trials.iter().map(|it| scope.spawn(move || persist(it))));
        (running.into_iter())
            .map(|thread| thread.join().expect("no panic"))
            .collect()
    })
}

fn describe(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::TimedOut | ErrorKind::WouldBlock => "no answer".into(),
        ErrorKind::Other => error.to_string(),
        kind => kind.to_string(),
    }
}

fn connect(server: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&server, TIMEOUT)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    Ok(stream)
}

fn attempt(trial: &Trial) -> io::Result<()> {
    let pattern = |length: usize| Vec::from_iter((0..length.min(CHUNK)).map(|at| (at % 251) as u8));
    let require = |holds: bool, why: &str| holds.then_some(()).ok_or_else(|| io::Error::other(why));
    let is_refused = |error: &io::Error| error.kind() == ErrorKind::ConnectionRefused;
    match *trial {
        Trial::Tcp(server, length) => {
            let (mut stream, sent) = (connect(server)?, pattern(length));
            let mut received = vec![0; sent.len()];
            stream.write_all(&sent)?;
            stream.read_exact(&mut received)?;
            require(received == sent, "other bytes came back")
        }
        Trial::Udp(server, length) => {
            let socket = UdpSocket::bind((Family::of(server.ip()).unspecified(), 0))?;
            let (sent, mut received) = (pattern(length), vec![0; CHUNK]);
            socket.set_read_timeout(Some(TIMEOUT))?;
            socket.connect(server)?;
            socket.send(&sent)?;
            let length = socket.recv(&mut received)?;
            require(received[..length] == sent, "other bytes came back")
        }
        Trial::Reach(server) => match connect(server) {
            Err(error) if !is_refused(&error) => Err(error),
            _ => Ok(()),
        },
        Trial::Denied(server) => require(connect(server).is_err(), "it got through"),
        Trial::Resolve(ref name, address) => {
            let found = (name.as_str(), 0).to_socket_addrs();
            let found = Vec::from_iter(found.map_err(io::Error::other)?.map(|it| it.ip()));
            require(
                found.contains(&address),
                &format!("it gave {}", listed(&found)),
            )
        }
    }
}

fn measure(server: IpAddr, length: Duration) -> io::Result<Speed> {
    const EXCHANGES: usize = 1000;
    let (mut stream, began) = (connect((server, PORT).into())?, Instant::now());
    let mut trips = Vec::new();
    while trips.is_empty() || trips.len() < EXCHANGES && began.elapsed() < length {
        let sent = Instant::now();
        stream.write_all(&[0])?;
        stream.read_exact(&mut [0])?;
        trips.push(sent.elapsed());
    }
    trips.sort();

    let (mut stream, began) = (connect((server, SINK_PORT).into())?, Instant::now());
    let (chunk, mut arrived) = (vec![0; CHUNK], [0; 8]);
    while began.elapsed() < length {
        stream.write_all(&chunk)?;
    }
    stream.shutdown(Shutdown::Write)?;
    // What the sockets still hold may take a while on a slow link.
    stream.set_read_timeout(Some(10 * TIMEOUT))?;
    stream.read_exact(&mut arrived)?;
    let bits = 8.0 * u64::from_be_bytes(arrived) as f64;
    Ok(Speed {
        bits_per_second: (bits / began.elapsed().as_secs_f64()) as u64,
        round_trip_micros: trips[trips.len() / 2].as_micros() as u64,
    })
}
