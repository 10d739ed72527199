//! A lab of Kubernetes-like nodes, for the tests, the demo and the benchmark.
//!
//! Everything lives in anonymous namespaces that file descriptors hold, and every file is on a
//! tmpfs inside them. So labs run side by side, none has a route out, and the end of the process
//! cleans up however it comes. Helpers panic, which keeps a test's backtrace; those that a test
//! may expect to fail return a `Result`.

mod agent;
mod brief;
pub mod calico;
pub mod checks;
mod cni;
mod daemon;
mod desk;
mod dice;
mod fabric;
mod family;
mod flannel;
mod flanneld;
mod guest;
mod host;
mod http;
mod kubernetes;
mod namespace;
mod network;
mod node;
mod pod;
mod syscalls;
pub mod tools;
mod traffic;
mod wait;

pub use agent::{Agent, Build, Counter, Datapath, Status, product_binary};
pub use cni::{CniError, PluginCall, Runtime, Verb};
pub use daemon::Daemon;
pub use desk::{Desk, Ran};
pub use dice::Dice;
pub use fabric::Fabric;
pub use family::{Family, Stack};
pub use flannel::{Flannel, Vtep};
pub use flanneld::{Backend, Flanneld};
pub use guest::Guest;
pub use host::{DeviceCounters, Host, Offloads};
pub use kubernetes::{
    Answer, Api, ControlPlane, KubeProxy, MockApi, ProxyMode, SERVICE_NETWORK, Service,
    service_objects,
};
pub use namespace::Namespace;
pub use network::{Member, Network};
pub use node::{NIC, NODES_FILE, Node, NodeSpec, POD_NETWORK, VXLAN_DEVICE};
pub use pod::{Pod, PodSpec, Sandbox};
pub use syscalls::intercept;
pub use traffic::{
    Capture, CapturedPackets, Connection, EchoServer, NumberedStream, Protocol, StreamReport,
    assert_mesh, assert_reaches, assert_talk, ping, seen_as, transfer,
};
pub use wait::{wait_for, wait_until};
