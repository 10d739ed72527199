//! The set-ups that are compared, and the ways that traffic takes through them.

use overlay_tests::{Build, Datapath, Family, Stack};
use serde::Serialize;

use crate::options::Section;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Row {
    /// Bridge, br_netfilter, conntrack, flannel's rules and kernel VXLAN
    Flannel,
    /// The same with an nftables flowtable
    Flowtable,
    /// flannel's DirectRouting, with no tunnel
    FlannelDirect,
    /// flannel with IPv6 pods over IPv6
    FlannelIpv6,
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
    /// As tc, with IPv6 pods over IPv6
    Ipv6,
    /// As tc, with IPv6 pods over IPv4
    Ipv6OverIpv4,
    /// As tc, with `--nodes` more peers in the maps
    Peers,
    /// As tc, with `--services` more Services in the maps
    Services,
    /// As tc, with both pods isolated both ways and one rule that allows the traffic
    Policy,
    /// The same with 1,000 rules
    ManyRules,
    /// As tc, beside a pod that a policy isolates
    Unselected,
    /// As tc, but to the Service's backend itself
    #[value(skip)]
    Straight,
    /// As tc, with the last release's binaries
    #[value(skip)]
    Released,
    /// flannel's wireguard backend
    #[value(skip)]
    FlannelWireguard,
    /// As tc, with `--encryption wireguard`
    #[value(skip)]
    Wireguard,
    /// As tc, with netkit in place of the pods' veths
    #[value(skip)]
    Netkit,
    /// Node to node, under kube-proxy's rules
    KubeProxy,
    /// The limit: node to node, with no overlay and no netfilter
    Host,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Route {
    PodToPod,
    Service,
    SameNode,
    NodeToNode,
    NodeToPod,
    NodeToService,
    NodePort,
    ToOutside,
    OverVirtio,
    Netkit,
    Encrypted,
}

impl Row {
    pub const BASELINE: Self = Self::Flannel;

    pub fn title(self) -> &'static str {
        match self {
            Self::Flannel => "flannel shape",
            Self::Flowtable => "flannel shape, flowtable",
            Self::FlannelDirect => "flannel shape, direct routing",
            Self::FlannelIpv6 => "flannel shape, IPv6",
            Self::Calico => "Calico shape",
            Self::Cilium => "Cilium shape",
            Self::Tc => "overlay tc",
            Self::Xdp => "overlay xdp",
            Self::Kernel => "overlay kernel",
            Self::Direct => "overlay tc, direct routing",
            Self::Ipv6 => "overlay tc, IPv6",
            Self::Ipv6OverIpv4 => "overlay tc, IPv6 over IPv4",
            Self::Peers => "overlay tc, many peers",
            Self::Services => "overlay tc, many Services",
            Self::Policy => "overlay tc, under policy",
            Self::ManyRules => "overlay tc, under 1,000 rules",
            Self::Unselected => "overlay tc, beside a policy",
            Self::Straight => "overlay tc, straight to the pod",
            Self::Released => "overlay tc, released",
            Self::FlannelWireguard => "flannel shape, WireGuard",
            Self::Wireguard => "overlay tc, WireGuard",
            Self::Netkit => "overlay tc, netkit",
            Self::KubeProxy => "hosts with kube-proxy",
            Self::Host => "bare hosts",
        }
    }

    /// Cilium translates Services at the socket, which its shape does not.
    pub fn serves(self, route: Route) -> bool {
        use Row::{Calico, Cilium, Flannel, Kernel, Policy, Released, Services, Straight, Tc, Xdp};
        match route {
            Route::PodToPod => !matches!(self, Services | Straight),
            Route::Service => matches!(
                self,
                Flannel | Calico | Tc | Xdp | Kernel | Services | Policy | Straight | Released
            ),
            Route::SameNode => matches!(self, Flannel | Calico | Cilium | Tc),
            Route::NodeToNode => matches!(self, Flannel | Tc | Policy | Released),
            Route::NodeToPod | Route::NodeToService | Route::NodePort | Route::ToOutside => {
                matches!(self, Flannel | Tc)
            }
            // These choose their own rows.
            Route::OverVirtio | Route::Netkit => false,
            Route::Encrypted => matches!(self, Self::FlannelWireguard | Self::Wireguard),
        }
    }

    /// iperf3 and sockperf take seconds a row, so they leave the variants out.
    pub fn is_checked_by_tools(self) -> bool {
        use Row::{Calico, Cilium, Flannel, Host, KubeProxy, Tc, Xdp};
        matches!(
            self,
            Flannel | Calico | Cilium | Tc | Xdp | KubeProxy | Host
        )
    }

    /// `None` unless it is one of overlay's rows.
    pub fn datapath(self) -> Option<Datapath> {
        use Row::{Direct, Ipv6, Ipv6OverIpv4, Peers, Released, Services, Straight, Tc};
        match self {
            Tc | Direct | Ipv6 | Ipv6OverIpv4 | Peers | Services | Straight | Released => {
                Some(Datapath::Tc)
            }
            _ if self.has_policy() => Some(Datapath::Tc),
            Self::Wireguard | Self::Netkit => Some(Datapath::Tc),
            Self::Xdp => Some(Datapath::Xdp),
            Self::Kernel => Some(Datapath::Kernel),
            _ => None,
        }
    }

    pub fn has_policy(self) -> bool {
        matches!(self, Self::Policy | Self::ManyRules | Self::Unselected)
    }

    pub fn build(self) -> Build {
        match self {
            Self::Released => Build::Released,
            _ => Build::Current,
        }
    }

    pub fn stack(self) -> Stack {
        match self {
            Self::FlannelIpv6 | Self::Ipv6 => Stack::IPV6,
            Self::Ipv6OverIpv4 => Stack::IPV6.over(&[Family::V4]),
            _ => Stack::IPV4,
        }
    }
}

impl Route {
    /// Those that cross a host's stack, whatever the pod network does. Their nodes have kube-proxy's rules.
    pub const OF_HOSTS: [Self; 5] = [
        Self::NodeToNode,
        Self::NodeToPod,
        Self::NodeToService,
        Self::NodePort,
        Self::ToOutside,
    ];

    pub fn title(self) -> &'static str {
        match self {
            Self::PodToPod => "Pod to pod",
            Self::Service => "Through a ClusterIP",
            Self::SameNode => "Pods on one node",
            Self::NodeToNode => "A node's own traffic",
            Self::NodeToPod => "Node to pod",
            Self::NodeToService => "Node to ClusterIP",
            Self::NodePort => "NodePort from outside",
            Self::ToOutside => "Pod to outside",
            Self::OverVirtio => "Pod to pod over virtio-net",
            Self::Netkit => "Pod to pod in the guest",
            Self::Encrypted => "Through WireGuard",
        }
    }

    pub fn section(self) -> Section {
        match self {
            Self::PodToPod => Section::PodToPod,
            Self::Service => Section::Service,
            Self::SameNode => Section::SameNode,
            Self::NodeToNode
            | Self::NodeToPod
            | Self::NodeToService
            | Self::NodePort
            | Self::ToOutside => Section::Host,
            Self::OverVirtio => Section::Virtio,
            Self::Netkit => Section::Netkit,
            Self::Encrypted => Section::Encryption,
        }
    }
}
