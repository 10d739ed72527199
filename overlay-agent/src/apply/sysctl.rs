//! The kernel settings that the pod network needs.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

const ROOT: &str = "/proc/sys/net";

const HOST_SETTINGS: [&str; 3] = [
    "ipv4/ip_forward",
    // A flow can move from the fast path to the kernel's in mid-stream. Conntrack must pick it up
    // there, and must not judge windows that it has not followed.
    "netfilter/nf_conntrack_tcp_be_liberal",
    "netfilter/nf_conntrack_tcp_loose",
];

/// Call after the firewall is in place: the conntrack settings appear when their module loads.
pub fn apply() -> Result<()> {
    HOST_SETTINGS.into_iter().try_for_each(turn_on)
}

/// Keeps a device of ours from taking or sending IPv6, which no source check covers.
pub fn disable_ipv6(device: &str) -> Result<()> {
    let name = format!("ipv6/conf/{device}/disable_ipv6");
    // The file is absent if the kernel has no IPv6, or the MTU is too small for it.
    match Path::new(ROOT).join(&name).exists() {
        true => turn_on(&name),
        false => Ok(()),
    }
}

fn turn_on(name: &str) -> Result<()> {
    let path = Path::new(ROOT).join(name);
    if fs::read_to_string(&path).is_ok_and(|value| value.trim() == "1") {
        return Ok(());
    }
    fs::write(&path, "1").with_context(|| format!("cannot set {} to 1", path.display()))
}
