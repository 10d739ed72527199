//! Keeps the host's side of each running pod as ADD made it, and cuts off pods whose range has
//! left this node.

use std::net::IpAddr;

use anyhow::{Context as _, Result};
use parking_lot::Mutex;
use rtnetlink::LinkUnspec;

use super::pod::{Sandbox, is_routed_from_host, route_from_host};
use super::pods::{self, RunningPod, RunningPods};
use super::{
    Context, Failures, Kind, Postponed, Reaction, Resource, RowDiff, Rows, flannel_bridge, note,
};
use crate::kernel::events::HostChange;
use crate::kernel::netlink::Netlink;
use crate::kernel::routes::Target;
use crate::model::code::Code;
use crate::model::family::Family;
use crate::model::host::Device;
use crate::model::lease::PodAddress;
use crate::model::plan::Local;
use crate::model::problem::Problem;
use crate::model::subnet::{Subnet, listed};

pub static KIND: Kind = Kind {
    locks_pods: true,
    finding: Some((Code::PodDrift, "the host cannot reach some of its pods")),
    ..Kind::named("pod devices")
};

#[derive(Default)]
pub struct PodDevices {
    stranded: Mutex<Option<Problem>>,
}

/// A veth gets its alias when ADD connects it. One without is left for the runtime's DEL.
pub fn connected(pods: &RunningPods) -> impl Iterator<Item = (PodAddress, &RunningPod)> {
    let connected = pods.iter().filter(|(_, pod)| pod.device.alias.is_some());
    connected.map(|(&address, pod)| (address, pod))
}

impl Resource for PodDevices {
    type Key = PodAddress;
    /// What is wrong with it.
    type Value = Option<String>;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        if cx.desired.local.is_none() {
            return Ok(None);
        }
        let pods = cx.pods().await?;
        Ok(Some(
            connected(&pods)
                .map(|(address, _)| (address, None))
                .collect(),
        ))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let (local, pods) = (cx.local()?, cx.pods().await?);
        *self.stranded.lock() = stranded(local, &pods)?;
        let mut held = Rows::<Self>::new();
        for (address, pod) in connected(&pods) {
            let mut defect = match repairs(&cx.netlink, address, pod, local).await {
                Ok(repairs) => repairs
                    .first()
                    .map(|repair| repair.defect(&pod.device, local)),
                Err(error) => Some(format!("{error:#}")),
            };
            if cx.is_observer && defect.is_none() {
                defect = diverted(&cx.netlink, address, pod, local).await;
            }
            held.insert(address, defect);
        }
        Ok(held)
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let (local, pods) = (cx.local()?, cx.pods().await?);
        let mut failures = Vec::new();
        for (address, _) in &diff.write {
            let outcome = restore(&cx.netlink, *address, &pods[address], local).await;
            note(&mut failures, address, outcome.map(drop));
        }
        Ok(failures)
    }

    fn react(&self, change: &HostChange, _: &Rows<Self>) -> Reaction {
        pods::react(change)
    }

    fn problems(&self) -> Vec<Problem> {
        Vec::from_iter(self.stranded.lock().clone())
    }

    fn describe(
        address: &PodAddress,
        held: Option<&Self::Value>,
        _: Option<&Self::Value>,
    ) -> String {
        format!("pod {}: {}", address.0, listed(held.into_iter().flatten()))
    }
}

#[derive(Clone, Copy)]
enum Repair {
    Link,
    Route { address: IpAddr, gateway: IpAddr },
    CutOff(IpAddr),
    Mtu,
}

impl Repair {
    fn defect(self, device: &Device, local: &Local) -> String {
        let name = &device.name;
        match self {
            Self::Link => format!("{name} is down, or has another MAC"),
            Self::Route { address, gateway } => {
                format!("{name} lacks the route to {address}, or the address {gateway}")
            }
            Self::CutOff(address) => {
                format!("{name} still routes {address}, which has left this node")
            }
            Self::Mtu => format!("{name} has the MTU {}, not {}", device.mtu, local.mtu),
        }
    }
}

async fn repairs(
    netlink: &Netlink,
    first: PodAddress,
    pod: &RunningPod,
    local: &Local,
) -> Result<Vec<Repair>> {
    let (device, mut repairs) = (&pod.device, Vec::new());
    if device.mac != Some(first.host_mac()) || !device.is_up {
        repairs.push(Repair::Link);
    }
    for address in pod.lease.addresses(first) {
        let is_routed = is_routed_from_host(netlink, address, device).await?;
        repairs.extend(match local.gateway_of(address) {
            Some(gateway) if is_routed && device.addresses.contains(&gateway.into()) => None,
            Some(gateway) => Some(Repair::Route { address, gateway }),
            None => (is_routed || gateways(device, address).count() > 0)
                .then_some(Repair::CutOff(address)),
        });
    }
    if device.mtu != local.mtu && far_end(first, pod).await?.is_some() {
        repairs.push(Repair::Mtu);
    }
    Ok(repairs)
}

