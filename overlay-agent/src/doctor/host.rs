//! What else on the host can break pods: its NIC, firewall, CNI directory and leases.

use anyhow::Result;
use nix::sys::statvfs::{FsFlags, statvfs};

use super::Finding;
use crate::input;
use crate::ipam::store::Store;
use crate::kernel::files;
use crate::kernel::netlink::Netlink;
use crate::model::code::Code;
use crate::model::limits;
use crate::model::paths::{Paths, StateDir};
use crate::model::plan::{Local, Nic};
use crate::model::problem::{Problem, Severity};
use crate::model::status::Status;
use crate::model::subnet::{counted, listed};
use crate::model::text::command_word;
use crate::model::transport::Transports;
use crate::resource::{flanneld, forward_rules, pods};

pub async fn nic(netlink: &Netlink, nic: &Nic) -> Result<Option<Finding>> {
    let (name, address) = (&nic.name, nic.address);
    let devices = netlink.devices().await?;
    let holder = devices
        .iter()
        .find(|device| device.addresses.iter().any(|a| a.ip() == address));
    let (defect, fix) = match holder {
        None => (
            format!("no device has {address}"),
            "restore the address, or correct the kubelet's --node-ip".into(),
        ),
        Some(device) if !device.is_up => (
            format!("{} is down", device.name),
            format!("ip link set {} up", command_word(&device.name, "DEVICE")),
        ),
        Some(device) if !device.has_carrier => (
            format!("{} has no carrier", device.name),
            "check its cable and switch port".into(),
        ),
        Some(_) => return Ok(None),
    };
    let evidence = format!("the tunnel uses {name}, which {}", nic.reason);
    Ok(Some(
        Code::InterfaceDown.error(defect, fix).shown_by(evidence),
    ))
}

/// Why nothing can be written to the state directory, if that is so.
pub fn state_disk(StateDir(directory): &StateDir) -> Option<Finding> {
    let (disk, shown) = (statvfs(directory).ok()?, directory.display());
    let lacks = |total, free| total > 0 && free == 0;
    if disk.flags().contains(FsFlags::ST_RDONLY) {
        let message = format!("{shown} is read-only, so new pods cannot start");
        let problem = Code::CannotSaveStatus.error(
            message,
            "check that disk for errors, and mount it read-write",
        );
        return Some(problem.shown_by("its file system is mounted read-only"));
    }
    let is_full = lacks(disk.blocks(), disk.blocks_available())
        || lacks(disk.files(), disk.files_available());
    is_full.then(|| {
        let message = format!("the disk that holds {shown} is full, so new pods cannot start");
        (Code::StateDiskFull.error(message, "free some space on that disk"))
            .shown_by("it has no free blocks, or no free inodes")
    })
}

/// On the node itself, the doctor sees processes that an agent in a pod cannot.
pub fn flanneld(status: &Status) -> Option<Finding> {
    let is_known = (status.problems.iter()).any(|known| known.code == Code::FlanneldRunning.name());
    let problem = flanneld::find().filter(|_| !is_known)?;
    Some(problem.shown_by("a process of that name shares this node's network namespace"))
}

pub fn firewall(local: &Local, transports: &Transports) -> Vec<Finding> {
    let (commands, mut problems) =
        forward_rules::drift_with(Some(local), transports, true).unwrap_or_default();
    if let Some((backend, _)) = commands
        .iter()
        .find(|(_, command)| command.starts_with("-A"))
    {
        problems.push(Code::FirewallDropsForwarding.error(
            format!("the policy of {}'s FORWARD chain is DROP, and overlay's accept rules are not in it", backend.program()),
            "start the agent, and leave --iptables-forward-rules on; or set the policy to ACCEPT",
        ));
    }
    let evidence =
        "no rule there accepts pods' devices; Services and traffic to the outside cross that chain";
    let as_error = |problem| {
        Problem {
            severity: Severity::Error,
            ..problem
        }
        .shown_by(evidence)
    };
    problems.into_iter().map(as_error).collect()
}

pub fn cni_files(paths: &Paths) -> Result<Vec<Finding>> {
    let own = paths.cni_conf();
    let mut findings = Vec::new();
    for path in [&own, &paths.plugin()]
        .into_iter()
        .filter(|path| !path.exists())
    {
        let fix = "start overlay-agent, or pass the doctor its --cni-conf-dir and --cni-bin-dir";
        let problem =
            Code::CNIFileMissing.error("the container runtime cannot start overlay's pods", fix);
        findings.push(problem.shown_by(format!("{} does not exist", path.display())));
    }
    for (name, path) in files::list(&paths.cni_conf_dir)? {
        let is_loaded = [".conf", ".conflist", ".json"]
            .iter()
            .any(|ending| name.ends_with(ending));
        // Multus goes first on purpose, and calls the next configuration. Istio can put a copy of
        // ours first, with its own plugin added.
        let delegates = || {
            input::read_text(&path, limits::CONFIG)
                .is_ok_and(|text| text.contains("\"multus") || text.contains("\"overlay-cni\""))
        };
        if is_loaded && path < own && !delegates() {
            let message = format!("new pods use the CNI configuration {name}, not overlay's");
            let fix = format!(
                "move {} out of that directory, and restart the pods that it started",
                path.display()
            );
            let evidence = format!(
                "runtimes take the first file by name, and it sorts before {}",
                own.display()
            );
            findings.push(
                Code::CompetingCNIConfig
                    .error(message, fix)
                    .shown_by(evidence),
            );
        }
    }
    Ok(findings)
}

pub async fn leases(netlink: &Netlink, paths: &Paths) -> Result<Option<Finding>> {
    let mut leased = Store::new(&paths.state).leases()?;
    let running = pods::devices(netlink).await?;
    leased.retain(|address, _| !running.contains_key(address));
    Ok((!leased.is_empty()).then(|| {
        Code::LeakedLeases
            .warning(
                format!(
                    "pods that are gone still hold {}",
                    counted(leased.len() as u128, "lease")
                ),
                "start overlay-agent, which frees them; a full node also frees them by itself",
            )
            .shown_by(format!(
                "no veth exists for {}",
                listed(leased.keys().map(|address| address.0))
            ))
    }))
}
