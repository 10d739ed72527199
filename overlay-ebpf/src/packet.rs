//! Bounds-checked access to a packet, and the helpers that resize it.

use core::ffi::c_void;
use core::marker::PhantomData;
use core::mem::{MaybeUninit, offset_of};

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::bpf_adj_room_mode::BPF_ADJ_ROOM_MAC;
use aya_ebpf::bindings::{
    __sk_buff, BPF_CSUM_LEVEL_DEC, BPF_CSUM_LEVEL_RESET, BPF_F_ADJ_ROOM_DECAP_L3_IPV4,
    BPF_F_ADJ_ROOM_DECAP_L3_IPV6, BPF_F_ADJ_ROOM_ENCAP_L2_ETH, BPF_F_ADJ_ROOM_ENCAP_L3_IPV4,
    BPF_F_ADJ_ROOM_ENCAP_L3_IPV6, BPF_F_ADJ_ROOM_ENCAP_L4_UDP, BPF_F_ADJ_ROOM_FIXED_GSO,
    BPF_F_ADJ_ROOM_NO_CSUM_RESET, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, xdp_md,
};
use aya_ebpf::helpers::{
    bpf_csum_level, bpf_csum_update, bpf_l3_csum_replace, bpf_l4_csum_replace, bpf_skb_adjust_room,
    bpf_skb_change_head, bpf_skb_load_bytes, bpf_skb_pull_data, bpf_skb_store_bytes,
    bpf_xdp_adjust_head, bpf_xdp_get_buff_len, bpf_xdp_load_bytes,
};
use aya_ebpf::programs::{TcContext, XdpContext};
use overlay_common::address::{Address, Ipv4, Ipv6, Mac};
use overlay_common::flows::FlowKey;
use overlay_common::ip::{Ipv4Header, Ipv6Header};
use overlay_common::services::{self, Order};
use overlay_common::sweep::Request;
use overlay_common::wire::{Ethernet, Icmp, Tcp, Udp, Vxlan, overhead};

use crate::maps::Family;

/// Reads a field of a program's context. The verifier only accepts a plain load at a constant
/// offset, so the compiler must not merge or move it.
macro_rules! field {
    ($context:expr, $name:ident) => {
        // SAFETY: the kernel passes a valid context.
        unsafe { (&raw const (*$context).$name).read_volatile() }
    };
}

/// A type that may be read from a packet, and written to one.
///
/// # Safety
///
/// It must be made of integers, with no padding.
pub unsafe trait Plain: Copy {}

macro_rules! plain {
    ($($type:ty),+) => {$(
        // SAFETY: it is `repr(C)`, and its integers leave no gaps.
        unsafe impl Plain for $type {}
    )+};
}
plain!(Ethernet, Ipv4Header, Ipv6Header, Tcp, Udp, Icmp, Vxlan);
plain!(Request, services::Request);
plain!(u32, [u8; 4], [u32; 2], Ipv4, Ipv6, Mac);

// SAFETY: overlay-common asserts its size in both families.
unsafe impl<A: Family> Plain for FlowKey<A> {}
// SAFETY: as above.
unsafe impl<A: Family> Plain for Order<A> {}

/// A transport header's checksum.
#[derive(Clone, Copy)]
pub struct Checksum {
    offset: usize,
    flags: u32,
}

impl Checksum {
    #[inline(always)]
    pub fn of_tcp(header: usize) -> Self {
        let offset = header + offset_of!(Tcp, checksum);
        Self { offset, flags: 0 }
    }

    /// Zero means that there is none, and so it stays.
    #[inline(always)]
    pub fn of_udp(header: usize) -> Self {
        Self {
            offset: header + offset_of!(Udp, checksum),
            flags: BPF_F_MARK_MANGLED_0,
        }
    }

    #[inline(always)]
    pub fn of_icmp(header: usize) -> Self {
        let offset = header + offset_of!(Icmp, checksum);
        Self { offset, flags: 0 }
    }
}

