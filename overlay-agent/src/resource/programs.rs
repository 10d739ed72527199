//! Loads the eBPF programs, and pins them with their maps. It attaches nothing.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use overlay_common::sweep;
use tracing::Level;

use super::pinned::{self, Pinned};
use super::{Context, Failures, Kind, Resource, RowDiff, Rows, opt_outs, policy, service_flows};
use crate::kernel::hooks::{self, Role, has_tcx};
use crate::kernel::loader::{self, KernelTypes, Loaded};
use crate::kernel::runtime::unblock;
use crate::kernel::{files, maps, policy_maps, program_log, service_maps};
use crate::model::code::Code;
use crate::model::config::Datapath;
use crate::model::desired::Feature;
use crate::model::family::Family;
use crate::model::installation::{Setting, use_kernel_path_here};
use crate::model::plan::Local;
use crate::model::problem::Problem;

pub static KIND: Kind = Kind {
    is_awaited: true,
    finding: Some((Code::PinMissing, "a pinned eBPF map or program was deleted")),
    ..Kind::named("pinned eBPF programs and maps")
};

#[derive(Default)]
pub struct Programs {
    /// Whether another agent's programs were attached when this one failed to load its own.
    is_upgrade: AtomicBool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    Pin(PathBuf),
    /// The pinned programs are this build's.
    Loaded,
    /// The maps for Services can hold flows of that family.
    RoomFor(Family),
}

impl Resource for Programs {
    type Key = Item;
    type Value = ();
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let items = pinned::all_pins(&cx.pinned.dir).map(Item::Pin);
        // The agent that a doctor looks at may be of a release that has none of these.
        let newer = maps::NEWER.into_iter().chain([sweep::PROGRAM]);
        let newer = newer.map(|name| cx.pinned.dir.tables().join(name));
        let newer = newer.chain(service_maps::all_pins(&cx.pinned.dir));
        let newer = newer.chain(policy_maps::pinned(&cx.pinned.dir).map(|(_, path)| path));
        let newer = newer.chain(
            for_ip_devices(&cx.pinned)
                .into_iter()
                .filter(|_| has_ip_devices(cx)),
        );
        let families = cx.desired.local.iter().flat_map(Local::pod_families);
        let newer =
            (newer.map(Item::Pin).chain(families.map(Item::RoomFor))).filter(|_| !cx.is_observer);
        let items = items.chain(newer).chain([Item::Loaded]);
        Ok((cx.desired.with_programs()).map(|_| items.map(|item| (item, ())).collect()))
    }

    async fn read(&self, cx: &Context, wanted: &Rows<Self>) -> Result<Rows<Self>> {
        let mut held = wanted.clone();
        held.retain(|item, ()| match item {
            Item::Pin(path) => path.exists(),
            Item::RoomFor(family) => service_maps::has_room_for(&cx.pinned.dir, *family),
            Item::Loaded => cx.is_observer || cx.pinned.is_loaded.load(Ordering::Relaxed),
        });
        Ok(held)
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let pinned = cx.pinned.clone();
        if !pinned.is_loaded.load(Ordering::Relaxed) && !pinned.hooks().is_empty() {
            self.is_upgrade.store(true, Ordering::Relaxed);
        }
        let can_follow = pinned.running_tables().is_some();
        if !can_follow {
            retire(&pinned)?;
        }
        // New maps know no pod's rules.
        if !policy_maps::are_complete(&pinned.dir) {
            policy::rules::distrust_programs()?;
            opt_outs::cover_running_pods(cx)?;
        }
        let refusal = cx.pinned.refusal.lock().clone();
        let why = match refusal {
            Some(why) => why,
            None => {
                let (with_xdp, with_ip_devices) =
                    (cx.desired.uses(Feature::Xdp), has_ip_devices(cx));
                let families = Vec::from_iter(cx.local()?.pod_families());
                let Err(error) =
                    unblock(move || load(&pinned, with_xdp, with_ip_devices, &families)).await
                else {
                    self.is_upgrade.store(false, Ordering::Relaxed);
                    return Ok(Vec::new());
                };
                *cx.pinned.refusal.lock() = loader::is_unsupported(&error).then(|| brief(&error));
                brief(&error)
            }
        };
        // Programs whose maps miss new Nodes and trust deleted ones must not go on.
        let keeps_running = can_follow && !cx.pinned.hooks().is_empty();
        if !keeps_running {
            pinned::remove(&cx.pinned.dir)?;
        }
        if self.is_upgrade.load(Ordering::Relaxed) {
            let effect = match keeps_running {
                true => "the previous release's programs still forward",
                false => "pods take the slower kernel path",
            };
            anyhow::bail!(Code::UpgradeFailed.error(
                format!("{why}; {effect}"),
                format!(
                    "roll back to the previous release, or {}",
                    Setting::Datapath.fix("kernel")
                ),
            ));
        }
        // The kernel path does without the programs, so this holds up nothing.
        let failure = |(item, ()): &(Item, ())| (item.clone(), unavailable(&why).into());
        Ok(diff.write.iter().map(failure).collect())
    }

    async fn may_have_drifted(&self, _: &Context) -> bool {
        true
    }

    fn describe(item: &Item, _: Option<&()>, _: Option<&()>) -> String {
        match item {
            Item::Pin(path) => format!("{} does not exist", path.display()),
            Item::RoomFor(family) => format!("the maps for Services have no room for {family}"),
            Item::Loaded => "the programs are not loaded".into(),
        }
    }
}

