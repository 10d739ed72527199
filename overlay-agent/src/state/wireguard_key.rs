//! The file that holds this node's private key.

use std::path::Path;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::Stored;
use crate::kernel::files::{Durability, replace};
use crate::model::limits;
use crate::model::paths::StateDir;
use crate::model::wireguard::Secret;

#[derive(Serialize, Deserialize)]
struct KeyFile {
    private_key: String,
}

impl Stored for KeyFile {
    const VERSION: u32 = 1;
    const MAX_BYTES: usize = limits::LEASE_FILE.0;

    fn save_encoded(json: &[u8], path: &Path) -> Result<bool> {
        replace(path, json, 0o600, Durability::Synced)
    }
}

/// `None` if there is no usable file. No error is passed on, since it could quote the key.
pub fn read(state: &StateDir) -> Option<Secret> {
    let file = KeyFile::load(&state.wireguard_key()).ok()??;
    file.private_key.parse().ok()
}

pub fn save(state: &StateDir, key: &Secret) -> Result<()> {
    let private_key = key.reveal();
    let saved = KeyFile { private_key }.save(&state.wireguard_key());
    saved
        .map(drop)
        .map_err(|error| anyhow!("cannot keep this node's WireGuard key: {error:#}"))
}
