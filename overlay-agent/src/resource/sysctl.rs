//! The kernel settings that the pod network needs.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::kernel::files;
use crate::kernel::system::boot_id;
use crate::model::family::Family;
use crate::model::footprint::Footprint;
use crate::model::lease::POD_DEVICE_PREFIX;
use crate::model::paths::{DEFAULT_SYSCTL_DIR, Paths};
use crate::model::plan::Local;

const HOST_SETTINGS: [(&str, &str); 3] = [
    ("ipv4/ip_forward", "1"),
    // A flow can move from the fast path to the kernel's in mid-stream. Conntrack must pick it up
    // there, and must not judge windows that it has not followed.
    ("netfilter/nf_conntrack_tcp_be_liberal", "1"),
    ("netfilter/nf_conntrack_tcp_loose", "1"),
];

/// flannel's pods take their whole subnet to be on their bridge, so the host must answer for ours.
pub const BRIDGE_SETTINGS: [(&str, &str); 4] = [
    ("ipv4/conf/cni0/proxy_arp", "1"),
    ("ipv4/neigh/cni0/proxy_delay", "0"),
    ("ipv6/conf/cni0/proxy_ndp", "1"),
    ("ipv6/neigh/cni0/proxy_delay", "0"),
];

pub struct Drift {
    pub name: String,
    pub held: String,
    pub wanted: &'static str,
}

fn differing(directory: &Path, name: &str, wanted: &'static str) -> Option<Drift> {
    let held = fs::read_to_string(directory.join(name))
        .ok()?
        .trim()
        .to_owned();
    (held != wanted).then(|| Drift {
        name: name.to_owned(),
        held,
        wanted,
    })
}

fn devices(directory: &Path, protocol: &str) -> impl Iterator<Item = String> + use<> {
    let entries = files::list(&directory.join(protocol).join("conf")).unwrap_or_default();
    entries.into_iter().map(|(name, _)| name)
}

/// The settings that differ, in the order in which to change them.
pub fn drift(directory: &Path, local: &Local) -> Vec<Drift> {
    let has_ipv6 = local.has_pods_in(Family::V6);
    let mut drift: Vec<Drift> = (HOST_SETTINGS.into_iter().chain(BRIDGE_SETTINGS))
        .filter(|(name, _)| has_ipv6 || !name.starts_with("ipv6/"))
        .filter_map(|(name, wanted)| differing(directory, name, wanted))
        .collect();
    // Turning forwarding on does so for every device.
    if drift
        .first()
        .is_none_or(|first| first.name != HOST_SETTINGS[0].0)
    {
        let pods = devices(directory, "ipv4").filter(|name| name.starts_with(POD_DEVICE_PREFIX));
        let ours = pods
            .chain(local.tunnel_devices())
            .chain(local.uplinks.values().cloned());
        drift.extend(
            ours.filter_map(|name| {
                differing(directory, &format!("ipv4/conf/{name}/forwarding"), "1")
            }),
        );
    }
    // For an IPv6 underlay alone, the programs' route lookups need it only on loopback.
    let switch = format!(
        "ipv6/conf/{}/forwarding",
        if has_ipv6 { "all" } else { "lo" }
    );
    if let Some(forwarding) = differing(directory, &switch, "1").filter(|_| local.uses_ipv6()) {
        // A router drops the default route that advertisements gave it, unless this is 2.
        let accepting = devices(directory, "ipv6")
            .filter_map(|name| differing(directory, &format!("ipv6/conf/{name}/accept_ra"), "2"));
        drift.extend(
            accepting
                .filter(|setting| setting.held == "1")
                .chain([forwarding]),
        );
    }
    drift
}

/// Call after the firewall is in place: the conntrack settings appear when their module loads.
/// Returns the number of changes.
pub fn apply(paths: &Paths, local: &Local) -> Result<usize> {
    let directory = &paths.sysctl_dir;
    let exists = directory.join(HOST_SETTINGS[0].0).exists();
    anyhow::ensure!(
        exists,
        "{} is not /proc/sys/net; correct --sysctl-dir",
        directory.display()
    );
    let drift = drift(directory, local);
    // The host's own switch covers each device's.
    let is_of_one_device =
        |name: &str| name.starts_with("ipv4/conf/") && name.ends_with("/forwarding");
    if !drift.is_empty() {
        let boot_id = boot_id()?;
        // On a full disk the network still comes first.
        let _ = Footprint::record(&paths.state, |footprint| {
            if std::mem::replace(&mut footprint.boot_id, boot_id) != footprint.boot_id {
                footprint.sysctls.clear();
            }
            for Drift { name, held, .. } in drift
                .iter()
                .filter(|setting| !is_of_one_device(&setting.name))
            {
                footprint
                    .sysctls
                    .entry(name.clone())
                    .or_insert_with(|| held.clone());
            }
        });
    }
    for Drift { name, wanted, .. } in &drift {
        set(directory, name, wanted)?;
    }
    Ok(drift.len())
}

/// A pod must not advertise routes to its host, nor reach it over a family that it does not have.
pub fn set_up_pod_device(device: &str, has_ipv6: bool) -> Result<()> {
    let settings: &[_] = match has_ipv6 {
        // The gateway is the only link-local address that it needs.
        true => &[
            ("accept_ra", "0"),
            ("addr_gen_mode", "1"),
            ("disable_ipv6", "0"),
        ],
        false => &[("disable_ipv6", "1")],
    };
    settings.iter().try_for_each(|(name, value)| {
        set(
            Path::new(DEFAULT_SYSCTL_DIR),
            &format!("ipv6/conf/{device}/{name}"),
            value,
        )
    })
}

/// A setting is absent if its device or module is, and then needs no value.
pub fn set(directory: &Path, name: &str, value: &str) -> Result<()> {
    let path = directory.join(name);
    if !path.exists() {
        return Ok(());
    }
    fs::write(&path, value).with_context(|| format!("cannot set {} to {value}", path.display()))
}
