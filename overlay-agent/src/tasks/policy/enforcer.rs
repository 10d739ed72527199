//! Compiles policy whenever a source changes, writes it to both datapaths, and then opens new pods.
//!
//! While a listing that it needs is missing, what the kernel holds stays in force.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::{FutureExt, StreamExt};
use overlay_common::policy::Subject;
use rtnetlink::MulticastGroup;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::Channels;
use super::inputs::Inputs;
use super::report::Reporter;
use super::subjects::Veths;
use crate::compile::policy::Compiler;
use crate::compile::policy::plan::Plan;
use crate::ipam::store::Store;
use crate::kernel::hooks::Hook;
use crate::kernel::netlink::Netlink;
use crate::model::cluster::Cluster;
use crate::model::other_policy::ALL_NAMESPACES;
use crate::model::paths::StateDir;
use crate::model::policy::Namespaces;
use crate::model::policy::mode::{Mode, SavedPolicy};
use crate::model::policy::rows::{Changes, Row};
use crate::resource::pinned::Pinned;
use crate::resource::policy::maps::Writer;
use crate::resource::policy::rules::{self, Rules};
use crate::source::changes;
use crate::state::Stored;

const TICK: Duration = Duration::from_millis(200);
/// How often everything is read back.
const AUDIT_PERIOD: Duration = Duration::from_secs(60);
/// Lets changes gather when they come faster than they can be written.
const LONGEST_REST: Duration = Duration::from_millis(10);

struct Enforcer {
    state: StateDir,
    pinned: Arc<Pinned>,
    netlink: Netlink,
    channels: Channels,
    inputs: Inputs,
    veths: Veths,
    saved: SavedPolicy,
    is_saved: bool,
    compiler: Compiler,
    /// Whether the compiler has had a plan since there were last no rules.
    has_compiled: bool,
    needs_plan: bool,
    /// One that waits for its peers to be listed.
    next_plan: Option<Plan>,
    /// `None` if they must be written whole.
    rules: Option<Rules>,
    maps: Option<Writer>,
    /// Whether the kernel is known to hold no policy.
    is_clear: bool,
}

/// What may have changed, apart from the sources.
#[derive(Clone, Copy)]
struct Occasion {
    has_new_veths: bool,
    is_tick: bool,
    is_audit: bool,
}

/// Returns only on failure.
pub async fn run(
    state: StateDir,
    pinned: Arc<Pinned>,
    saved: SavedPolicy,
    channels: Channels,
    cluster: watch::Sender<Cluster>,
) -> Result<()> {
    let (mut sources, mut links) = (
        channels.sources.subscribe(),
        changes::subscribe(&[MulticastGroup::Link])?,
    );
    let mut enforcer = Enforcer {
        state,
        pinned,
        netlink: Netlink::open()?,
        channels,
        inputs: Inputs::default(),
        veths: Veths::default(),
        saved,
        is_saved: false,
        compiler: Compiler::default(),
        has_compiled: false,
        needs_plan: true,
        next_plan: None,
        rules: None,
        maps: None,
        is_clear: false,
    };
    let (mut ticks, mut reporter, mut audit_due) =
        (interval(TICK), Reporter::new(cluster), Instant::now());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    sources.mark_changed();
    loop {
        let (mut has_new_veths, mut is_tick) = (false, false);
        tokio::select! {
            changed = sources.changed() => changed.map(|()| sources.mark_changed())?,
            link = links.next() => has_new_veths = link.map(|_| true).context("netlink link events ended")?,
            _ = ticks.tick() => is_tick = true,
        }
        while let Some(Some(_)) = links.next().now_or_never() {
            has_new_veths = true;
        }
        let began = Instant::now();
        if sources.has_changed()? {
            enforcer.needs_plan |=
                (enforcer.inputs).adopt(&sources.borrow_and_update(), &mut enforcer.compiler);
        }
        let is_audit = is_tick && began >= audit_due;
        if is_audit {
            audit_due = began + AUDIT_PERIOD;
        }
        let outcome = enforcer
            .pass(Occasion {
                has_new_veths,
                is_tick,
                is_audit,
            })
            .await;
        reporter.note(outcome);
        if is_tick {
            let is_waiting = enforcer.inputs.unlisted.is_some() || enforcer.next_plan.is_some();
            reporter.report(
                &enforcer.inputs,
                &enforcer.saved,
                &enforcer.compiler,
                is_waiting,
            );
        }
        sleep(began.elapsed().min(LONGEST_REST)).await;
    }
}

