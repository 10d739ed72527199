//! The end-to-end checks that must hold in every [`Layout`]. The `e2e` and `services` suites run
//! them on IPv4, and the `families` suite on the rest.

mod busy;
mod cluster;
mod counts;
pub mod guards;
pub mod live;
pub mod paths;
pub mod policy;
pub mod services;
pub mod soak;
mod streams;
pub mod taps;

use std::time::Duration;

pub use busy::while_echoing;
pub use cluster::{Cluster, peer, wait_for_peer, wait_for_ping};
pub use counts::{Counts, Way, exchange, exchange_through};
pub use streams::Streams;

use crate::Stack;

/// For anything that should be quick, on a machine that may be loaded.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in\n{text}");
    }
}

/// How a cluster's network is built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub stack: Stack,
    pub direct_routing: bool,
}

impl Layout {
    pub const IPV4: Self = Self::tunnelled(Stack::IPV4);
    pub const IPV6: Self = Self::tunnelled(Stack::IPV6);
    pub const DUAL: Self = Self::tunnelled(Stack::DUAL);
    /// Dual-stack, with `--direct-routing`.
    pub const DIRECT: Self = Self {
        stack: Stack::DUAL,
        direct_routing: true,
    };

    const fn tunnelled(stack: Stack) -> Self {
        Self {
            stack,
            direct_routing: false,
        }
    }

    /// For every agent.
    pub fn flags(self) -> &'static [&'static str] {
        match self.direct_routing {
            true => &["--direct-routing"],
            false => &[],
        }
    }
}
