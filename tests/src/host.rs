//! What nodes, pods and bystanders share: a namespace with an address and devices.

use std::net::{IpAddr, SocketAddr};
use std::ops::{Deref, Sub};

use crate::checks::PATIENCE;
use crate::{Family, Namespace, wait_for};

/// Something that traffic can be sent from and to.
#[derive(Clone)]
pub struct Host {
    pub namespace: Namespace,
    pub address: IpAddr,
}

impl Host {
    pub fn at(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.address, port)
    }

    pub fn family(&self) -> Family {
        Family::of(self.address)
    }

    /// The same machine, by another of its addresses.
    pub fn with_address(&self, address: IpAddr) -> Self {
        let namespace = self.namespace.clone();
        Self { namespace, address }
    }
}

impl Deref for Host {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

/// How much a veth may leave undone when it sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offloads {
    /// A veth's defaults: 64 KiB frames cross it whole, and nobody computes a checksum.
    On,
    /// Frames are cut to the MTU, and GRO merges them again.
    WireSized,
    /// Wire-sized, and with real checksums, which the receiver verifies.
    Off,
}

/// Subtract two readings to see what passed between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceCounters {
    pub rx_packets: u64,
    pub tx_packets: u64,
    pub rx_bytes: u64,
    pub tx_bytes: u64,
}

impl DeviceCounters {
    pub fn packets(self) -> u64 {
        self.rx_packets + self.tx_packets
    }
}

impl Sub for DeviceCounters {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            rx_packets: self.rx_packets - earlier.rx_packets,
            tx_packets: self.tx_packets - earlier.tx_packets,
            rx_bytes: self.rx_bytes - earlier.rx_bytes,
            tx_bytes: self.tx_bytes - earlier.tx_bytes,
        }
    }
}

impl Namespace {
    /// Joins this namespace to `other` by a veth pair, both ends up.
    pub fn connect(&self, device: &str, other: &Namespace, other_device: &str) {
        self.sh(&format!(
            "ip link add {device} up type veth peer name {other_device} netns {}",
            other.net_path().display()
        ));
        other.sh(&format!("ip link set {other_device} up"));
    }

    pub fn set_device_offloads(&self, device: &str, offloads: Offloads) {
        let (checksums, segmentation, gro) = match offloads {
            Offloads::On => ("on", "on", "off"),
            Offloads::WireSized => ("on", "off", "on"),
            Offloads::Off => ("off", "off", "on"),
        };
        let segmentation = [
            "tso",
            "gso",
            "tx-udp-segmentation",
            "tx-udp_tnl-segmentation",
            "tx-udp_tnl-csum-segmentation",
        ]
        .map(|feature| format!("{feature} {segmentation}"))
        .join(" ");
        self.sh(&format!(
            "ethtool -K {device} tx {checksums} {segmentation} gro {gro}"
        ));
    }

    /// Removes the entries that `ip neighbour flush` selects by `which`, such as `all`.
    #[track_caller]
    pub fn forget_neighbours(&self, which: &str) {
        // `ip` gives up if an entry goes between its listing and its deletion, and the kernel drops
        // entries by itself, as when a switch has lost its last port.
        let flush = || self.try_sh(&format!("ip neighbour flush {which}"));
        wait_for("the neighbours to go", PATIENCE, flush);
    }

    #[track_caller]
    pub fn mtu(&self, device: &str) -> usize {
        let text = self.read(format!("/sys/class/net/{device}/mtu"));
        text.expect("the device exists")
            .trim()
            .parse()
            .expect("a number")
    }

    /// One of the stack's SNMP counters, by nstat's name for it: `UdpInDatagrams`, `Ip6InReceives`.
    #[track_caller]
    pub fn stack_counter(&self, name: &str) -> u64 {
        let [ipv4, ipv6] = ["snmp", "snmp6"].map(|file| {
            let table = self.read(format!("/proc/thread-self/net/{file}"));
            table.expect("the kernel has both families")
        });
        let rows = Vec::from_iter(ipv4.lines().filter_map(|line| line.split_once(": ")));
        let in_ipv4 = rows.chunks(2).find_map(|pair| {
            let [(group, names), (_, values)] = [pair[0], pair[1]];
            let wanted = name.strip_prefix(group)?;
            let column = names.split(' ').position(|name| name == wanted)?;
            values.split(' ').nth(column)
        });
        let in_ipv6 =
            || (ipv6.lines()).find_map(|line| line.strip_prefix(name)?.strip_prefix([' ', '\t']));
        let value = in_ipv4
            .or_else(in_ipv6)
            .and_then(|text| text.trim().parse().ok());
        value.unwrap_or_else(|| panic!("the kernel has no counter {name}"))
    }

    #[track_caller]
    pub fn device_counters(&self, device: &str) -> DeviceCounters {
        let links = self.json(&format!("ip -j -s link show dev {device}"));
        let read = |direction: &str, unit: &str| {
            let count = links[0]["stats64"][direction][unit].as_u64();
            count.expect("ip prints each counter")
        };
        DeviceCounters {
            rx_packets: read("rx", "packets"),
            tx_packets: read("tx", "packets"),
            rx_bytes: read("rx", "bytes"),
            tx_bytes: read("tx", "bytes"),
        }
    }
}