impl Enforcer {
    async fn pass(&mut self, occasion: Occasion) -> Result<()> {
        let before = self.saved.clone();
        if !self.decide() {
            return Ok(());
        }
        // The plugin makes its veth and then reads this file, and we read the veths after writing
        // it. So a pod that starts just now is either closed or known to us.
        self.is_saved &=
            before == self.saved && (!occasion.is_tick || self.state.policy().exists());
        if !self.is_saved {
            // The reconciler reports a state directory that cannot be written.
            self.is_saved = self.saved.save(&self.state.policy()).is_ok();
        }
        let was_clear = std::mem::take(&mut self.is_clear);
        if was_clear && !self.saved.has_rules() {
            self.is_clear = true;
            return Ok(());
        }
        if occasion.has_new_veths || occasion.is_audit || !self.has_compiled || before != self.saved
        {
            self.needs_plan |= self
                .veths
                .read(&self.netlink, &Store::new(&self.state))
                .await?;
        }
        if occasion.is_audit
            || occasion.is_tick && !self.maps.as_ref().is_some_and(Writer::is_pinned)
        {
            self.maps = None;
        }
        if self.maps.is_none() {
            self.maps = Writer::open(&self.pinned.dir);
        }
        match self.saved.mode.filter(|_| self.saved.has_rules()) {
            Some(mode) => self.enforce(mode, &before, occasion)?,
            None => self.clear()?,
        }
        self.open_pods().await?;
        self.is_clear = !self.saved.has_rules();
        Ok(())
    }

    /// Brings the mode and the covered namespaces up to date. False while nothing is known.
    fn decide(&mut self) -> bool {
        let (inputs, saved) = (&self.inputs, &mut self.saved);
        let had_file = saved.mode.is_some_and(|mode| mode != Mode::Off);
        match (inputs.mode, &inputs.covered) {
            (Some(Mode::Off), _) => saved.namespaces.clear(),
            (None, _) if !inputs.has_sought_mode => return false,
            (_, Some(_)) if !self.needs_plan => {}
            (_, Some(covered)) => {
                // The two watches of policies need not be in step.
                let named =
                    inputs
                        .policies()
                        .filter_map(|policy| match &policy.subject.namespaces {
                            Namespaces::Named(name) => Some(name),
                            Namespaces::Matching(_) => None,
                        });
                let all = std::collections::BTreeSet::from_iter(covered.iter().chain(named));
                saved.namespaces.retain(|_| !inputs.is_covered_current);
                saved.namespaces.extend(all.into_iter().cloned());
            }
            (_, None) if had_file => {}
            (_, None) if inputs.is_covered_refused => {
                saved.namespaces = [ALL_NAMESPACES.into()].into()
            }
            (_, None) => return false,
        }
        saved.mode = inputs.mode;
        true
    }

    fn clear(&mut self) -> Result<()> {
        self.channels.wanted.send_replace(Default::default());
        self.compiler.set_plan(Arc::default());
        self.compiler.set_by_ebpf([]);
        self.compiler.compile();
        (self.has_compiled, self.next_plan, self.rules) = (false, None, None);
        let changes = self.compiler.take_changes();
        // The maps first: an isolated pod needs the rules to vouch for its packets.
        self.write_maps(&changes, BTreeMap::new())?;
        rules::remove()
    }

    fn enforce(&mut self, mode: Mode, before: &SavedPolicy, occasion: Occasion) -> Result<()> {
        self.plan();
        if !self.has_compiled {
            if rules::exist()? {
                return Ok(());
            }
            // All that we know is where pods were under a policy, if they were.
            let none = SavedPolicy::default();
            let subjects = self.veths.subjects(
                &BTreeMap::new(),
                if before.has_rules() { before } else { &none },
            );
            self.set_plan(Plan::new([], BTreeMap::new(), subjects));
        }
        self.compiler.compile();
        let subjects = self.subjects_for_maps(mode);
        let isolated = subjects.iter().filter(|(_, subject)| subject.isolated != 0);
        self.compiler.set_by_ebpf(isolated.map(|(&pod, _)| pod));
        let changes = self.compiler.take_changes();

        let old_mode = self.rules.as_ref().map(|rules| rules.mode);
        let mut held = self.rules.take().filter(|rules| rules.mode == mode);
        let is_outgrown = held.take_if(|rules| !rules.can_take(&changes)).is_some();
        let replace = |this: &Self| {
            let keeps_denials = old_mode.or(before.mode) == Some(mode);
            Rules::replace(
                mode,
                this.pinned.marks_in_use,
                this.compiler.rows(),
                keeps_denials,
            )
        };
        let is_absent = held.is_none() && !rules::exist().unwrap_or(true);
        // Writing them whole is slow, and a pod is not isolated until both paths judge it.
        let early = (is_absent || is_outgrown).then(|| replace(self));
        // Either datapath is written whatever becomes of the other.
        let to_maps = self.write_maps(&changes, subjects);
        let rows = self.compiler.rows();
        held.take_if(|rules| {
            rules.apply(&changes).is_err()
                || occasion.is_tick && !rules.are_intact(rows, occasion.is_audit).unwrap_or(false)
        });
        if held.is_none() && old_mode == Some(mode) && !is_outgrown {
            tracing::info!("putting back the nftables rules for policy");
        }
        self.rules = Some(held.map(Ok).or(early).unwrap_or_else(|| replace(self))?);
        to_maps
    }

