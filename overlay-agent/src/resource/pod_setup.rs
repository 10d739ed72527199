//! The plugin's instructions. They are its sign that this node can serve pods.

use anyhow::Result;

use super::{
    Context, Failures, Kind, Resource, RowDiff, Rows, closed_sources, firewall, forward_rules,
    forwarding, peer_routes, saved_settings, sysctls, tunnel_address, tunnel_devices,
    unused_addresses, wireguard_devices,
};
use crate::kernel::system::boot_id;
use crate::model::config::SubnetSource;
use crate::model::desired::Input;
use crate::model::lease::{Delegate, PodSetup};
use crate::model::paths::Paths;
use crate::model::plan::Local;
use crate::state::Stored;

pub static KIND: Kind = Kind {
    inputs: &[Input::OptOuts],
    needs: &[
        &tunnel_address::KIND,
        &firewall::KIND,
        &tunnel_devices::KIND,
        &wireguard_devices::KIND,
        &sysctls::KIND,
    ],
    after: &[
        &unused_addresses::KIND,
        &closed_sources::KIND,
        &peer_routes::KIND,
        &forward_rules::KIND,
        &forwarding::KIND,
        &saved_settings::KIND,
    ],
    ..Kind::named("CNI files")
};

#[derive(Default)]
pub struct PodSetupFile;

pub fn wanted(paths: &Paths, local: &Local, delegate: Option<Delegate>) -> Result<PodSetup> {
    Ok(PodSetup {
        boot_id: boot_id()?,
        subnets: local.subnets.clone(),
        mtu: local.mtu,
        pin_dir: paths.pins.clone(),
        opt_outs: local.opt_outs.clone(),
        can_grow: local.subnet_source == SubnetSource::Allocate,
        delegate,
    })
}

impl Resource for PodSetupFile {
    type Key = ();
    type Value = PodSetup;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        // An older plan could undo an opt-out.
        let latest = cx.latest();
        let Some(local) = latest
            .local
            .as_ref()
            .filter(|_| latest.is_same_node(&cx.desired))
        else {
            return Ok(None);
        };
        Ok(Some(
            [(
                (),
                wanted(&cx.config.paths, local, latest.delegate.clone())?,
            )]
            .into(),
        ))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let saved = PodSetup::load(&cx.config.paths.state.pod_setup())
            .ok()
            .flatten();
        Ok(saved.map(|setup| ((), setup)).into_iter().collect())
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        for ((), setup) in &diff.write {
            setup.save(&cx.config.paths.state.pod_setup())?;
        }
        Ok(Vec::new())
    }

    async fn may_have_drifted(&self, _: &Context) -> bool {
        true
    }
}
