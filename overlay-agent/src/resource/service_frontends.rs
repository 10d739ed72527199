//! Writes frontends and their backends to the maps, one frontend at a time.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use overlay_common::services::{self, Backend, BackendKey, MAX_FRONTENDS};

use crate::kernel::maps::unless_absent;
use crate::kernel::service_maps::{FrontendMaps, frontend_key, frontend_of, wide};
use crate::kernel::system::coarse_now;
use crate::model::limits::{BACKENDS, BACKENDS_PER_FRONTEND};
use crate::model::paths::PinDir;
use crate::model::services::Frontend;

/// No seeding is later than this.
const NOT_YET: u64 = u64::MAX;

pub struct FrontendWriter {
    maps: FrontendMaps,
    held: BTreeMap<Frontend, Held>,
    backends: usize,
    next_list: u64,
    /// When the last frontend was added.
    pub newest: u64,
}

struct Held {
    list: u64,
    since: u64,
    backends: Arc<[SocketAddr]>,
}

impl FrontendWriter {
    /// Keeps what is whole in the maps, and removes the rest.
    pub fn open(pins: &PinDir) -> Result<Self> {
        let maps = FrontendMaps::open(pins)?;
        let (rows, mut lists) = (maps.rows()?, maps.lists()?);
        let mut writer = Self {
            maps,
            held: BTreeMap::new(),
            backends: 0,
            next_list: lists.last_key_value().map_or(0, |(last, _)| last + 1),
            newest: 0,
        };
        for (key, services::Frontend { list, count, since }) in rows {
            let indexes = lists.get(&list).into_iter().flatten().map(|row| row.0);
            let is_whole = since != NOT_YET && indexes.eq(0..count);
            let Some(frontend) = frontend_of(key).filter(|_| is_whole) else {
                unless_absent(writer.maps.frontends.remove(&key))?;
                continue;
            };
            let backends = lists.remove(&list).into_iter().flatten();
            let backends = Arc::<[_]>::from_iter(backends.map(|(_, backend)| backend));
            (writer.backends, writer.newest) =
                (writer.backends + backends.len(), writer.newest.max(since));
            writer.held.insert(
                frontend,
                Held {
                    list,
                    since,
                    backends,
                },
            );
        }
        for (list, rows) in lists {
            writer.remove_list(list, rows.into_iter().map(|(index, _)| index))?;
        }
        Ok(writer)
    }

    pub fn frontends(&self) -> impl ExactSizeIterator<Item = Frontend> {
        self.held.keys().copied()
    }

    pub fn backends(&self) -> usize {
        self.backends
    }

    /// False if there is no room, and then the frontend is kube-proxy's. After an error, open the
    /// maps again.
    pub fn set(&mut self, frontend: Frontend, backends: &Arc<[SocketAddr]>) -> Result<bool> {
        let (had, since) = match self.held.get_mut(&frontend) {
            Some(held) if held.backends == *backends => {
                // So that memory holds the list once.
                held.backends = backends.clone();
                return Ok(true);
            }
            Some(held) => (held.backends.len(), held.since),
            None => (0, NOT_YET),
        };
        if backends.len() > BACKENDS_PER_FRONTEND
            || self.backends - had + backends.len() > BACKENDS
            || since == NOT_YET && self.held.len() >= MAX_FRONTENDS
        {
            return self.remove(frontend).map(|()| false);
        }
        let written = self.write(frontend, backends, since);
        let new = written.with_context(|| format!("cannot write the backends of {frontend}"))?;
        self.backends += backends.len();
        let old = self.held.insert(frontend, new);
        self.forget(old).map(|()| true)
    }

    /// The list is whole before the frontend leads to it.
    fn write(
        &mut self,
        frontend: Frontend,
        backends: &Arc<[SocketAddr]>,
        since: u64,
    ) -> Result<Held> {
        let (key, list, count) = (
            frontend_key(frontend),
            self.next_list,
            backends.len() as u64,
        );
        self.next_list += 1;
        for (index, backend) in (0..).zip(backends.iter()) {
            let (address, port) = (wide(backend.ip()), backend.port().into());
            (self.maps.backends).insert(
                BackendKey { list, index },
                Backend { address, port },
                0,
            )?;
        }
        let mut row = services::Frontend { list, count, since };
        self.maps.frontends.insert(key, row, 0)?;
        if since == NOT_YET {
            // Only from now on do the programs record what they leave to kube-proxy.
            self.newest = coarse_now()?;
            row.since = self.newest;
            self.maps.frontends.insert(key, row, 0)?;
        }
        Ok(Held {
            list,
            since: row.since,
            backends: backends.clone(),
        })
    }

    pub fn remove(&mut self, frontend: Frontend) -> Result<()> {
        let old = self.held.remove(&frontend);
        if old.is_some() {
            unless_absent(self.maps.frontends.remove(&frontend_key(frontend)))?;
        }
        self.forget(old)
    }

    fn forget(&mut self, old: Option<Held>) -> Result<()> {
        old.map_or(Ok(()), |Held { list, backends, .. }| {
            self.backends -= backends.len();
            self.remove_list(list, 0..backends.len() as u64)
        })
    }

    fn remove_list(&mut self, list: u64, mut indexes: impl Iterator<Item = u64>) -> Result<()> {
        let remove = |index| unless_absent(self.maps.backends.remove(&BackendKey { list, index }));
        Ok(indexes.try_for_each(remove)?)
    }
}
