//! Attaches the pinned programs to the NIC, the tunnel devices and each pod's veth.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use anyhow::Result;
use nix::net::if_::if_nametoindex;
use parking_lot::Mutex;

use super::pods::{self, RunningPods};
use super::tunnel_devices::{self, Indexes};
use super::{
    Context, Drift, Failures, Kind, Postponed, Reaction, Resource, RowDiff, Rows, ipip_device,
    note, peer_maps, peer_routes, pinned, pod, pod_map, programs, settings_map, wireguard_devices,
};
use crate::kernel::events::HostChange;
use crate::kernel::hooks::{Hook, Role};
use crate::kernel::runtime::unblock;
use crate::kernel::service_maps::Gate;
use crate::model::code::Code;
use crate::model::desired::Feature;
use crate::model::installation::Setting;
use crate::model::plan::Local;

pub static KIND: Kind = Kind {
    // A program drops what its maps do not know.
    needs: &[&settings_map::KIND, &peer_maps::KIND, &pod_map::KIND],
    // An exit keeps its hook until no route leads through it.
    after: &[
        &programs::KIND,
        // A release that ran in between has left its rows as they were.
        &super::peer_blocks::KIND,
        &tunnel_devices::KIND,
        &wireguard_devices::KIND,
        &ipip_device::KIND,
        &peer_routes::KIND,
    ],
    locks_pods: true,
    drift: Drift::MissingRows,
    finding: Some((Code::PinMissing, "an eBPF program is no longer attached")),
    ..Kind::named("pinned eBPF attachments")
};

#[derive(Default)]
pub struct Hooks {
    /// As last seen.
    attached: Mutex<Vec<Hook>>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Attachment {
    device: String,
    is_attached: bool,
    is_current: bool,
}

/// Each TC hook, with its device's name.
pub fn tc_hooks(local: &Local, tunnels: &Indexes, pods: &RunningPods) -> BTreeMap<Hook, String> {
    let mut hooks = BTreeMap::new();
    let mut add = |ifindex, role, name: &String| hooks.insert(Hook { ifindex, role }, name.clone());
    for tunnel in &local.tunnels {
        if let Some(&ifindex) = tunnels.get(&tunnel.underlay()) {
            add(ifindex, Role::Stack, &tunnel.device);
        }
    }
    for (&ifindex, name) in &local.uplinks {
        add(ifindex, Role::Wire, name);
        if local.direct_routing {
            add(ifindex, Role::Direct, name);
        }
    }
    for pod in pods.values() {
        let name = &pod.device.name;
        hooks.extend(pod::hooks(&pod.device, &pod.lease).map(|hook| (hook, name.clone())));
    }
    hooks
}

impl Resource for Hooks {
    type Key = Hook;
    type Value = Attachment;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let Some(local) = &cx.desired.local else {
            return Ok(None);
        };
        if cx.desired.with_programs().is_none() {
            return Ok(Some(BTreeMap::new()));
        }
        if !cx.pinned.is_complete() {
            return Ok(None);
        }
        let pods = cx.pods().await;
        let none = RunningPods::new();
        let mut hooks = tc_hooks(
            local,
            &tunnel_devices::indexes(local),
            pods.as_ref().map_or(&none, |pods| pods),
        );
        let transports = &cx.desired.transports;
        // Nothing at the NIC is then for the programs.
        hooks.retain(|hook, _| transports.has_vxlan() || hook.role != Role::Wire);
        for name in transports
            .ip_devices(local)
            .into_iter()
            .filter(|_| programs::has_those_for_ip_devices(&cx.pinned))
        {
            if let Ok(ifindex) = if_nametoindex(name.as_str()) {
                hooks.extend(
                    Role::ON_IP_DEVICES.map(|(role, _)| (Hook { ifindex, role }, name.clone())),
                );
            }
        }
        // Without the lock nothing is attached, and a new tunnel device would record no flows.
        let is_missing = |hook: &Hook| hook.role.is_exit() && !hook.is_attached(&cx.pinned.dir);
        if pods.is_err() && hooks.keys().any(is_missing) {
            cx.fall_back(Feature::Forwarding)?;
        }
        pods?;
        if cx.desired.uses(Feature::Xdp) {
            let role = Role::Xdp;
            hooks.extend(
                (local.uplinks.iter())
                    .map(|(&ifindex, name)| (Hook { ifindex, role }, name.clone())),
            );
        }
        let row = |(hook, device)| {
            (
                hook,
                Attachment {
                    device,
                    is_attached: true,
                    is_current: true,
                },
            )
        };
        Ok(Some(hooks.into_iter().map(row).collect()))
    }