fn has_ip_devices(cx: &Context) -> bool {
    (cx.desired.local.iter()).any(|local| !cx.desired.transports.ip_devices(local).is_empty())
}

fn for_ip_devices(pinned: &Pinned) -> [PathBuf; 2] {
    Role::ON_IP_DEVICES.map(|(_, name)| pinned.dir.tables().join(name))
}

/// They are loaded only where they are needed, and an earlier release has none.
pub fn has_those_for_ip_devices(pinned: &Pinned) -> bool {
    for_ip_devices(pinned).iter().all(|path| path.exists())
}

/// Makes way for new maps. Until those have their programs, nothing takes them for the running ones.
fn retire(pinned: &Pinned) -> Result<()> {
    pinned.stop_forwarding()?;
    service_flows::give_back(&pinned.dir);
    hooks::detach_unpinned(&pinned.dir);
    pinned::unpin_programs(&pinned.dir.tables())
}

fn load(pinned: &Pinned, with_xdp: bool, with_ip_devices: bool, families: &[Family]) -> Result<()> {
    let has_new_maps = !pinned.is_complete();
    pinned.is_in_service.store(false, Ordering::Relaxed);
    if !(families.iter()).all(|&family| service_maps::has_room_for(&pinned.dir, family)) {
        service_flows::give_back(&pinned.dir);
    }
    let debug_log = tracing::enabled!(target: "overlay_ebpf", Level::DEBUG);
    let mut types = pinned.types.lock();
    let types = types.get_or_insert_with(KernelTypes::read);
    let mut loaded = Loaded::with_marks(
        types,
        &pinned.dir,
        debug_log,
        pinned.marks,
        families,
        pinned.has_policy,
    )?;
    if with_xdp {
        let xdp = (loaded.load_xdp()).and_then(|()| loaded.pin(Role::Xdp, &pinned.dir));
        *pinned.xdp_refusal.lock() = xdp.err().map(|error| format!("{error:#}"));
    }
    match with_ip_devices {
        true => loaded.pin_for_ip_devices(&pinned.dir)?,
        false => (for_ip_devices(pinned).iter()).try_for_each(|path| files::remove(path))?,
    }
    // Hooks are swapped one by one, and programs on different maps miss what the others record.
    if has_new_maps {
        pinned.stop_forwarding()?;
        // They have another signature too.
        if pinned.datapath() == Datapath::Xdp {
            hooks::drain_xdp();
        }
    }
    (Role::TC.into_iter()).try_for_each(|role| loaded.pin(role, &pinned.dir))?;
    pinned.keep_in_reach();
    pinned.is_loaded.store(true, Ordering::Relaxed);
    pinned.outdated.lock().take();
    pinned.needs_sweep.store(true, Ordering::Relaxed);
    if debug_log && let Err(error) = program_log::forward(&mut loaded.object) {
        tracing::warn!("{error:#}");
    }
    if !has_tcx() {
        tracing::info!("attaching with clsact, since this kernel has no tcx");
    }
    Ok(())
}

/// aya repeats a cause at each level.
fn brief(error: &anyhow::Error) -> String {
    match error.chain().skip(1).last() {
        Some(cause) => format!("{error}: {cause}"),
        None => error.to_string(),
    }
}

pub fn unavailable(why: &str) -> Problem {
    Code::FastPathUnavailable.warning(
        format!("all pod traffic takes the slower kernel path: {why}"),
        format!(
            "run the agent as root on Linux 5.13 or later, with eBPF allowed; or to accept this, {}",
            use_kernel_path_here()
        ),
    )
}
