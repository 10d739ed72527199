//! What the WireGuard and IPIP devices have in common.

use anyhow::Result;
use nix::net::if_::if_nametoindex;

use crate::kernel::netlink::Netlink;
use crate::model::calico::IPIP_DEVICE;
use crate::model::desired::Desired;
use crate::model::host::Device;
use crate::model::transport::IpDevices;

/// Of those that are wanted and exist.
pub fn indexes(desired: &Desired) -> IpDevices {
    let (mut found, transports) = (IpDevices::default(), &desired.transports);
    for (underlay, name) in desired
        .local
        .iter()
        .flat_map(|local| transports.wireguard_devices(local))
    {
        found.wireguard[underlay as usize] = if_nametoindex(name).ok();
    }
    found.ipip = (transports
        .has_ipip
        .then(|| if_nametoindex(IPIP_DEVICE).ok()))
    .flatten();
    found
}

/// With their addresses. It lists no device if none of them exists.
pub async fn named(netlink: &Netlink, names: &[&str]) -> Result<Vec<Device>> {
    if names.iter().all(|&name| if_nametoindex(name).is_err()) {
        return Ok(Vec::new());
    }
    let mut devices = netlink.devices().await?;
    devices.retain(|device| names.contains(&device.name.as_str()));
    Ok(devices)
}
