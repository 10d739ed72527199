//! This node's private key: where it comes from, and the file that keeps it across reboots.

use std::path::PathBuf;
use std::sync::atomic::Ordering;

use anyhow::Result;
use nix::net::if_::if_nametoindex;

use super::{Context, Drift, Failures, Kind, Machine, Postponed, Resource, RowDiff, Rows};
use crate::input;
use crate::kernel::wireguard;
use crate::model::family::Family;
use crate::model::limits;
use crate::model::wireguard::{PublicKey, Secret, device_name};
use crate::state::wireguard_key;

const FLANNELS_FILE: &str = "/run/flannel/wgkey";

pub static KIND: Kind = Kind {
    drift: Drift::Never,
    ..Kind::named("the WireGuard key")
};

/// The saved key, else the one last used, else one that peers already know as `announced`, else a new
/// one. `overlayctl rotate-key` replaces the saved one.
pub fn find_or_make(machine: &Machine, announced: Option<PublicKey>) -> Result<PublicKey> {
    let mut known = machine.private_key.lock();
    let of_device = |underlay| {
        if_nametoindex(device_name(underlay)).ok()?;
        let device = wireguard::Device::named(device_name(underlay)).ok()?;
        device.settings().ok()?.private_key
    };
    let of_flannel = || {
        let path =
            std::env::var_os("WIREGUARD_KEY_FILE").map_or(FLANNELS_FILE.into(), PathBuf::from);
        input::read_text(&path, limits::CONFIG).ok()?.parse().ok()
    };
    let inherited = || {
        let mut found = Family::ALL
            .into_iter()
            .filter_map(of_device)
            .chain(of_flannel());
        found.find(|key: &Secret| Some(key.public_key()) == announced)
    };
    let key = (wireguard_key::read(&machine.config.paths.state).or(*known)).or_else(inherited);
    Ok(known
        .insert(key.map_or_else(Secret::random, Ok)?)
        .public_key())
}

#[derive(Default)]
pub struct KeyFile;

impl Resource for KeyFile {
    type Key = ();
    type Value = Secret;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        Ok(cx.private_key.lock().map(|key| [((), key)].into()))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let saved = wireguard_key::read(&cx.config.paths.state);
        Ok(saved.map(|key| ((), key)).into_iter().collect())
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        held: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        if held.is_empty() {
            wireguard_key::save(&cx.config.paths.state, &diff.write[0].1)?;
            return Ok(Vec::new());
        }
        cx.is_snapshot_outdated.store(true, Ordering::Relaxed);
        Ok(vec![((), Postponed.into())])
    }

    async fn may_have_drifted(&self, _: &Context) -> bool {
        true
    }
}
