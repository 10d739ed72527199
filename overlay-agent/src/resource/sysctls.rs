//! The kernel settings that the pod network needs.

use std::borrow::Cow;
use std::fs;
use std::path::Path;

use anyhow::{Context as _, Result, anyhow};

use super::{
    Context, Failures, Kind, Resource, RowDiff, Rows, firewall, ipip_device, note, tunnel_devices,
    wireguard_devices,
};
use crate::kernel::files;
use crate::kernel::system::boot_id;
use crate::model::code::Code;
use crate::model::family::Family;
use crate::model::footprint::Footprint;
use crate::model::lease::POD_DEVICE_PREFIX;
use crate::model::paths::{DEFAULT_SYSCTL_DIR, Paths};
use crate::model::plan::Local;
use crate::model::subnet::listed;
use crate::model::transport::Transports;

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

/// With `arp_ignore` at 2 the host answers only its own subnet, and a pod's gateway is alone in its.
/// The higher of a device's value and the host's counts, and at 3 the gateway answers.
const ARP_IGNORE: &str = "3";

pub static KIND: Kind = Kind {
    // The conntrack settings appear when their module loads, and a device's with the device.
    after: &[
        &firewall::KIND,
        &tunnel_devices::KIND,
        &wireguard_devices::KIND,
        &ipip_device::KIND,
    ],
    finding: Some((
        Code::SysctlDrift,
        "a kernel setting that pods need was changed",
    )),
    ..Kind::named("sysctls")
};

#[derive(Default)]
pub struct Sysctls;

/// Turning forwarding on changes other settings, so the order matters.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Host,
    /// The host's own switch covers these, so removal need not put them back.
    Device,
    Advertisements,
    Ipv6Forwarding,
}

/// A path under `/proc/sys/net`.
pub type Key = (Stage, String);

impl Resource for Sysctls {
    type Key = Key;
    type Value = Cow<'static, str>;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        let local = cx.desired.local.as_ref();
        Ok(local.map(|local| {
            let mut rows = wanted(&cx.config.paths.sysctl_dir, local);
            rows.extend(with_other_tunnels(local, &cx.desired.transports));
            rows
        }))
    }

    async fn read(&self, cx: &Context, wanted: &Rows<Self>) -> Result<Rows<Self>> {
        check_directory(&cx.config.paths.sysctl_dir)?;
        Ok(read_rows(&cx.config.paths.sysctl_dir, wanted))
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        held: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        write_rows(&cx.config.paths, diff, held)
    }

    async fn may_have_drifted(&self, _: &Context) -> bool {
        true
    }

    fn describe(
        (_, name): &Key,
        held: Option<&Self::Value>,
        wanted: Option<&Self::Value>,
    ) -> String {
        format!(
            "net.{} is {}, not {}",
            name.replace('/', "."),
            listed(held),
            listed(wanted)
        )
    }
}

fn value(directory: &Path, name: &str) -> Option<String> {
    Some(
        fs::read_to_string(directory.join(name))
            .ok()?
            .trim()
            .to_owned(),
    )
}

fn devices(directory: &Path, protocol: &str) -> impl Iterator<Item = String> + use<> {
    let entries = files::list(&directory.join(protocol).join("conf")).unwrap_or_default();
    entries.into_iter().map(|(name, _)| name)
}

pub fn wanted(directory: &Path, local: &Local) -> Rows<Sysctls> {
    let has_ipv6 = local.has_pods_in(Family::V6);
    let of_host = (HOST_SETTINGS.into_iter().chain(BRIDGE_SETTINGS))
        .filter(|(name, _)| has_ipv6 || !name.starts_with("ipv6/"));
    let mut rows =
        Vec::from_iter(of_host.map(|(name, value)| (Stage::Host, name.to_owned(), value)));
    // Turning forwarding on does so for every device.
    if value(directory, HOST_SETTINGS[0].0).is_none_or(|held| held == "1") {
        let pods = devices(directory, "ipv4").filter(|name| name.starts_with(POD_DEVICE_PREFIX));
        let ours = pods
            .chain(local.tunnel_devices())
            .chain(local.uplinks.values().cloned());
        rows.extend(ours.map(|name| (Stage::Device, format!("ipv4/conf/{name}/forwarding"), "1")));
    }
    let arp_ignore = |device: &str| format!("ipv4/conf/{device}/arp_ignore");
    let level = |device: &str| value(directory, &arp_ignore(device));
    let of_all = level("all");
    let silent = devices(directory, "ipv4").filter(|name| {
        name.starts_with(POD_DEVICE_PREFIX)
            && level(name).max(of_all.clone()).as_deref() == Some("2")
    });
    rows.extend(silent.map(|name| (Stage::Device, arp_ignore(&name), ARP_IGNORE)));
    // For an IPv6 underlay alone, the programs' route lookups need it only on loopback.
    let switch = format!(
        "ipv6/conf/{}/forwarding",
        if has_ipv6 { "all" } else { "lo" }
    );
    if local.uses_ipv6() && value(directory, &switch).is_some_and(|held| held != "1") {
        // A router drops the default route that advertisements gave it, unless this is 2.
        let names = devices(directory, "ipv6").map(|name| format!("ipv6/conf/{name}/accept_ra"));
        let accepting = names.filter(|name| value(directory, name).is_some_and(|held| held == "1"));
        rows.extend(accepting.map(|name| (Stage::Advertisements, name, "2")));
        rows.push((Stage::Ipv6Forwarding, switch, "1"));
    }
    (rows.into_iter())
        .map(|(stage, name, value)| ((stage, name), value.into()))
        .collect()
}

