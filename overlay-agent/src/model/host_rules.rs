//! The host's own decisions about packets, which an eBPF redirect would skip.

use std::fmt;

use super::services::Protocol;
use super::steering::Steering;
use super::subnet::Subnet;

/// Each part is an error if it cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostRules {
    pub ipsec: Result<Vec<IpsecPolicy>, String>,
    pub steering: Result<Steering, String>,
}

/// One that keeps packets from passing as they are: it asks for a transform, or blocks them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpsecPolicy {
    /// As `ip xfrm policy` names it.
    pub direction: &'static str,
    pub source: Subnet,
    pub destination: Subnet,
    /// Zero is any.
    pub protocol: u8,
    /// The destination port, in the bits of `port_mask`.
    pub port: u16,
    pub port_mask: u16,
    /// It stands for `ip xfrm policy setdefault DIRECTION block`.
    pub is_default: bool,
}

impl IpsecPolicy {
    pub fn covers_udp_to(&self, port: u16) -> bool {
        [0, Protocol::Udp.number()].contains(&self.protocol)
            && (port ^ self.port) & self.port_mask == 0
    }
}

impl fmt::Display for IpsecPolicy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (source, destination, direction) = (self.source, self.destination, self.direction);
        match self.is_default {
            true => write!(f, "default {direction}: block"),
            false => write!(f, "src {source} dst {destination} dir {direction}"),
        }
    }
}
