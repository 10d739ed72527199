//! The CNI configuration. It comes last: the kubelet takes it as the sign that the node can run pods.
//!
//! The file is shared. Service meshes and operators add plugins to it, and a mesh's installer
//! watches it, so it is written only when overlay's own part is wrong.

mod conflist;
mod file;
mod versions;

use std::sync::Arc;

use anyhow::Result;

pub use self::file::SharedFile;
use super::{
    Context, Drift, Failures, Kind, Postponed, Reaction, Resource, RowDiff, Rows, cni_plugins,
    pod_setup, pods,
};
use crate::kernel::events::HostChange;
use crate::kernel::runtime::unblock;
use crate::model::problem::Problem;

pub static KIND: Kind = Kind {
    needs: &[&pod_setup::KIND, &cni_plugins::KIND],
    drift: Drift::MissingRows,
    ..Kind::named("CNI files")
};

#[derive(Default)]
pub struct CniConfig(Arc<SharedFile>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// A list that runtimes can load, with overlay's entries in it.
    Chain,
    /// What follows from the other plugins, such as the versions, is left over from before someone
    /// changed them. That is no damage.
    Outdated,
}

impl Resource for CniConfig {
    type Key = Part;
    type Value = ();
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let local = cx.desired.local.as_ref();
        Ok(local.map(|_| [(Part::Chain, ())].into()))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let (file, paths) = (self.0.clone(), cx.config.paths.clone());
        let delegate = cx.desired.delegate.clone();
        let survey = unblock(move || file.survey(&paths, delegate.as_ref())).await;
        let chain = survey.has_chain.then_some(Part::Chain);
        let outdated = (!survey.is_up_to_date).then_some(Part::Outdated);
        let parts = chain.into_iter().chain(outdated);
        Ok(parts.map(|part| (part, ())).collect())
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let (file, paths) = (self.0.clone(), cx.config.paths.clone());
        let delegate = cx.desired.delegate.clone();
        if unblock(move || file.update(&paths, delegate.as_ref())).await? {
            return Ok(Vec::new());
        }
        // Someone else has just written it.
        let rows = diff.write.iter().chain(&diff.remove);
        Ok(rows.map(|&(part, ())| (part, Postponed.into())).collect())
    }

    async fn may_have_drifted(&self, _: &Context) -> bool {
        self.0.has_changed()
    }

    fn react(&self, change: &HostChange, _: &Rows<Self>) -> Reaction {
        pods::react(change)
    }

    fn problems(&self) -> Vec<Problem> {
        self.0.problems()
    }
}
