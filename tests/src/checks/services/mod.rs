//! Services through the real kube-proxy.

mod drawn_port;
mod flow_maps;
mod nat_maps;
pub mod port_clashes;
mod site;
pub mod sources;
pub mod translated;

use std::time::Duration;

pub use drawn_port::draw_port;
pub use flow_maps::{FlowMaps, coarse_now};
pub use nat_maps::NatMaps;
pub use site::{ECHO_PORT, PendingReply, QUIET_PORT, Site, assert_close_cleanly, assert_work};

/// For one answer. Nothing is sent twice over UDP, so patience hides no loss.
pub const TIMEOUT: Duration = Duration::from_secs(20);
