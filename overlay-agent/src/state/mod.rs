//! The files in the state directory, and the version of each.

pub mod lock;
mod stored;
pub mod wireguard_key;

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

pub use self::stored::Stored;
use crate::kernel::files::{self, Durability};
use crate::model::cluster::Cluster;
use crate::model::footprint::Footprint;
use crate::model::health::Health;
use crate::model::lease::{Lease, PodSetup};
use crate::model::limits;
use crate::model::options::SavedSettings;
use crate::model::paths::StateDir;
use crate::model::policy::mode::SavedPolicy;
use crate::model::services::ServiceList;
use crate::model::status::Status;
use crate::model::transport::SavedTransports;

impl Stored for Cluster {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Synced;
}

impl Stored for Footprint {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Synced;
}

impl Stored for Health {
    const VERSION: u32 = 1;
}

impl Stored for Lease {
    const VERSION: u32 = 1;
    const MAX_BYTES: usize = limits::LEASE_FILE.0;
}

impl Stored for PodSetup {
    const VERSION: u32 = 1;
}

impl Stored for SavedSettings {
    const VERSION: u32 = 1;
}

impl SavedSettings {
    /// The defaults if there is no usable file, as under release 0.1.0's agent.
    pub fn read(state: &StateDir) -> Self {
        (Self::load(&state.settings()).ok().flatten()).unwrap_or_default()
    }
}

impl Stored for SavedPolicy {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Synced;
}

impl SavedPolicy {
    /// `None` if there is no usable file.
    pub fn read(state: &StateDir) -> Option<Self> {
        Self::load(&state.policy()).ok().flatten()
    }
}

impl Stored for SavedTransports {
    const VERSION: u32 = 1;
}

impl SavedTransports {
    /// The defaults if there is no usable file.
    pub fn read(state: &StateDir) -> Self {
        (Self::load(&state.transports()).ok().flatten()).unwrap_or_default()
    }

    /// Most clusters need no file.
    pub fn write(&self, state: &StateDir) -> Result<()> {
        match *self == Self::default() {
            true => files::remove(&state.transports()),
            false => self.save(&state.transports()).map(drop),
        }
    }
}

impl Stored for ServiceList {
    const VERSION: u32 = 1;
}

impl Stored for Status {
    const VERSION: u32 = 1;
}

impl Footprint {
    /// A damaged file must not keep pods off the network; it only makes removal less exact.
    pub fn read(state: &StateDir) -> Self {
        Self::load(&state.footprint())
            .ok()
            .flatten()
            .unwrap_or_default()
    }

    /// Call before making the change that it records.
    pub fn record(state: &StateDir, change: impl FnOnce(&mut Self)) -> Result<()> {
        // Resources record from several threads.
        static WRITING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let _alone = WRITING.lock();
        let mut footprint = Self::read(state);
        change(&mut footprint);
        footprint.save(&state.footprint()).map(drop)
    }
}

/// How long ago the API last confirmed the saved table.
pub fn age(path: &Path) -> Option<Duration> {
    fs::metadata(path).ok()?.modified().ok()?.elapsed().ok()
}
