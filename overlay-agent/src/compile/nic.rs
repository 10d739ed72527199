//! Picks the device and address that tunnel packets use.

use std::net::IpAddr;

use super::assignment::reserved_range;
use super::member;
use crate::model::code::Code;
use crate::model::config::NicChoice;
use crate::model::family::Family;
use crate::model::host::{Device, Host};
use crate::model::installation::Setting;
use crate::model::node::Node;
use crate::model::plan::Nic;
use crate::model::problem::Problem;
use crate::model::subnet::{Subnet, listed};

type Candidate<'a> = (&'a Device, IpAddr);

/// Addresses that pick the NIC where no flag does, strongest first.
#[derive(Clone, Copy, Default)]
pub struct Hints {
    /// flannel's `node-public-ip` annotation. It must be local, and it beats the flags.
    pub annotated: Option<IpAddr>,
    /// `--public-ip`, which behind NAT is not local.
    pub public: Option<IpAddr>,
    /// What the network before ours used.
    pub inherited: Option<IpAddr>,
}

pub fn choose(
    family: Family,
    choice: &NicChoice,
    hints: Hints,
    node: &Node,
    host: &Host,
) -> Result<Nic, Problem> {
    let internal_ips = member::internal_ips(node);
    let own = internal_ips.as_deref().unwrap_or_default();
    let mut candidates: Vec<Candidate> = (host.devices.iter())
        .filter(|device| !device.belongs_to_a_pod_network())
        .flat_map(|device| device.addresses.iter().map(move |a| (device, a.ip())))
        .filter(|(_, address)| {
            family.has(*address) && reserved_range(Subnet::single(*address)).is_none()
        })
        .collect();
    // The Node's own address goes first, so a floating one is never taken in its place.
    let rank = |address: &IpAddr| own.iter().position(|ip| ip == address);
    candidates.sort_by_key(|(_, address)| rank(address).unwrap_or(usize::MAX));

    let mut tried = Vec::new();
    let mut attempt = |reason: String, matches: &dyn Fn(&Device, IpAddr) -> bool| {
        let found = candidates.iter().find(|&&(d, address)| matches(d, address));
        tried.push(reason.clone());
        found.map(|&(device, address)| Nic {
            name: device.name.clone(),
            index: device.index,
            address,
            prefix: (device.addresses.iter().find(|held| held.ip() == address))
                .map_or(32, |held| held.prefix()),
            mtu: device.mtu,
            reason,
        })
    };
    let no_flags = NicChoice::default();
    let choice = if hints.annotated.is_some() {
        &no_flags
    } else {
        choice
    };
    let mut nic = choice.names.iter().find_map(|name| {
        attempt(format!("matches --iface {name}"), &|device, address| {
            device.name == *name
                || name.parse() == Ok(address)
                || name
                    .parse()
                    .is_ok_and(|cidr: Subnet| cidr.contains(address))
        })
    });
    for pattern in &choice.patterns {
        // As in flannel, addresses are tried before names.
        let reason = format!("matches --iface-regex {pattern}");
        nic = nic
            .or_else(|| attempt(reason.clone(), &|_, a| pattern.is_match(&a.to_string())))
            .or_else(|| attempt(reason, &|device, _| pattern.is_match(&device.name)));
    }
    if let (None, Some(target)) = (&nic, choice.can_reach) {
        let reason = format!("has the route to --iface-can-reach {target}");
        nic = attempt(reason, &|device, address| {
            host.reach.is_some_and(|(index, source)| {
                device.index == index && (address == source || own.contains(&address))
            })
        });
    }
    if let Some(wanted) = hints.annotated {
        let reason = format!("holds {wanted}, from the Node's node-public-ip annotation");
        nic = attempt(reason, &|_, address| address == wanted);
    } else if choice.is_empty() {
        for (wanted, origin) in [
            (hints.public, "--public-ip"),
            (hints.inherited, "the earlier network's"),
        ] {
            if let (None, Some(wanted)) = (&nic, wanted) {
                nic = attempt(format!("holds {origin} {wanted}"), &|_, address| {
                    address == wanted
                });
            }
        }
        if nic.is_none() {
            let mut shown = internal_ips.clone()?;
            shown.retain(|&address| family.has(address));
            let reason = format!("holds the Node's InternalIP {}", listed(shown));
            nic = attempt(reason, &|_, address| own.contains(&address));
        }
    }
    nic.ok_or_else(|| {
        tried.dedup();
        let present = candidates.iter().map(|(d, a)| format!("{} ({a})", d.name));
        Code::NoInterface.error(
            format!(
                "cannot choose an {family} interface for the tunnel: none {}. This host has [{}]",
                tried.join(" or "),
                listed(present)
            ),
            format!(
                "correct the kubelet's --node-ip; or with the NAME of one of those, {}",
                Setting::Iface.fix("NAME")
            ),
        )
    })
}
