//! One pass from sources to kernel, as deep as the change calls for.

mod revise;

use std::collections::hash_map::Entry;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::Inputs;
use crate::compile::revision::Fingerprints;
use crate::compile::underlay::PathMtus;
use crate::compile::{compile, underlay};
use crate::ipam::delegate::{self, Call};
use crate::ipam::store::{Busy, Store};
use crate::kernel::files;
use crate::kernel::hooks::Hook;
use crate::kernel::iptables::Backend;
use crate::kernel::netlink::Netlink;
use crate::kernel::nft;
use crate::kernel::routes::Target;
use crate::model::config::{Config, SubnetSource};
use crate::model::footprint::Footprint;
use crate::model::host::{Host, Ways};
use crate::model::lease::Attachment;
use crate::model::plan::{Local, Peer, Plan};
use crate::model::problem::Problem;
use crate::model::status::{Repair, Status};
use crate::model::tables::{Exit, MapTables, TunnelTables};
use crate::resource::changes::Changes;
use crate::resource::fast_path::{FastPath, InUse, Wanted};
use crate::resource::firewall::Firewall;
use crate::resource::ruleset::Ruleset;
use crate::resource::tunnel::Indexes;
use crate::resource::{cni_files, forward_rules, pod_repair, pods, sysctl, tunnel};
use crate::source::changes::HostChange;
use crate::source::{self, calico};

/// How long new pods may be held up while the agent waits for running plugins.
const PLUGIN_PATIENCE: Duration = Duration::from_secs(5);

/// How much to read back from the kernel. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// Nothing: write how the peers differ from the last pass.
    Peers,
    Pods,
    Everything,
}

/// What the last pass left in the kernel.
struct Applied {
    local: Local,
    tunnels: Indexes,
    tunnel: TunnelTables,
    maps: MapTables,
}

pub struct Reconciler {
    pub config: Config,
    netlink: Netlink,
    store: Store,
    firewall: Firewall,
    fast_path: FastPath,
    host: Host,
    ways: Ways,
    compiled_from: Fingerprints,
    applied: Option<Applied>,
    /// False after a pass that failed part of the way, or applied nothing.
    applied_is_exact: bool,
    in_use: Option<InUse>,
    forward_problems: Vec<Problem>,
    stranded_pods: Option<Problem>,
    nft_generation: Vec<u8>,
    last_repair: Option<Repair>,
}

impl Reconciler {
    pub fn new(config: Config, fast_path: FastPath) -> Result<Self> {
        Ok(Self {
            netlink: Netlink::open()?,
            store: Store::new(&config.paths.state),
            firewall: Firewall::default(),
            fast_path,
            host: Host::default(),
            ways: Ways::new(),
            compiled_from: Fingerprints::default(),
            applied: None,
            applied_is_exact: false,
            in_use: None,
            forward_problems: Vec::new(),
            stranded_pods: None,
            nft_generation: Vec::new(),
            last_repair: None,
            config,
        })
    }

    /// Returns the status, and whether a step failed and is worth trying again soon.
    pub async fn pass(&mut self, scope: Scope, inputs: &mut Inputs) -> (Status, bool) {
        let mut status = Status::starting(&self.config.node_name, &self.config.paths.pins);
        let outcome = self.plan_and_apply(scope, inputs, &mut status).await;
        self.applied_is_exact = outcome.is_ok() && status.local.is_some();
        if let (Some(_), Some(in_use)) = (&status.local, &self.in_use) {
            status.datapath = Some(in_use.datapath);
            let standing = self.forward_problems.iter().chain(&self.stranded_pods);
            status
                .problems
                .extend(standing.chain(&in_use.problem).cloned());
        }
        status.last_repair = self.last_repair.clone();
        let failed = outcome.is_err();
        status.problems.extend(outcome.err().map(failure));
        (status, failed)
    }

