//! What the tests of this suite share.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use overlay_tests::checks::Layout;
use overlay_tests::checks::services::{NatMaps, Site, TIMEOUT};
use overlay_tests::{Build, Datapath, Host, Pod, Protocol, ProxyMode, Service};
use socket2::SockRef;

/// Where a [`Witness`] listens, unless a test needs several.
pub const WITNESS_PORT: u16 = 9100;

pub fn start(layout: Layout, near: Datapath, mode: ProxyMode) -> Site {
    Site::start_on_api(Build::Current, layout, [near, Datapath::Tc], mode)
}

pub fn start_plain() -> Site {
    start(Layout::IPV4, Datapath::Tc, ProxyMode::Iptables)
}

/// A Service for each backend of the site, once eBPF translates them.
pub fn expose_backends(site: &mut Site, port: u16) -> [Service; 2] {
    let services = site.expose_backends(port);
    site.near.wait_for_ebpf(&services);
    services
}

pub fn expose(site: &mut Site, label: &str, port: u16, backends: &[&Pod]) -> Service {
    let service = site.expose(label, port, backends);
    site.near.wait_for_backends(&service, backends);
    service
}

/// Returns once both eBPF and kube-proxy have the change.
pub fn set_backends(site: &mut Site, service: &Service, backends: &[&Pod]) {
    site.plane().set_backends(service, backends);
    site.proxies[0].wait_for_service(service, backends);
    site.near.wait_for_backends(service, backends);
}

/// Restarts the agent of `near` as a kubelet would.
pub fn set_mode(site: &mut Site, mode: &str) {
    let agent = &mut site.agents[0];
    assert!(agent.process.terminate().success());
    agent.set_flag("--services", mode);
    agent.restart();
}

/// From now on no flow gets a copy in conntrack, as none has in its first second.
pub fn keep_flows_young(site: &mut Site) -> NatMaps {
    site.agents[0].kill();
    let mut maps = NatMaps::open(&site.near);
    maps.hold_gate_open();
    maps
}

/// Answers each connection and datagram with its own address and the asker's, until it is dropped.
pub struct Witness(Arc<(TcpListener, UdpSocket)>);

/// Where a flow landed, and the source address that it had there.
pub type Landing = (SocketAddr, IpAddr);

impl Witness {
    pub fn start(host: &Host, port: u16) -> Self {
        let own = host.at(port);
        let sockets = host.run(|| {
            (
                TcpListener::bind(own).unwrap(),
                UdpSocket::bind(own).unwrap(),
            )
        });
        let sockets = Arc::new(sockets);
        let answer = move |peer: SocketAddr| format!("{own} {}", peer.ip());
        let (tcp, udp) = (sockets.clone(), sockets.clone());
        thread::spawn(move || {
            while let Ok((mut stream, peer)) = tcp.0.accept() {
                let _ = stream.write_all(answer(peer).as_bytes());
            }
        });
        thread::spawn(move || {
            // After a shutdown there is no sender.
            while let Ok(Some(peer)) = SockRef::from(&udp.1).peek_sender().map(|at| at.as_socket())
            {
                let _ = (
                    udp.1.recv(&mut [0; 16]),
                    udp.1.send_to(answer(peer).as_bytes(), peer),
                );
            }
        });
        Self(sockets)
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.0.0).shutdown(Shutdown::Read);
        let _ = SockRef::from(&self.0.1).shutdown(Shutdown::Read);
    }
}

/// Opens one flow to a [`Witness`]. Call it inside the client.
pub fn land(protocol: Protocol, to: SocketAddr, timeout: Duration) -> io::Result<Landing> {
    if protocol == Protocol::Udp {
        let any = overlay_tests::Family::of(to.ip()).unspecified();
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(to)?;
        socket.set_read_timeout(Some(timeout))?;
        return ask(&socket.into());
    }
    let stream = TcpStream::connect_timeout(&to, timeout)?;
    stream.set_read_timeout(Some(timeout))?;
    parse(&io::read_to_string(stream)?)
}

/// Asks on a connected UDP socket.
pub fn ask(mut socket: &socket2::Socket) -> io::Result<Landing> {
    socket.send(b"?")?;
    let mut answer = [0; 128];
    let length = socket.read(&mut answer)?;
    parse(&String::from_utf8_lossy(&answer[..length]))
}

pub fn parse(answer: &str) -> io::Result<Landing> {
    let parts = answer.split_once(' ');
    let landing = parts.and_then(|(own, peer)| own.parse().ok().zip(peer.parse().ok()));
    landing.ok_or_else(|| io::Error::other(format!("no witness: {answer:?}")))
}

/// Where a new flow of each protocol from the site's client lands.
pub fn landings(site: &Site, to: SocketAddr) -> [Landing; 2] {
    (site.client).run(|| Protocol::BOTH.map(|protocol| land(protocol, to, TIMEOUT).unwrap()))
}

/// New pods on `far`, each with a witness at [`WITNESS_PORT`].
pub fn witnesses<const N: usize>(site: &Site) -> ([Pod; N], [Witness; N]) {
    let pods = [(); N].map(|()| site.far.add_pod("witness"));
    let servers =
        (pods.each_ref()).map(|pod| Witness::start(&pod.using(site.family()), WITNESS_PORT));
    (pods, servers)
}
