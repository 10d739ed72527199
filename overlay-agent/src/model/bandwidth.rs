//! What the bandwidth plugin will shape. Those pods take the kernel path.

use serde_json::Value;

/// The key of our plugin's entry that says that the chain limits every pod.
pub const ALL_LIMITED: &str = "bandwidthLimited";

/// Of a pod's limits, or of the bandwidth plugin's own entry.
pub fn has_rate(limits: &Value) -> bool {
    // Runtimes differ in the case of these keys.
    limits
        .as_object()
        .into_iter()
        .flatten()
        .any(|(key, value)| {
            key.to_lowercase().ends_with("rate") && value.as_u64().is_some_and(|rate| rate > 0)
        })
}
