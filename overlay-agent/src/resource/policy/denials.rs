//! The flows that were denied lately, or in audit mode would have been. Both datapaths list them, also
//! while no agent runs.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::chains::{DENIALS, PORTLESS_DENIALS, memory};
use crate::kernel::nft::{SetKey, Table};
use crate::kernel::policy_maps::{self, narrow};
use crate::kernel::system::coarse_now;
use crate::model::family::Family;
use crate::model::paths::PinDir;
use crate::model::policy::mode::Mode;
use crate::model::steering::address_from;
use crate::resource::ruleset::{TABLE, set};

pub use super::chains::AUDITED;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Denial {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    pub port: Option<u16>,
}

/// Each with how long ago it was last seen.
pub type Denials = BTreeMap<Denial, Duration>;

pub fn of_both_paths(pins: &PinDir, mode: Mode) -> Denials {
    let (mut all, now) = (of_kernel_path(mode), coarse_now().unwrap_or_default());
    for (flow, time) in policy_maps::denials(pins).unwrap_or_default() {
        let denial = Denial {
            source: narrow(flow.source),
            destination: narrow(flow.destination),
            protocol: flow.protocol as u8,
            port: Some(flow.destination_port),
        };
        let age = Duration::from_nanos(now.saturating_sub(time));
        if age < *all.get(&denial).unwrap_or(&memory(mode)) {
            all.insert(denial, age);
        }
    }
    all
}

pub fn of_kernel_path(mode: Mode) -> Denials {
    let mut all = Denials::new();
    for (family, stem) in Family::ALL
        .into_iter()
        .flat_map(|it| [(it, DENIALS), (it, PORTLESS_DENIALS)])
    {
        let keys = Table::named(TABLE).and_then(|table| table.set_keys(&set(stem, family)));
        let aged = |key: SetKey| {
            Some((
                read(family, &key.bytes)?,
                memory(mode).saturating_sub(key.expires_in?),
            ))
        };
        all.extend(keys.unwrap_or_default().into_iter().filter_map(aged));
    }
    all
}

fn read(family: Family, mut key: &[u8]) -> Option<Denial> {
    let mut address = || {
        let bytes = key.split_off(..usize::from(family.bits() / 8))?;
        address_from(bytes)
    };
    Some(Denial {
        source: address()?,
        destination: address()?,
        protocol: *key.first()?,
        port: key
            .get(4..6)
            .map(|port| u16::from_be_bytes([port[0], port[1]])),
    })
}
