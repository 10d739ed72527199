//! Tries many connections at once. A denial is silence, so the allowed ones show when to stop waiting.

use std::io::Read;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

use crate::checks::PATIENCE;
use crate::{Host, wait_for};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    Udp,
    /// One packet through a raw socket, since a kernel may lack SCTP.
    Sctp,
}

impl Transport {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    /// As Kubernetes spells it.
    pub fn name(self) -> String {
        format!("{self:?}").to_uppercase()
    }
}

#[derive(Clone)]
pub struct Probe {
    pub from: Host,
    pub to: SocketAddr,
    pub transport: Transport,
    pub is_allowed: bool,
}

impl Probe {
    /// By TCP and by UDP.
    pub fn both(from: &Host, to: SocketAddr, is_allowed: bool) -> [Self; 2] {
        [Transport::Tcp, Transport::Udp].map(|transport| Self {
            from: from.clone(),
            to,
            transport,
            is_allowed,
        })
    }

    /// Call in the sender's namespace.
    fn send(&self, id: u32) -> Socket {
        let domain = Domain::for_address(self.to);
        let socket = match self.transport {
            Transport::Tcp => Socket::new(domain, Type::STREAM, None),
            Transport::Udp => Socket::new(domain, Type::DGRAM, None),
            Transport::Sctp => sctp_socket(domain),
        };
        let socket = socket.expect("a socket");
        socket.set_nonblocking(true).expect("a socket");
        // A FIN that a new policy denies would be sent again and again, and disturb the counters.
        socket.set_linger(Some(Duration::ZERO)).expect("a socket");
        // An error means that nothing was sent, and so that nothing will pass.
        let _ = match self.transport {
            Transport::Tcp => socket.connect(&self.to.into()).map(|()| 0),
            Transport::Udp => {
                (socket.connect(&self.to.into())).and_then(|()| socket.send(&id.to_be_bytes()))
            }
            Transport::Sctp => {
                let ports = [10_000 + (id % 50_000) as u16, self.to.port()]
                    .map(u16::to_be_bytes)
                    .concat();
                let packet = [&ports[..], &[0; 8], &id.to_be_bytes()].concat();
                socket.send_to(&packet, &SocketAddr::new(self.to.ip(), 0).into())
            }
        };
        socket
    }
}

fn sctp_socket(domain: Domain) -> std::io::Result<Socket> {
    Socket::new(domain, Type::RAW, Some(libc::IPPROTO_SCTP.into()))
}

/// They answer only while probes are being tried.
#[derive(Default)]
pub struct Listeners {
    tcp: Vec<TcpListener>,
    udp: Vec<UdpSocket>,
    sctp: Vec<Socket>,
}

impl Listeners {
    pub fn add(&mut self, host: &Host, ports: &[u16]) {
        let added = host.run(|| {
            for &port in ports {
                let (tcp, udp) = (
                    TcpListener::bind(host.at(port))?,
                    UdpSocket::bind(host.at(port))?,
                );
                tcp.set_nonblocking(true).and(udp.set_nonblocking(true))?;
                self.tcp.push(tcp);
                self.udp.push(udp);
            }
            let sctp = sctp_socket(Domain::for_address(host.at(0)))?;
            sctp.set_nonblocking(true).map(|()| self.sctp.push(sctp))
        });
        added.unwrap_or_else(|error| panic!("{} cannot listen on {ports:?}: {error}", host.name()));
    }

    /// Calls `arrived` with the id in each datagram.
    fn answer(&self, accepted: &mut Vec<Socket>, mut arrived: impl FnMut(u32)) {
        let mut buffer = [0; 128];
        let mut note = |bytes: &[u8]| {
            bytes
                .last_chunk()
                .into_iter()
                .for_each(|&id| arrived(u32::from_be_bytes(id)))
        };
        for listener in &self.tcp {
            while let Ok(stream) = listener.accept().map(|(stream, _)| Socket::from(stream)) {
                stream.set_linger(Some(Duration::ZERO)).expect("a socket");
                accepted.push(stream);
            }
        }
        for socket in &self.udp {
            while let Ok((length, from)) = socket.recv_from(&mut buffer) {
                note(&buffer[..length]);
                let _ = socket.send_to(&buffer[..length], from);
            }
        }
        for mut socket in &self.sctp {
            while let Ok(length) = socket.read(&mut buffer) {
                note(&buffer[..length]);
            }
        }
    }

