//! Keeps a node to one agent.

use std::fs::{self, File, TryLockError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::model::paths::StateDir;

pub fn acquire(state: &StateDir) -> Result<File> {
    let path = state.agent_lock();
    let shown = path.display();
    let file = fs::create_dir_all(&state.0)
        .and_then(|()| File::create(&path))
        .with_context(|| format!("cannot create {shown}; run as root, or change --state-dir"))?;
    // `is_running` holds the lock for a moment, and a killed agent takes one to let go.
    for _ in 0..100 {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(20)),
            Err(TryLockError::Error(error)) => bail!("cannot lock {shown}: {error}"),
        }
    }
    bail!("another overlay-agent holds {shown}; stop it first")
}

pub fn is_running(state: &StateDir) -> bool {
    let file = File::open(state.agent_lock());
    file.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}
