//! Safe forms of the kernel's helpers for time, routing, sockets and redirects.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{
    BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS, BPF_TCP_LISTEN, BPF_TCP_SYN_SENT,
    bpf_fib_lookup as FibLookup, bpf_redir_neigh,
};
use aya_ebpf::helpers::{
    bpf_fib_lookup, bpf_get_prandom_u32, bpf_ktime_get_coarse_ns, bpf_ktime_get_ns, bpf_redirect,
    bpf_redirect_neigh, bpf_redirect_peer, bpf_sk_lookup_tcp, bpf_sk_release,
};
use overlay_common::address::{Address, Mac};
use overlay_common::flows::Dial;
use overlay_common::tables::{Peer, Settings};
use overlay_common::wire::PROTOCOL_UDP;

use crate::packet::Skb;

/// Nanoseconds since boot. The value changes once per kernel tick, every 1 to 10 ms.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_ktime_get_coarse_ns() }
}

#[inline(always)]
pub fn exact_now() -> u64 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_get_prandom_u32() }
}

/// Sends the packet out of a device as it is.
#[inline(always)]
pub fn transmit(ifindex: u32) -> i32 {
    // SAFETY: the helper takes only numbers.
    unsafe { bpf_redirect(ifindex, 0) as i32 }
}

/// Makes the packet arrive at the far end of a veth, without a turn in the backlog queue.
#[inline(always)]
pub fn deliver(ifindex: u32) -> i32 {
    // SAFETY: the helper takes only numbers.
    unsafe { bpf_redirect_peer(ifindex, 0) as i32 }
}

/// The routing table's answer for a tunnel packet.
pub struct NextHop {
    lookup: FibLookup,
    resolved: bool,
}

impl NextHop {
    /// `spread` picks among equal routes, where the host hashes on ports.
    #[inline(always)]
    pub fn find(skb: &Skb, settings: &Settings, peer: &Peer, spread: u16) -> Option<Self> {
        const LOOPBACK: u32 = 1;
        // SAFETY: the structure is made of integers.
        let mut lookup: FibLookup = unsafe { core::mem::zeroed() };
        lookup.l4_protocol = PROTOCOL_UDP;
        lookup.sport = spread;
        lookup.dport = settings.port.to_be();
        // Routing rules see the host's own packets as coming from loopback.
        lookup.ifindex = LOOPBACK;
        // With a length, the kernel reports the route's MTU.
        lookup.__bindgen_anon_1.tot_len = 1;
        (
            lookup.family,
            lookup.__bindgen_anon_3.ipv6_src,
            lookup.__bindgen_anon_4.ipv6_dst,
        ) = match peer.is_over_v6() {
            true => (
                AF_INET6,
                settings.endpoint_v6.words(),
                peer.endpoint_v6.words(),
            ),
            false => (AF_INET, settings.endpoint.words(), peer.endpoint.words()),
        };
        let resolved = look_up(skb, &mut lookup)?;
        Some(Self { lookup, resolved })
    }

    /// The NIC's MAC, the next hop's, and the route's MTU: known once the neighbour has answered.
    #[inline(always)]
    pub fn link(&self) -> Option<(Mac, Mac, u16)> {
        let mac = |octets| Mac { octets };
        // SAFETY: both members of the union are the same integer type.
        let mtu = unsafe { self.lookup.__bindgen_anon_1.mtu_result };
        self.resolved
            .then_some((mac(self.lookup.smac), mac(self.lookup.dmac), mtu))
    }

    #[inline(always)]
    pub fn neighbour(&self) -> Neighbour {
        Neighbour {
            ifindex: self.lookup.ifindex,
            family: self.lookup.family.into(),
            // SAFETY: the union is made of integers. Its longer member covers both families, and
            // an IPv4 route may have an IPv6 gateway.
            address: unsafe { self.lookup.__bindgen_anon_4.ipv6_dst },
        }
    }
}

/// Whether the host's route to `address` leads through the device that the packet came by.
#[inline(always)]
pub fn is_behind_sender<A: Address>(skb: &Skb, address: &A) -> bool {
    // SAFETY: the structure is made of integers.
    let mut lookup: FibLookup = unsafe { core::mem::zeroed() };
    lookup.family = if A::IS_V6 { AF_INET6 } else { AF_INET };
    lookup.ifindex = skb.ifindex();
    lookup.__bindgen_anon_4.ipv6_dst = address.words();
    look_up(skb, &mut lookup).is_some() && lookup.ifindex == skb.ifindex()
}

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

/// `None` if there is no route, else whether its neighbour has answered.
#[inline(always)]
fn look_up(skb: &Skb, lookup: &mut FibLookup) -> Option<bool> {
    let size = size_of::<FibLookup>() as i32;
    // SAFETY: the context is valid, and the size is the structure's.
    let result = unsafe { bpf_fib_lookup(skb.as_ptr(), lookup, size, 0) } as u32;
    let resolved = result == BPF_FIB_LKUP_RET_SUCCESS;
    (resolved || result == BPF_FIB_LKUP_RET_NO_NEIGH).then_some(resolved)
}

/// After `ifindex`, this is the kernel's `bpf_redir_neigh`.
#[repr(C)]
#[derive(Default)]
pub struct Neighbour {
    pub ifindex: u32,
    family: u32,
    address: [u32; 4],
}

impl Neighbour {
    /// Sends the packet through the neighbour table, which resolves the MAC or checks that it
    /// still answers.
    #[inline(always)]
    pub fn transmit(&mut self) -> i32 {
        let (ifindex, size) = (self.ifindex, size_of::<bpf_redir_neigh>() as i32);
        // SAFETY: that many bytes follow, laid out as the helper expects.
        unsafe { bpf_redirect_neigh(ifindex, (&raw mut *self).byte_add(4).cast(), size, 0) as i32 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Connection {
    Absent,
    Connecting,
    Open,
}

/// Asks the pod's own network stack about a connection.
#[inline(always)]
pub fn connection<A: Address>(skb: &Skb, dial: &Dial<A>) -> Connection {
    match socket_state(skb, dial) {
        None | Some(BPF_TCP_LISTEN) => Connection::Absent,
        Some(BPF_TCP_SYN_SENT) => Connection::Connecting,
        Some(_) => Connection::Open,
    }
}

#[inline(always)]
pub fn has_listener<A: Address>(skb: &Skb, dial: &Dial<A>) -> bool {
    socket_state(skb, dial) == Some(BPF_TCP_LISTEN)
}

#[inline(always)]
fn socket_state<A: Address>(skb: &Skb, dial: &Dial<A>) -> Option<u32> {
    /// A member of `bpf_sock_tuple`, for a packet that arrives at the socket.
    #[repr(C)]
    struct Tuple<A> {
        addresses: [A; 2],
        ports: [u16; 2],
    }
    let mut tuple = Tuple {
        addresses: [dial.remote, dial.pod],
        ports: [dial.remote_port.to_be(), dial.pod_port.to_be()],
    };
    // SAFETY: the size is the tuple's, and a socket that is found is read once and released.
    unsafe {
        let socket = bpf_sk_lookup_tcp(
            skb.as_ptr(),
            (&raw mut tuple).cast(),
            size_of::<Tuple<A>>() as u32,
            dial.netns_id.into(),
            0,
        );
        if socket.is_null() {
            return None;
        }
        let state = (*socket).state;
        bpf_sk_release(socket.cast());
        Some(state)
    }
}
