//! The far end. It never sends more than it was sent.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::socket::{MsgFlags, recv};
use socket2::SockRef;

use super::{COUNTERS, ECHO, ECHO_ONCE, SINK, busy_ticks};
use crate::workload::{BULK_WRITE, MESSAGE, TIMEOUT};

static DATAGRAMS: AtomicU64 = AtomicU64::new(0);

pub fn serve(address: SocketAddr, seconds: u64) -> Result<()> {
    let sockets = TcpListener::bind(address).and_then(|tcp| Ok((tcp, UdpSocket::bind(address)?)));
    let (listener, datagrams) = sockets.with_context(|| format!("cannot serve on {address}"))?;
    // Accepted sockets inherit these.
    SockRef::from(&listener).set_tcp_nodelay(true)?;
    SockRef::from(&listener).set_read_timeout(TIMEOUT)?;
    SockRef::from(&listener).set_write_timeout(TIMEOUT)?;
    let receiver = datagrams.try_clone()?;
    thread::spawn(move || count(&receiver, MsgFlags::empty()));
    thread::spawn(move || {
        // One at a time, as the client measures.
        for stream in listener.incoming().flatten() {
            if let Err(error) = answer(stream, &datagrams) {
                eprintln!("a connection failed: {error}");
            }
        }
    });
    eprintln!("serving on {address} for {seconds} s");
    thread::sleep(Duration::from_secs(seconds));
    Ok(())
}

fn count(datagrams: &UdpSocket, flags: MsgFlags) {
    while recv(datagrams.as_raw_fd(), &mut [0; MESSAGE], flags).is_ok() {
        DATAGRAMS.fetch_add(1, Ordering::Relaxed);
    }
}

fn answer(mut stream: TcpStream, datagrams: &UdpSocket) -> io::Result<()> {
    let mut message = [0; MESSAGE];
    stream.read_exact(&mut message)?;
    match message[0] {
        ECHO => loop {
            stream.write_all(&message)?;
            match stream.read_exact(&mut message) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
                result => result?,
            }
        },
        ECHO_ONCE => stream.write_all(&message),
        SINK => {
            let mut buffer = vec![0; BULK_WRITE];
            while stream.read(&mut buffer)? > 0 {}
            Ok(())
        }
        COUNTERS => {
            // Those still queued belong to the sample that has just ended.
            count(datagrams, MsgFlags::MSG_DONTWAIT);
            let counters = [DATAGRAMS.load(Ordering::Relaxed), busy_ticks()?];
            stream.write_all(counters.map(u64::to_be_bytes).as_flattened())
        }
        _ => Err(io::Error::other("it is not the benchmark's")),
    }
}
