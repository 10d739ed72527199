//! `overlay_agent::apply`.

pub mod changes {
    pub use crate::resource::changes::Changes;
}

pub mod claims {
    pub use crate::tasks::claims::run;
}

pub mod cni_files {
    use anyhow::Result;

    use crate::model::config::{Config, SubnetSource};
    use crate::model::plan::Local;
    pub use crate::resource::cni_plugins::install_plugins;
    use crate::resource::{cni_config, pod_setup};
    use crate::source::calico;
    use crate::state::Stored;

    /// Returns the number of files that changed.
    pub fn write_configuration(config: &Config, local: &Local) -> Result<usize> {
        let paths = &config.paths;
        let delegate =
            (local.subnet_source == SubnetSource::Calico).then(|| calico::delegate(config));
        let setup = pod_setup::wanted(paths, local, delegate)?;
        let wrote_setup = setup.save(&paths.state.pod_setup())?;
        let list = cni_config::SharedFile::default();
        let wrote_list = list.update(paths, setup.delegate.as_ref())?;
        Ok(usize::from(wrote_setup) + usize::from(wrote_list))
    }
}

pub mod fast_path;

pub mod firewall {
    use std::collections::BTreeMap;
    use std::panic::AssertUnwindSafe;

    use anyhow::{Context, Result};

    use crate::compat::compile::diff::patch;
    use crate::kernel::nft;
    use crate::model::diff::Diff;
    pub use crate::resource::firewall::remove;
    use crate::resource::firewall::{self, rows};
    use crate::resource::ruleset::{Ruleset, TABLE};

    #[derive(Default)]
    pub struct Firewall {
        table: AssertUnwindSafe<firewall::Firewall>,
        applied: Option<Ruleset>,
    }

    impl Firewall {
        /// Reads the table. If it has drifted, the next [`Self::apply`] writes it whole.
        pub fn is_intact(&mut self, _is_thorough: bool) -> bool {
            let held = self
                .table
                .intact_definition()
                .and_then(firewall::Firewall::read_rows);
            self.applied
                .take_if(|applied| held.ok() != Some(rows(applied.clone())));
            self.applied.is_some()
        }

        /// Exchanges the elements of a few peers. Returns the number of changes.
        pub fn revise(&mut self, old: &Ruleset, new: Ruleset) -> Result<usize> {
            let mut wanted = self.applied.clone().context("the table has drifted")?;
            patch(&mut wanted.elements, &old.elements, new.elements);
            self.apply(wanted)
        }

        /// Returns the number of changes.
        pub fn apply(&mut self, wanted: Ruleset) -> Result<usize> {
            let held = self.applied.take().map(rows).unwrap_or_default();
            let diff = Diff::between(&held, &rows(wanted.clone()));
            let changes = firewall::changed_elements(&diff);
            let is_whole = changes.is_none();
            if diff.changes() > 0 && changes.is_none_or(|all| firewall::exchange(all).is_err()) {
                let write = || nft::run(&script(&wanted)).map(drop);
                self.table
                    .replace(wanted.definition.as_str().into(), write)?;
            }
            self.applied = Some(wanted);
            Ok(if is_whole { 1 } else { diff.changes() })
        }
    }

    /// The caller's definition is text, which only `nft` can read.
    fn script(ruleset: &Ruleset) -> String {
        let mut by_set = BTreeMap::<_, String>::new();
        for (set, text) in ruleset.elements.keys().map(|element| element.written()) {
            by_set.entry(set).or_default().extend([&text, ", "]);
        }
        let add = |(set, texts)| format!("add element {TABLE} {set} {{ {texts}}}\n");
        let (definition, elements) = (&ruleset.definition, by_set.into_iter().map(add));
        format!("add table {TABLE}\ndelete table {TABLE}\n{definition}")
            + &String::from_iter(elements)
    }
}

pub mod flow_sweep {
    pub use crate::resource::stack_flows::{EXCLUSION, recorded_flows, sweep};
    pub use crate::tasks::sweep::run;
}

pub mod forward_rules {
    use anyhow::Result;

    use crate::model::plan::Local;
    use crate::model::problem::Problem;
    use crate::resource::forward_rules::run_all;
    pub use crate::resource::forward_rules::{Command, DROPS_FORWARDING, drift, remove};

    /// Returns the number of changes, and what still drops pod traffic.
    pub fn apply(local: Option<&Local>, is_enabled: bool) -> Result<(usize, Vec<Problem>)> {
        let (commands, problems) = drift(local, is_enabled)?;
        run_all(&commands).map(|()| (commands.len(), problems))
    }
}

pub mod map_rows {
    use std::collections::BTreeMap;
    use std::net::IpAddr;

    use anyhow::Result;
    use overlay_common::tables::{Pod, Settings};

    use crate::kernel::maps::{Flows, Tables};
    use crate::model::diff::Diff;
    use crate::model::plan::Local;
    use crate::model::tables::MapTables;
    pub use crate::resource::peer_maps::read_peers;
    use crate::resource::pods::RunningPods;
    use crate::resource::{first_failure, peer_maps, pod_map};

    pub fn fill_peers(
        tables: &mut Tables,
        settings: Settings,
        held: &MapTables,
        wanted: &MapTables,
    ) -> Result<usize> {
        let settings_differ = tables.settings.get(&0, 0)? != settings;
        if settings_differ {
            tables.settings.set(0, settings, 0)?;
        }
        let diff = Diff::between(&peer_maps::rows(held), &peer_maps::rows(wanted));
        first_failure(peer_maps::write_rows(tables, &diff))?;
        Ok(diff.changes() + usize::from(settings_differ))
    }

