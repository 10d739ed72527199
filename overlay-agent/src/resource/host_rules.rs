//! Stops the fast path when one of the host's own rules comes to bind it. It needs no plan, no other
//! resource and no lock, so that no unrelated fault lets a packet past an IPsec policy. Detaching the
//! programs is then for [`super::hooks`].

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;

use super::{Context, Drift, Failures, Kind, Resource, RowDiff, Rows};
use crate::model::desired::Feature;

pub static KIND: Kind = Kind {
    drift: Drift::Never,
    ..Kind::named("the switch that stops the fast path")
};

#[derive(Default)]
pub struct HostRules {
    /// A switch that is found off may be about to be turned on by a sweep, unless we stopped it.
    has_stopped: AtomicBool,
}

impl Resource for HostRules {
    type Key = ();
    type Value = ();
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let must_stop = cx.desired.overruled_by.is_some();
        self.has_stopped.fetch_and(must_stop, Ordering::Relaxed);
        Ok(must_stop.then(|| [((), ())].into()))
    }

    async fn read(&self, cx: &Context, wanted: &Rows<Self>) -> Result<Rows<Self>> {
        match self.has_stopped.load(Ordering::Relaxed) && cx.pinned.is_stopped() {
            true => Ok(wanted.clone()),
            false => Ok(Rows::<Self>::new()),
        }
    }

    async fn write(
        &self,
        cx: &Context,
        _: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        cx.fall_back(Feature::Forwarding)?;
        self.has_stopped.store(true, Ordering::Relaxed);
        Ok(Vec::new())
    }

    async fn may_have_drifted(&self, _: &Context) -> bool {
        true
    }
}
