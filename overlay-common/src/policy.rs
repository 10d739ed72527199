//! The maps by which the programs enforce NetworkPolicy. docs/architecture.md explains them. Times
//! are nanoseconds of `CLOCK_MONOTONIC_COARSE`, and an [`Ipv6`] field holds an IPv4 address in its
//! mapped form.
//!
//! These are for overlay's own programs, and no stable interface.

use crate::address::{Address, Ipv6};

/// Names the maps' pin directory. Raise it with any change to their layout.
pub const VERSION: u32 = 1;

/// Of each trie, which takes memory only for the entries that it has.
pub const MAX_ROWS: usize = 1 << 20;
/// In each family. The agent makes these maps once a pod is isolated.
pub const MAX_FLOWS: u32 = 1 << 19;
/// So that one pod cannot use up the others' room.
pub const FLOWS_PER_POD: u64 = 1 << 18;
pub const POD_SLOTS: usize = 1 << 12;
pub const RECENT_FLOWS: usize = 1 << 13;
pub const MAX_DENIALS: usize = 1 << 10;
pub const MAX_FRAGMENTED: usize = 1 << 8;

/// Pods that share a slot also share [`FLOWS_PER_POD`].
#[inline(always)]
pub fn pod_slot(pod: impl Address) -> u32 {
    pod.number() % POD_SLOTS as u32
}

/// The generation rises with each change of the tables. While it is odd they may be half written,
/// and nftables judges new flows.
#[inline(always)]
pub const fn is_paused(generation: u64) -> bool {
    generation & 1 != 0
}

pub const INGRESS: u32 = 1;
pub const EGRESS: u32 = 2;

/// A local pod whose rules, if it has any, are in the maps.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subject {
    /// Tells the pod from an earlier one with its address.
    pub ifindex: u32,
    /// [`INGRESS`] and [`EGRESS`].
    pub isolated: u32,
}

/// Leads to an address's class. Addresses share one if no rule of this node tells them apart.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClassKey {
    pub is_v6: u32,
    pub address: [u32; 4],
}

impl ClassKey {
    pub const BITS_BEFORE_ADDRESS: u32 = 32;
}

/// The class of an address that has no entry.
pub const NO_CLASS: u32 = 1;

/// Leads to the number of a list of ports.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GrantKey {
    pub pod: Ipv6,
    pub direction: u32,
    pub class: u32,
}

impl GrantKey {
    /// An entry of this length stands for the classes that have none of their own.
    pub const BITS_BEFORE_CLASS: u32 = 160;
    pub const BITS: u32 = 192;
}

/// It has an entry if the list has the port.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortKey {
    pub list: u32,
    pub protocol: u16,
    /// In network order.
    pub port: [u8; 2],
}

impl PortKey {
    pub const BITS_BEFORE_PORT: u32 = 48;
    pub const BITS: u32 = 64;
}

/// An allowed flow of an isolated pod, keyed as the pod sends it on the wire. Each flag is a byte,
/// so that two CPUs can set two at once.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Permit {
    /// Of the tables that last allowed it.
    pub generation: u64,
    pub seen: u64,
    pub ifindex: u32,
    /// [`EGRESS`] if the pod opened it, else [`INGRESS`].
    pub direction: u8,
    pub is_answered: u8,
    /// By the pod, and by its peer.
    pub is_closed_by: [u8; 2],
}

impl Permit {
    /// The generation of one that a change has denied. It still tells who opened the flow.
    pub const REVOKED: u64 = u64::MAX - 1;

    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.is_closed_by[0] & self.is_closed_by[1] != 0
    }
}

crate::map_types!(Subject = 8, ClassKey = 20, GrantKey = 24);
crate::map_types!(PortKey = 8, Permit = 24);

/// Why the programs dropped a packet of an isolated pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    Denied,
    NoRoom,
}

impl Refusal {
    pub const ALL: [Self; 2] = [Self::Denied, Self::NoRoom];

    /// In `counters`, after the events of Services.
    #[inline(always)]
    pub const fn slot(self) -> u32 {
        48 + self as u32
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Denied => "policy_denied",
            Self::NoRoom => "policy_flows_full",
        }
    }

    pub const fn help(self) -> &'static str {
        match self {
            Self::Denied => "no policy allows it; `overlayctl explain` says why",
            Self::NoRoom => "began a flow of an isolated pod that has no room for more",
        }
    }
}

const _: () = assert!(32 + crate::services::Event::ALL.len() <= Refusal::Denied.slot() as usize);
