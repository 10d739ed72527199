//! Plays a pod's side of its veth from the host, where the agent may not enter the pod: makes a frame
//! arrive as if the pod had sent it, and watches what the host sends to it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use nix::sys::socket::{LinkAddr, recvfrom};
use socket2::{Domain, SockFilter, Socket, Type};

use super::bpf;

pub struct Injector(OwnedFd);

impl Injector {
    pub fn at(ifindex: u32) -> io::Result<Self> {
        const MOVE: u64 = 0xb7;
        const CALL: u64 = 0x85;
        const EXIT: u64 = 0x95;
        const CLONE_REDIRECT: u32 = 13;
        const INGRESS: u32 = 1;
        let instruction =
            |code, register: u64, value: u32| code | register << 8 | u64::from(value) << 32;
        let program = [
            instruction(MOVE, 2, ifindex),
            instruction(MOVE, 3, INGRESS),
            instruction(CALL, 0, CLONE_REDIRECT),
            instruction(MOVE, 0, 0),
            EXIT,
        ];
        bpf::load_classifier(&program).map(Self)
    }

    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        bpf::run(self.0.as_fd(), frame)
    }
}

/// Sees ARP, and the packets that have one port, as they leave by any device.
pub struct Watcher(Socket);

impl Watcher {
    pub fn of_port(port: u16, patience: Duration) -> io::Result<Self> {
        const LOAD_HALF: u16 = 0x28;
        const IF_EQUAL: u16 = 0x15;
        const RETURN: u16 = 0x06;
        const ETHERTYPE: u32 = 12;
        // The destination port, then the source port that an ICMP error quotes, for each family. A
        // load past the end rejects the frame, so they ascend.
        let ports = [36, 56, 62, 102].map(|offset| (offset, port.into()));
        let wanted = [(ETHERTYPE, libc::ETH_P_ARP as u32)]
            .into_iter()
            .chain(ports);
        let mut filter = vec![
            SockFilter::new(
                LOAD_HALF,
                0,
                0,
                (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE) as u32,
            ),
            SockFilter::new(IF_EQUAL, 1, 0, libc::PACKET_OUTGOING.into()),
            SockFilter::new(RETURN, 0, 0, 0),
        ];
        filter.extend(wanted.flat_map(|(offset, value)| {
            [
                SockFilter::new(LOAD_HALF, 0, 0, offset),
                SockFilter::new(IF_EQUAL, 0, 1, value),
                SockFilter::new(RETURN, 0, 0, 256),
            ]
        }));
        filter.push(SockFilter::new(RETURN, 0, 0, 0));
        let all = i32::from((libc::ETH_P_ALL as u16).to_be());
        let socket = Socket::new(Domain::PACKET, Type::RAW, Some(all.into()))?;
        socket.attach_filter(&filter)?;
        socket.set_read_timeout(Some(patience))?;
        Ok(Self(socket))
    }

    /// A device's index and the start of a frame. `None` once nothing has come for the patience.
    pub fn next(&self) -> Option<(u32, Vec<u8>)> {
        let mut frame = [0; 256];
        let (length, from) = recvfrom::<LinkAddr>(self.0.as_raw_fd(), &mut frame).ok()?;
        Some((from?.ifindex() as u32, frame[..length].into()))
    }
}
