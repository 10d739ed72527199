//! Services through the real kube-proxy, and each way in which a fast path could break them.

mod full_map;
mod hand_offs;
mod port_clashes;
mod sources;
mod sweeps;
