//! The maps by which the programs translate Services. docs/architecture.md explains them. Ports are
//! in host order, times are nanoseconds of `CLOCK_MONOTONIC_COARSE`, and an [`Ipv6`] field holds an
//! IPv4 address in its mapped form.
//!
//! These are for overlay's own programs, and no stable interface.

use crate::address::{Address, Ipv4, Ipv6};
use crate::flows::{FlowKey, Socket};

/// Names the maps' pin directory. Raise it with any change to their layout.
pub const VERSION: u32 = 1;

pub const MAX_FRONTENDS: usize = 1 << 16;
pub const MAX_BACKENDS: usize = 1 << 18;
/// In each family.
pub const MAX_FLOWS: usize = 1 << 18;
/// Datagrams whose first fragment has passed, and whose last has not.
pub const MAX_FRAGMENTED: usize = 1 << 11;

#[inline(always)]
pub fn widen<A: Address>(address: A) -> Ipv6 {
    let words = match address.words() {
        [v4, ..] if !A::IS_V6 => [0, 0, 0xffff_u32.to_be(), v4],
        v6 => v6,
    };
    // SAFETY: both types are 16 bytes of integers.
    unsafe { core::mem::transmute(words) }
}

#[inline(always)]
pub fn narrow<A: Address>(address: &Ipv6) -> A {
    let octets = address.words()[3].to_ne_bytes();
    A::pick(&Ipv4 { octets }, address)
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrontendKey {
    pub address: Ipv6,
    pub port: u16,
    pub protocol: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frontend {
    /// Names its backends. A changed list gets a new number, so no packet sees half a change.
    pub list: u64,
    pub count: u64,
    /// When it was added. kube-proxy may have flows from before, which a seeding must find first.
    pub since: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BackendKey {
    pub list: u64,
    pub index: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backend {
    pub address: Ipv6,
    pub port: u32,
}

/// One direction of a flow.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuple<A> {
    pub source: A,
    pub destination: A,
    pub source_port: u16,
    pub destination_port: u16,
    pub protocol: u32,
}

impl<A: Address> Tuple<A> {
    #[inline(always)]
    pub fn new(protocol: u8, source: Socket<A>, destination: Socket<A>) -> Self {
        Self {
            source: source.address,
            destination: destination.address,
            source_port: source.port,
            destination_port: destination.port,
            protocol: protocol.into(),
        }
    }

    #[inline(always)]
    pub fn from(&self) -> Socket<A> {
        let (address, port) = (self.source, self.source_port);
        Socket { address, port }
    }

    #[inline(always)]
    pub fn to(&self) -> Socket<A> {
        let (address, port) = (self.destination, self.destination_port);
        Socket { address, port }
    }

    #[inline(always)]
    pub fn reversed(&self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
            protocol: self.protocol,
        }
    }

    #[inline(always)]
    pub fn undirected(&self) -> FlowKey<A> {
        let is_in_order = match self.source.matches(&self.destination) {
            true => self.source_port <= self.destination_port,
            false => self.source.precedes(&self.destination),
        };
        let key = |tuple: Self| FlowKey {
            one: tuple.source,
            other: tuple.destination,
            one_port: tuple.source_port,
            other_port: tuple.destination_port,
            protocol: tuple.protocol,
        };
        key(if is_in_order { *self } else { self.reversed() })
    }

    /// In the form that holds either family.
    #[inline(always)]
    pub fn widened(&self) -> Tuple<Ipv6> {
        self.map(widen)
    }

    #[inline(always)]
    pub fn map<B>(&self, convert: impl Fn(A) -> B) -> Tuple<B> {
        Tuple {
            source: convert(self.source),
            destination: convert(self.destination),
            source_port: self.source_port,
            destination_port: self.destination_port,
            protocol: self.protocol,
        }
    }

    #[inline(always)]
    pub fn frontend(&self) -> FrontendKey {
        FrontendKey {
            address: widen(self.destination),
            port: self.destination_port,
            protocol: self.protocol as u16,
        }
    }
}

/// A flow from a local pod to a frontend, keyed as the pod sends it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Translation {
    /// When it began, with [`flag`]s in the low bits. Only a compare-and-swap changes it, so no
    /// change reaches a later flow that has the same key.
    pub state: u64,
    /// When the pod last sent.
    pub seen: u64,
    /// Of the SYN, which tells a repeat from a new connection. Zero if it is unknown.
    pub sequence: u32,
    /// The pod's port on the wire. It is the pod's own unless another flow has that.
    pub source_port: u16,
    pub backend_port: u16,
    pub backend: Ipv6,
}

impl Translation {
    /// The flow with that key, as the backend sees it.
    #[inline(always)]
    pub fn on_wire<A: Address>(&self, key: &Tuple<A>) -> Tuple<A> {
        Tuple {
            destination: narrow(&self.backend),
            source_port: self.source_port,
            destination_port: self.backend_port,
            ..*key
        }
    }
}

/// The bits of [`Translation::state`].
pub mod flag {
    pub const ALL: u64 = 0xffff;
    /// kube-proxy has the flow. The entry only keeps the programs from taking it too.
    pub const KUBE_PROXY: u64 = 1 << 0;
    /// The pod has sent more than its SYN.
    pub const ESTABLISHED: u64 = 1 << 1;
    pub const POD_FIN: u64 = 1 << 2;
    pub const BACKEND_FIN: u64 = 1 << 3;
    pub const RESET: u64 = 1 << 4;
    /// Conntrack has the same translation, so the kernel path can carry the flow.
    pub const COPIED: u64 = 1 << 5;
    /// Conntrack may have a copy under this key, for the agent to delete: this flow's, or an
    /// earlier one's.
    pub const MAY_HAVE_COPY: u64 = 1 << 6;
    /// A UDP flow that follows its copy, which kube-proxy may change, until the agent has looked.
    pub const FOLLOWS_COPY: u64 = 1 << 7;
    pub const REMOVING: u64 = 1 << 8;

    #[inline(always)]
    pub const fn is_closed(state: u64) -> bool {
        state & RESET != 0 || !state & (POD_FIN | BACKEND_FIN) == 0
    }
}

/// The way back of a [`Translation`], keyed as the backend sends.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reply {
    /// When the backend last sent.
    pub seen: u64,
    pub frontend: Ipv6,
    pub frontend_port: u16,
    pub pod_port: u16,
    /// Not zero if the pod also talks straight to the backend from this port. Netfilter moves that
    /// flow to another port, and hands back replies that look like this flow's.
    pub has_twin: u32,
}

