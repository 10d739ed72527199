//! Plain data, shared by every layer.

pub mod config;
pub mod flannel;
pub mod host;
pub mod lease;
pub mod mac;
pub mod node;
pub mod paths;
pub mod plan;
pub mod problem;
pub mod status;
pub mod subnet;