    async fn read(&self, cx: &Context, wanted: &Rows<Self>) -> Result<Rows<Self>> {
        let (pins, mut held) = (&cx.pinned.dir, BTreeMap::new());
        let pinned = Hook::pinned(pins)?;
        let outdated = cx.pinned.outdated_among(&pinned);
        for hook in pinned {
            let device = wanted
                .get(&hook)
                .map(|row| row.device.clone())
                .unwrap_or_default();
            let is_attached = match hook.is_classic(pins) {
                true => cx.netlink.has_filter(hook).await,
                false => hook.is_attached(pins),
            };
            let is_current = !outdated.contains(&hook);
            held.insert(
                hook,
                Attachment {
                    device,
                    is_attached,
                    is_current,
                },
            );
        }
        *self.attached.lock() = held
            .iter()
            .filter(|(_, row)| row.is_attached)
            .map(|(&hook, _)| hook)
            .collect();
        Ok(held)
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        held: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let pins = &cx.pinned.dir;
        if cx.desired.with_programs().is_none() {
            cx.pinned.stop_forwarding()?;
            let pins = pins.clone();
            unblock(move || pinned::give_back_flows(&pins)).await;
        }
        let _no_plugin = cx.pods().await?;
        // A device that was made again just then got its link under the old one's index, and the
        // kernel takes no second link of a program.
        for hook in held.keys().filter(|hook| hook.has_strayed(pins)) {
            hook.detach(pins)?;
            cx.pinned.note_replaced(*hook);
        }
        // While packets skip the stack, its exits must record first. While none do, the entries go
        // first: their marks keep the exits from recording direct flows.
        let (is_stopped, mut failures) = (cx.pinned.is_stopped(), Vec::new());
        let mut missing = Vec::from_iter(&diff.write);
        missing
            .sort_by_key(|(hook, _)| (hook.role == Role::Xdp, hook.role.is_exit() == is_stopped));
        for (hook, Attachment { device, .. }) in missing {
            match self.attach(cx, *hook, device) {
                Ok(()) => {}
                // A pod's namespace may go at any moment, and its veth with it.
                Err(_) if if_nametoindex(device.as_str()) != Ok(hook.ifindex) => {
                    failures.push((*hook, Postponed.into()))
                }
                Err(error) if hook.role == Role::Xdp => {
                    failures.push((*hook, xdp_unavailable(device, &error)))
                }
                Err(error) if hook.role == Role::Pod => failures.push((*hook, error)),
                // Translated flows would go unrecorded.
                Err(error) => {
                    cx.fall_back(Feature::Forwarding)?;
                    return Err(programs::unavailable(&format!("{error:#}")).into());
                }
            }
        }
        let mut unwanted = Vec::from_iter(diff.remove.iter().map(|&(hook, _)| hook));
        unwanted.sort_by_key(|hook| hook.role.removal_order());
        for hook in unwanted {
            let is_classic = hook.is_classic(pins);
            let detached = hook.detach(pins);
            if detached.is_ok() {
                cx.pinned.note_replaced(hook);
            }
            note(&mut failures, &hook, detached);
            cx.pinned
                .needs_sweep
                .fetch_or(hook.role == Role::Direct, Ordering::Relaxed);
            if is_classic {
                cx.netlink.delete_unused_clsact(hook.ifindex).await;
            }
        }
        Ok(failures)
    }

    /// No event tells of a deleted pin or a detached link.
    async fn may_have_drifted(&self, cx: &Context) -> bool {
        !(self.attached.lock().iter()).all(|hook| hook.is_attached(&cx.pinned.dir))
    }

    fn react(&self, change: &HostChange, _: &Rows<Self>) -> Reaction {
        match change {
            HostChange::Filter => Reaction::ReadBack,
            other => pods::react(other),
        }
    }

    fn describe(hook: &Hook, held: Option<&Attachment>, wanted: Option<&Attachment>) -> String {
        let device = wanted.map_or("", |row| &row.device);
        let state = if held.is_some() {
            "is detached"
        } else {
            "does not exist"
        };
        format!("the link of {} on {device} {state}", hook.role.program())
    }
}

impl Hooks {
    fn attach(&self, cx: &Context, hook: Hook, device: &str) -> Result<()> {
        if let (Role::Xdp, Some(refusal)) = (hook.role, cx.pinned.xdp_refusal.lock().clone()) {
            // An earlier load's program may be bound to other maps.
            cx.fall_back(Feature::Xdp)?;
            anyhow::bail!(refusal);
        }
        // While a pod had no program, nothing recorded which of its flows kube-proxy got.
        let is_unseen = hook.role == Role::Pod && !hook.is_attached(&cx.pinned.dir);
        let mut gate = is_unseen.then(|| Gate::open(&cx.pinned.dir).ok()).flatten();
        let mut distrust = || gate.iter_mut().try_for_each(Gate::ask_for_seeding);
        distrust()?;
        let is_ip_device =
            (cx.desired.transports.ip_devices(cx.local()?).iter()).any(|name| name == device);
        let special = Role::ON_IP_DEVICES
            .into_iter()
            .find(|&(role, _)| is_ip_device && role == hook.role);
        let program = special.map_or(hook.role.program(), |(_, program)| program);
        let is_new = hook.attach_program(program, device, &cx.pinned.dir)?;
        distrust()?;
        cx.pinned.needs_sweep.fetch_or(is_new, Ordering::Relaxed);
        cx.pinned.note_replaced(hook);
        self.attached.lock().push(hook);
        Ok(())
    }
}

fn xdp_unavailable(device: &str, error: &anyhow::Error) -> anyhow::Error {
    let fix = format!(
        "use a NIC whose driver has native XDP at this MTU and no other XDP program, or {}",
        Setting::Datapath.fix("tc")
    );
    (Code::XdpUnavailable.warning(format!("using TC on {device}: {error:#}"), fix)).into()
}
