//! Keeps a node to one agent. The lock is on the network namespace, which is what an agent manages
//! and which nobody can delete. Earlier releases know only the lock in the state directory.

use std::fs::{self, File, TryLockError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::input;
use crate::model::paths::StateDir;

const NAMESPACE: &str = "/proc/self/ns/net";

/// The locks last for as long as the files are open.
pub fn acquire(state: &StateDir) -> Result<[File; 2]> {
    let file = lock_file(state)?;
    let namespace =
        File::open(NAMESPACE).with_context(|| format!("cannot open {NAMESPACE}; mount /proc"))?;
    Ok([file, lock(namespace, "this host's network")?])
}

pub fn lock_file(state: &StateDir) -> Result<File> {
    let path = state.agent_lock();
    let shown = path.display().to_string();
    let file = fs::create_dir_all(&state.0)
        .and_then(|()| input::open_lock(&path, 0o644))
        .with_context(|| format!("cannot create {shown}; run as root, or change --state-dir"))?;
    lock(file, &shown)
}

fn lock(file: File, name: &str) -> Result<File> {
    // `is_running` holds the lock for a moment, and a killed agent takes one to let go.
    for _ in 0..100 {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(20)),
            Err(TryLockError::Error(error)) => bail!("cannot lock {name}: {error}"),
        }
    }
    bail!("another overlay-agent holds {name}; stop it first")
}

pub fn is_running(state: &StateDir) -> bool {
    let files = [input::open(&state.agent_lock()), File::open(NAMESPACE)];
    (files.iter().flatten())
        .any(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}
