//! Reads what a plan is made from. Nothing here writes to the host or the cluster.

pub mod api;
mod bounded_value;
pub mod calico;
#[cfg(feature = "node")]
pub(crate) mod calico_token;
#[cfg(feature = "node")]
pub mod changes;
pub mod claims;
mod config_map;
pub(crate) mod discovery;
pub(crate) mod follow;
#[cfg(feature = "node")]
pub(crate) mod handshakes;
#[cfg(feature = "node")]
pub(crate) mod host_rules;
mod kube_proxy;
pub(crate) mod kubeconfig;
pub mod node_json;
pub mod node_list;
#[cfg(feature = "node")]
pub mod nodes_file;
pub(crate) mod origin;
mod policies;
pub(crate) mod policy;
mod policy_kinds;
mod service_json;
pub(crate) mod services;
mod slim;
pub mod text_file;
pub(crate) mod tracker;
mod yaml;

use anyhow::Result;

#[cfg(feature = "node")]
use crate::kernel::netlink::Netlink;
use crate::model::config::Config;
use crate::model::footprint::Footprint;
use crate::model::host::Host;

#[cfg(feature = "node")]
pub async fn host(netlink: &Netlink, config: &Config) -> Result<Host> {
    let reach = match config.nic.can_reach {
        Some(address) => netlink.way_to(address).await,
        None => None,
    };
    Ok(Host {
        devices: netlink.devices().await?,
        reach,
        footprint: Footprint::read(&config.paths.state),
    })
}