/// The part of a packet that can be read in place. It borrows the packet, which therefore cannot be
/// written, pulled or resized meanwhile.
#[derive(Clone, Copy)]
pub struct Bytes<'packet> {
    start: usize,
    end: usize,
    packet: PhantomData<&'packet [u8]>,
}

impl<'packet> Bytes<'packet> {
    #[inline(always)]
    fn new(start: u32, end: u32) -> Self {
        Self {
            start: start as usize,
            end: end as usize,
            packet: PhantomData,
        }
    }

    #[inline(always)]
    fn pointer<T: Plain>(self, offset: usize) -> Option<*mut T> {
        let address = self.start + offset;
        if address + size_of::<T>() > self.end {
            return None;
        }
        Some(address as *mut T)
    }

    #[inline(always)]
    pub fn at<T: Plain>(self, offset: usize) -> Option<&'packet T> {
        // SAFETY: the range is inside the packet, which is borrowed, and any bytes are a valid `T`.
        // x86-64 and arm64 load them at any alignment.
        Some(unsafe { &*self.pointer(offset)? })
    }
}

/// The same for writing, one header at a time.
pub struct BytesMut<'packet>(Bytes<'packet>);

impl BytesMut<'_> {
    #[inline(always)]
    pub fn as_bytes(&self) -> Bytes<'_> {
        self.0
    }

    #[inline(always)]
    pub fn at<T: Plain>(&mut self, offset: usize) -> Option<&mut T> {
        // SAFETY: as for reading, and the packet is borrowed exclusively.
        Some(unsafe { &mut *self.0.pointer(offset)? })
    }
}

/// A packet at either kind of hook.
pub trait Packet: EbpfContext {
    /// Copies its first `length` bytes.
    ///
    /// # Safety
    ///
    /// `context` must be of this kind, and `to` must have that much room.
    unsafe fn copy_start(context: *mut c_void, to: *mut c_void, length: u64) -> bool;
}

impl Packet for Skb {
    #[inline(always)]
    unsafe fn copy_start(context: *mut c_void, to: *mut c_void, length: u64) -> bool {
        // SAFETY: the caller vouches for it.
        unsafe { bpf_skb_load_bytes(context, 0, to, length as u32) == 0 }
    }
}

impl Packet for XdpBuffer {
    #[inline(always)]
    unsafe fn copy_start(context: *mut c_void, to: *mut c_void, length: u64) -> bool {
        // SAFETY: the caller vouches for it.
        unsafe { bpf_xdp_load_bytes(context.cast(), 0, to, length as u32) == 0 }
    }
}

/// A packet at a TC hook.
pub struct Skb(*mut __sk_buff);

impl EbpfContext for Skb {
    #[inline(always)]
    fn as_ptr(&self) -> *mut c_void {
        self.0.cast()
    }
}

impl Skb {
    /// Takes the context, so that there is no second way to the packet.
    #[inline(always)]
    pub fn new(context: TcContext) -> Self {
        Self(context.skb.skb)
    }

    #[inline(always)]
    pub fn length(&self) -> u32 {
        field!(self.0, len)
    }

    #[inline(always)]
    pub fn ifindex(&self) -> u32 {
        field!(self.0, ifindex)
    }

    /// Whether the host made it, and did not receive it.
    #[inline(always)]
    pub fn is_from_this_host(&self) -> bool {
        field!(self.0, ingress_ifindex) == 0
    }

    #[inline(always)]
    pub fn ethertype(&self) -> u16 {
        field!(self.0, protocol) as u16
    }

    /// The kernel moves a VLAN tag out of the frame before TC, and puts it back on transmission.
    #[inline(always)]
    pub fn has_vlan_tag(&self) -> bool {
        field!(self.0, vlan_present) != 0
    }

    /// Whether the frame is untagged and for this device's own MAC.
    #[inline(always)]
    pub fn is_for_this_device(&self) -> bool {
        const PACKET_HOST: u32 = 0;
        field!(self.0, pkt_type) == PACKET_HOST && !self.has_vlan_tag()
    }

    /// The payload of each segment, or zero if this is a single packet.
    #[inline(always)]
    pub fn gso_size(&self) -> u32 {
        field!(self.0, gso_size)
    }

