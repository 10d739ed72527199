//! The client side of an [`crate::EchoServer`].

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::sync::LazyLock;
use std::time::Duration;
use std::{fmt, iter, thread};

use socket2::{Domain, Socket, Type};

use super::echo::WHO_AM_I;
use crate::{Family, Namespace};

/// Long enough for a loaded machine, and for TCP to send a lost SYN again.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub const BOTH: [Self; 2] = [Self::Tcp, Self::Udp];

    /// As Kubernetes spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
        }
    }
}

/// A connected TCP or UDP socket. UDP is never sent twice, so one lost datagram is an error.
pub struct Connection {
    pub socket: Socket,
    protocol: Protocol,
}

impl Connection {
    pub fn open(protocol: Protocol, from: &Namespace, to: SocketAddr) -> io::Result<Self> {
        Self::open_with(protocol, from, 0, to, TIMEOUT)
    }

    /// Several connections may share one `source_port`; 0 picks a free one.
    pub fn open_with(
        protocol: Protocol,
        from: &Namespace,
        source_port: u16,
        to: SocketAddr,
        timeout: Duration,
    ) -> io::Result<Self> {
        let kind = match protocol {
            Protocol::Tcp => Type::STREAM,
            Protocol::Udp => Type::DGRAM,
        };
        let socket = from.run(|| Socket::new(Domain::for_address(to), kind, None))?;
        if source_port != 0 {
            let any = Family::of(to.ip()).unspecified();
            socket.set_reuse_address(true)?;
            socket.bind(&SocketAddr::new(any, source_port).into())?;
        }
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        socket.connect_timeout(&to.into(), timeout)?;
        Ok(Self { socket, protocol })
    }

    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    pub fn local_address(&self) -> SocketAddr {
        let address = self.socket.local_addr().ok().and_then(|at| at.as_socket());
        address.expect("a connected socket has an address")
    }

    /// The address that the server sees this connection come from.
    pub fn seen_as(&self) -> io::Result<SocketAddr> {
        (&self.socket).write_all(WHO_AM_I)?;
        let mut answer = [0; 64];
        let length = (&self.socket).read(&mut answer)?;
        let answer = String::from_utf8_lossy(&answer[..length]);
        (answer.trim().parse()).map_err(|_| io::Error::other(format!("no address: {answer:?}")))
    }

    /// Sends `length` bytes of noise, as one datagram over UDP, and checks each byte of the echo.
    pub fn echo(&self, length: usize) -> io::Result<()> {
        let sent = noise(length);
        let mut received = vec![0; length];
        match self.protocol {
            // The echo comes back while we still send, and would fill the buffers if left unread.
            Protocol::Tcp => thread::scope(|scope| {
                let writer = scope.spawn(|| (&self.socket).write_all(&sent));
                let read = (&self.socket).read_exact(&mut received);
                writer.join().expect("writing does not panic").and(read)
            })?,
            Protocol::Udp => {
                self.socket.send(&sent)?;
                // One byte more, so that an overlong echo shows.
                received.push(0);
                let length = (&self.socket).read(&mut received)?;
                received.truncate(length);
            }
        }
        if received != sent {
            return Err(io::Error::new(ErrorKind::InvalidData, "the echo differs"));
        }
        Ok(())
    }

    /// Closes a TCP connection, and fails unless the server's FIN answers ours.
    pub fn close(self) -> io::Result<()> {
        self.socket.shutdown(Shutdown::Write)?;
        match (&self.socket).read(&mut [0])? {
            0 => Ok(()),
            _ => Err(io::Error::new(ErrorKind::InvalidData, "data after the end")),
        }
    }
}

impl fmt::Display for Connection {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (protocol, from) = (self.protocol.name(), self.local_address());
        match self.socket.peer_addr().ok().and_then(|at| at.as_socket()) {
            Some(to) => write!(formatter, "{protocol} from {from} to {to}"),
            None => write!(formatter, "{protocol} from {from}, now closed"),
        }
    }
}

/// The source address that the echo server behind `to` sees on a new connection.
pub fn seen_as(protocol: Protocol, from: &Namespace, to: SocketAddr) -> io::Result<IpAddr> {
    Ok(Connection::open(protocol, from, to)?.seen_as()?.ip())
}

/// Sends `length` bytes over TCP to an echo server, checks all that come back, and closes cleanly.
pub fn transfer(from: &Namespace, to: SocketAddr, length: usize) -> io::Result<()> {
    let connection = Connection::open(Protocol::Tcp, from, to)?;
    connection.echo(length)?;
    connection.close()
}

/// Xorshift output, which shows misplaced bytes too. Unoptimised, making it costs more than sending
/// it, so one block is made once. Its length is odd, so that no segment size lines up with it.
fn noise(length: usize) -> Vec<u8> {
    const BLOCK_LENGTH: usize = 262_147;
    static BLOCK: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut state = 0x2545_f491_4f6c_dd1d_u64;
        let next = || {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            state as u8
        };
        iter::repeat_with(next).take(BLOCK_LENGTH).collect()
    });
    let mut bytes = BLOCK[..length.min(BLOCK_LENGTH)].repeat(length.div_ceil(BLOCK_LENGTH));
    bytes.truncate(length);
    bytes
}
