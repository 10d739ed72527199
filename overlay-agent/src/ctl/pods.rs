//! `overlayctl pods`: this node's pods, and which path each takes.

use std::net::IpAddr;

use anyhow::Result;
use nix::net::if_::if_nametoindex;
use serde::Serialize;

use super::far_pods;
use super::render::{View, or_dash, table};
use crate::ipam::foreign;
use crate::ipam::host_local::HostLocal;
use crate::ipam::store::Store;
use crate::kernel::maps::Flows;
use crate::model::config::Datapath;
use crate::model::host::FLANNEL_BRIDGE;
use crate::model::lease::{Attachment, Lease, PodAddress};
use crate::model::paths::StateDir;
use crate::model::status::Status;
use crate::model::subnet::{Subnet, listed};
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

const FLANNEL: &str = "flannel";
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

    /// Whether an earlier network started it.
    pub(super) fn is_inherited(&self) -> bool {
        self.device != PodAddress(self.address).host_device()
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
        Self::named(&super::saved_status(state)?, state)
    }

    /// With the API server's names for the pods whose leases have none, if it answers. Those are
    /// inherited, or have outlived an uninstall.
    pub(super) fn named(status: &Status, state: &StateDir) -> Result<Self> {
        let mut pods = Self::of(status, state)?;
        let is_unnamed = |pod: &Pod| pod.is_inherited() || pod.name.is_empty();
        if pods.0.iter().any(is_unnamed) {
            let names = far_pods::on_own_node(state, &status.node);
            for pod in pods.0.iter_mut().filter(|pod| is_unnamed(pod)) {
                let label = pod.addresses.iter().find_map(|address| names.get(address));
                if let Some((namespace, name)) = label.and_then(|label| label.split_once('/')) {
                    (pod.namespace, pod.name) = (namespace.into(), name.into());
                }
            }
        }
        Ok(pods)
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
        let ours = leases
            .into_iter()
            .map(|(address, lease)| pod(address, lease.unwrap_or_default(), None));
        let mut pods: Vec<Pod> = ours.collect();
        let mut inherited = inherited(local.map_or(&[][..], |local| &local.subnets));
        inherited.retain(|it| !pods.iter().any(|pod| pod.addresses.contains(&it.address.0)));
        inherited.sort_by_key(|it| it.address);
        inherited.dedup_by_key(|it| it.address);
        let ours = pods.len();
        for found in inherited {
            // Each family has a lease of its own.
            let is_same = |pod: &&mut Pod| {
                (&*pod.namespace, &pod.name) == (found.network, &found.id)
                    && pod.address.is_ipv4() != found.address.0.is_ipv4()
            };
            if let Some(pod) = pods[ours..].iter_mut().find(is_same) {
                pod.addresses.push(found.address.0);
                continue;
            }
            let lease = Lease {
                pod_namespace: found.network.into(),
                pod_name: found.id,
                ..Lease::default()
            };
            let reason = match found.network {
                FLANNEL => STARTED_BY_FLANNEL,
                _ => STARTED_BY_ANOTHER,
            };
            pods.push(pod(found.address, lease, Some((reason, found.device))));
        }
        pods.sort_by_key(|pod| pod.address);
        Ok(Self(pods))
    }

    pub fn find(&self, address: IpAddr) -> Option<&Pod> {
        self.0.iter().find(|pod| pod.addresses.contains(&address))
    }
}

/// One address of a pod that an earlier network started.
struct Inherited {
    address: PodAddress,
    /// These two stand in for its namespace and name.
    network: &'static str,
    id: String,
    device: String,
}

/// It also finds our own pods, where their leases are mirrored.
fn inherited(subnets: &[Subnet]) -> Vec<Inherited> {
    // host-local knows only the container.
    let leased = |network, address, attachment: Attachment, device| Inherited {
        id: attachment.container_id.chars().take(12).collect(),
        address,
        network,
        device,
    };
    // Leases outlive a reboot, and the bridge does not.
    let flannel = HostLocal::find().filter(|_| if_nametoindex(FLANNEL_BRIDGE).is_ok());
    let of_flannel = (flannel
        .and_then(|flannel| flannel.leases().ok())
        .into_iter()
        .flatten())
    .map(|(address, attachment)| leased(FLANNEL, address, attachment, FLANNEL_BRIDGE.into()));
    let of_others = (foreign::routed_leases(subnets).into_iter().flatten())
        .map(|(address, attachment, device)| leased("host-local", address, attachment, device));
    let of_calico =
        (foreign::calico_pods().into_iter().flatten()).map(|(address, device)| Inherited {
            address,
            network: "calico",
            id: device.clone(),
            device,
        });
    of_flannel.chain(of_others).chain(of_calico).collect()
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
