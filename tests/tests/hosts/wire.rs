//! Puts built frames on the lab's wires, and reads what arrives.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use etherparse::IpEcn;
use nix::sys::socket::{setsockopt, sockopt};
use overlay_tests::{Host, NIC, Namespace, Node, VXLAN_DEVICE};
use socket2::{Domain, Protocol, SockAddr, SockAddrStorage, Socket, Type};

use crate::checks::PATIENCE;
use crate::frames::{Flow, IP, Link, Mac, Packet, Tunnel, VXLAN_HEADER, VXLAN_PORT};

pub fn v4(host: &Host) -> Ipv4Addr {
    match host.address {
        IpAddr::V4(address) => address,
        IpAddr::V6(address) => panic!("{address} is no IPv4 address"),
    }
}

pub fn mac(machine: &Namespace, device: &str) -> Mac {
    let text = machine.read(format!("/sys/class/net/{device}/address"));
    let text = text.expect("the device exists");
    std::array::from_fn(|at| u8::from_str_radix(&text[3 * at..][..2], 16).expect("a MAC"))
}

/// The hop between two machines on one switch.
pub fn link(from: &Host, to: &Host) -> Link {
    Link {
        from: mac(from, NIC),
        to: mac(to, NIC),
    }
}

/// The headers that `from` would put on a packet for `to`, were it a node.
pub fn tunnel(from: &Host, to: &Node) -> Tunnel {
    let mut outer = Flow::new(v4(from), v4(to));
    outer.to.set_port(VXLAN_PORT);
    Tunnel {
        link: link(from, to),
        outer,
        id: 1,
        ecn: IpEcn::NotEct,
        vxlan: VXLAN_HEADER,
        inner_link: Link {
            from: [2, 0, 0, 0, 0, 1],
            to: mac(to, VXLAN_DEVICE),
        },
    }
}

/// A packet socket on one device, for IPv4 frames. It hears only those that come in.
pub struct Port(Socket);

impl Port {
    pub fn open(machine: &Namespace, device: &str) -> Self {
        let ipv4 = (libc::ETH_P_IP as u16).to_be();
        let index = machine.read(format!("/sys/class/net/{device}/ifindex"));
        let mut storage = SockAddrStorage::zeroed();
        // SAFETY: the storage has room for any kind of address, and zeroes are a valid one.
        let address = unsafe { storage.view_as::<libc::sockaddr_ll>() };
        address.sll_family = libc::AF_PACKET as u16;
        address.sll_protocol = ipv4;
        address.sll_ifindex = index.unwrap().trim().parse().unwrap();
        // SAFETY: the storage holds a `sockaddr_ll`, and this is its length.
        let address = unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32) };
        let deaf = Some(Protocol::from(0));
        let socket = machine.run(|| Socket::new(Domain::PACKET, Type::RAW, deaf));
        let socket = socket.expect("root may open a packet socket");
        setsockopt(&socket, sockopt::RcvBufForce, &(16 << 20)).expect("root may set any buffer");
        socket.bind(&address).unwrap();
        Self(socket)
    }

    pub fn send(&self, frame: &[u8]) {
        self.0.send(frame).expect("the frame fits the device");
    }

    /// Makes every later frame arrive with only its Ethernet header in the linear area, as some
    /// drivers deliver them. The kernel splits only frames that are longer than a page.
    pub fn paged(self) -> impl Fn(&[u8]) {
        const PACKET_VNET_HDR: i32 = 15;
        let (socket, on) = (self.0.as_raw_fd(), 1_i32);
        // SAFETY: the option takes an `int`, and this is its size.
        let result = unsafe {
            libc::setsockopt(
                socket,
                libc::SOL_PACKET,
                PACKET_VNET_HDR,
                (&raw const on).cast(),
                4,
            )
        };
        assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
        // A `virtio_net_hdr` that gives nothing but the length of the linear part.
        let mut header = [0; 10];
        header[2..4].copy_from_slice(&(IP as u16).to_ne_bytes());
        move |frame| self.send(&[&header, frame].concat())
    }

    pub fn receive(&self, timeout: Duration) -> Option<Vec<u8>> {
        self.0.set_read_timeout(Some(timeout)).unwrap();
        let mut frame = vec![0; 1 << 16];
        let length = (&self.0).read(&mut frame).ok()?;
        frame.truncate(length);
        Some(frame)
    }
}

/// A UDP socket on the host's address, which waits patiently.
pub fn listen(host: &Host) -> UdpSocket {
    let socket = host.run(|| UdpSocket::bind(host.at(0))).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20)).expect("root may set any buffer");
    socket
}

/// A datagram for `listener`.
pub fn datagram(source: Ipv4Addr, listener: &UdpSocket, payload: &[u8]) -> Packet {
    let to = listener.local_addr().unwrap();
    Flow {
        to,
        ..Flow::new(source, to.ip())
    }
    .udp_with(payload)
}

#[track_caller]
pub fn next_datagram(listener: &UdpSocket) -> Vec<u8> {
    let mut buffer = vec![0; 1 << 16];
    let length = listener.recv(&mut buffer).expect("a datagram arrives");
    buffer.truncate(length);
    buffer
}
