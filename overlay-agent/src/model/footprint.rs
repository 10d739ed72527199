//! What overlay changed on a host and what it took over, so that removal can undo exactly that.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::config::TunnelChoice;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Footprint {
    /// The boot that `sysctls` is about.
    pub boot_id: String,
    /// The values that were there before, by path under `/proc/sys/net`.
    pub sysctls: BTreeMap<String, String>,
    /// Other projects' plugins that the host lacked.
    pub installed_plugins: BTreeSet<String>,
    pub created_directories: BTreeSet<PathBuf>,
    pub predecessor: Option<Predecessor>,
    /// The tunnel device's address, where an IPAM plugin gave it out.
    pub tunnel_address: Option<IpAddr>,
}

/// The settings of the network that ran here before. They are saved because its device does not
/// survive a reboot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Predecessor {
    #[serde(flatten)]
    pub tunnel: TunnelChoice,
    pub address: Option<IpAddr>,
    pub address_v6: Option<IpAddr>,
}
