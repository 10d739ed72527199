//! `overlayctl pods`: this node's pods, and which path each takes.

use std::net::IpAddr;

use anyhow::Result;
use nix::net::if_::if_nametoindex;
use serde::Serialize;

use super::render::{View, or_dash, table};
use crate::ipam::foreign;
use crate::ipam::host_local::HostLocal;
use crate::ipam::store::Store;
use crate::kernel::maps::Flows;
use crate::model::config::Datapath;
use crate::model::host::FLANNEL_BRIDGE;
use crate::model::lease::{Lease, PodAddress};
use crate::model::paths::StateDir;
use crate::model::status::Status;
use crate::model::subnet::listed;
use crate::resource::policy::Served;

#[derive(Serialize)]
pub struct Pods(pub Vec<Pod>);

#[derive(Serialize)]
pub struct Pod {
    /// The first of `addresses`.
    pub address: IpAddr,
    pub addresses: Vec<IpAddr>,
    pub namespace: String,
    pub name: String,
    pub device: String,
    pub path: Path,
    /// Why it is not on the fast path.
    pub reason: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Path {
    Fast,
    Kernel,
    /// It has no connectivity.
    None,
}

const STARTED_BY_FLANNEL: &str = "flannel started it, on its bridge";
const STARTED_BY_ANOTHER: &str = "an earlier network started it";
const FLOWS_NOT_RECORDED: &str = "not all of its translated flows are recorded";

impl Pod {
    /// [`Self::reason`] for people. Its own text is in the JSON, where scripts may match on it.
    pub(super) fn explanation(&self) -> Option<&'static str> {
        self.reason.map(|reason| match reason {
            STARTED_BY_FLANNEL => {
                "flannel started it, on its bridge; restart the pod to use the fast path"
            }
            STARTED_BY_ANOTHER => {
                "an earlier network started it; restart the pod to use the fast path"
            }
            FLOWS_NOT_RECORDED => {
                "some of its Service or NAT connections are missing from the eBPF flow table"
            }
            other => other,
        })
    }

    /// `namespace/name`, or nothing if the runtime gave none.
    pub fn label(&self) -> String {
        match self.name.is_empty() {
            true => String::new(),
            false => format!("{}/{}", self.namespace, self.name),
        }
    }
}

impl Pods {
    pub fn read(state: &StateDir) -> Result<Self> {
        Self::of(&super::saved_status(state)?, state)
    }

    pub fn of(status: &Status, state: &StateDir) -> Result<Self> {
        let flows = Flows::open(&status.pin_dir).ok();
        let (local, served) = (status.local.as_ref(), Served::read(&status.pin_dir));
        // A pod that is not ours comes with the reason for its path, and its device.
        let pod = |address: PodAddress, lease: Lease, earlier: Option<(&'static str, String)>| {
            let (started_by, device) = earlier.unzip();
            let addresses: Vec<IpAddr> = lease.addresses(address).collect();
            let is_spilled = || {
                flows.as_ref().is_some_and(|f| {
                    addresses
                        .iter()
                        .any(|&held| f.is_spilled(held).unwrap_or(false))
                })
            };
            let slow = started_by
                .or((status.datapath == Some(Datapath::Kernel))
                    .then_some("this node's datapath is kernel"))
                .or_else(|| {
                    let ifindex = if_nametoindex(address.host_device().as_str()).unwrap_or(0);
                    served.reason(&local?.opt_outs, (address.0, ifindex), &lease)
                })
                .or_else(|| is_spilled().then_some(FLOWS_NOT_RECORDED));
            let (path, reason) = match slow {
                _ if local.is_some_and(|local| local.gateway_of(address.0).is_none()) => (
                    Path::None,
                    Some("stranded: its address is outside this node's subnets"),
                ),
                Some(_) => (Path::Kernel, slow),
                None => (Path::Fast, None),
            };
            Pod {
                address: address.0,
                addresses,
                namespace: lease.pod_namespace,
                name: lease.pod_name,
                device: device.unwrap_or_else(|| address.host_device()),
                path,
                reason,
            }
        };
        let leases = Store::new(state).leases()?;
        let flannel_leases = HostLocal::find()
            .and_then(|flannel| flannel.leases().ok())
            .unwrap_or_default();
        let ours = leases
            .into_iter()
            .map(|(address, lease)| pod(address, lease.unwrap_or_default(), None));
        let mut pods: Vec<Pod> = ours.collect();
        let of_flannel = flannel_leases.into_iter().map(|(address, attachment)| {
            (
                address,
                attachment,
                "flannel",
                (STARTED_BY_FLANNEL, FLANNEL_BRIDGE.to_owned()),
            )
        });
        let subnets = local.map_or(&[][..], |local| &local.subnets);
        let routed = foreign::routed_leases(subnets).unwrap_or_default();
        let of_others = routed.into_iter().map(|(address, attachment, device)| {
            (
                address,
                attachment,
                "host-local",
                (STARTED_BY_ANOTHER, device),
            )
        });
        for (address, attachment, network, earlier) in of_flannel.chain(of_others) {
            if !pods.iter().any(|pod| pod.addresses.contains(&address.0)) {
                // host-local knows only the container.
                let pod_name = attachment.container_id.chars().take(12).collect();
                pods.push(pod(
                    address,
                    Lease {
                        pod_namespace: network.into(),
                        pod_name,
                        ..Lease::default()
                    },
                    Some(earlier),
                ));
            }
        }
        pods.sort_by_key(|pod| pod.address);
        Ok(Self(pods))
    }

    pub fn find(&self, address: IpAddr) -> Option<&Pod> {
        self.0.iter().find(|pod| pod.addresses.contains(&address))
    }
}

impl View for Pods {
    fn text(&self) -> String {
        let rows = self.0.iter().map(|pod| {
            let path = match pod.path {
                Path::Fast => "fast",
                Path::Kernel => "kernel",
                Path::None => "none",
            };
            let reason = pod.explanation().unwrap_or_default().into();
            [
                or_dash(pod.label()),
                listed(&pod.addresses),
                pod.device.clone(),
                path.into(),
                reason,
            ]
        });
        table(&["POD", "ADDRESS", "DEVICE", "PATH", "REASON"], rows)
    }
}
