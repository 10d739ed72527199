//! Services and EndpointSlices, cut down to what picks a backend, and what becomes of each frontend.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use overlay_common::wire::{PROTOCOL_TCP, PROTOCOL_UDP};
use serde::{Deserialize, Serialize};

use super::cluster::Listing;
use super::family::Family;

/// The value of `--services`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ServiceMode {
    /// eBPF translates pods' traffic to Services wherever it can do as kube-proxy would
    #[default]
    Auto,
    /// kube-proxy translates all of it
    Off,
}

/// All that was read about Services.
#[derive(Default)]
pub struct Sources {
    pub services: Listing<Arc<Service>>,
    pub slices: Listing<Arc<Slice>>,
    /// This Node's, if it has the label.
    pub zone: Listing<String>,
    /// `None` until kube-proxy has been asked.
    pub proxy: Option<ProxySettings>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    pub addresses: Vec<(IpAddr, AddressKind)>,
    pub ports: Vec<Port>,
    pub has_affinity: bool,
    pub has_source_ranges: bool,
    /// `internalTrafficPolicy: Local`
    pub is_internal_local: bool,
    /// `externalTrafficPolicy: Local`
    pub is_external_local: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AddressKind {
    ClusterIP,
    ExternalIP,
    LoadBalancer,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Port {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub number: u16,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    clap::ValueEnum,
)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    /// As the API spells it. TCP is its default.
    pub fn named(name: Option<&str>) -> Option<Self> {
        match name.unwrap_or("TCP") {
            "TCP" => Some(Self::Tcp),
            "UDP" => Some(Self::Udp),
            "SCTP" => Some(Self::Sctp),
            _ => None,
        }
    }

    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => PROTOCOL_TCP,
            Self::Udp => PROTOCOL_UDP,
            Self::Sctp => 132,
        }
    }

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|protocol| protocol.number() == number)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    /// As `NAMESPACE/NAME`.
    pub service: String,
    pub family: Family,
    pub ports: Vec<Port>,
    pub endpoints: Vec<Endpoint>,
    /// It has an address that kube-proxy may read and we do not, such as one with leading zeros.
    pub has_odd_address: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub address: IpAddr,
    pub is_ready: bool,
    pub is_serving: bool,
    pub is_terminating: bool,
    /// By its `nodeName`.
    pub is_on_this_node: bool,
    /// `None` if it has no hints for nodes.
    pub is_for_this_node: Option<bool>,
    pub for_zones: Box<[Box<str>]>,
}

/// Those of kube-proxy's settings that change what it does with a pod's traffic.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProxySettings {
    pub masquerades_all: bool,
    pub has_own_scheduler: bool,
    /// The families in which it gives pods every backend of an external address, with their own source.
    pub knows_pods_in: Vec<Family>,
    pub ignores_external_ips: bool,
}

/// One address, port and protocol of a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frontend {
    pub address: SocketAddr,
    pub protocol: Protocol,
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.protocol)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

macro_rules! reasons {
    ($($name:ident: $text:literal,)+) => {
        /// Why kube-proxy translates a frontend, or all of them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Reason {
            $($name,)+
        }

        impl fmt::Display for Reason {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(match self { $(Self::$name => $text,)+ })
            }
        }
    };
}

reasons! {
    Off: "the agent runs with --services off",
    NoApi: "the agent reads a nodes file, and so knows no Services",
    NoFastPath: "this node's pods use the kernel path",
    NotListed: "the agent has no current list of Services",
    AgentDown: "the agent is not running",
    Unseeded: "the agent is reading kube-proxy's flows from conntrack",

    Sctp: "SCTP takes the kernel path",
    MasqueradeAll: "kube-proxy runs with masqueradeAll",
    IpvsScheduler: "kube-proxy runs with an IPVS scheduler other than rr",
    SessionAffinity: "the Service has sessionAffinity: ClientIP",
    HostAddress: "this host has the address itself, as with NodeLocal DNSCache",
    ExternalTrafficPolicy: "externalTrafficPolicy: Cluster masquerades",
    SourceRanges: "the Service has loadBalancerSourceRanges",
    PodsNotRecognised: "kube-proxy runs in IPVS mode, has no clusterCIDR, or does not show its settings",
    OddAddress: "an EndpointSlice has an address in a form that is not canonical",
    NoBackends: "it has no usable backend",
    BackendOutsidePods: "a backend is outside the pod network, as with hostNetwork",
    BackendOnKernelPath: "a backend is reached by the kernel path",
    SharedAddress: "several Services have this address and port",
    Capacity: "the eBPF maps have no room for it",
}

/// What `overlayctl` needs to know beside the maps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceList {
    /// Why kube-proxy gets every new flow.
    pub paused: Option<Reason>,
    pub frontends: Vec<ListedFrontend>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedFrontend {
    pub service: String,
    #[serde(flatten)]
    pub frontend: Frontend,
    pub kind: AddressKind,
    /// `None` if it is in the maps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    /// Empty if it is in the maps, so that most changes of endpoints do not touch the file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub backends: Vec<SocketAddr>,
}
