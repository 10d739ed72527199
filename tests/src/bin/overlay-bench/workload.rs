//! The traffic that is measured. One thread plays both ends.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::Result;
use overlay_tests::{Host, Offloads};
use serde::Serialize;
use socket2::{Domain, SockRef, Socket, Type};

use crate::meter::Meter;
use crate::row::Route;

pub const MESSAGE: usize = 64;
const UDP_BURST: usize = 32;
pub const BULK_WRITE: usize = 256 << 10;
pub const TIMEOUT: Option<Duration> = Some(Duration::from_secs(5));
/// Where a Service leads.
pub const BACKEND_PORT: u16 = 8080;
/// On each side. Each pair is a flow, and few sockets keep their own cost out of the figure.
const FLOW_SOCKETS: usize = 100;

pub struct Ends {
    pub client: Host,
    pub server: Host,
    /// The ClusterIP or NodePort that the client dials, if it does not dial the server itself.
    pub service: Option<SocketAddr>,
}

impl Ends {
    fn listening_address(&self) -> SocketAddr {
        self.server.at(self.service.map_or(0, |_| BACKEND_PORT))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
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
    /// 64-byte UDP requests and responses, each on the next of 10,000 flows
    Flows,
}

impl Workload {
    /// Those that have targets.
    pub const CLASSIC: [Self; 5] = [
        Self::Udp,
        Self::Request,
        Self::Connect,
        Self::Bulk,
        Self::WireBulk,
    ];

    pub fn title(self) -> &'static str {
        match self {
            Self::Udp => "64-byte UDP",
            Self::Request => "request/response",
            Self::Connect => "connect+request",
            Self::Bulk => "bulk TCP",
            Self::WireBulk => "wire-sized bulk",
            Self::Flows => "10,000 flows",
        }
    }

    /// What a sample counts.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Udp => "packets",
            Self::Request | Self::Flows => "requests",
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

    pub fn suits(self, route: Route) -> bool {
        match self {
            // A Service has one port.
            Self::Flows => route == Route::PodToPod,
            Self::WireBulk => route != Route::SameNode,
            // QEMU's wire carries no larger frames.
            Self::Bulk => route != Route::OverVirtio,
            _ => true,
        }
    }

    pub fn makes_many_flows(self) -> bool {
        matches!(self, Self::Connect | Self::Flows)
    }

    pub fn is_one_connection(self) -> bool {
        matches!(self, Self::Request | Self::Bulk | Self::WireBulk)
    }

    /// Units per CPU-second, on fresh sockets.
    pub fn sample(self, ends: &Ends, meter: &Meter, length: Duration) -> Result<f64> {
        // The new thread inherits the caller's pin.
        ends.client.run(|| match self {
            Self::Udp => udp(ends, meter, length),
            Self::Request => {
                let (near, far) = Listener::new(ends)?.connect()?;
                meter.rate(length, || exchange(&near, &far))
            }
            Self::Connect => {
                let listener = Listener::new(ends)?;
                meter.rate(length, || {
                    let (near, far) = listener.connect()?;
                    let requests = exchange(&near, &far);
                    // The server closes first, so TIME_WAIT does not use up the client's ports.
                    drop(far);
                    requests
                })
            }
            Self::Bulk | Self::WireBulk => bulk(Listener::new(ends)?.connect()?, meter, length),
            Self::Flows => flows(ends, meter, length),
        })
    }
}

/// The microseconds that each request and its response took.
pub fn round_trips(ends: &Ends, length: Duration) -> Result<Vec<f64>> {
    let (near, far) = ends.client.run(|| Listener::new(ends)?.connect())?;
    Ok(time_each(length, || exchange(&near, &far))?)
}

/// Repeats `step` for `length`, and returns the microseconds that it took each time.
pub fn time_each<T>(
    length: Duration,
    mut step: impl FnMut() -> io::Result<T>,
) -> io::Result<Vec<f64>> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || start.elapsed() < length {
        let began = Instant::now();
        step()?;
        times.push(began.elapsed().as_secs_f64() * 1e6);
    }
    Ok(times)
}

fn flows(ends: &Ends, meter: &Meter, length: Duration) -> Result<f64> {
    let open = |host: &Host| {
        let one = |_| {
            let socket = UdpSocket::bind(host.at(0))?;
            socket.set_read_timeout(TIMEOUT)?;
            Ok((socket.local_addr()?, socket))
        };
        host.run(|| (0..FLOW_SOCKETS).map(one).collect::<io::Result<Vec<_>>>())
    };
    let (clients, servers) = (open(&ends.client)?, open(&ends.server)?);
    let mut message = [0; MESSAGE];
    let mut turns = clients.iter().cycle();
    let mut ask_every_server = || {
        let (client_address, client) = turns.next().expect("a cycle has no end");
        for (server_address, server) in &servers {
            client.send_to(&message, server_address)?;
            server.recv(&mut message)?;
            server.send_to(&message, client_address)?;
            client.recv(&mut message)?;
        }
        Ok(servers.len())
    };
    // Every flow exists before the clock starts.
    for _ in &clients {
        ask_every_server()?;
    }
    meter.rate(length, ask_every_server)
}

fn udp(ends: &Ends, meter: &Meter, length: Duration) -> Result<f64> {
    let sender = UdpSocket::bind(ends.client.at(0))?;
    let receiver = (ends.server).run(|| UdpSocket::bind(ends.listening_address()))?;
    sender.connect(ends.service.unwrap_or(receiver.local_addr()?))?;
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

pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
}

impl Listener {
    fn new(ends: &Ends) -> io::Result<Self> {
        Self::at(&ends.server, ends.listening_address().port(), ends.service)
    }

    /// `service` is the address that leads there, if clients do not dial the server itself.
    pub fn at(server: &Host, port: u16, service: Option<SocketAddr>) -> io::Result<Self> {
        let socket = server.run(|| TcpListener::bind(server.at(port)))?;
        // Accepted sockets inherit both options.
        SockRef::from(&socket).set_read_timeout(TIMEOUT)?;
        SockRef::from(&socket).set_tcp_nodelay(true)?;
        let address = service.unwrap_or(socket.local_addr()?);
        Ok(Self { socket, address })
    }

    /// Both ends of a new connection from the calling thread's namespace.
    pub fn connect(&self) -> io::Result<(TcpStream, TcpStream)> {
        Ok((dial(self.address)?, self.socket.accept()?.0))
    }
}

pub fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_read_timeout(TIMEOUT)?;
    // This bounds `connect` too.
    socket.set_write_timeout(TIMEOUT)?;
    socket.connect(&address.into())?;
    Ok(socket.into())
}

pub fn exchange(mut near: &TcpStream, mut far: &TcpStream) -> io::Result<usize> {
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
