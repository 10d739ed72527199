//! Frames for the programs that are fed by hand.

use std::net::{IpAddr, Ipv4Addr};

use etherparse::PacketBuilder;
use overlay_tests::Namespace;

use crate::workload::MESSAGE;

/// On the nodes' network, but no node's.
pub const STRANGER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 99));

pub const VXLAN_PORT: u16 = 8472;

#[derive(Clone, Copy)]
pub struct Device {
    pub index: u32,
    pub mac: [u8; 6],
}

impl Device {
    pub fn of(namespace: &Namespace, name: &str) -> Self {
        let link = &namespace.json(&format!("ip -j link show dev {name}"))[0];
        let digits = link["address"].as_str().expect("a MAC").replace(':', "");
        let [_, _, mac @ ..] = u64::from_str_radix(&digits, 16).expect("hex").to_be_bytes();
        let index = link["ifindex"].as_u64().expect("an index") as u32;
        Self { index, mac }
    }

    /// A small datagram, as this device receives it.
    pub fn gets(self, from: IpAddr, to: IpAddr) -> Vec<u8> {
        self.gets_datagram(from, to, 8080, &[0; MESSAGE])
    }

    pub fn gets_tunnelled(self, from: IpAddr, to: IpAddr, inner: &[u8]) -> Vec<u8> {
        self.gets_datagram(from, to, VXLAN_PORT, &in_vxlan(inner))
    }

    fn gets_datagram(self, from: IpAddr, to: IpAddr, port: u16, payload: &[u8]) -> Vec<u8> {
        let mut frame = Vec::new();
        let ethernet = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], self.mac);
        let ip = match (from, to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
            _ => panic!("{from} and {to} are of two families"),
        };
        ip.udp(40_000, port)
            .write(&mut frame, payload)
            .expect("the payload fits");
        frame
    }
}

pub fn in_vxlan(frame: &[u8]) -> Vec<u8> {
    const VNI_1: [u8; 8] = [0x08, 0, 0, 0, 0, 0, 1, 0];
    [&VNI_1, frame].concat()
}

/// `struct __sk_buff`, as far as the device.
pub fn tc_context(device: Device) -> Vec<u8> {
    bytes_of(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, device.index])
}

/// `struct xdp_md`.
pub fn xdp_context(device: Device, frame: &[u8]) -> Vec<u8> {
    bytes_of(&[0, frame.len() as u32, 0, device.index, 0, 0])
}

fn bytes_of(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}