    #[inline(always)]
    pub fn mark(&self) -> u32 {
        field!(self.0, mark)
    }

    #[inline(always)]
    pub fn set_mark(&self, mark: u32) {
        // SAFETY: the context is valid, and TC programs may write this field.
        unsafe { (&raw mut (*self.0).mark).write_volatile(mark) }
    }

    /// A number that only TC reads, so it can tell one of our hooks something from another.
    #[inline(always)]
    pub fn tc_index(&self) -> u32 {
        field!(self.0, tc_index)
    }

    #[inline(always)]
    pub fn set_tc_index(&self, index: u32) {
        // SAFETY: the context is valid, and TC programs may write this field.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(index) }
    }

    /// Copies from anywhere in the packet.
    #[inline(always)]
    pub fn copy_at<T: Plain>(&self, offset: usize) -> Option<T> {
        let (mut copy, size) = (MaybeUninit::<T>::uninit(), size_of::<T>() as u32);
        // SAFETY: the context is valid, and the size is the buffer's. On success the helper has
        // filled it, and any bytes are a valid `T`.
        unsafe {
            let buffer = copy.as_mut_ptr().cast();
            (bpf_skb_load_bytes(self.0.cast(), offset as u32, buffer, size) == 0)
                .then(|| copy.assume_init())
        }
    }

    /// Writes anywhere in the packet, and mends no checksum.
    #[inline(always)]
    pub fn store<T: Plain>(&mut self, offset: usize, value: &T) -> bool {
        let (from, size) = (core::ptr::from_ref(value).cast(), size_of::<T>() as u32);
        // SAFETY: the context is valid, and the size is the value's.
        unsafe { bpf_skb_store_bytes(self.0, offset as u32, from, size, 0) == 0 }
    }

    /// `sum` is what a change has added to the IPv4 header's sum.
    #[inline(always)]
    pub fn mend_header_checksum(&mut self, offset: usize, sum: u32) -> bool {
        // SAFETY: the context is valid.
        unsafe { bpf_l3_csum_replace(self.0, offset as u32, 0, sum.into(), 0) == 0 }
    }

    /// The same for a change to the bytes that a transport checksum covers.
    #[inline(always)]
    pub fn mend_for_content(&mut self, Checksum { offset, flags }: Checksum, sum: u32) -> bool {
        // SAFETY: the context is valid.
        unsafe { bpf_l4_csum_replace(self.0, offset as u32, 0, sum.into(), flags.into()) == 0 }
    }

    /// The same for a change to its pseudo-header.
    #[inline(always)]
    pub fn mend_for_address(&mut self, mut checksum: Checksum, sum: u32) -> bool {
        checksum.flags |= BPF_F_PSEUDO_HDR;
        self.mend_for_content(checksum, sum)
    }

