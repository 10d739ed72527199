//! What `kubectl overlay test` asks of `overlayctl test-pod`, and what that answers.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

/// Each pod echoes TCP and UDP on both.
pub const PORT: u16 = 7000;
pub const DENIED_PORT: u16 = 7001;
/// It reads TCP, and answers the end with the number of bytes.
pub const SINK_PORT: u16 = 7002;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trial {
    /// So many bytes must come back.
    Tcp(SocketAddr, usize),
    Udp(SocketAddr, usize),
    /// The host must accept a connection or refuse it.
    Reach(SocketAddr),
    /// A connection must get no answer.
    Denied(SocketAddr),
    /// The name must have this address.
    Resolve(String, IpAddr),
}

/// For each trial, why it failed.
pub type Failures = Vec<Option<String>>;

#[derive(Serialize, Deserialize)]
pub struct Speed {
    /// Of one TCP connection.
    pub bits_per_second: u64,
    /// The median, for one byte over TCP.
    pub round_trip_micros: u64,
}
