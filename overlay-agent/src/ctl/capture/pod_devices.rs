//! Listens at the host's end of each captured pod's veth.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use nix::net::if_::if_nametoindex;

use crate::ctl::pods::Pod;
use crate::kernel::netlink::Netlink;
use crate::kernel::packet_socket::{Frame, PacketSocket};
use crate::kernel::runtime::block_on_own_thread;

pub struct PodDevices {
    snap_length: u32,
    /// By the pod's first address.
    devices: BTreeMap<IpAddr, Device>,
    lost: u64,
}

struct Device {
    ifindex: u32,
    addresses: Vec<IpAddr>,
    socket: PacketSocket,
}

impl PodDevices {
    pub fn new(snap_length: u32) -> Self {
        Self {
            snap_length,
            devices: BTreeMap::new(),
            lost: 0,
        }
    }

    /// Does nothing if it listens there already.
    pub fn add(&mut self, pod: &Pod) -> Result<()> {
        let (address, name) = (pod.address, &pod.device);
        let gone = || format!("the pod at {address} is not on {name}; check that it still runs");
        let mut ifindex = if_nametoindex(name.as_str()).with_context(gone)?;
        if pod.is_inherited() {
            let port = async || Netlink::open()?.port_to(ifindex, address).await;
            ifindex = block_on_own_thread(port)??.with_context(gone)?;
        }
        if (self.devices.get(&address)).is_none_or(|known| known.ifindex != ifindex) {
            let socket = PacketSocket::open(ifindex, self.snap_length)
                .with_context(|| format!("cannot listen on {name}; run as root"))?;
            let device = Device {
                addresses: pod.addresses.clone(),
                ifindex,
                socket,
            };
            self.devices.insert(address, device);
        }
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.devices.len()
    }

    pub fn have(&self, address: IpAddr) -> bool {
        (self.devices.values()).any(|device| device.addresses.contains(&address))
    }

    pub fn drain(&mut self) -> Vec<Frame> {
        let mut frames = Vec::new();
        for Device { socket, .. } in self.devices.values_mut() {
            frames.extend(socket.drain());
            self.lost += socket.take_lost();
        }
        frames
    }

    pub fn lost(&self) -> u64 {
        self.lost
    }
}