    #[inline(always)]
    pub fn bytes(&self) -> Bytes<'_> {
        Bytes::new(field!(self.0, data), field!(self.0, data_end))
    }

    #[inline(always)]
    pub fn bytes_mut(&mut self) -> BytesMut<'_> {
        BytesMut(self.bytes())
    }

    /// Makes the first `wanted` bytes readable, even if the driver left them in pages.
    #[inline(always)]
    pub fn pull(&mut self, wanted: usize) {
        // Each piece of such a packet, as SCTP makes them, is a packet of its own. After a pull
        // from one, the kernel panics when it cuts them apart.
        const GSO_BY_FRAGS: u32 = 0xffff;
        let bytes = self.bytes();
        if bytes.start + wanted <= bytes.end {
            return;
        }
        let wanted = wanted.min(self.length() as usize);
        if bytes.start + wanted > bytes.end && self.gso_size() != GSO_BY_FRAGS {
            // SAFETY: the context is valid. On failure the caller's bounds checks fail.
            unsafe { bpf_skb_pull_data(self.0, wanted as u32) };
        }
    }

    /// Makes room for the tunnel headers after the Ethernet header, and tells GSO about them.
    #[inline(always)]
    pub fn grow_for_vxlan<Outer: Address>(&mut self) -> bool {
        const INNER_L2_LENGTH_SHIFT: u32 = 56;
        // The pod's MTU already leaves room, so segments keep their size.
        let flags = BPF_F_ADJ_ROOM_FIXED_GSO
            | if Outer::IS_V6 {
                BPF_F_ADJ_ROOM_ENCAP_L3_IPV6
            } else {
                BPF_F_ADJ_ROOM_ENCAP_L3_IPV4
            }
            | BPF_F_ADJ_ROOM_ENCAP_L4_UDP
            | BPF_F_ADJ_ROOM_ENCAP_L2_ETH;
        let flags = u64::from(flags) | (Ethernet::LEN as u64) << INNER_L2_LENGTH_SHIFT;
        // SAFETY: the context is valid.
        unsafe {
            bpf_skb_adjust_room(self.0, overhead::<Outer>() as i32, BPF_ADJ_ROOM_MAC, flags) == 0
        }
    }

    /// For a packet that begins with its IP header.
    #[inline(always)]
    pub fn grow_for_ethernet(&mut self) -> bool {
        // SAFETY: the context is valid.
        unsafe { bpf_skb_change_head(self.0, Ethernet::LEN as u32, 0) == 0 }
    }

    /// Removes the tunnel headers after the Ethernet header.
    #[inline(always)]
    pub fn strip_vxlan<Outer: Address, Inner: Address>(&mut self, more_flags: u32) -> bool {
        // A kernel that lacks these flags refuses, and the packet takes the kernel path.
        let family = match (Outer::IS_V6, Inner::IS_V6) {
            (true, false) => BPF_F_ADJ_ROOM_DECAP_L3_IPV4,
            (false, true) => BPF_F_ADJ_ROOM_DECAP_L3_IPV6,
            _ => 0,
        };
        let flags = u64::from(
            BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_NO_CSUM_RESET | family | more_flags,
        );
        // SAFETY: the context is valid.
        unsafe {
            if bpf_skb_adjust_room(
                self.0,
                -(overhead::<Outer>() as i32),
                BPF_ADJ_ROOM_MAC,
                flags,
            ) != 0
            {
                return false;
            }
            // One of the checksums that the NIC vouched for was the outer UDP's.
            bpf_csum_level(self.0, BPF_CSUM_LEVEL_DEC.into());
        }
        true
    }

    /// Keeps the sum of the whole packet right, where the NIC supplied one.
    #[inline(always)]
    pub fn add_to_nic_checksum(&self, difference: u32) {
        // SAFETY: the context is valid.
        unsafe { bpf_csum_update(self.0, difference) };
    }

    /// Makes the receiver verify checksums itself.
    #[inline(always)]
    pub fn reset_checksum_level(&self) {
        // SAFETY: the context is valid.
        unsafe { bpf_csum_level(self.0, BPF_CSUM_LEVEL_RESET.into()) };
    }
}

/// A packet at the XDP hook.
pub struct XdpBuffer(*mut xdp_md);

impl EbpfContext for XdpBuffer {
    #[inline(always)]
    fn as_ptr(&self) -> *mut c_void {
        self.0.cast()
    }
}

impl XdpBuffer {
    #[inline(always)]
    pub fn new(context: XdpContext) -> Self {
        Self(context.ctx)
    }

    #[inline(always)]
    pub fn length(&self) -> u32 {
        // SAFETY: the context is valid.
        unsafe { bpf_xdp_get_buff_len(self.0) as u32 }
    }

    #[inline(always)]
    pub fn bytes(&self) -> Bytes<'_> {
        Bytes::new(field!(self.0, data), field!(self.0, data_end))
    }

    #[inline(always)]
    pub fn bytes_mut(&mut self) -> BytesMut<'_> {
        BytesMut(self.bytes())
    }

    /// Removes the outer headers, which leaves the inner Ethernet header first.
    #[inline(always)]
    pub fn strip_vxlan<Outer: Address>(&mut self) -> bool {
        // SAFETY: the context is valid.
        unsafe { bpf_xdp_adjust_head(self.0, overhead::<Outer>() as i32) == 0 }
    }
}
