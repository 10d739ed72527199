//! IPv6, dual-stack, direct routing and nodes behind NAT.

mod direct;
mod gaps;
mod layouts;
mod mixed;
mod nat;
mod packets;
mod services;
mod tunnel_port;
mod tunnels;
mod upkeep;
mod views;
