//! One file for each kind of state that the agent keeps on the host. Each says what it wants, reads
//! what there is, and writes the difference; [`converge`] does the rest. Nothing is undone on exit.
//!
//! To add a kind, write its file and name it in [`all`]. It is then retried, audited, and
//! shown by status and doctor like the others.

pub mod changes;
pub mod closed_sources;
pub mod cni_config;
pub mod cni_plugins;
mod context;
pub mod converge;
pub mod firewall;
pub mod flannel_bridge;
pub mod flanneld;
pub mod forward_rules;
pub mod forwarding;
pub mod hooks;
pub mod host_rules;
pub mod ip_devices;
pub mod ipip_device;
pub mod leases;
mod masqueraded_flows;
pub mod multicast;
pub mod old_pins;
pub mod opt_outs;
mod peer_blocks;
pub mod peer_maps;
pub mod peer_routes;
pub mod pinned;
pub mod pod;
pub mod pod_devices;
pub mod pod_map;
pub mod pod_setup;
pub mod pods;
pub mod policy;
pub mod programs;
pub mod ruleset;
pub mod saved_settings;
pub mod service_flows;
pub mod service_frontends;
pub mod settings_map;
pub mod stack_flows;
pub mod state_dir;
pub mod sysctls;
pub mod tunnel_address;
pub mod tunnel_devices;
pub mod uninstall;
pub mod unused_addresses;
pub mod wireguard_devices;
pub mod wireguard_key;
pub mod wireguard_peers;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;

pub use self::context::{Context, Machine};
use self::converge::{Converge, Tracked};
use crate::kernel::events::HostChange;
use crate::model::code::Code;
use crate::model::desired::{Feature, Input};
use crate::model::diff::Diff;
use crate::model::problem::Problem;
use crate::model::transport::Remote;

/// Each comes after those that it names. Those that are due together start in this order.
pub fn all() -> Vec<Rc<dyn Converge>> {
    fn tracked<R: Resource>() -> Rc<dyn Converge> {
        Rc::new(Tracked::<R>::default())
    }
    vec![
        tracked::<opt_outs::OptOuts>(),
        tracked::<host_rules::HostRules>(),
        tracked::<state_dir::StateDir>(),
        tracked::<unused_addresses::UnusedAddresses>(),
        tracked::<closed_sources::ClosedSources>(),
        tracked::<wireguard_key::KeyFile>(),
        tracked::<tunnel_address::TunnelAddress>(),
        tracked::<programs::Programs>(),
        tracked::<settings_map::SettingsMap>(),
        tracked::<peer_maps::PeerMaps>(),
        tracked::<peer_blocks::PeerBlocks>(),
        tracked::<firewall::Firewall>(),
        tracked::<tunnel_devices::TunnelDevices>(),
        tracked::<wireguard_devices::WireGuardDevices>(),
        tracked::<wireguard_peers::WireGuardPeers>(),
        tracked::<ipip_device::IpipDevice>(),
        tracked::<peer_routes::PeerRoutes>(),
        tracked::<sysctls::Sysctls>(),
        tracked::<forward_rules::ForwardRules>(),
        tracked::<flannel_bridge::FlannelBridge>(),
        tracked::<leases::Leases>(),
        tracked::<pod_devices::PodDevices>(),
        tracked::<pod_map::PodMap>(),
        tracked::<hooks::Hooks>(),
        tracked::<old_pins::OldPins>(),
        tracked::<forwarding::Forwarding>(),
        tracked::<multicast::Multicast>(),
        tracked::<saved_settings::SettingsFile>(),
        tracked::<pod_setup::PodSetupFile>(),
        tracked::<cni_plugins::CniPlugins>(),
        tracked::<cni_config::CniConfig>(),
        tracked::<flanneld::Flanneld>(),
    ]
}

pub type Rows<R> = BTreeMap<<R as Resource>::Key, <R as Resource>::Value>;
pub type RowDiff<R> = Diff<<R as Resource>::Key, <R as Resource>::Value>;
/// The rows that could not be written. They are retried, and hold up nothing else.
pub type Failures<R> = Vec<(<R as Resource>::Key, anyhow::Error)>;

