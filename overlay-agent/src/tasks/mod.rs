//! The work that goes on beside the reconciler.

pub mod calico_token;
pub mod claims;
mod events;
mod failing;
pub mod flanneld;
pub mod http;
mod mailbox;
pub mod node_status;
mod peer_events;
pub mod policy;
pub mod saved_cluster;
pub mod services;
pub mod session;
pub mod supervisor;
pub mod sweep;
pub mod tunnel_change;
