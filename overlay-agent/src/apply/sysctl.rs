//! The kernel settings that the pod network needs.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::kernel::system::boot_id;
use crate::model::footprint::Footprint;
use crate::model::paths::{DEFAULT_SYSCTL_DIR, Paths};

const HOST_SETTINGS: [(&str, &str); 3] = [
    ("ipv4/ip_forward", "1"),
    // A flow can move from the fast path to the kernel's in mid-stream. Conntrack must pick it up
    // there, and must not judge windows that it has not followed.
    ("netfilter/nf_conntrack_tcp_be_liberal", "1"),
    ("netfilter/nf_conntrack_tcp_loose", "1"),
];

/// flannel's pods take their whole subnet to be on their bridge, so the host must answer for ours.
pub const BRIDGE_SETTINGS: [(&str, &str); 2] = [
    ("ipv4/conf/cni0/proxy_arp", "1"),
    ("ipv4/neigh/cni0/proxy_delay", "0"),
];

/// The settings that differ, each with the value it has and the one it should have.
pub fn drift(directory: &Path) -> Vec<(&'static str, String, &'static str)> {
    let differs = |(name, wanted): (&'static str, &'static str)| {
        let held = fs::read_to_string(directory.join(name))
            .ok()?
            .trim()
            .to_owned();
        (held != wanted).then_some((name, held, wanted))
    };
    HOST_SETTINGS
        .into_iter()
        .chain(BRIDGE_SETTINGS)
        .filter_map(differs)
        .collect()
}

/// Call after the firewall is in place: the conntrack settings appear when their module loads.
/// Returns the number of changes.
pub fn apply(paths: &Paths) -> Result<usize> {
    let directory = &paths.sysctl_dir;
    let exists = directory.join(HOST_SETTINGS[0].0).exists();
    anyhow::ensure!(
        exists,
        "{} is not /proc/sys/net; correct --sysctl-dir",
        directory.display()
    );
    let drift = drift(directory);
    for (name, held, wanted) in &drift {
        let boot_id = boot_id()?;
        // On a full disk the network still comes first.
        let _ = Footprint::record(&paths.state, |footprint| {
            if std::mem::replace(&mut footprint.boot_id, boot_id) != footprint.boot_id {
                footprint.sysctls.clear();
            }
            footprint
                .sysctls
                .entry((*name).into())
                .or_insert_with(|| held.clone());
        });
        set(directory, name, wanted)?;
    }
    Ok(drift.len())
}

/// Keeps a device of ours from taking or sending IPv6.
pub fn disable_ipv6(device: &str) -> Result<()> {
    let name = format!("ipv6/conf/{device}/disable_ipv6");
    set(Path::new(DEFAULT_SYSCTL_DIR), &name, "1")
}

/// A setting is absent if its device or module is, and then needs no value.
pub fn set(directory: &Path, name: &str, value: &str) -> Result<()> {
    let path = directory.join(name);
    if !path.exists() {
        return Ok(());
    }
    fs::write(&path, value).with_context(|| format!("cannot set {} to {value}", path.display()))
}