    async fn plan_and_apply(
        &mut self,
        mut scope: Scope,
        inputs: &mut Inputs,
        status: &mut Status,
    ) -> Result<()> {
        if !self.applied_is_exact {
            scope = Scope::Everything;
        }
        let mut plan = self.plan(scope, inputs).await?;
        let is_same_node = |applied: &Applied| Some(&applied.local) == plan.local.as_ref();
        if scope != Scope::Everything && !self.applied.as_ref().is_some_and(is_same_node) {
            scope = Scope::Everything;
            plan = self.plan(scope, inputs).await?;
        }
        if plan.needs_tunnel_address {
            self.lease_tunnel_address()?;
            plan = self.plan(scope, inputs).await?;
        }
        (status.local, status.peers, status.problems) = (plan.local, plan.peers, plan.problems);
        match &status.local {
            Some(local) => self.apply(scope, local, &status.peers).await,
            None => Ok(()),
        }
    }

    async fn plan(&mut self, scope: Scope, inputs: &mut Inputs) -> Result<Plan> {
        if scope == Scope::Everything {
            self.host = source::host(&self.netlink, &self.config).await?;
            self.ways.clear();
        }
        let measured = inputs.path_mtus.borrow_and_update().clone();
        let mut plan = {
            let cluster = inputs.cluster.borrow_and_update();
            self.compiled_from = Fingerprints::of(&cluster, &measured);
            compile(&self.config, &cluster, &self.host)
        };
        self.refine(&mut plan, &measured).await;
        Ok(plan)
    }

    async fn refine(&mut self, plan: &mut Plan, measured: &PathMtus) {
        for end in plan.peers.iter().flat_map(|peer| &peer.ends) {
            if let Some(tunnel) = plan
                .local
                .as_ref()
                .and_then(|local| local.tunnel_over(end.underlay()))
                && let Entry::Vacant(entry) = self.ways.entry(end.address)
            {
                entry.insert(
                    self.netlink
                        .way_between(tunnel.nic.address, end.address)
                        .await,
                );
            }
        }
        underlay::refine(plan, &self.host, &self.ways, measured);
    }

    async fn apply(&mut self, scope: Scope, local: &Local, peers: &[Peer]) -> Result<()> {
        let maps = MapTables::of(local, peers);
        let mut changes = Changes::default();
        let netlink = self.netlink.clone();
        let (tunnels, tunnel, routed);
        if let Some(held) = self.applied.as_ref().filter(|_| scope != Scope::Everything) {
            // The maps first, since they carry the pods' packets.
            changes.note(
                "eBPF maps",
                self.fast_path.apply_peers(local, Some(&held.maps), &maps)?,
            );
            (tunnels, tunnel) = (held.tunnels.clone(), TunnelTables::of(local, peers));
            routed = tunnel::apply_tables(&netlink, &tunnels, &held.tunnel, &tunnel).await;
            changes.note(
                "nftables rules",
                self.firewall.apply(Ruleset::of(local, peers))?,
            );
        } else {
            tunnels = self
                .apply_host(local, Ruleset::of(local, peers), &mut changes)
                .await?;
            let held = tunnel::read_tables(&netlink, &tunnels).await?;
            tunnel = TunnelTables::of(local, peers);
            routed = tunnel::apply_tables(&netlink, &tunnels, &held, &tunnel).await;
            changes.note("eBPF maps", self.fast_path.apply_peers(local, None, &maps)?);
        }
        if scope >= Scope::Pods {
            self.apply_pods(local, &tunnels, &maps, &mut changes)
                .await?;
        }
        // A route that the kernel refuses holds up nothing else.
        changes.note("routes and neighbours", routed?);
        self.conclude(
            Applied {
                local: local.clone(),
                tunnels,
                tunnel,
                maps,
            },
            &changes,
        );
        Ok(())
    }

