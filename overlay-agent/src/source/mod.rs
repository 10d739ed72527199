//! Reads what a plan is made from. Nothing here writes.

pub mod api;
pub mod changes;
pub mod node_json;
pub mod node_list;
pub mod nodes_file;

use anyhow::Result;

use crate::kernel::netlink::Netlink;
use crate::model::config::NicChoice;
use crate::model::host::Host;

pub async fn host(netlink: &Netlink, choice: &NicChoice) -> Result<Host> {
    let reach = match choice.can_reach {
        Some(address) => netlink.way_to(address).await,
        None => None,
    };
    let devices = netlink.devices().await?;
    Ok(Host { devices, reach })
}
