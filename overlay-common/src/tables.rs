//! What the agent and the plugin tell the programs. Numbers are in host order. Maps keyed by
//! address exist once per family and end in `_v4` or `_v6`; a node has one entry for each of its subnets.

use crate::address::{Address, Ipv4, Ipv6, Mac};

/// This node's ends of the tunnel. The address is zero in a family that has none.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub endpoint: Ipv4,
    pub vni: u32,
    pub port: u16,
    pub vtep_mac: Mac,
    /// Further `bpf_skb_adjust_room` flags for decapsulation, where the kernel has them.
    pub shrink_flags: u32,
    /// The source MAC by which TC knows a frame that XDP has stripped; zero without XDP. XDP drops
    /// any frame that arrives with it, and it is a secret for the moments when XDP is not attached.
    /// XDP metadata would serve too, but not every driver and kernel offers it.
    pub xdp_signature: Mac,
    /// Not zero if some peers send without a tunnel.
    pub direct_routing: u16,
    pub endpoint_v6: Ipv6,
    pub vtep_mac_v6: Mac,
    /// By the programs. The agent notes here which packet marks they were loaded with.
    pub unused: u16,
}

impl Settings {
    #[inline(always)]
    pub fn endpoint_in<Outer: Address>(&self) -> Outer {
        Outer::pick(&self.endpoint, &self.endpoint_v6)
    }

    #[inline(always)]
    pub fn vtep_mac_in<Outer: Address>(&self) -> &Mac {
        if Outer::IS_V6 {
            &self.vtep_mac_v6
        } else {
            &self.vtep_mac
        }
    }

    #[inline(always)]
    pub const fn uses_xdp(&self) -> bool {
        self.xdp_signature.octets[0] != 0
    }
}

/// The owner of a subnet.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    /// Zero if the subnet is reached over IPv6.
    pub endpoint: Ipv4,
    pub vtep_mac: Mac,
    /// The largest inner packet to send there.
    pub mtu: u16,
    /// One of the constants below.
    pub kind: u32,
    /// For [`Self::DIRECT`], the device on the link that both nodes share. For [`Self::KERNEL`], a
    /// WireGuard device, or zero.
    pub link: u32,
    pub endpoint_v6: Ipv6,
}

impl Peer {
    /// Another node, reached through VXLAN.
    pub const TUNNEL: u32 = 1;
    /// This node. The entry hides any shorter prefix, and no tunnel packet may claim a source in it.
    pub const LOCAL: u32 = 2;
    /// Another node, to which only one of the kernel's tunnel devices can send. A release that knows
    /// no WireGuard leaves these to the host's routes, and so sends nothing in clear.
    pub const KERNEL: u32 = 3;
    /// Another node on the same link, reached with no tunnel.
    pub const DIRECT: u32 = 4;

    /// Whether the programs can send to it.
    #[inline(always)]
    pub const fn has_fast_path(&self) -> bool {
        self.kind != Self::LOCAL && (self.kind != Self::KERNEL || self.link != 0)
    }

    #[inline(always)]
    pub const fn is_over_v6(&self) -> bool {
        self.endpoint.raw() == 0
    }

    #[inline(always)]
    pub fn endpoint_in<Outer: Address>(&self) -> Outer {
        Outer::pick(&self.endpoint, &self.endpoint_v6)
    }

    #[inline(always)]
    pub fn is_at<Outer: Address>(&self, address: &Outer) -> bool {
        self.is_over_v6() == Outer::IS_V6 && self.endpoint_in::<Outer>().matches(address)
    }
}

/// A pod on this node.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    /// The host end of the pod's veth.
    pub ifindex: u32,
    /// The host's number for the pod's network namespace, to look up the pod's sockets.
    pub netns_id: u32,
    pub mac: Mac,
    pub host_mac: Mac,
    /// Not zero if all of the pod's traffic must cross the host stack.
    pub kernel_path: u32,
}

/// One CPU's memory of the way to a remote pod. It is good for one kernel tick, so a changed peer,
/// route or next-hop MAC takes effect without the agent.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Route<A> {
    /// The coarse clock when the entry was made.
    pub tick: u64,
    pub remote_pod: A,
    /// The NIC to leave by. Zero until the kernel has named it and the MACs.
    pub ifindex: u32,
    pub nic_mac: Mac,
    pub next_hop_mac: Mac,
    /// The largest outer packet on that route.
    pub path_mtu: u16,
    /// The next outer IP id. Consecutive ids let the receiver's GRO merge packets.
    pub next_id: u16,
    pub peer: Peer,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub packets: u64,
    pub bytes: u64,
}

crate::map_types!(Settings = 52, Peer = 36, Pod = 24, Count = 16);
