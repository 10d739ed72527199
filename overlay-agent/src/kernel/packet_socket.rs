//! Sees every frame that crosses one device, as tcpdump does: what arrives before any program has
//! run, and what leaves after they all have.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::sys::socket::sockopt::{RcvBufForce, ReceiveTimestampns};
use nix::sys::socket::{
    AddressFamily, ControlMessageOwned, LinkAddr, MsgFlags, SockFlag, SockType, recvmsg,
    setsockopt, socket,
};

/// The kernel doubles it.
const BUFFER_BYTES: usize = 4 << 20;
/// Less than the kernel charges for a frame beside its bytes.
const OVERHEAD: usize = 256;

pub struct PacketSocket {
    socket: OwnedFd,
    buffer: Vec<u8>,
}

pub struct Frame {
    pub time: SystemTime,
    pub is_outgoing: bool,
    /// Of the whole frame, of which `bytes` is the start.
    pub length: u32,
    pub bytes: Vec<u8>,
}

impl PacketSocket {
    pub fn open(ifindex: u32, snap_length: u32) -> io::Result<Self> {
        // With no protocol yet, it gets nothing from other devices.
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let socket = socket(AddressFamily::Packet, SockType::Raw, flags, None)?;
        setsockopt(&socket, RcvBufForce, &BUFFER_BYTES)?;
        setsockopt(&socket, ReceiveTimestampns, &true)?;
        let device = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
            sll_ifindex: ifindex as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let (address, size) = ((&raw const device).cast(), size_of_val(&device) as u32);
        // SAFETY: the size is the address's, which the kernel only reads.
        Errno::result(unsafe { libc::bind(socket.as_raw_fd(), address, size) })?;
        let buffer = vec![0; snap_length as usize];
        Ok(Self { socket, buffer })
    }

    /// The frames that have come since the last call.
    pub fn drain(&mut self) -> Vec<Frame> {
        // A flood would refill the buffer as fast as it is read.
        let (mut frames, mut room) = (Vec::new(), 2 * BUFFER_BYTES);
        while room > 0 {
            match self.receive() {
                Ok(frame) => {
                    room = room.saturating_sub(frame.length as usize + OVERHEAD);
                    frames.push(frame);
                }
                // It is said once, ahead of the frames that still wait.
                Err(Errno::ENETDOWN) => {}
                Err(_) => break,
            }
        }
        frames
    }

    fn receive(&mut self) -> nix::Result<Frame> {
        let mut control = nix::cmsg_space!(libc::timespec);
        let parts = &mut [IoSliceMut::new(&mut self.buffer)];
        let (fd, whole_length) = (self.socket.as_raw_fd(), MsgFlags::MSG_TRUNC);
        let message = recvmsg::<LinkAddr>(fd, parts, Some(&mut control), whole_length)?;
        let time = match message.cmsgs()?.next() {
            Some(ControlMessageOwned::ScmTimestampns(time)) => {
                SystemTime::UNIX_EPOCH + Duration::from(time)
            }
            _ => SystemTime::now(),
        };
        let (length, kind) = (message.bytes, message.address.map(|from| from.pkttype()));
        Ok(Frame {
            time,
            is_outgoing: kind == Some(libc::PACKET_OUTGOING),
            length: length as u32,
            bytes: self.buffer[..length.min(self.buffer.len())].into(),
        })
    }

    /// How many frames have found the buffer full since the last call.
    pub fn take_lost(&self) -> u64 {
        let mut counts = libc::tpacket_stats {
            tp_packets: 0,
            tp_drops: 0,
        };
        let (fd, mut size) = (self.socket.as_raw_fd(), size_of_val(&counts) as u32);
        let (level, name) = (libc::SOL_PACKET, libc::PACKET_STATISTICS);
        // SAFETY: the kernel writes no more than `size` bytes.
        unsafe { libc::getsockopt(fd, level, name, (&raw mut counts).cast(), &raw mut size) };
        counts.tp_drops.into()
    }
}
