//! Plain data, shared by every layer.

pub mod annotations;
pub mod calico;
pub mod cluster;
pub(crate) mod code;
pub mod config;
pub(crate) mod desired;
pub(crate) mod diff;
pub mod family;
pub mod flannel;
pub mod footprint;
pub mod health;
pub(crate) mod heartbeat;
pub mod host;
pub mod lease;
pub(crate) mod limits;
pub mod mac;
pub mod net_conf;
pub mod node;
pub mod opt_out;
pub mod paths;
pub mod plan;
pub mod problem;
pub mod status;
pub mod subnet;
pub(crate) mod tables;
pub(crate) mod text;
