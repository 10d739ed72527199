//! The addresses around alder, the node under test, in either family.

use std::net::{IpAddr, Ipv4Addr};

use ipnetwork::IpNetwork;
use overlay_tests::Family;

const OWN_SUBNET: u8 = 1;

pub fn alder(family: Family) -> IpAddr {
    on_link(family, family.pick(11, 0x11))
}

/// A machine on alder's switch that is no node.
pub fn stranger(family: Family) -> IpAddr {
    on_link(family, 99)
}

/// alder's own address among its pods.
pub fn host(family: Family) -> IpAddr {
    pod(family, OWN_SUBNET, 0)
}

/// In alder's subnet, but no pod's.
pub fn vacant(family: Family) -> IpAddr {
    pod(family, OWN_SUBNET, 200)
}

/// In no node's subnet.
pub fn unassigned(family: Family) -> IpAddr {
    pod(family, 99, 2)
}

pub fn service(family: Family) -> IpAddr {
    family.pick(
        [10, 96, 0, 10].into(),
        [0xfd96, 0, 0, 0, 0, 0, 0, 10].into(),
    )
}

pub fn link_local(family: Family, host: u8) -> IpAddr {
    family.pick(
        [169, 254, 0, host].into(),
        [0xfe80, 0, 0, 0, 0, 0, 0, host.into()].into(),
    )
}

pub fn everyone(family: Family) -> IpAddr {
    family.pick(
        Ipv4Addr::BROADCAST.into(),
        [0xff02, 0, 0, 0, 0, 0, 0, 1].into(),
    )
}

pub fn router(family: Family) -> IpAddr {
    on_link(family, 1)
}

pub fn on_link(family: Family, host: u8) -> IpAddr {
    family.pick(
        [192, 0, 2, host].into(),
        [0x2001, 0xdb8, 0x71, 0, 0, 0, 0, host.into()].into(),
    )
}

pub fn routed(family: Family, host: u8) -> IpAddr {
    family.pick(
        [198, 51, 100, host].into(),
        [0x2001, 0xdb8, 0x72, 0, 0, 0, 0, host.into()].into(),
    )
}

pub fn pod(family: Family, subnet: u8, host: u8) -> IpAddr {
    let v6 = [0xfd71, 0, 0, subnet.into(), 0, 0, 0, host.into()];
    family.pick([10, 71, subnet, host].into(), v6.into())
}

pub fn subnet(family: Family, number: u8) -> IpNetwork {
    IpNetwork::new(pod(family, number, 0), family.pick(24, 64)).expect("a prefix that fits")
}
