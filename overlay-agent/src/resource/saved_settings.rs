//! The file that tells the plugin and the doctor of the agent's settings.

use anyhow::Result;

use super::{Context, Drift, Failures, Kind, Resource, RowDiff, Rows};
use crate::model::installation::Installation;
use crate::model::options::{Options, SavedSettings};
use crate::model::policy::mode::PolicyMode;
use crate::state::Stored;

pub static KIND: Kind = Kind {
    drift: Drift::Never,
    ..Kind::named("saved settings")
};

#[derive(Default)]
pub struct SettingsFile;

impl Resource for SettingsFile {
    type Key = ();
    type Value = SavedSettings;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let settings = cx.desired.local.as_ref().map(|local| SavedSettings {
            pod_networks: local.networks.pods.clone(),
            may_enforce: cx.options.network_policy != PolicyMode::Off,
            installation: Installation::current().clone(),
            options: Options {
                marks: Default::default(),
                preshared_key: None,
                ..cx.options.clone()
            },
        });
        Ok(settings.map(|settings| [((), settings)].into()))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let saved = SavedSettings::load(&cx.config.paths.state.settings());
        Ok((saved.ok().flatten().map(|saved| ((), saved)).into_iter()).collect())
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        for ((), settings) in &diff.write {
            settings.save(&cx.config.paths.state.settings())?;
        }
        Ok(Vec::new())
    }

    async fn may_have_drifted(&self, _: &Context) -> bool {
        true
    }
}
