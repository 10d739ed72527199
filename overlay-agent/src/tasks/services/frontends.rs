//! Keeps the maps of frontends current, and the gate open for as long as they are.

use std::collections::BTreeSet;
use std::future::pending;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::StreamExt;
use overlay_common::services::{MAX_FRONTENDS, gate};
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};

use super::{Failing, Services};
use crate::compile::service_table::ServiceTable;
use crate::compile::services::{PodSubnets, Pods, Surroundings};
use crate::kernel::events::HostChange;
use crate::kernel::maps::{SweptAt, Tables};
use crate::kernel::netlink::Netlink;
use crate::kernel::service_maps::{self, Gate};
use crate::kernel::system::coarse_now;
use crate::model::cluster::Failure;
use crate::model::code::Code;
use crate::model::family::is_link_local;
use crate::model::installation::Setting;
use crate::model::limits::{BACKENDS, BACKENDS_PER_FRONTEND};
use crate::model::service_totals::TOTALS;
use crate::model::services::{Frontend, ListedFrontend, Protocol, Reason, ServiceList, Sources};
use crate::model::status::Status;
use crate::resource::service_frontends::FrontendWriter;
use crate::source::changes;
use crate::state::Stored;

const TICK: Duration = Duration::from_millis(250);
/// How long the programs trust the backends after the agent's last sign of life.
const HEARTBEAT_LIFETIME: Duration = Duration::from_secs(5);
/// How often the maps are read back.
const AUDIT_PERIOD: Duration = Duration::from_secs(60);
/// IPVS gives every Service's address to this device.
const IPVS_DEVICE: &str = "kube-ipvs0";

struct Maps {
    gate: Gate,
    writer: FrontendWriter,
    opened: Instant,
}

struct Follower<'a> {
    services: &'a Services,
    wake: SyncSender<()>,
    around: Surroundings,
    maps: Option<Maps>,
    /// Those that the maps should have, and have no room for.
    waiting: BTreeSet<Frontend>,
    paused: Option<Reason>,
    is_list_saved: bool,
}

/// Returns only on failure.
pub async fn run(
    services: &Services,
    mut sources: Option<watch::Receiver<Sources>>,
    mut status: watch::Receiver<Status>,
    wake: SyncSender<()>,
) -> Result<()> {
    let (netlink, mut host_changes) = (Netlink::open()?, changes::subscribe(&changes::ADDRESSES)?);
    let mut follower = Follower {
        services,
        wake,
        around: Surroundings::default(),
        maps: None,
        waiting: BTreeSet::new(),
        paused: None,
        is_list_saved: false,
    };
    let (mut ticks, mut failing) = (interval(TICK), Failing::default());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (is_enabled, mut has_new_addresses) = (sources.is_some(), true);
    follower.around.host_addresses = host_addresses(&netlink).await.unwrap_or_default();
    status.mark_changed();
    loop {
        let sources_changed = async {
            match &mut sources {
                Some(sources) => sources.changed().await,
                None => pending().await,
            }
        };
        let is_tick = tokio::select! {
            changed = sources_changed => changed.map(|()| false)?,
            changed = status.changed(), if is_enabled => {
                changed?;
                let status = status.borrow_and_update();
                if let Some(local) = &status.local {
                    follower.around.subnets = PodSubnets::of(local, &status.peers);
                }
                false
            }
            change = host_changes.next() => {
                let change = change.context("netlink address events ended")?;
                has_new_addresses |= !matches!(change, HostChange::PodDevice);
                continue;
            }
            _ = ticks.tick() => true,
        };
        if is_enabled
            && is_tick
            && has_new_addresses
            && let Ok(all) = host_addresses(&netlink).await
        {
            (follower.around.host_addresses, has_new_addresses) = (all, false);
        }
        let outcome = follower.update(sources.as_mut());
        if failing
            .note("update the maps for Services", outcome)
            .is_none()
        {
            follower.give_up();
        }
        if is_tick {
            follower.publish();
        }
    }
}

