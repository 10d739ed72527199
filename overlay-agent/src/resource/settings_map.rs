//! The map that tells the programs this node's own tunnel ends.

use std::sync::atomic::Ordering;

use anyhow::{Context as _, Result};
use overlay_common::tables::Settings;

use super::pinned::Pinned;
use super::{Context, Failures, Kind, Resource, RowDiff, Rows, programs};
use crate::kernel::maps::Tables;
use crate::kernel::runtime::unblock;
use crate::model::code::Code;
use crate::model::config::Datapath;
use crate::model::mac::Mac;
use crate::model::plan::Local;
use crate::model::tables::settings;

pub static KIND: Kind = Kind {
    after: &[&programs::KIND],
    finding: Some((Code::MapDrift, "the eBPF maps do not match the cluster")),
    ..Kind::named("eBPF maps")
};

#[derive(Default)]
pub struct SettingsMap;

pub fn wanted(local: &Local, tables: &Tables, pinned: &Pinned) -> Result<Settings> {
    let running = tables.settings.get(&0, 0)?;
    let signature = match local.datapath {
        // Frames that bear it may be on their way.
        Some(Datapath::Xdp) if running.uses_xdp() => Some(Mac(running.xdp_signature.octets)),
        Some(Datapath::Xdp) => Some(Mac::xdp_signature()?),
        _ => None,
    };
    let shrink_flags = pinned.shrink_flags.unwrap_or(running.shrink_flags);
    Ok(Settings {
        unused: match pinned.is_loaded.load(Ordering::Relaxed) {
            false => running.unused,
            true => pinned.marks.note(),
        },
        ..settings(local, shrink_flags, signature)
    })
}

/// Call before `next` is written: XDP must end before its signature does.
pub fn make_way_for(next: &Settings, pinned: &Pinned) -> Result<()> {
    match next.uses_xdp() {
        true => Ok(()),
        false => pinned.detach_xdp(),
    }
}

pub fn tables(cx: &Context) -> Result<Tables> {
    cx.pinned
        .running_tables()
        .context("their pins were deleted")
}

impl Resource for SettingsMap {
    type Key = ();
    type Value = Settings;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let (Some(local), Ok(tables)) = (cx.desired.with_programs(), tables(cx)) else {
            return Ok(None);
        };
        let mut settings = wanted(local, &tables, &cx.pinned)?;
        if !cx.desired.transports.has_vxlan() {
            // No packet has it, so a program that is still on the NIC takes none in clear.
            settings.vni = u32::MAX;
        }
        Ok(Some([((), settings)].into()))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        Ok([((), tables(cx)?.settings.get(&0, 0)?)].into())
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        for &((), settings) in &diff.write {
            let pinned = cx.pinned.clone();
            unblock(move || make_way_for(&settings, &pinned)).await?;
            tables(cx)?.settings.set(0, settings, 0)?;
        }
        Ok(Vec::new())
    }

    fn describe((): &(), _: Option<&Settings>, _: Option<&Settings>) -> String {
        "this node's address, VNI or port in the map `settings` is wrong".into()
    }
}