    /// A partial listing would deny what is allowed, and allow what an admin denies.
    fn plan(&mut self) {
        let inputs = &self.inputs;
        if inputs.unlisted.is_none() && std::mem::take(&mut self.needs_plan) {
            let subjects = self.veths.subjects(&inputs.local_pods, &self.saved);
            self.next_plan = Some(Plan::new(
                inputs.policies(),
                inputs.namespaces.clone(),
                subjects,
            ));
        }
        if let Some(plan) = self
            .next_plan
            .take_if(|plan| inputs.has_listed(&plan.scopes))
        {
            self.set_plan(plan);
        }
        let next = self.next_plan.iter().flat_map(|plan| &plan.scopes);
        let scopes = self
            .compiler
            .plan()
            .scopes
            .iter()
            .chain(next)
            .cloned()
            .collect();
        (self.channels.wanted)
            .send_if_modified(|wanted| std::mem::replace(wanted, scopes) != *wanted);
    }

    fn set_plan(&mut self, plan: Plan) {
        self.compiler.set_plan(plan.into());
        self.has_compiled = true;
    }

    /// The pods whose packets meet programs that read the maps.
    fn subjects_for_maps(&self, mode: Mode) -> BTreeMap<IpAddr, Subject> {
        let Some(maps) = self.maps.as_ref().filter(|_| mode == Mode::Enforce) else {
            return BTreeMap::new();
        };
        let (mut subjects, is_in_service) =
            (BTreeMap::new(), self.pinned.is_in_service.load(Relaxed));
        for (subject, _) in &self.compiler.plan().subjects {
            let Some(pod) = subject
                .device
                .and_then(|first| self.veths.running.get(&first))
            else {
                continue;
            };
            // While a plan waits, another pod may have taken the address.
            let is_planned = self.next_plan.is_none() && !self.needs_plan;
            let ifindex = pod.device.index;
            let is_hooked = || {
                Hook::of_pod(ifindex)
                    .iter()
                    .all(|hook| hook.is_pinned(&self.pinned.dir))
            };
            for &address in &subject.addresses {
                let was_served = maps
                    .subjects
                    .get(&address)
                    .is_some_and(|it| it.ifindex == ifindex);
                if was_served || is_planned && is_in_service && is_hooked() {
                    let isolated = self
                        .compiler
                        .rows()
                        .get(&Row::Isolated(address))
                        .copied()
                        .unwrap_or(0);
                    subjects.insert(address, Subject { ifindex, isolated });
                }
            }
        }
        subjects
    }

    fn write_maps(&mut self, changes: &Changes, subjects: BTreeMap<IpAddr, Subject>) -> Result<()> {
        let Some(maps) = &mut self.maps else {
            return Ok(());
        };
        let pod = |(&address, subject): (&IpAddr, &Subject)| (address, subject.ifindex);
        let has_other_subjects = !maps.subjects.iter().map(pod).eq(subjects.iter().map(pod));
        let written = maps.write(self.compiler.rows(), changes, subjects);
        self.pinned
            .has_other_subjects
            .fetch_or(has_other_subjects, Relaxed);
        written.context("cannot update the eBPF maps")
    }

    async fn open_pods(&mut self) -> Result<()> {
        let is_current = self.rules.is_some() && self.next_plan.is_none() && !self.needs_plan;
        let planned = self
            .compiler
            .plan()
            .subjects
            .iter()
            .map(|(subject, _)| subject);
        let known = Vec::from_iter(
            planned
                .filter(|it| is_current && !it.is_closed)
                .filter_map(|it| it.device),
        );
        for first in self.veths.closed.clone().into_keys() {
            let pod = &self.veths.running[&first];
            if known.contains(&first) || !self.saved.closes(&pod.lease.pod_namespace) {
                self.netlink.set_group(&pod.device, 0).await?;
                self.veths.closed.remove(&first);
            }
        }
        Ok(())
    }
}
