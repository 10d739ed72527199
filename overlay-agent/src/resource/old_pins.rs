//! Removes the maps and programs that no hook uses any more: another release's, or all of them
//! once no feature needs eBPF.

use std::path::PathBuf;

use anyhow::Result;

use super::{
    Context, Drift, Failures, Kind, Resource, RowDiff, Rows, hooks, note, pinned, programs,
};
use crate::kernel::files;

pub static KIND: Kind = Kind {
    needs: &[&programs::KIND, &hooks::KIND],
    locks_pods: true,
    drift: Drift::Never,
    ..Kind::named("unused eBPF maps")
};

#[derive(Default)]
pub struct OldPins;

impl Resource for OldPins {
    /// An unused directory, of which none is wanted.
    type Key = PathBuf;
    type Value = ();
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        Ok(cx.desired.local.as_ref().map(|_| Rows::<Self>::new()))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let pins = &cx.pinned.dir;
        let in_use = cx
            .desired
            .with_programs()
            .map(|_| [pins.tables(), pins.flows(), pins.services(), pins.policy()]);
        let all = pinned::versioned_directories(pins).into_iter();
        let unused = all.filter(|path| in_use.as_ref().is_none_or(|in_use| !in_use.contains(path)));
        Ok(unused.map(|path| (path, ())).collect())
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        // A plugin may be about to attach one of these programs, or may just have.
        let _no_plugin = cx.pods().await?;
        if cx.desired.with_programs().is_none() {
            pinned::remove(&cx.pinned.dir)?;
        }
        let mut failures = Vec::new();
        for (path, ()) in &diff.remove {
            note(&mut failures, path, files::remove(path));
        }
        Ok(failures)
    }
}
