//! A TCP and UDP echo server that can also say who it thinks is asking.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use socket2::SockRef;

use crate::{Host, Namespace};

/// Answered with the sender's address and a newline, in place of an echo.
pub(super) const WHO_AM_I: &[u8] = b"who am I?\n";

/// Listens until dropped. Accepted connections last until their client closes them.
pub struct EchoServer {
    pub address: SocketAddr,
    sockets: Arc<Sockets>,
    threads: Vec<JoinHandle<()>>,
}

struct Sockets {
    tcp: TcpListener,
    udp: UdpSocket,
    closed: AtomicBool,
}

impl EchoServer {
    /// Listens on the host's address. Port 0 picks a free one.
    pub fn start(host: &Host, port: u16) -> Self {
        Self::start_at(host, host.at(port))
    }

    pub fn start_at(namespace: &Namespace, address: SocketAddr) -> Self {
        let (address, tcp, udp) = namespace
            .run(|| bind_both(address))
            .unwrap_or_else(|error| panic!("{} cannot bind {address}: {error}", namespace.name()));
        let closed = AtomicBool::new(false);
        let sockets = Arc::new(Sockets { tcp, udp, closed });
        let threads = [Sockets::serve_tcp, Sockets::serve_udp].map(|serve| {
            let sockets = Arc::clone(&sockets);
            thread::spawn(move || serve(&sockets))
        });
        Self {
            address,
            sockets,
            threads: threads.into(),
        }
    }
}

/// The kernel picks a port that is free for TCP, whoever has it for UDP.
fn bind_both(wanted: SocketAddr) -> io::Result<(SocketAddr, TcpListener, UdpSocket)> {
    // While these stay open, none is picked twice.
    let mut passed_over = Vec::new();
    loop {
        let tcp = TcpListener::bind(wanted)?;
        let address = tcp.local_addr()?;
        match UdpSocket::bind(address) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && wanted.port() == 0 => {
                passed_over.push(tcp);
            }
            udp => return Ok((address, tcp, udp?)),
        }
    }
}

impl Drop for EchoServer {
    fn drop(&mut self) {
        self.sockets.closed.store(true, Ordering::SeqCst);
        // Linux wakes a blocked reader even where it reports that the socket is not connected.
        let _ = SockRef::from(&self.sockets.tcp).shutdown(Shutdown::Read);
        let _ = SockRef::from(&self.sockets.udp).shutdown(Shutdown::Read);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Sockets {
    fn serve_tcp(&self) {
        while let Ok((stream, peer)) = self.tcp.accept() {
            thread::spawn(move || echo_stream(stream, peer));
        }
    }

    fn serve_udp(&self) {
        let mut buffer = vec![0; 1 << 16];
        loop {
            // A `recv_from` that the shutdown ends has no sender, and may panic.
            let _ = self.udp.peek(&mut [0]);
            if self.closed.load(Ordering::SeqCst) {
                return;
            }
            if let Ok((length, peer)) = self.udp.recv_from(&mut buffer) {
                let _ = self.udp.send_to(&answer(&buffer[..length], peer), peer);
            }
        }
    }
}

fn echo_stream(mut stream: TcpStream, peer: SocketAddr) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        match stream.read(&mut buffer)? {
            0 => return Ok(()),
            length => stream.write_all(&answer(&buffer[..length], peer))?,
        }
    }
}

fn answer(request: &[u8], peer: SocketAddr) -> Vec<u8> {
    if request == WHO_AM_I {
        format!("{peer}\n").into_bytes()
    } else {
        request.to_vec()
    }
}
