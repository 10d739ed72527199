//! Thin, typed handles on the kernel. They make no decisions.

mod bpf;
pub(crate) mod child;
mod clsact;
pub mod conntrack;
pub(crate) mod events;
pub(crate) mod files;
pub mod hooks;
pub(crate) mod input;
pub mod iptables;
pub mod links;
pub mod loader;
pub mod maps;
pub mod neighbours;
mod netfilter;
pub mod netlink;
pub mod nft;
pub(crate) mod occupancy;
pub(crate) mod processes;
pub mod program_log;
mod request;
pub mod routes;
pub(crate) mod runtime;
mod strays;
pub(crate) mod sweep_program;
pub mod system;
pub mod tap;
pub(crate) mod xfrm;
