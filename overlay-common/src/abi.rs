//! Versions, capacities and marks. docs/architecture.md lists the maps.

/// The layout of the maps in [`crate::tables`]. Raise it with any change to them: it names their
/// pin directory, so a new agent builds new maps beside the old ones.
pub const TABLES_VERSION: u32 = 1;
/// The same for the maps in [`crate::flows`], which outlive a change of [`TABLES_VERSION`].
pub const FLOWS_VERSION: u32 = 1;

/// A prefix trie takes memory only for the entries it has.
pub const MAX_SUBNETS: usize = 1 << 20;
pub const MAX_NODES: usize = 1 << 16;
pub const MAX_PODS: usize = 1 << 12;
pub const MAX_STACK_FLOWS: usize = 1 << 18;
pub const ROUTE_SLOTS: usize = 1 << 8;
pub const PORT_SLOTS: usize = 1 << 16;
/// IPv6 dials are larger, so ports share slots. A full slot costs speed only.
pub const DIAL_SLOTS_V6: usize = 1 << 14;
pub const SPILL_SLOTS: usize = 1 << 12;
/// Room for outcomes that later versions add, so that adding one changes no layout.
pub const COUNTER_SLOTS: usize = 64;

/// Packet mark: a direct flow uses this source port, so netfilter must pick another if it
/// translates the destination. This and the next are the defaults of `--mark-mask`.
pub const MARK_REMAP_PORT: u32 = 0x08;
/// Packet mark: this entered the host stack as pod-to-pod, and netfilter has not translated it.
pub const MARK_UNTRANSLATED: u32 = 0x10;
