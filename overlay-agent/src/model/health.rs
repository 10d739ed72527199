//! What probing the peers found.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::code::Code;
use super::installation::Setting;
use super::problem::Problem;
use super::subnet::listed;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub peers: BTreeMap<String, PeerHealth>,
}

impl Health {
    pub fn of(&self, peer: &str) -> PeerHealth {
        self.peers.get(peer).copied().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerHealth {
    /// Of a peer with two tunnel endpoints, the less healthy one.
    pub endpoint: Option<IpAddr>,
    pub reach: Reach,
    pub round_trip_micros: Option<u32>,
    /// The largest tunnel packet that gets there, if that is less than this node would send.
    pub path_mtu: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    /// Not probed yet, or it has no address to probe.
    #[default]
    Unknown,
    Up,
    /// It answers neither through the tunnel nor on its node address.
    HostDown,
    /// Its tunnel packets arrive here, and ours do not arrive there.
    BlockedOutbound,
    BlockedInbound,
    /// In both directions, or it runs no agent that could say which.
    Blocked,
}

impl Reach {
    pub const ALL: [Self; 6] = [
        Self::Unknown,
        Self::Up,
        Self::HostDown,
        Self::BlockedOutbound,
        Self::BlockedInbound,
        Self::Blocked,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Up => "up",
            Self::HostDown => "host_down",
            Self::BlockedOutbound => "blocked_outbound",
            Self::BlockedInbound => "blocked_inbound",
            Self::Blocked => "blocked",
        }
    }
}

impl PeerHealth {
    /// Greater for a less healthy peer.
    pub fn concern(&self) -> impl Ord + use<> {
        (
            self.reach > Reach::Up,
            self.reach == Reach::Unknown,
            self.reach,
            self.path_mtu.is_some(),
        )
    }

    /// `name` is the peer's, and `own` this node's.
    pub fn problem(&self, name: &str, own: &str, port: u16) -> Option<Problem> {
        let fix = format!(
            "allow UDP port {port} in the firewalls and security groups on and between both nodes, and check that both agents use that --port"
        );
        self.problem_of(name, own, &format!("UDP {port}"), &fix)
    }

    /// `tunnel` is what would be blocked, and `fix` what opens it.
    pub(crate) fn problem_of(
        &self,
        name: &str,
        own: &str,
        tunnel: &str,
        fix: &str,
    ) -> Option<Problem> {
        let endpoint = listed(self.endpoint);
        let blocked = |direction: String| {
            let message =
                format!("{tunnel} is blocked {direction}, so their pods cannot reach each other");
            Code::TunnelBlocked.error(message, fix)
        };
        let problem = match (self.reach, self.path_mtu) {
            (Reach::HostDown, _) => Code::PeerDown.error(format!("node {name} seems to be down: {endpoint} does not answer pings"),
                "check that machine and its network, or delete its Node if it was removed",
            ),
            (Reach::BlockedOutbound, _) => {
                blocked(format!("outbound, from {own} to {name} ({endpoint})"))
            }
            (Reach::BlockedInbound, _) => {
                blocked(format!("inbound, from {name} ({endpoint}) to {own}"))
            }
            (Reach::Blocked, _) => blocked(format!(
                "between {own} and {name} ({endpoint}), in one direction or both"
            )),
            (_, Some(mtu)) => Code::NarrowPath.warning(format!(
                    "the path MTU to node {name} is only {mtu} bytes; overlay has lowered the MTU of pod traffic to that node"
                ),
                format!("raise the MTU of the links between the two nodes, or {}", Setting::Mtu.fix(mtu)),
            ),
            _ => return None,
        };
        Some(Problem {
            peer: Some(name.to_owned()),
            ..problem
        })
    }
}