impl Reply {
    /// The reply with that key, as the pod sees it.
    #[inline(always)]
    pub fn for_pod<A: Address>(&self, key: &Tuple<A>) -> Tuple<A> {
        Tuple {
            source: narrow(&self.frontend),
            source_port: self.frontend_port,
            destination_port: self.pod_port,
            ..*key
        }
    }
}

/// Names the fragments of one datagram.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Datagram {
    pub source: Ipv6,
    pub destination: Ipv6,
    pub id: u32,
}

/// The slots of `service_gate`, which says whether the programs may take new flows.
pub mod gate {
    /// The agent's heartbeat. After this time the backends may be out of date.
    pub const OPEN_UNTIL: u32 = 0;
    /// When the agent last began to copy kube-proxy's flows from conntrack.
    pub const SEEDED_AT: u32 = 1;
    /// When a flow may last have gone to kube-proxy with no record.
    pub const MISSED_AT: u32 = 2;
    /// Not zero while the agent removes flows that conntrack has copies of.
    pub const DRAINING: u32 = 3;
    pub const SLOTS: usize = 4;
}

/// Attached nowhere: the agent runs it on a [`Request`], which is followed by [`Order`]s. It returns
/// a bit for each order that it carried out.
pub const PROGRAM: &str = "overlay_nat";
pub const ORDERS_PER_REQUEST: usize = 32;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// Zeros, where the kernel expects an Ethernet header.
    pub padding: [u8; 16],
    pub is_v6: u32,
    /// The [`flag`]s to set and to clear. Setting [`flag::REMOVING`] removes the flows.
    pub set: u16,
    pub clear: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Order<A> {
    /// As the agent read it.
    pub state: u64,
    /// A flow that was seen after this is not removed.
    pub seen: u64,
    pub key: Tuple<A>,
}

crate::map_types!(FrontendKey = 20, Frontend = 24, BackendKey = 16);
crate::map_types!(Backend = 20, Translation = 40, Reply = 32, Datagram = 36);
crate::map_types!(Tuple<Ipv4> = 16, Order<Ipv4> = 32, Request = 24);
crate::map_types!(Tuple<Ipv6> = 40, Order<Ipv6> = 56);

macro_rules! events {
    ($($variant:ident, $name:literal, $help:literal;)+) => {
        /// What the programs count about Services, beside each packet's outcome.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Event {
            $(#[doc = $help] $variant,)+
        }

        impl Event {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            pub const fn help(self) -> &'static str {
                match self { $(Self::$variant => $help,)+ }
            }
        }
    };
}

// The order gives each its slot in a pinned map: add new ones at the end.
events! {
    Sent, "service_sent", "from a pod to a Service, translated by eBPF";
    Replied, "service_replied", "from a Service to a pod, translated by eBPF";
    Opened, "service_opened", "began a flow that eBPF translates";
    Paused, "service_paused", "began a flow that kube-proxy got, as the agent was down or had no current Services";
    Unseeded, "service_unseeded", "began a flow that kube-proxy got, as the agent had yet to read conntrack";
    KernelPath, "service_kernel_path", "began a flow that kube-proxy got, as the packet, the pod or the backend needs the kernel path";
    Hairpin, "service_hairpin", "began a flow that kube-proxy got, as the pod was its own backend";
    NoPort, "service_no_port", "began a flow that kube-proxy got, as no source port to the backend was free";
    MapFull, "service_map_full", "began a flow that kube-proxy got, as the map of Service flows was full";
}

impl Event {
    /// In `counters`, after the outcomes.
    #[inline(always)]
    pub const fn slot(self) -> u32 {
        32 + self as u32
    }

    /// Whether it tells why a flow went to kube-proxy. Only these are traced.
    #[inline(always)]
    pub const fn is_hand_off(self) -> bool {
        !matches!(self, Self::Sent | Self::Replied | Self::Opened)
    }
}

const _: () = assert!(crate::outcome::Outcome::ALL.len() <= Event::Sent.slot() as usize);