/// While two nodes change their transport, a packet may come by one device and its answer leave by
/// another. Each tunnel checks senders by itself. The higher of a device's value and the host's counts.
fn with_other_tunnels(local: &Local, transports: &Transports) -> Rows<Sysctls> {
    const LOOSE: &str = "2";
    let row = |device: &String, name, value: &'static str| {
        (
            (Stage::Device, format!("ipv4/conf/{device}/{name}")),
            value.into(),
        )
    };
    let others = transports.ip_devices(local);
    let loose = transports
        .devices(local)
        .into_iter()
        .filter(|_| !others.is_empty());
    (loose.map(|device| row(&device, "rp_filter", LOOSE)))
        .chain(others.iter().map(|device| row(device, "forwarding", "1")))
        .collect()
}

pub fn check_directory(directory: &Path) -> Result<()> {
    let exists = directory.join(HOST_SETTINGS[0].0).exists();
    anyhow::ensure!(
        exists,
        "{} is not /proc/sys/net; correct --sysctl-dir",
        directory.display()
    );
    Ok(())
}

/// A setting that is absent needs no value.
pub fn read_rows(directory: &Path, wanted: &Rows<Sysctls>) -> Rows<Sysctls> {
    let mut held = wanted.clone();
    for ((_, name), held) in &mut held {
        if let Some(value) = value(directory, name) {
            *held = value.into();
        }
    }
    held
}

pub fn write_rows(
    paths: &Paths,
    diff: &RowDiff<Sysctls>,
    held: &Rows<Sysctls>,
) -> Result<Failures<Sysctls>> {
    let boot_id = boot_id()?;
    // On a full disk the network still comes first.
    let _ = Footprint::record(&paths.state, |footprint| {
        if std::mem::replace(&mut footprint.boot_id, boot_id) != footprint.boot_id {
            footprint.sysctls.clear();
        }
        for (key, _) in diff
            .write
            .iter()
            .filter(|((stage, _), _)| *stage != Stage::Device)
        {
            (footprint.sysctls.entry(key.1.clone())).or_insert_with(|| held[key].to_string());
        }
    });
    let mut failures = Vec::new();
    for (key, value) in &diff.write {
        let is_unset = |((stage, name), _): (&Key, _)| {
            *stage == Stage::Advertisements
                && self::value(&paths.sysctl_dir, name).is_some_and(|held| held == "1")
        };
        if key.0 == Stage::Ipv6Forwarding && held.iter().any(is_unset) {
            failures.push((
                key.clone(),
                anyhow!("IPv6 forwarding stays off until accept_ra is 2"),
            ));
            continue;
        }
        note(&mut failures, key, set(&paths.sysctl_dir, &key.1, value));
    }
    // No pod works without a setting of the whole host.
    match failures
        .iter()
        .position(|((stage, _), _)| *stage != Stage::Device)
    {
        Some(place) => Err(failures.swap_remove(place).1),
        None => Ok(failures),
    }
}

/// A pod must not advertise routes to its host, nor reach it over a family that it does not have.
pub fn set_up_pod_device(device: &str, has_ipv6: bool) -> Result<()> {
    let of_ipv6: &[_] = match has_ipv6 {
        // The gateway is the only link-local address that it needs.
        true => &[
            ("ipv6/conf", "accept_ra", "0"),
            ("ipv6/conf", "addr_gen_mode", "1"),
            ("ipv6/conf", "disable_ipv6", "0"),
        ],
        false => &[("ipv6/conf", "disable_ipv6", "1")],
    };
    // A pod that redoes its routes, or a virtual machine in it, may take its subnet to be on the link.
    let of_ipv4 = [
        ("ipv4/conf", "proxy_arp", "1"),
        ("ipv4/neigh", "proxy_delay", "0"),
        ("ipv4/conf", "arp_ignore", ARP_IGNORE),
    ];
    (of_ipv6.iter().chain(&of_ipv4)).try_for_each(|(group, name, value)| {
        let name = format!("{group}/{device}/{name}");
        set(Path::new(DEFAULT_SYSCTL_DIR), &name, value)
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
