//! What netlink announces of the host's network.

use std::net::IpAddr;

use super::routes::Target;
use crate::model::mac::Mac;
use crate::model::subnet::Subnet;

#[derive(Clone, Copy, Debug)]
pub enum HostChange {
    /// A device or address, or events were lost because the socket was full.
    Device,
    AddressRemoved(IpAddr),
    PodDevice,
    /// A TC filter or qdisc was deleted.
    Filter,
    /// A rule, or a route of a kind that overlay never adds.
    Routing,
    Route {
        subnet: Subnet,
        target: Target,
        exists: bool,
    },
    Neighbour {
        index: u32,
        address: IpAddr,
        mac: Option<Mac>,
    },
    Forwarding {
        index: u32,
        mac: Mac,
        endpoint: Option<IpAddr>,
    },
}