    /// The kernel path, which the fast path hands packets to.
    async fn apply_host(
        &mut self,
        local: &Local,
        ruleset: Ruleset,
        changes: &mut Changes,
    ) -> Result<Indexes> {
        let paths = &self.config.paths;
        if local.predecessor != self.host.footprint.predecessor {
            Footprint::record(&paths.state, |footprint| {
                footprint.predecessor = local.predecessor
            })?;
            tracing::info!(
                "taking over {} from the network that ran before",
                local.tunnel().device
            );
        }
        self.firewall.is_intact(true);
        changes.note("nftables rules", self.firewall.apply(ruleset)?);
        changes.note("sysctls", sysctl::apply(paths, local)?);
        let (added, problems) = forward_rules::apply(Some(local), self.config.forward_rules)?;
        self.forward_problems = problems;
        changes.note("FORWARD rules", added);
        let (tunnels, adjusted) = tunnel::ensure_devices(&self.netlink, local, &self.host).await?;
        changes.note("the tunnel device", adjusted);
        changes.note(
            "routes and neighbours",
            tunnel::reject_unused_addresses(&self.netlink, local).await?,
        );
        Ok(tunnels)
    }

    async fn apply_pods(
        &mut self,
        local: &Local,
        tunnels: &Indexes,
        maps: &MapTables,
        changes: &mut Changes,
    ) -> Result<()> {
        let (netlink, paths) = (&self.netlink, &self.config.paths);
        let lock = self.store.exclude(PLUGIN_PATIENCE)?;
        let pods = pods::settle(netlink, &self.store, &lock, &paths.pins).await?;
        self.stranded_pods = pod_repair::apply(netlink, local, &self.host, &pods, changes).await?;
        let classic = Hook::classic(&paths.pins);
        let in_use = self.fast_path.apply(
            &Wanted {
                local,
                maps,
                tunnels,
                pods: &pods,
            },
            changes,
        )?;
        for hook in classic.iter().filter(|hook| !hook.is_pinned(&paths.pins)) {
            netlink.delete_unused_clsact(hook.ifindex).await;
        }
        if local.subnet_source == SubnetSource::Calico {
            self.ipam_directories()?;
        }
        if self.in_use.is_none() || !files::has_content(&paths.plugin()) {
            changes.note("CNI files", cni_files::install_plugins(paths)?);
        }
        changes.note(
            "CNI files",
            cni_files::write_configuration(&self.config, local)?,
        );
        self.in_use = Some(in_use);
        Ok(())
    }

    /// A change to the kernel while the plan stood still is a repair.
    fn conclude(&mut self, applied: Applied, changes: &Changes) {
        // A NIC that is made again has a new index, and is the same NIC.
        let essence = |local: &Local| {
            let mut local = local.clone();
            local.uplinks.clear();
            local
                .tunnels
                .iter_mut()
                .for_each(|tunnel| tunnel.nic.index = 0);
            local
        };
        let is_same_plan = |last: &Applied| {
            (&last.tunnel, &last.maps) == (&applied.tunnel, &applied.maps)
                && essence(&last.local) == essence(&applied.local)
        };
        if !changes.is_empty() && self.applied.as_ref().is_some_and(is_same_plan) {
            let number = self.last_repair.as_ref().map_or(0, |last| last.number) + 1;
            let repair = self.last_repair.insert(Repair {
                number,
                what: changes.to_string(),
                at: SystemTime::now(),
            });
            tracing::warn!(code = %"Repaired", "{}", repair.as_problem());
        } else if !changes.is_empty() {
            tracing::info!("applied the plan: {changes}");
        }
        self.applied = Some(applied);
    }

