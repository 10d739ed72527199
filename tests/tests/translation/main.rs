//! Services that eBPF translates, beside the real kube-proxy and on a real API server.

mod backends;
mod comparison;
mod left_to_kube_proxy;
mod limits;
mod owners;
mod paths;
mod ports;
mod site;
mod soak;
mod views;
