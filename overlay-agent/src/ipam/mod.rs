//! Gives out pod addresses from the node's subnets.

pub mod pool;
pub mod store;
