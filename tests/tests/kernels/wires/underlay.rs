//! What someone who taps the switches would see.

use std::io::Read;
use std::net::{IpAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use ipnetwork::IpNetwork;
use nix::sys::socket::{setsockopt, sockopt};
use overlay_tests::{Fabric, Family, Host};
use socket2::{Domain, Socket, Type};

/// What a [`Beacon`] sends.
const SECRET: &[u8] = b"for this pod's eyes only";

/// Frames, each counted at every device of the fabric that it passes.
#[derive(Debug, Default)]
pub struct Seen {
    /// Those that hold a beacon's bytes anywhere.
    pub secrets: usize,
    /// Those to a pod's address.
    pub bare: usize,
    pub vxlan: usize,
    pub ipip: usize,
    pub wireguard: usize,
}

impl Seen {
    #[track_caller]
    pub fn assert_nothing_in_clear(&self, when: &str) {
        let in_clear = self.secrets + self.bare + self.vxlan + self.ipip;
        assert_eq!(in_clear, 0, "{when}: {self:?}");
    }
}

pub struct Underlay(Socket);

impl Underlay {
    pub fn tap(fabric: &Fabric) -> Self {
        let everything = i32::from((libc::ETH_P_ALL as u16).to_be()).into();
        let open = || Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), Some(everything));
        let socket = fabric.run(open).unwrap();
        setsockopt(&socket, sockopt::RcvBufForce, &(200 << 20)).unwrap();
        Self(socket)
    }

    /// Every frame since the last call.
    pub fn take(&self) -> Seen {
        let pods = Family::BOTH.map(|family| family.pod_network().parse::<IpNetwork>().unwrap());
        // A beacon's bytes would be in here, inside any tunnel.
        let (mut seen, mut packet) = (Seen::default(), [0; 200]);
        while let Ok(length) = (&self.0).read(&mut packet) {
            seen.secrets += usize::from(has_secret(&packet[..length]));
            let (protocol, to, udp): (_, IpAddr, _) = match packet[0] >> 4 {
                4 => (
                    packet[9],
                    <[u8; 4]>::try_from(&packet[16..20]).unwrap().into(),
                    &packet[20..],
                ),
                6 => (
                    packet[6],
                    <[u8; 16]>::try_from(&packet[24..40]).unwrap().into(),
                    &packet[40..],
                ),
                _ => continue,
            };
            match (i32::from(protocol), u16::from_be_bytes([udp[2], udp[3]])) {
                _ if pods.iter().any(|network| network.contains(to)) => seen.bare += 1,
                (libc::IPPROTO_IPIP, _) => seen.ipip += 1,
                (libc::IPPROTO_UDP, 8472 | 4789) => seen.vxlan += 1,
                (libc::IPPROTO_UDP, _) if udp[8..12] == [4, 0, 0, 0] => seen.wireguard += 1,
                _ => {}
            }
        }
        assert_eq!(self.missed(), 0, "the tap overflowed");
        seen
    }

    fn missed(&self) -> u32 {
        let mut counts = libc::tpacket_stats {
            tp_packets: 0,
            tp_drops: 0,
        };
        let mut length = size_of_val(&counts) as libc::socklen_t;
        let (socket, place) = (self.0.as_raw_fd(), (&raw mut counts).cast());
        // SAFETY: the kernel writes at most `length` bytes there.
        let outcome = unsafe {
            libc::getsockopt(
                socket,
                libc::SOL_PACKET,
                libc::PACKET_STATISTICS,
                place,
                &raw mut length,
            )
        };
        assert_eq!(outcome, 0);
        counts.tp_drops
    }
}

/// Unoptimised Rust would take most of a test's time for this.
fn has_secret(bytes: &[u8]) -> bool {
    let [all, wanted] = [bytes, SECRET].map(|slice| slice.as_ptr().cast());
    // SAFETY: each pointer comes with its slice's length.
    !unsafe { libc::memmem(all, bytes.len(), wanted, SECRET.len()) }.is_null()
}

/// Sends the same bytes to each address every few milliseconds, until it is dropped.
pub struct Beacon {
    _running: mpsc::Sender<()>,
}

impl Beacon {
    pub fn start(routes: &[(&Host, IpAddr)]) -> Self {
        const INTERVAL: Duration = Duration::from_millis(10);
        const MOST_ROUNDS: usize = 30_000;
        let open = |&(from, to): &(&Host, IpAddr)| {
            (
                from.run(|| UdpSocket::bind((Family::of(to).unspecified(), 0)))
                    .unwrap(),
                to,
            )
        };
        let (sockets, (running, ended)) =
            (Vec::from_iter(routes.iter().map(open)), mpsc::channel());
        thread::spawn(move || {
            let goes_on = |_: &_| ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout);
            for _ in (0..MOST_ROUNDS).take_while(goes_on) {
                for (socket, to) in &sockets {
                    // It may have no route.
                    let _ = socket.send_to(SECRET, (*to, 9));
                }
            }
        });
        Self { _running: running }
    }
}
