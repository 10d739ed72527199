//! A steady flow of numbered datagrams, to count what a disturbance loses.

use std::collections::BTreeSet;
use std::net::UdpSocket;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt};

use crate::Host;

const INTERVAL: Duration = Duration::from_millis(1);
/// Five minutes' worth, should a test hang.
const MAX_PACKETS: u32 = 300_000;
/// How long duplicates of the last packets may take to arrive.
const DRAIN: Duration = Duration::from_millis(300);
/// A missing packet gets this many more of those before it counts as lost.
const EXTRA_DRAINS: u32 = 6;

/// 1,000 UDP packets a second, one way, until it is finished or dropped.
pub struct NumberedStream {
    stop: mpsc::Sender<()>,
    thread: JoinHandle<StreamReport>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StreamReport {
    pub sent: u32,
    /// The numbers that never arrived. Each is also the millisecond at which it was due to leave.
    pub lost: Vec<u32>,
    pub duplicates: usize,
}

impl NumberedStream {
    pub fn start(from: &Host, to: &Host) -> Self {
        let bind = |host: &Host| {
            host.run(|| UdpSocket::bind(host.at(0)))
                .unwrap_or_else(|error| panic!("{} cannot bind: {error}", host.name()))
        };
        let (sender, receiver) = (bind(from), bind(to));
        // A burst after a stall must not overflow the socket and pass for the network's loss.
        setsockopt(&receiver, sockopt::RcvBufForce, &(16 << 20)).expect("root may set any buffer");
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            pump(&sender, &receiver, &stopped).expect("the stream's sockets work")
        });
        Self { stop, thread }
    }

    pub fn finish(self) -> StreamReport {
        drop(self.stop);
        self.thread.join().expect("the stream ran to its end")
    }
}

impl StreamReport {
    #[track_caller]
    pub fn assert_lossless(&self) {
        assert!(self.sent > 0, "the stream sent nothing");
        assert!(
            self.lost.is_empty() && self.duplicates == 0,
            "of {} packets, {} came twice and {} were lost, from {:?} to {:?}",
            self.sent,
            self.duplicates,
            self.lost.len(),
            self.lost.first(),
            self.lost.last(),
        );
    }
}

fn pump(
    sender: &UdpSocket,
    receiver: &UdpSocket,
    stopped: &mpsc::Receiver<()>,
) -> std::io::Result<StreamReport> {
    let destination = receiver.local_addr()?;
    let mut arrivals = Vec::new();
    let mut drain = || {
        let mut number = [0; 4];
        while receiver.recv(&mut number).is_ok() {
            arrivals.push(u32::from_be_bytes(number));
        }
        arrivals.len()
    };
    receiver.set_nonblocking(true)?;
    let start = Instant::now();
    let mut sent = 0;
    while sent < MAX_PACKETS {
        // A send that fails, for want of a route say, is a loss like any other.
        let _ = sender.send_to(&sent.to_be_bytes(), destination);
        sent += 1;
        drain();
        let pause = (INTERVAL * sent).saturating_sub(start.elapsed());
        if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
            break;
        }
    }
    for _ in 0..=EXTRA_DRAINS {
        thread::sleep(DRAIN);
        if drain() >= sent as usize {
            break;
        }
    }
    let distinct: BTreeSet<_> = arrivals.iter().collect();
    Ok(StreamReport {
        sent,
        lost: (0..sent)
            .filter(|number| !distinct.contains(number))
            .collect(),
        duplicates: arrivals.len() - distinct.len(),
    })
}
