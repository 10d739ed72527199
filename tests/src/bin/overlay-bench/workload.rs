//! The traffic that is measured. One thread plays both ends.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::Result;
use overlay_tests::{Host, Offloads};
use serde::Serialize;
use socket2::{Domain, SockRef, Socket, Type};

use crate::meter::Meter;

const MESSAGE: usize = 64;
const UDP_BURST: usize = 32;
const BULK_WRITE: usize = 256 << 10;
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(5));

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// 64-byte datagrams, one way
    Udp,
    /// 64 bytes each way on one TCP connection
    Request,
    /// The same on a new connection each time
    Connect,
    /// One TCP stream, which crosses the wire in 64 KiB frames
    Bulk,
    /// One TCP stream, cut into MTU-sized frames and merged by GRO
    WireBulk,
}

impl Workload {
    pub fn title(self) -> &'static str {
        match self {
            Self::Udp => "64-byte UDP",
            Self::Request => "request/response",
            Self::Connect => "connect+request",
            Self::Bulk => "bulk TCP",
            Self::WireBulk => "wire-sized bulk",
        }
    }

    /// What a sample counts.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Udp => "packets",
            Self::Request => "requests",
            Self::Connect => "connections",
            Self::Bulk | Self::WireBulk => "bits",
        }
    }

    pub fn offloads(self) -> Offloads {
        match self {
            Self::WireBulk => Offloads::WireSized,
            _ => Offloads::On,
        }
    }

    /// Units per CPU-second, on fresh sockets.
    pub fn sample(
        self,
        client: &Host,
        server: &Host,
        meter: &Meter,
        length: Duration,
    ) -> Result<f64> {
        // The new thread inherits the caller's pin.
        client.run(|| match self {
            Self::Udp => udp(client, server, meter, length),
            Self::Request => {
                let (near, far) = Listener::new(server)?.connect()?;
                meter.rate(length, || exchange(&near, &far))
            }
            Self::Connect => {
                let listener = Listener::new(server)?;
                meter.rate(length, || {
                    let (near, far) = listener.connect()?;
                    let requests = exchange(&near, &far);
                    // The server closes first, so TIME_WAIT does not use up the client's ports.
                    drop(far);
                    requests
                })
            }
            Self::Bulk | Self::WireBulk => bulk(Listener::new(server)?.connect()?, meter, length),
        })
    }
}

fn udp(client: &Host, server: &Host, meter: &Meter, length: Duration) -> Result<f64> {
    let sender = UdpSocket::bind(client.at(0))?;
    let receiver = server.run(|| UdpSocket::bind(server.at(0)))?;
    sender.connect(receiver.local_addr()?)?;
    receiver.set_read_timeout(TIMEOUT)?;
    let mut message = [0; MESSAGE];
    meter.rate(length, || {
        for _ in 0..UDP_BURST {
            sender.send(&message)?;
        }
        for _ in 0..UDP_BURST {
            receiver.recv(&mut message)?;
        }
        Ok(UDP_BURST)
    })
}

struct Listener {
    socket: TcpListener,
    address: SocketAddr,
}

impl Listener {
    fn new(server: &Host) -> io::Result<Self> {
        let socket = server.run(|| TcpListener::bind(server.at(0)))?;
        // Accepted sockets inherit both options.
        SockRef::from(&socket).set_read_timeout(TIMEOUT)?;
        SockRef::from(&socket).set_tcp_nodelay(true)?;
        let address = socket.local_addr()?;
        Ok(Self { socket, address })
    }

    /// Both ends of a new connection from the calling thread's namespace.
    fn connect(&self) -> io::Result<(TcpStream, TcpStream)> {
        let near = Socket::new(Domain::for_address(self.address), Type::STREAM, None)?;
        near.set_tcp_nodelay(true)?;
        near.set_read_timeout(TIMEOUT)?;
        // This bounds `connect` too.
        near.set_write_timeout(TIMEOUT)?;
        near.connect(&self.address.into())?;
        Ok((near.into(), self.socket.accept()?.0))
    }
}

fn exchange(mut near: &TcpStream, mut far: &TcpStream) -> io::Result<usize> {
    let mut message = [0; MESSAGE];
    near.write_all(&message)?;
    far.read_exact(&mut message)?;
    far.write_all(&message)?;
    near.read_exact(&mut message)?;
    Ok(1)
}

fn bulk(
    (mut near, mut far): (TcpStream, TcpStream),
    meter: &Meter,
    length: Duration,
) -> Result<f64> {
    // With nobody else to read, a write that waited for room would wait for ever.
    near.set_nonblocking(true)?;
    let mut buffer = vec![0; BULK_WRITE];
    meter.rate(length, || {
        let written = match near.write(&buffer) {
            // The acknowledgements that make room are still on their way.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            result => result?,
        };
        far.read_exact(&mut buffer[..written])?;
        Ok(written * 8)
    })
}