async fn host_addresses(netlink: &Netlink) -> Result<BTreeSet<IpAddr>> {
    let devices = netlink.devices().await?.into_iter();
    let others =
        devices.filter(|device| device.name != IPVS_DEVICE && !device.belongs_to_a_pod_network());
    let addresses = others
        .flat_map(|device| device.addresses)
        .map(|held| held.ip());
    Ok(addresses.filter(|&held| !is_link_local(held)).collect())
}

impl Follower<'_> {
    fn update(&mut self, sources: Option<&mut watch::Receiver<Sources>>) -> Result<()> {
        let services = self.services;
        let (pods, mut table) = (self.pods()?, services.table.lock());
        let is_listed =
            sources.is_some_and(|sources| self.adopt(&sources.borrow_and_update(), &mut table));
        let paused = (services.disabled)
            .or((!is_listed).then_some(Reason::NotListed))
            .or(pods.is_none().then_some(Reason::NoFastPath));
        self.is_list_saved &= std::mem::replace(&mut self.paused, paused) == paused;

        let mut changed = BTreeSet::new();
        if let (None, Some(pods)) = (paused, pods) {
            table.set_surroundings(&self.around);
            table.set_pods(pods);
            changed = table.compile();
        }
        services.is_table_current.store(paused.is_none(), Relaxed);
        self.is_list_saved &= changed.is_empty();
        let has_udp = changed
            .iter()
            .any(|frontend| frontend.protocol == Protocol::Udp);

        let pins = &services.paths.pins;
        let is_fresh =
            |maps: &Maps| maps.opened.elapsed() < AUDIT_PERIOD && maps.gate.is_pinned(pins);
        if !self.maps.as_ref().is_some_and(is_fresh) {
            self.maps = None;
            if !service_maps::are_complete(pins) {
                return Ok(());
            }
            let mut gate = Gate::open(pins)?;
            if paused.is_some() {
                gate.set(gate::OPEN_UNTIL, 0)?;
                // A predecessor's frontends stay until ours are known.
                if services.disabled.is_none() {
                    return Ok(());
                }
            }
            let writer = FrontendWriter::open(pins)?;
            changed.extend(writer.frontends().chain(table.frontends()));
            let opened = Instant::now();
            self.maps = Some(Maps {
                gate,
                writer,
                opened,
            });
        }
        let has_added = self.write(&table, changed)?;
        drop(table);
        if self.beat()? || has_added || has_udp {
            let _ = self.wake.try_send(());
        }
        Ok(())
    }

    /// `None` unless this agent's programs forward, at every hook.
    fn pods(&self) -> Result<Option<Pods>> {
        let pinned = &self.services.pinned;
        let is_on = || SweptAt::open(&pinned.dir.flows()).and_then(|swept_at| swept_at.get());
        let is_forwarding = self.services.disabled.is_none()
            && pinned.is_in_service.load(Relaxed)
            && is_on().is_ok_and(|time| time != 0);
        let Some(tables) = is_forwarding
            .then(|| Tables::open(&pinned.dir).ok())
            .flatten()
        else {
            return Ok(None);
        };
        let rows = tables.pods.rows()?.into_iter();
        Ok(Some(
            rows.map(|(pod, row)| (pod, row.kernel_path == 0)).collect(),
        ))
    }

    /// False unless all is known and current. kube-proxy's view may be fresher than a stale one.
    fn adopt(&mut self, sources: &Sources, table: &mut ServiceTable) -> bool {
        let failures = [&sources.services.failure, &sources.slices.failure];
        let is_forbidden =
            (failures.iter()).any(|failure| matches!(failure, Some(Failure::Forbidden(_))));
        let fix = format!(
            "apply this release's manifest or chart, which grants that; or {}",
            Setting::Services.fix("off")
        );
        let words = (
            "pods' traffic to Services takes the slower kernel path, because the agent may not list \
             and watch Services and EndpointSlices",
            fix.as_str(),
        );
        (self.services).report(
            Code::ServicesUnknown,
            is_forbidden.then(|| (words.0.into(), words.1)),
        );
        let is_current = sources.services.is_current()
            && sources.slices.is_current()
            && sources.zone.is_current();
        let Some(proxy) = sources.proxy.as_ref().filter(|_| is_current) else {
            return false;
        };
        self.around.proxy = proxy.clone();
        self.around.zone = sources.zone.values().next().cloned().unwrap_or_default();
        table.set_objects(&sources.services, &sources.slices);
        true
    }

    /// Returns whether it added a frontend.
    fn write(&mut self, table: &ServiceTable, mut changed: BTreeSet<Frontend>) -> Result<bool> {
        let Some(Maps { writer, .. }) = self.maps.as_mut().filter(|_| !changed.is_empty()) else {
            return Ok(false);
        };
        let waited = std::mem::take(&mut self.waiting);
        changed.extend(&waited);
        // Removals first, as they make room.
        for &frontend in changed
            .iter()
            .filter(|&&frontend| table.backends(frontend).is_none())
        {
            writer.remove(frontend)?;
        }
        for frontend in changed {
            if let Some(backends) = table.backends(frontend)
                && !writer.set(frontend, backends)?
            {
                self.waiting.insert(frontend);
            }
        }
        self.is_list_saved &= waited == self.waiting;
        Ok(self.services.newest_frontend.swap(writer.newest, Relaxed) != writer.newest)
    }

    /// Returns whether the gate has opened or closed.
    fn beat(&mut self) -> Result<bool> {
        let Some(Maps { gate, .. }) = &mut self.maps else {
            return Ok(false);
        };
        let (is_leaving, was_open) = (self.services.is_leaving.lock(), gate.is_open()?);
        if self.paused.is_some() || *is_leaving {
            gate.set(gate::OPEN_UNTIL, 0)?;
            return Ok(was_open);
        }
        // Other programs than ours may have run meanwhile, and those recorded nothing.
        if !was_open {
            gate.ask_for_seeding()?;
        }
        gate.set(
            gate::OPEN_UNTIL,
            coarse_now()? + HEARTBEAT_LIFETIME.as_nanos() as u64,
        )?;
        Ok(!was_open)
    }

    /// The maps may be out of date, so kube-proxy gets new flows until they have been written anew.
    fn give_up(&mut self) {
        self.maps = None;
        if let Ok(mut gate) = Gate::open(&self.services.paths.pins) {
            let _ = gate.set(gate::OPEN_UNTIL, 0);
        }
    }

    fn publish(&mut self) {
        let path = self.services.paths.state.services();
        if self.is_list_saved && path.exists() {
            return;
        }
        let list = self.list();
        // The reconciler reports a state directory that cannot be written.
        self.is_list_saved = list.save(&path).is_ok();

        let writer = self.maps.as_ref().map(|maps| &maps.writer);
        let mut totals = TOTALS.lock();
        totals.frontends = writer.map_or(0, |writer| writer.frontends().len());
        totals.backends = writer.map_or(0, FrontendWriter::backends);
        totals.frontends_left_to_kube_proxy = (list.frontends.iter())
            .filter(|row| row.reason.is_some())
            .count();
        totals.is_translating = self.paused.is_none();
        drop(totals);

        let over = (list.frontends.iter()).find(|row| row.reason == Some(Reason::Capacity));
        let words = over.map(|ListedFrontend { service, .. }| {
            let message = format!(
                "some Services, such as {service}, take the slower kernel path: the eBPF maps hold \
                 {MAX_FRONTENDS} frontends and {BACKENDS} backends, and {BACKENDS_PER_FRONTEND} for \
                 one frontend"
            );
            (message, "none needed, as kube-proxy serves them; `overlayctl services` lists them")
        });
        self.services.report(Code::TooManyServices, words);
    }

    fn list(&self) -> ServiceList {
        let (table, mut frontends) = (self.services.table.lock(), Vec::new());
        for frontend in table.frontends() {
            let no_room = self.waiting.contains(&frontend).then_some(Reason::Capacity);
            frontends.extend(table.claims(frontend).map(|(service, entry, reason)| {
                let reason = reason.or(no_room);
                ListedFrontend {
                    service: service.to_owned(),
                    frontend,
                    kind: entry.kind,
                    reason,
                    backends: reason.map(|_| entry.backends.to_vec()).unwrap_or_default(),
                }
            }));
        }
        let paused = self.paused;
        ServiceList { paused, frontends }
    }
}
