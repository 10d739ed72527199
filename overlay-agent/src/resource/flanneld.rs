//! Looks for a flanneld process beside the agent, and changes nothing. From a pod none is visible;
//! the task of the same name asks the API server for flanneld's pod.

use anyhow::Result;
use parking_lot::Mutex;

use super::{Context, Drift, Failures, Kind, Resource, RowDiff, Rows};
use crate::kernel::processes;
use crate::kernel::runtime::unblock;
use crate::model::flannel::{DAEMON, still_runs};
use crate::model::problem::Problem;
use crate::model::subnet::listed;

pub static KIND: Kind = Kind {
    drift: Drift::Never,
    ..Kind::named("its search for flanneld")
};

#[derive(Default)]
pub struct Flanneld {
    found: Mutex<Option<Problem>>,
}

pub fn find() -> Option<Problem> {
    let ids = processes::named(DAEMON);
    let first = ids.first()?;
    Some(still_runs(
        &format!("process {}", listed(&ids)),
        format!(
            "stop and disable the service or pod that runs it, which `systemctl status {first}` \
             names; then restart overlay-agent"
        ),
    ))
}

impl Resource for Flanneld {
    type Key = ();
    type Value = ();
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, _: &Context) -> Result<Option<Rows<Self>>> {
        Ok(Some(Rows::<Self>::new()))
    }

    async fn read(&self, _: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let found = unblock(find).await;
        *self.found.lock() = found;
        Ok(Rows::<Self>::new())
    }

    async fn write(
        &self,
        _: &Context,
        _: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        Ok(Vec::new())
    }

    /// A new one is found at the next audit, and one that was stopped is forgotten at once.
    async fn may_have_drifted(&self, _: &Context) -> bool {
        self.found.lock().is_some()
    }

    fn problems(&self) -> Vec<Problem> {
        Vec::from_iter(self.found.lock().clone())
    }
}
