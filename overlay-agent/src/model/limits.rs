//! The most that overlay takes of each input. Each is well above what a real cluster brings.

use std::fmt;

/// A number of bytes, shown in the largest unit that divides it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub usize);

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            bytes if bytes.is_multiple_of(MIB) => write!(f, "{} MiB", bytes / MIB),
            bytes if bytes.is_multiple_of(KIB) => write!(f, "{} KiB", bytes / KIB),
            bytes => write!(f, "{bytes} bytes"),
        }
    }
}

/// 5,000 real Nodes are about 100 MiB of indented JSON.
pub const NODES_FILE: Size = Size(512 * MIB);
/// Kubernetes supports 5,000, and the maps hold fewer than this.
pub const NODES_FILE_ENTRIES: usize = 100_000;
/// Scalars, lists and maps in one entry of a nodes file. A real Node has a few hundred, since
/// `images` and `managedFields` do not count.
pub const VALUES_PER_NODE: usize = 100_000;
/// Keys, scalars, lists and maps in one YAML text.
pub const YAML_VALUES: usize = 20_000_000;
/// Lists and maps inside each other. A Node's `managedFields` reach 11.
pub const DEPTH: usize = 32;
/// What YAML's anchors and aliases may add to a text. kubectl writes none.
pub const ALIAS_VALUES: usize = 100_000;
pub const ALIAS_TEXT: Size = Size(16 * MIB);

/// Kubernetes' own limit on a name. It also bounds a Node's UID, addresses and podCIDRs.
pub const NAME: Size = Size(253);
/// The longest that overlay reads, a WireGuard key with its ports, is about 90 bytes.
pub const ANNOTATION: Size = Size(KIB);
/// Of a Node's podCIDRs, InternalIPs or ExternalIPs. Some clouds list each secondary address.
pub const ADDRESSES_PER_NODE: usize = 1000;

/// `net-conf.json`, a ConfigMap's entry, or a file in the CNI configuration directory.
pub const CONFIG: Size = Size(256 * KIB);
/// A kubeconfig, and each file that it names. A cluster takes about 6 KiB of one.
pub const KUBECONFIG: Size = Size(16 * MIB);

/// A state file that grows with the cluster: about 4 MiB for 5,000 Nodes.
pub const STATE_FILE: Size = Size(64 * MIB);
/// Ours or flannel's.
pub const LEASE_FILE: Size = Size(256 * KIB);

/// The plugin's standard input. It can hold much of a Pod, and etcd stores at most 1.5 MiB of one.
pub const CNI_CONFIG: Size = Size(4 * MIB);
/// `CNI_ARGS`, `CNI_CONTAINERID` or `CNI_NETNS`.
pub const CNI_VARIABLE: Size = Size(16 * KIB);

/// A problem's message, or an error. A longer one loses its middle.
pub const MESSAGE: Size = Size(4 * KIB);

const _: () = assert!(NODES_FILE_ENTRIES > overlay_common::abi::MAX_NODES);

/// Of all frontends together. The map has room for one more list, which a change needs.
pub(crate) const BACKENDS: usize = 250_000;
pub(crate) const BACKENDS_PER_FRONTEND: usize = 10_000;

const _: () = assert!(BACKENDS + BACKENDS_PER_FRONTEND <= overlay_common::services::MAX_BACKENDS);

/// Rows of compiled policy, apart from the peers' addresses: of one pod in one direction, and of all.
pub(crate) const POLICY_ROWS_PER_POD: usize = 50_000;
pub(crate) const POLICY_ROWS: usize = 400_000;
/// CIDRs in one policy, with its exceptions. Each can cut a wider one into many rows.
pub(crate) const POLICY_CIDRS: usize = 5000;
/// Different blocks with exceptions in one policy. Only such blocks can overlap without end.
pub(crate) const POLICY_BLOCKS_WITH_EXCEPT: usize = 100;
/// The files that `overlayctl explain` reads, together.
pub(crate) const MANIFESTS: Size = Size(256 * MIB);

// A change adds its rows before it removes the old ones.
const _: () = assert!(2 * POLICY_ROWS <= overlay_common::policy::MAX_ROWS);
