//! With Calico's blocks: the IPAM plugin, and the tunnel device's address. No address of a block is
//! set aside for the tunnel, so it is leased like a pod's.

use std::path::Path;
use std::sync::atomic::Ordering;

use anyhow::Result;

use super::{Context, Drift, Failures, Kind, Resource, RowDiff, Rows};
use crate::ipam::delegate::{self, Call};
use crate::kernel::runtime::unblock;
use crate::model::code::Code;
use crate::model::config::Config;
use crate::model::footprint::Footprint;
use crate::model::installation::Setting;
use crate::model::lease::Attachment;

pub static KIND: Kind = Kind {
    drift: Drift::Never,
    ..Kind::named("the tunnel's address")
};

#[derive(Default)]
pub struct TunnelAddress;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Plugin,
    Address,
}

impl Resource for TunnelAddress {
    type Key = Part;
    type Value = ();
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let address = cx
            .desired
            .needs_tunnel_address
            .then_some((Part::Address, ()));
        let parts = [(Part::Plugin, ())].into_iter().chain(address);
        Ok(cx.desired.delegate.as_ref().map(|_| parts.collect()))
    }

    async fn read(&self, cx: &Context, wanted: &Rows<Self>) -> Result<Rows<Self>> {
        let mut held = wanted.clone();
        held.retain(|part, ()| match part {
            Part::Plugin => find_plugin(&cx.config).is_ok(),
            Part::Address => cx.footprint().tunnel_address.is_some(),
        });
        Ok(held)
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        find_plugin(&cx.config)?;
        if let (true, Some(delegate)) = (
            diff.write.contains(&(Part::Address, ())),
            &cx.desired.delegate,
        ) {
            let (config, delegate) = (cx.config.clone(), delegate.clone());
            unblock(move || {
                let call = Call {
                    delegate: &delegate,
                    directories: std::slice::from_ref(&config.paths.cni_bin_dir),
                    attachment: &Attachment {
                        container_id: format!("overlay-tunnel-{}", config.node_name),
                        ifname: "tunnel".into(),
                    },
                    netns: Path::new("/proc/self/ns/net"),
                    arguments: "IgnoreUnknown=1",
                };
                call.add_afresh(|address| {
                    Footprint::record(&config.paths.state, |footprint| {
                        footprint.tunnel_address = Some(address)
                    })
                })
            })
            .await?;
            cx.is_snapshot_outdated.store(true, Ordering::Relaxed);
        }
        Ok(Vec::new())
    }
}

fn find_plugin(config: &Config) -> Result<()> {
    let directories = std::slice::from_ref(&config.paths.cni_bin_dir);
    delegate::locate(&config.ipam_plugin, directories).map_err(|error| {
        Code::NoIPAMPlugin.error(
            format!("this cluster uses Calico's blocks, but {error}"),
            format!(
                "install it there; or if Calico's blocks are left over, {}",
                Setting::SubnetSource.fix("node")
            ),
        )
    })?;
    Ok(())
}