    pub fn wanted_pods(local: &Local, pods: &RunningPods) -> BTreeMap<IpAddr, Pod> {
        pod_map::rows(local, &local.opt_outs, pods)
    }

    /// Pods that went are not counted.
    pub fn fill_pods(
        tables: &mut Tables,
        flows: &mut Flows,
        wanted: &BTreeMap<IpAddr, Pod>,
    ) -> Result<usize> {
        let held = tables.pods.rows()?;
        let diff = Diff::between(&held, wanted);
        first_failure(pod_map::write_rows(tables, flows, &diff, &held)).map(|()| diff.write.len())
    }
}

pub mod node_status {
    pub use crate::tasks::node_status::publish;
}

pub mod pod {
    pub use crate::resource::pod::{
        Assigned, Sandbox, Veth, add_to_map, answer_on_bridge, hook_up, hooks, is_routed_from_host,
        map_entry, remove, route_from_host,
    };
}

pub mod pod_repair {
    use anyhow::Result;

    use crate::kernel::netlink::Netlink;
    use crate::model::host::Host;
    use crate::model::plan::Local;
    use crate::model::problem::Problem;
    use crate::resource::changes::Changes;
    use crate::resource::pods::RunningPods;
    use crate::resource::{Postponed, first_failure, flannel_bridge, pod_devices};

    /// Returns a problem that lists the stranded pods.
    pub async fn apply(
        netlink: &Netlink,
        local: &Local,
        host: &Host,
        pods: &RunningPods,
        changes: &mut Changes,
    ) -> Result<Option<Problem>> {
        for (address, pod) in Vec::from_iter(pod_devices::connected(pods)) {
            match pod_devices::restore(netlink, address, pod, local).await {
                Err(error) if error.is::<Postponed>() => {}
                outcome => changes.note(pod_devices::KIND.name, outcome?),
            }
        }
        if flannel_bridge::leases().is_some() {
            let stale = Vec::from_iter(flannel_bridge::stale_rows(&host.devices, local));
            first_failure(flannel_bridge::remove_rows(netlink, &stale).await)?;
        }
        pod_devices::stranded(local, pods)
    }
}

pub mod pods {
    pub use crate::resource::leases::settle;
    pub use crate::resource::pods::{RunningPod, RunningPods, devices};
}

pub mod sysctl {
    use std::borrow::Cow;
    use std::path::Path;

    use anyhow::Result;

    use crate::model::diff::Diff;
    use crate::model::paths::Paths;
    use crate::model::plan::Local;
    pub use crate::resource::sysctls::{BRIDGE_SETTINGS, set, set_up_pod_device};
    use crate::resource::{first_failure, sysctls};

    pub struct Drift {
        pub name: String,
        pub held: String,
        pub wanted: &'static str,
    }

    /// The settings that differ, in the order in which to change them.
    pub fn drift(directory: &Path, local: &Local) -> Vec<Drift> {
        let wanted = sysctls::wanted(directory, local);
        let held = sysctls::read_rows(directory, &wanted).into_values();
        let differing = |(((_, name), wanted), held): ((sysctls::Key, _), Cow<str>)| match wanted {
            Cow::Borrowed(wanted) if held != wanted => Some(Drift {
                name,
                held: held.into(),
                wanted,
            }),
            _ => None,
        };
        wanted.into_iter().zip(held).filter_map(differing).collect()
    }

    /// Returns the number of changes.
    pub fn apply(paths: &Paths, local: &Local) -> Result<usize> {
        sysctls::check_directory(&paths.sysctl_dir)?;
        let wanted = sysctls::wanted(&paths.sysctl_dir, local);
        let held = sysctls::read_rows(&paths.sysctl_dir, &wanted);
        let diff = Diff::between(&held, &wanted);
        if diff.changes() > 0 {
            first_failure(sysctls::write_rows(paths, &diff, &held)?)?;
        }
        Ok(diff.changes())
    }
}

pub mod tunnel {
    use anyhow::Result;

    use crate::kernel::netlink::Netlink;
    use crate::model::diff::Diff;
    use crate::model::host::Host;
    use crate::model::plan::Local;
    use crate::model::tables::TunnelTables;
    pub use crate::resource::peer_routes::{exit_by, read_tables};
    pub use crate::resource::tunnel_devices::Indexes;
    use crate::resource::{first_failure, peer_routes, tunnel_devices, unused_addresses};

    /// Also returns the number of changes.
    pub async fn ensure_devices(
        netlink: &Netlink,
        local: &Local,
        host: &Host,
    ) -> Result<(Indexes, usize)> {
        tunnel_devices::ensure(netlink, local, &host.devices).await
    }

    /// Returns the number of changes. A row that the kernel refuses does not hold up the others.
    pub async fn apply_tables(
        netlink: &Netlink,
        indexes: &Indexes,
        held: &TunnelTables,
        wanted: &TunnelTables,
    ) -> Result<usize> {
        let held = peer_routes::rows(held);
        let diff = Diff::between(&held, &peer_routes::rows(wanted));
        first_failure(peer_routes::write_rows(netlink, indexes, &diff, &held).await)
            .map(|()| diff.changes())
    }

    /// Returns the number of changes.
    pub async fn reject_unused_addresses(netlink: &Netlink, local: &Local) -> Result<usize> {
        let held = netlink.unreachable_routes().await?.into_iter().collect();
        let diff = Diff::between(&held, &unused_addresses::rows(local));
        first_failure(unused_addresses::write_rows(netlink, &diff).await).map(|()| diff.changes())
    }
}

pub mod uninstall {
    pub use crate::resource::uninstall::run;
}
