//! Gives out pod addresses: from the node's subnets, or through another plugin.

pub mod delegate;
pub(crate) mod foreign;
pub mod host_local;
pub mod pool;
pub mod store;
