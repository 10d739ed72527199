//! The work that goes on beside the reconciler.

pub mod calico_token;
pub mod claims;
mod failing;
pub mod flanneld;
pub mod http;
pub mod node_status;
pub mod policy;
pub mod saved_cluster;
pub mod services;
pub mod session;
pub mod supervisor;
pub mod sweep;