    /// Describes each probe that did not get its verdict. An allowed one must be answered, and a
    /// denied one must not even arrive.
    fn differences(&self, probes: &[Probe], patience: Duration) -> Vec<String> {
        static NEXT_ID: AtomicU32 = AtomicU32::new(1);
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).expect("a limit");
        setrlimit(Resource::RLIMIT_NOFILE, most, most).expect("a limit");
        let first = NEXT_ID.fetch_add(probes.len() as u32, Ordering::Relaxed);
        let (mut arrived, mut sockets) = (vec![false; probes.len()], Vec::new());
        let mut accepted = Vec::new();
        let mut answer = |arrived: &mut [bool]| {
            self.answer(&mut accepted, |id| {
                _ = arrived
                    .get_mut(id.wrapping_sub(first) as usize)
                    .map(|it| *it = true)
            });
        };
        for own in probes.chunk_by(|a, b| a.from.address == b.from.address) {
            let ids = first + sockets.len() as u32..;
            sockets.extend(
                own[0]
                    .from
                    .run(|| Vec::from_iter(ids.zip(own).map(|(id, it)| it.send(id)))),
            );
            answer(&mut arrived);
        }
        let (began, mut passed, mut quiet_rounds) = (Instant::now(), vec![false; probes.len()], 0);
        while quiet_rounds < 2 {
            sleep(Duration::from_millis(10));
            answer(&mut arrived);
            for (at, (probe, mut socket)) in probes.iter().zip(&sockets).enumerate() {
                passed[at] = passed[at]
                    || match probe.transport {
                        Transport::Tcp => socket.peer_addr().is_ok(),
                        Transport::Udp if probe.is_allowed => socket.read(&mut [0; 4]).is_ok(),
                        _ => arrived[at],
                    };
            }
            let is_done = probes
                .iter()
                .zip(&passed)
                .all(|(probe, &passed)| passed || !probe.is_allowed);
            quiet_rounds += usize::from(is_done || began.elapsed() > patience);
        }
        let wrong = probes
            .iter()
            .zip(passed)
            .filter(|(probe, passed)| probe.is_allowed != *passed);
        Vec::from_iter(wrong.map(
            |(
                Probe {
                    from,
                    to,
                    transport,
                    ..
                },
                passed,
            )| {
                let fate = if passed { "passed" } else { "did not pass" };
                format!(
                    "{transport:?} from {} ({}) to {to} {fate}",
                    from.name(),
                    from.address
                )
            },
        ))
    }
}

fn summary(differences: &[String]) -> String {
    format!(
        "{} wrong:\n{}",
        differences.len(),
        differences[..differences.len().min(20)].join("\n")
    )
}

/// Each probe has one try.
#[track_caller]
pub fn assert_verdicts(listeners: &Listeners, probes: &[Probe], case: &str) {
    let differences = listeners.differences(probes, PATIENCE / 6);
    assert!(differences.is_empty(), "{case}: {}", summary(&differences));
}

/// For a change to take effect.
#[track_caller]
pub fn wait_for_verdicts(listeners: &Listeners, probes: &[Probe], case: &str) {
    let mut patience = Duration::from_millis(20);
    wait_for(case, PATIENCE, || {
        patience = (patience * 2).min(Duration::from_secs(2));
        let differences = listeners.differences(probes, patience);
        differences
            .is_empty()
            .then_some(())
            .ok_or_else(|| summary(&differences))
    });
}
