//! The set-ups that are compared, and the ways that traffic takes through them.

use serde::Serialize;

use crate::options::Section;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Row {
    /// Bridge, br_netfilter, conntrack, flannel's rules and kernel VXLAN
    Flannel,
    /// The same with an nftables flowtable
    Flowtable,
    /// Routed veths, conntrack and kernel VXLAN
    Calico,
    /// TC redirects around a metadata VXLAN device
    Cilium,
    /// overlay with `--datapath tc`
    Tc,
    /// overlay with `--datapath xdp`
    Xdp,
    /// overlay with `--datapath kernel`
    Kernel,
    /// As tc, with `--direct-routing`
    Direct,
    /// As tc, between the pods' IPv6 addresses over the IPv4 underlay
    Ipv6,
    /// As tc, with `--nodes` more peers in the maps
    Peers,
    /// Node to node, under kube-proxy's rules
    KubeProxy,
    /// The limit: node to node, with no overlay and no netfilter
    Host,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Route {
    PodToPod,
    Service,
    SameNode,
}

impl Row {
    pub const BASELINE: Self = Self::Flannel;

    pub fn title(self) -> &'static str {
        match self {
            Self::Flannel => "flannel shape",
            Self::Flowtable => "flannel shape, flowtable",
            Self::Calico => "Calico shape",
            Self::Cilium => "Cilium shape",
            Self::Tc => "overlay tc",
            Self::Xdp => "overlay xdp",
            Self::Kernel => "overlay kernel",
            Self::Direct => "overlay tc, direct routing",
            Self::Ipv6 => "overlay tc, IPv6 pods",
            Self::Peers => "overlay tc, many peers",
            Self::KubeProxy => "hosts with kube-proxy",
            Self::Host => "bare hosts",
        }
    }

    /// Cilium translates Services at the socket, which its shape does not.
    pub fn serves(self, route: Route) -> bool {
        use Row::{Calico, Cilium, Flannel, Kernel, Tc, Xdp};
        match route {
            Route::PodToPod => true,
            Route::Service => matches!(self, Flannel | Calico | Tc | Xdp | Kernel),
            Route::SameNode => matches!(self, Flannel | Calico | Cilium | Tc),
        }
    }

    /// The agents' flags, if it is one of overlay's rows.
    pub fn agent_flags(self) -> Option<&'static [&'static str]> {
        match self {
            Self::Tc | Self::Ipv6 | Self::Peers => Some(&["--datapath", "tc"]),
            Self::Direct => Some(&["--datapath", "tc", "--direct-routing"]),
            Self::Xdp => Some(&["--datapath", "xdp"]),
            Self::Kernel => Some(&["--datapath", "kernel"]),
            _ => None,
        }
    }
}

impl Route {
    pub fn title(self) -> &'static str {
        match self {
            Self::PodToPod => "Pod to pod",
            Self::Service => "Through a ClusterIP",
            Self::SameNode => "Pods on one node",
        }
    }

    pub fn section(self) -> Section {
        match self {
            Self::PodToPod => Section::PodToPod,
            Self::Service => Section::Service,
            Self::SameNode => Section::SameNode,
        }
    }
}
