//! The agent's settings that [`super::config::Config`] has no field for. That struct cannot grow,
//! and this one can.

use serde::{Deserialize, Serialize};

use super::installation::Installation;
use super::marks::Marks;
use super::policy::mode::PolicyMode;
use super::services::ServiceMode;
use super::subnet::Subnet;
use super::wireguard::{Encryption, Secret};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Options {
    /// The running programs say which they use.
    #[serde(skip)]
    pub marks: Marks,
    /// Destinations that see pods' own addresses.
    pub non_masquerade: Vec<Subnet>,
    /// Whether a pod's multicast and broadcast packets reach the other pods of its node.
    pub multicast: bool,
    pub services: ServiceMode,
    pub network_policy: PolicyMode,
    pub encryption: Encryption,
    /// `None` keeps the one that this node has announced, else takes the default.
    pub wireguard_port: Option<u16>,
    #[serde(skip)]
    pub preshared_key: Option<Secret>,
}

/// What the plugin and the doctor need to know of the agent's settings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedSettings {
    pub pod_networks: Vec<Subnet>,
    /// Whether the agent may come to enforce policy, so that a pod under one must wait for `policy.json`.
    pub may_enforce: bool,
    pub installation: Installation,
    #[serde(flatten)]
    pub options: Options,
}
