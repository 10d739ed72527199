//! Whether policies are enforced, and what the agent tells the plugin and `overlayctl` of that.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::model::other_policy::ALL_NAMESPACES;

/// The ConfigMap that holds the cluster's decision, and its key.
pub const RECORD: &str = "overlay-network-policy";
pub const RECORD_KEY: &str = "mode";

/// The device group of a pod's veth until its rules are in place. nftables then lets only its own
/// node reach it. The bits outside the mask are the pod's [`UidTag`].
pub const CLOSED_GROUP: u32 = 0x6f00_0000;
pub const CLOSED_MASK: u32 = 0xff00_0000;

/// Tells a pod from an earlier one with its name, which a watch that lags may still list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UidTag(u32);

impl UidTag {
    /// Not every runtime passes the UID. An empty one matches any.
    pub fn of(uid: &str) -> Self {
        let [a, b, c, ..] = <[u8; 32]>::from(Sha256::digest(uid));
        Self(if uid.is_empty() {
            0
        } else {
            u32::from_be_bytes([0, a, b, c])
        })
    }

    pub fn of_closed_group(group: u32) -> Option<Self> {
        (group & CLOSED_MASK == CLOSED_GROUP).then_some(Self(group & !CLOSED_MASK))
    }

    pub fn closed_group(self) -> u32 {
        CLOSED_GROUP | self.0
    }

    pub fn matches(self, listed: Self) -> bool {
        self == listed || self == Self::default()
    }
}

/// The value of `--network-policy`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PolicyMode {
    /// As recorded for the cluster: enforce, unless a policy that nobody enforced already selected
    /// running pods
    #[default]
    Auto,
    /// Drop what the policies do not allow
    Enforce,
    /// List what would be dropped, and keep pods under a policy on the kernel path
    Audit,
    /// Only keep those pods on the kernel path, for another enforcer
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Enforce,
    Audit,
    Off,
}

impl Mode {
    pub const ALL: [Self; 3] = [Self::Enforce, Self::Audit, Self::Off];

    pub fn name(self) -> &'static str {
        match self {
            Self::Enforce => "enforce",
            Self::Audit => "audit",
            Self::Off => "off",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl PolicyMode {
    pub(crate) fn fixed(self) -> Option<Mode> {
        match self {
            Self::Auto => None,
            Self::Enforce => Some(Mode::Enforce),
            Self::Audit => Some(Mode::Audit),
            Self::Off => Some(Mode::Off),
        }
    }
}

/// `policy.json`
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedPolicy {
    /// `None` while it cannot be decided.
    pub mode: Option<Mode>,
    /// Those in which a policy may select a pod, or `*`.
    pub namespaces: BTreeSet<String>,
    /// How the agent reaches the API server, for `overlayctl` to do the same.
    pub kubeconfig: Option<PathBuf>,
    pub api_server: Option<String>,
}

impl SavedPolicy {
    /// A lease that was rebuilt from its veth has no namespace.
    pub fn may_cover(&self, namespace: &str) -> bool {
        self.namespaces.contains(namespace)
            || self.namespaces.contains(ALL_NAMESPACES)
            || namespace.is_empty() && !self.namespaces.is_empty()
    }

    pub fn closes(&self, namespace: &str) -> bool {
        self.mode == Some(Mode::Enforce) && self.may_cover(namespace)
    }

    /// Whether the node has nftables rules for policy.
    pub fn has_rules(&self) -> bool {
        matches!(self.mode, Some(Mode::Enforce | Mode::Audit)) && !self.namespaces.is_empty()
    }
}

/// For the metrics.
#[derive(Clone, Copy)]
pub struct Totals {
    pub mode: Option<Mode>,
    /// By direction.
    pub isolated_pods: [usize; 2],
    pub closed_pods: usize,
    /// By family.
    pub flows: [usize; 2],
}

pub static TOTALS: Mutex<Totals> = Mutex::new(Totals {
    mode: None,
    isolated_pods: [0; 2],
    closed_pods: 0,
    flows: [0; 2],
});