/// Returns the number of changes.
pub async fn restore(
    netlink: &Netlink,
    first: PodAddress,
    pod: &RunningPod,
    local: &Local,
) -> Result<usize> {
    let (device, lease) = (&pod.device, &pod.lease);
    let repair_all = async {
        let repairs = repairs(netlink, first, pod, local).await?;
        for &repair in &repairs {
            match repair {
                Repair::Link => {
                    let link =
                        LinkUnspec::new_with_index(device.index).address(first.host_mac().0.into());
                    netlink.change_link(link.up().build()).await?
                }
                Repair::Route { address, gateway } => {
                    route_from_host(netlink, first, address, device, gateway).await?
                }
                Repair::CutOff(address) => cut_off(netlink, address, device).await?,
                Repair::Mtu => resize(netlink, first, pod, local.mtu).await?,
            }
        }
        anyhow::Ok(repairs.len())
    };
    match repair_all.await {
        // The pod's namespace may go at any moment.
        Err(_) if netlink.device(&device.name).await?.is_none() => Err(Postponed.into()),
        outcome => outcome.with_context(|| {
            format!(
                "pod {}/{} on {}",
                lease.pod_namespace, lease.pod_name, device.name
            )
        }),
    }
}

/// A routing rule can lead past a pod's route. That is not the agent's to undo, but doctor says so.
async fn diverted(
    netlink: &Netlink,
    first: PodAddress,
    pod: &RunningPod,
    local: &Local,
) -> Option<String> {
    for address in pod
        .lease
        .addresses(first)
        .filter(|&address| local.gateway_of(address).is_some())
    {
        if (netlink.way_to(address).await).is_none_or(|(index, _)| index != pod.device.index) {
            return Some(format!(
                "a routing rule leads {address} away from {}",
                pod.device.name
            ));
        }
    }
    None
}

/// The pod's end of the veth, if the agent may enter the pod's namespace.
async fn far_end(first: PodAddress, pod: &RunningPod) -> Result<Option<(Netlink, u32)>> {
    let Ok(sandbox) = Sandbox::open(&pod.lease.netns) else {
        return Ok(None);
    };
    let device = sandbox.netlink.device(&pod.lease.attachment.ifname).await?;
    // The path may name another namespace by now.
    let device = device.filter(|device| device.mac == Some(first.pod_mac()));
    Ok(device.map(|device| (sandbox.netlink, device.index)))
}

/// Changes both ends or neither: a veth drops what only one end allows. A pod that keeps its MTU
/// learns a lower one from ICMP.
async fn resize(netlink: &Netlink, first: PodAddress, pod: &RunningPod, mtu: u32) -> Result<()> {
    let (inside, far_index) = far_end(first, pod).await?.ok_or(Postponed)?;
    for (netlink, index) in [(&inside, far_index), (netlink, pod.device.index)] {
        netlink
            .change_link(LinkUnspec::new_with_index(index).mtu(mtu).build())
            .await?;
    }
    Ok(())
}

fn gateways(device: &Device, pod: IpAddr) -> impl Iterator<Item = ipnetwork::IpNetwork> {
    (device.addresses.iter().copied()).filter(move |gateway| Family::of(pod).has(gateway.ip()))
}

/// Its route and gateway would hide addresses that are now another node's. Without the route, the
/// source check refuses what it sends.
async fn cut_off(netlink: &Netlink, address: IpAddr, device: &Device) -> Result<()> {
    (netlink.delete_route(Subnet::single(address), Target::Device(device.index))).await?;
    for gateway in gateways(device, address) {
        netlink.delete_address(device.index, gateway).await?;
    }
    Ok(())
}

/// Lists the pods, ours and flannel's, whose addresses are no longer this node's.
pub fn stranded(local: &Local, pods: &RunningPods) -> Result<Option<Problem>> {
    let mut stranded = Vec::new();
    for (first, RunningPod { lease, .. }) in connected(pods) {
        let lost = (lease.addresses(first)).filter(|&held| local.gateway_of(held).is_none());
        stranded.extend(
            lost.map(|held| format!("{}/{} ({held})", lease.pod_namespace, lease.pod_name)),
        );
    }
    if let Some(flannel) = flannel_bridge::leases() {
        let is_ours = |leased| {
            (pods.iter()).any(|(&first, pod)| pod.lease.addresses(first).any(|held| held == leased))
        };
        let leased = flannel.leases()?.into_iter().map(|(address, _)| address.0);
        let leased =
            leased.filter(|&address| flannel_bridge::is_stale(address, local) && !is_ours(address));
        stranded.extend(leased.map(|address| format!("flannel's pod {address}")));
    }
    Ok((!stranded.is_empty()).then(|| {
        Code::StrandedPods.warning(
            format!(
                "these pods are outside this node's subnets, and cut off: {}",
                listed(stranded)
            ),
            "delete them, so that they start again with new addresses",
        )
    }))
}
