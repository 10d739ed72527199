//! Every way a packet can leave the programs, with its counter's name and meaning.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Carried by the fast path.
    Fast,
    /// Handed to the host stack with its bytes untouched.
    Kernel,
    Drop,
    /// Not a verdict: something that happened to a packet on its way.
    Note,
}

impl Action {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Fast => "fast",
            Self::Kernel => "kernel",
            Self::Drop => "drop",
            Self::Note => "note",
        }
    }
}

macro_rules! outcomes {
    ($($variant:ident, $name:literal, $action:ident, $help:literal;)+) => {
        /// The discriminant is the counter's index in a pinned map: add new ones at the end.
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Outcome {
            $(#[doc = $help] $variant,)+
        }

        impl Outcome {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            #[inline(always)]
            pub const fn action(self) -> Action {
                match self { $(Self::$variant => Action::$action,)+ }
            }

            pub const fn help(self) -> &'static str {
                match self { $(Self::$variant => $help,)+ }
            }
        }
    };
}

outcomes! {
    Encap, "encap", Fast, "from a pod to another node";
    Decap, "decap", Fast, "from another node to a pod, by TC";
    DecapXdp, "decap_xdp", Fast, "from another node to a pod, by XDP";
    Local, "local", Fast, "between two pods on this node";

    NotToPod, "not_to_pod", Kernel, "to a node, the outside, or a Service that kube-proxy translates";
    NotFromPod, "not_from_pod", Kernel, "has a source outside the pod network, and came from a known node or by a route through a pod";
    Translated, "translated", Kernel, "part of a flow that netfilter must see, as for a Service";
    FlowsUnknown, "flows_unknown", Kernel, "the pod may have translated flows that are not recorded; the agent's next sweep ends this";
    UntrackedDial, "untracked_dial", Kernel, "a new connection that only conntrack can keep track of";
    KernelPathPod, "kernel_path_pod", Kernel, "to or from a pod that is kept on the kernel path";
    Fragment, "fragment", Kernel, "a fragment of a pod's packet";
    OuterFragment, "outer_fragment", Kernel, "a tunnel packet that the underlay fragmented; check the MTU of the path";
    OtherProtocol, "other_protocol", Kernel, "not TCP, UDP or ICMP echo: ARP, neighbour discovery and ICMP errors, for example";
    IpOptions, "ip_options", Kernel, "has IP options or IPv6 extension headers";
    TtlExpired, "ttl_expired", Kernel, "has no hop left; the kernel answers with ICMP";
    TooBig, "too_big", Kernel, "larger than the path's MTU; the kernel fragments it or answers with ICMP";
    NoUnderlayRoute, "no_underlay_route", Kernel, "no plain route leads to the peer's address";
    CannotResize, "cannot_resize", Kernel, "the kernel would not add or strip the headers, as for a tunnel inside a pod";
    Malformed, "malformed", Kernel, "its headers are cut short or do not add up; the kernel judges it";
    WrongVtepMac, "wrong_vtep_mac", Kernel, "a tunnel packet for another MAC than this node's; the sender's table is out of date";

    SpoofedSource, "spoofed_source", Drop, "a pod sent from an address that is not its own";
    NotIp, "not_ip", Drop, "a pod sent a frame that has a VLAN tag, or is neither IP nor ARP";
    UnknownNode, "unknown_node", Drop, "a tunnel packet from an address that is no node's; see `overlayctl peers`";
    WrongNode, "wrong_node", Drop, "a pod source came from another node, or by another link, than its own";
    Congested, "congested", Drop, "the underlay marked congestion on a packet that does not support ECN";
    PortClash, "port_clash", Drop, "a Service connection that would have reset a direct one with the same ports";
    RewriteFailed, "rewrite_failed", Drop, "the headers could not be written after the packet was resized";

    FlowMapFull, "flow_map_full", Note, "a translated flow could not be recorded, so its pod moved to the kernel path";
    KernelPathPeer, "kernel_path_peer", Kernel, "to a node behind a device without Ethernet headers, to Calico by IPIP, or to flannel over IPv6";
    DirectOut, "direct_out", Fast, "from a pod to a node on the same link, with no tunnel";
    DirectIn, "direct_in", Fast, "from a node on the same link to a pod, with no tunnel";
}

const _: () =
    assert!(Outcome::ALL.len() <= crate::tap::overflow_slot(crate::tap::CAPTURE) as usize);
