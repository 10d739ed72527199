//! Leases on disk, one file per address, and the locks that order the plugin and the agent.
//!
//! Plugins work side by side, each holding `busy` shared. The agent holds it alone, and so sees no
//! half-made pod. `turn` guards allocation, and keeps new plugins out while the agent waits. The
//! kernel drops both when their holder dies.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::net::IpAddr;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::pool;
use crate::files::{self, Durability, Stored};
use crate::model::lease::{Lease, PodAddress};
use crate::model::paths::StateDir;
use crate::model::subnet::Subnet;

/// `None` is a damaged file, which still holds its address.
pub type Leases = BTreeMap<PodAddress, Option<Lease>>;

pub struct Store {
    directory: PathBuf,
}

/// Proof that the agent is not looking at pods. Other plugins may be at work.
pub struct Shared {
    _busy: File,
    turn: Option<File>,
}

/// Proof that nobody else is at work on pods.
pub struct Exclusive {
    _busy: File,
    _turn: File,
}

impl Store {
    pub fn new(state: &StateDir) -> Self {
        let directory = state.leases();
        Self { directory }
    }

    /// Holds up other plugins until [`Self::allocate`] or [`Shared::yield_turn`].
    pub fn share(&self) -> Result<Shared> {
        let (turn, busy) = self.lock_files()?;
        turn.lock().and_then(|()| busy.lock_shared())?;
        Ok(Shared {
            _busy: busy,
            turn: Some(turn),
        })
    }

    /// Waits for running plugins to finish, for at most `patience`.
    pub fn exclude(&self, patience: Duration) -> Result<Exclusive> {
        let (turn, busy) = self.lock_files()?;
        let deadline = Instant::now() + patience;
        for file in [&turn, &busy] {
            while let Err(error) = file.try_lock() {
                match error {
                    TryLockError::Error(error) => return Err(error.into()),
                    TryLockError::WouldBlock if Instant::now() > deadline => {
                        bail!(Busy(self.directory.clone(), patience))
                    }
                    TryLockError::WouldBlock => sleep(Duration::from_millis(2)),
                }
            }
        }
        Ok(Exclusive {
            _busy: busy,
            _turn: turn,
        })
    }

    pub fn leases(&self) -> Result<Leases> {
        let read = |(name, path): (String, PathBuf)| {
            let address = PodAddress(name.parse().ok()?);
            match Lease::load(&path) {
                Ok(None) => None,
                loaded => Some((address, loaded.ok().flatten())),
            }
        };
        Ok(files::list(&self.directory)?
            .into_iter()
            .filter_map(read)
            .collect())
    }

    pub fn lease(&self, address: PodAddress) -> Option<Lease> {
        Lease::load(&self.path(address)).ok().flatten()
    }

    /// The leased addresses, without reading the files.
    pub fn addresses(&self) -> Result<Vec<IpAddr>> {
        let names = files::list(&self.directory)?.into_iter();
        Ok(names.filter_map(|(name, _)| name.parse().ok()).collect())
    }

    /// Leases the next free address, and lets other plugins go on. `None` if there is none.
    /// `in_use` tells of pods whose lease was lost.
    pub fn allocate(
        &self,
        lock: &mut Shared,
        subnets: &[Subnet],
        lease: &Lease,
        in_use: impl Fn(PodAddress) -> bool,
    ) -> Result<Option<PodAddress>> {
        let _turn = lock.turn.take().context("a plugin allocates once")?;
        let cursor = self.directory.join("last");
        let last = fs::read_to_string(&cursor).ok();
        let last: Option<IpAddr> = last.and_then(|text| text.parse().ok());
        let mut candidates = pool::candidates(subnets, last).map(PodAddress);
        let Some(address) = candidates.find(|&a| !self.path(a).exists() && !in_use(a)) else {
            return Ok(None);
        };
        let text = address.0.to_string();
        files::replace(&cursor, text.as_bytes(), 0o644, Durability::ThisBoot)?;
        lease.save(&self.path(address))?;
        Ok(Some(address))
    }

    /// Writes a lease for an address that was chosen elsewhere.
    pub fn record(&self, address: PodAddress, lease: &Lease) -> Result<()> {
        lease.save(&self.path(address)).map(drop)
    }

    pub fn release(&self, address: PodAddress) -> Result<()> {
        files::remove(&self.path(address))
    }

    fn path(&self, address: PodAddress) -> PathBuf {
        self.directory.join(address.0.to_string())
    }

    fn lock_files(&self) -> Result<(File, File)> {
        let open = |name| {
            use std::os::unix::fs::OpenOptionsExt;
            let mut options = File::options();
            // Anyone who can open a lock can hold it.
            options.create(true).append(true).mode(0o600);
            options.open(self.directory.join(name))
        };
        fs::create_dir_all(&self.directory)
            .and_then(|()| Ok((open("turn.lock")?, open("busy.lock")?)))
            .with_context(|| {
                let shown = self.directory.display();
                format!("cannot lock {shown}; root must be able to write there")
            })
    }
}

impl Shared {
    pub fn yield_turn(&mut self) {
        self.turn = None;
    }
}

#[derive(Debug, thiserror::Error)]
#[error("an overlay-cni process has held the locks in {0:?} for over {1:?}; end it if it hangs")]
pub struct Busy(PathBuf, Duration);
