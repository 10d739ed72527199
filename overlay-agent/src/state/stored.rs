//! Reads and writes a versioned JSON file.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::input;
use crate::kernel::files::{Durability, replace};
use crate::model::limits::{self, Size};

/// A JSON file of ours. Adding an optional field keeps the version.
pub trait Stored: Serialize + DeserializeOwned {
    const VERSION: u32;
    const DURABILITY: Durability = Durability::ThisBoot;
    /// A larger file counts as damaged.
    const MAX_BYTES: usize = limits::STATE_FILE.0;

    fn save(&self, path: &Path) -> Result<bool> {
        Self::save_encoded(&self.encode()?, path)
    }

    fn save_encoded(json: &[u8], path: &Path) -> Result<bool> {
        replace(path, json, 0o644, Self::DURABILITY)
    }

    fn encode(&self) -> Result<Vec<u8>> {
        #[derive(Serialize)]
        struct Versioned<'a, T> {
            version: u32,
            #[serde(flatten)]
            content: &'a T,
        }
        let (version, content) = (Self::VERSION, self);
        let mut json = serde_json::to_vec(&Versioned { version, content })?;
        json.push(b'\n');
        Ok(json)
    }

    /// `None` if the file does not exist.
    fn load(path: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let shown = path.display();
        let damaged = || format!("{shown} is damaged; a running overlay-agent replaces it");
        let json = match input::read(path, Size(Self::MAX_BYTES)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) if error.raw_os_error().is_none() => {
                return Err(error).with_context(damaged);
            }
            other => other.with_context(|| format!("cannot read {shown}"))?,
        };
        let Header { version } = serde_json::from_slice(&json).with_context(damaged)?;
        ensure!(
            version <= Self::VERSION,
            "{shown} has format version {version}, and this program reads up to {}; \
             use the release of overlay that wrote it",
            Self::VERSION
        );
        serde_json::from_slice(&json)
            .with_context(damaged)
            .map(Some)
    }
}