    /// What an event calls for. The echo of our own write calls for nothing.
    pub fn scope_of(&self, change: HostChange) -> Option<Scope> {
        let Applied {
            local,
            tunnels,
            tunnel,
            ..
        } = self.applied.as_ref()?;
        let exit = |index| tunnel::exit_by(tunnels, index);
        let is_as_planned = match change {
            HostChange::PodDevice | HostChange::Filter => return Some(Scope::Pods),
            HostChange::Route {
                subnet,
                target: Target::Device(_),
                ..
            } if subnet.host_bits() == 0 && local.gateway_of(subnet.first()).is_some() => {
                return Some(Scope::Pods);
            }
            HostChange::Route {
                subnet,
                target: Target::Peer(index, route),
                exists,
            } => (tunnel.routes.get(&subnet) == Some(&(exit(index), route))) == exists,
            HostChange::Neighbour {
                index,
                address,
                mac,
            } => match exit(index) {
                Exit::Tunnel(family) => tunnel.neighbours.get(&(family, address)) == mac.as_ref(),
                Exit::Nic(_) => true,
            },
            HostChange::Forwarding {
                index,
                mac,
                endpoint,
            } => match exit(index) {
                Exit::Tunnel(family) => tunnel.forwarding.get(&(family, mac)) == endpoint.as_ref(),
                Exit::Nic(_) => true,
            },
            _ => false,
        };
        (!is_as_planned).then_some(Scope::Everything)
    }

    /// Looks at what netlink does not announce.
    pub fn look_for_drift(&mut self) -> Option<Scope> {
        let local = &self
            .applied
            .as_ref()
            .filter(|_| self.applied_is_exact)?
            .local;
        let paths = &self.config.paths;
        let generation = nft::generation().unwrap_or_default();
        let rules_moved =
            std::mem::replace(&mut self.nft_generation, generation) != self.nft_generation;
        let forwarding_drifted = || {
            forward_rules::drift(Some(local), self.config.forward_rules).is_ok_and(
                |(changes, problems)| !changes.is_empty() || problems != self.forward_problems,
            )
        };
        if !sysctl::drift(&paths.sysctl_dir, local).is_empty()
            || (rules_moved || Backend::legacy_in_use().next().is_some()) && forwarding_drifted()
            || rules_moved && !self.firewall.is_intact(false)
        {
            return Some(Scope::Everything);
        }
        let needed = [paths.cni_conf(), paths.plugin(), paths.state.pod_setup()];
        (!self.fast_path.is_intact() || !needed.iter().all(|path| files::has_content(path)))
            .then_some(Scope::Pods)
    }

    fn ipam_directories(&self) -> Result<[std::path::PathBuf; 1]> {
        let directories = [self.config.paths.cni_bin_dir.clone()];
        delegate::locate(&self.config.ipam_plugin, &directories).map_err(|error| {
            let fix =
                "install it there, or pass --subnet-source node if Calico's blocks are left over";
            Problem::error(
                "NoIPAMPlugin",
                format!("this cluster uses Calico's blocks, but {error}"),
                fix,
            )
        })?;
        Ok(directories)
    }

    /// In Calico's blocks no address is set aside for the tunnel, so it is leased like a pod's.
    fn lease_tunnel_address(&self) -> Result<()> {
        let call = Call {
            delegate: &calico::delegate(&self.config),
            directories: &self.ipam_directories()?,
            attachment: &Attachment {
                container_id: format!("overlay-tunnel-{}", self.config.node_name),
                ifname: "tunnel".into(),
            },
            netns: Path::new("/proc/self/ns/net"),
            arguments: "IgnoreUnknown=1",
        };
        let address = call.add()?;
        Footprint::record(&self.config.paths.state, |footprint| {
            footprint.tunnel_address = Some(address)
        })
    }
}

fn failure(error: anyhow::Error) -> Problem {
    if error.is::<Busy>() {
        return Problem::warning("PluginHangs", error.to_string(), "see the runtime's log");
    }
    error.downcast().unwrap_or_else(|error| {
        let fix = "correct that; the agent needs to run as root, and keeps trying";
        Problem::error("ApplyFailed", format!("{error:#}"), fix)
    })
}
