//! The work that goes on beside the reconciler.

pub mod claims;
pub mod http;
pub mod node_status;
pub mod session;
pub mod sweep;