/// Resources run side by side on one thread, so what may wait long goes through
/// [`crate::kernel::runtime::unblock`]. An error that is a [`Problem`] is shown as it is.
pub trait Resource: Default + 'static {
    type Key: Ord + Clone;
    type Value: PartialEq + Clone;
    const KIND: &'static Kind;

    /// `None` while that is not known: nothing is written or pruned.
    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>>;

    /// The rows of some peers alone, so that one Node's change costs the same among any number. `None`
    /// if they depend on the other peers.
    fn rows_of(&self, _cx: &Context, _peers: &[Arc<Remote>]) -> Option<Rows<Self>> {
        None
    }

    async fn read(&self, cx: &Context, wanted: &Rows<Self>) -> Result<Rows<Self>>;

    /// Adds before it deletes. `held` has at least the rows in `diff`. An error of the whole holds up the resources that need this one.
    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        held: &Rows<Self>,
    ) -> Result<Failures<Self>>;

    /// A cheap check, twice a second, for what netlink does not announce. True leads to a reading.
    async fn may_have_drifted(&self, _cx: &Context) -> bool {
        false
    }

    /// Whether a row may come to differ like this with no other program's doing.
    fn is_own_change(_cx: &Context, _held: &Self::Value, _wanted: &Self::Value) -> bool {
        false
    }

    /// `written` is empty unless the resource follows [`Input::Peers`].
    fn react(&self, _change: &HostChange, _written: &Rows<Self>) -> Reaction {
        Reaction::Unrelated
    }

    /// What the operator should know even though every row is in place.
    fn problems(&self) -> Vec<Problem> {
        Vec::new()
    }

    /// Doctor's evidence for a row that differs. `held` is `None` if the row is missing.
    fn describe(
        _key: &Self::Key,
        _held: Option<&Self::Value>,
        _wanted: Option<&Self::Value>,
    ) -> String {
        format!("a row of {} differs", Self::KIND.name)
    }
}

/// How a resource relates to the others.
pub struct Kind {
    /// As in "put back ..." and "cannot update ...".
    pub name: &'static str,
    /// Rows that follow [`Input::Peers`] are many and only the agent writes them, so a change is
    /// compared with what was last written, not read back.
    pub inputs: &'static [Input],
    /// It writes nothing while one of these fails.
    pub needs: &'static [&'static Kind],
    /// It waits briefly for these, and looks again when they have written.
    pub after: &'static [&'static Kind],
    /// Others wait for it however long it takes, as it cannot hang.
    pub is_awaited: bool,
    /// The feature that is unsafe while this resource fails, and so falls back.
    pub protects: Option<Feature>,
    /// Whether it calls [`Context::pods`].
    pub locks_pods: bool,
    pub drift: Drift,
    /// Doctor's code and message for drift.
    pub finding: Option<(Code, &'static str)>,
}

impl Kind {
    pub const fn named(name: &'static str) -> Self {
        Self {
            name,
            inputs: &[],
            needs: &[],
            after: &[],
            is_awaited: false,
            protects: None,
            locks_pods: false,
            drift: Drift::AnyRow,
            finding: None,
        }
    }
}

/// Which differences mean that something else has changed the host.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Drift {
    AnyRow,
    /// Rows are left over whenever a pod goes.
    MissingRows,
    Never,
}

/// What a netlink event means to a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reaction {
    Unrelated,
    /// It is the echo of the resource's own write.
    Expected,
    ReadBack,
}

impl Reaction {
    fn read_back_if(condition: bool) -> Self {
        if condition {
            Self::ReadBack
        } else {
            Self::Unrelated
        }
    }
}

/// A row's error that is no failure: it is looked at again in a moment. A pod may go at any time.
#[derive(Debug, thiserror::Error)]
#[error("not done yet")]
pub struct Postponed;

/// The usual words for [`Resource::describe`].
fn describe_row<V>(row: impl std::fmt::Display, held: Option<&V>, wanted: Option<&V>) -> String {
    match (held, wanted) {
        (None, _) => format!("{row} is missing"),
        (_, None) => format!("{row} is left over"),
        _ => format!("{row} is wrong"),
    }
}

/// Notes a row's failure, if it had one.
fn note<K: Clone>(failures: &mut Vec<(K, anyhow::Error)>, key: &K, outcome: Result<()>) {
    failures.extend(outcome.err().map(|error| (key.clone(), error)));
}

/// For callers that want one verdict.
pub fn first_failure<K>(failures: Vec<(K, anyhow::Error)>) -> Result<()> {
    let mut errors = failures.into_iter().map(|(_, error)| error);
    errors
        .find(|error| !error.is::<Postponed>())
        .map_or(Ok(()), Err)
}
