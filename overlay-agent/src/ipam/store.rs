//! Leases on disk, one file per address, and the locks that order the plugin and the agent.
//!
//! Plugins work side by side, each holding `busy` shared. The agent holds it alone, and so sees no
//! half-made pod. `turn` guards allocation, and keeps new plugins out while the agent waits. The
//! kernel drops both when their holder dies.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::pool;
use crate::input;
use crate::kernel::files::{self, Durability};
use crate::model::family::Family;
use crate::model::lease::{Lease, PodAddress};
use crate::model::limits;
use crate::model::paths::StateDir;
use crate::model::subnet::{Subnet, number};
use crate::state::Stored;

/// How long a plugin waits for the locks. Runtimes give up on a plugin after minutes.
pub(crate) const LOCK_DEADLINE: Duration = Duration::from_secs(15);

type TryLock<'a> = &'a dyn Fn() -> Result<(), TryLockError>;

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

    /// Holds up other plugins until an address is leased, or [`Shared::yield_turn`]. Fails with
    /// [`Busy`] after 15 s.
    pub fn share(&self) -> Result<Shared> {
        let (turn, busy) = self.lock_files()?;
        self.wait_for(
            LOCK_DEADLINE,
            [&|| turn.try_lock(), &|| busy.try_lock_shared()],
        )?;
        Ok(Shared {
            _busy: busy,
            turn: Some(turn),
        })
    }

    /// Waits for running plugins to finish, for at most `patience`.
    pub fn exclude(&self, patience: Duration) -> Result<Exclusive> {
        let (turn, busy) = self.lock_files()?;
        self.wait_for(patience, [&|| turn.try_lock(), &|| busy.try_lock()])?;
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

    /// The first address of each pod, without reading the files.
    pub fn addresses(&self) -> Result<Vec<IpAddr>> {
        let names = files::list(&self.directory)?.into_iter();
        Ok(names.filter_map(|(name, _)| name.parse().ok()).collect())
    }

    /// Every address of each pod.
    pub fn all_addresses(&self) -> Result<Vec<IpAddr>> {
        let leases = self.leases()?.into_iter();
        Ok(leases
            .flat_map(|(first, lease)| lease.unwrap_or_default().addresses(first))
            .collect())
    }

    /// Leases the next free address of each family, and lets other plugins go on. `None` if there
    /// is none. `in_use` tells of pods that have no lease here.
    pub(crate) async fn lease_next(
        &self,
        lock: &mut Shared,
        subnets: &[Subnet],
        lease: &mut Lease,
        in_use: impl AsyncFn(PodAddress) -> bool,
    ) -> Result<Option<PodAddress>> {
        let _turn = lock.turn.take().context("a plugin allocates once")?;
        let cursor = self.directory.join("last");
        let last = input::read_text(&cursor, limits::LEASE_FILE).ok();
        let last: Option<IpAddr> = last.and_then(|text| text.parse().ok());
        let is_free = async |address| {
            !self.path(PodAddress(address)).exists() && !in_use(PodAddress(address)).await
        };
        let primary = Subnet::primary(subnets);
        let Some(address) = first(pool::candidates(&primary, last), &is_free).await else {
            return Ok(None);
        };
        let v6_subnets = Subnet::only(Family::V6, subnets);
        lease.ipv6 = match address {
            IpAddr::V6(address) => Some(address),
            IpAddr::V4(_) => self.second_address(address, &v6_subnets, &is_free).await,
        };
        if lease.ipv6.is_none() && !v6_subnets.is_empty() {
            return Ok(None);
        }
        files::replace(
            &cursor,
            address.to_string().as_bytes(),
            0o644,
            Durability::ThisBoot,
        )?;
        lease.save(&self.path(PodAddress(address)))?;
        Ok(Some(PodAddress(address)))
    }

    /// A dual-stack pod's IPv6 address ends in its IPv4 address, and so needs no lease of its own.
    /// Only where that does not fit are the other leases read.
    async fn second_address(
        &self,
        ipv4: IpAddr,
        subnets: &[Subnet],
        is_free: &impl AsyncFn(IpAddr) -> bool,
    ) -> Option<Ipv6Addr> {
        let roomy = subnets.iter().filter(|subnet| subnet.has_room_for_ipv4());
        let derived = roomy.map(|subnet| subnet.nth(number(ipv4)));
        let leased = LazyCell::new(|| self.all_addresses().map(BTreeSet::from_iter));
        let unleased = |address: &IpAddr| {
            leased
                .as_ref()
                .is_ok_and(|leased| !leased.contains(address))
        };
        let others = pool::candidates(subnets, None)
            .take(1 << 16)
            .filter(unleased);
        let address = first(derived.chain(others), is_free).await?;
        Some(Ipv6Addr::from_bits(number(address)))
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

    fn wait_for(&self, patience: Duration, locks: [TryLock; 2]) -> Result<()> {
        let deadline = Instant::now() + patience;
        for try_lock in locks {
            while let Err(error) = try_lock() {
                match error {
                    TryLockError::Error(error) => return Err(error.into()),
                    TryLockError::WouldBlock if Instant::now() > deadline => {
                        bail!(Busy(self.directory.clone(), patience))
                    }
                    TryLockError::WouldBlock => sleep(Duration::from_millis(2)),
                }
            }
        }
        Ok(())
    }

    fn lock_files(&self) -> Result<(File, File)> {
        // Anyone who can open a lock can hold it.
        let open = |name| input::open_lock(&self.directory.join(name), 0o600);
        fs::create_dir_all(&self.directory)
            .and_then(|()| Ok((open("turn.lock")?, open("busy.lock")?)))
            .with_context(|| {
                let shown = self.directory.display();
                format!("cannot lock {shown}; root must be able to write there")
            })
    }
}

async fn first(
    candidates: impl Iterator<Item = IpAddr>,
    is_free: &impl AsyncFn(IpAddr) -> bool,
) -> Option<IpAddr> {
    for address in candidates {
        if is_free(address).await {
            return Some(address);
        }
    }
    None
}

impl Shared {
    pub fn yield_turn(&mut self) {
        self.turn = None;
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "another process has held the address locks in {0:?} for over {1:?}; `lslocks` on the node names it"
)]
pub struct Busy(PathBuf, Duration);
