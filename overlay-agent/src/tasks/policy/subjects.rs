//! This node's pods, by their veths and by what the API server says of them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;

use crate::compile::policy::plan::Subject;
use crate::ipam::store::Store;
use crate::kernel::netlink::Netlink;
use crate::model::host::Device;
use crate::model::lease::PodAddress;
use crate::model::policy::Holder;
use crate::model::policy::mode::{SavedPolicy, UidTag};
use crate::resource::pods::{self, KnownLeases, RunningPods};

#[derive(Default)]
pub struct Veths {
    pub running: RunningPods,
    /// Those that the plugin has closed.
    pub closed: BTreeMap<PodAddress, UidTag>,
    known: KnownLeases,
}

impl Veths {
    /// Returns whether a pod has come or gone. It takes no lock, so it may see a pod half made.
    pub async fn read(&mut self, netlink: &Netlink, store: &Store) -> Result<bool> {
        let of_pod = |(device, group): (Device, u32)| {
            Some((PodAddress::of_host_device(&device)?, device, group))
        };
        let devices = Vec::from_iter(
            netlink
                .grouped_devices()
                .await?
                .into_iter()
                .filter_map(of_pod),
        );
        let tagged =
            |&(address, _, group): &(_, _, u32)| Some((address, UidTag::of_closed_group(group)?));
        let closed = devices.iter().filter_map(tagged).collect();
        let has_other_closed = std::mem::replace(&mut self.closed, closed) != self.closed;
        let devices = devices
            .into_iter()
            .map(|(address, device, _)| (address, device));
        let now = pods::running(devices.collect(), store, &mut self.known);
        let before = std::mem::replace(&mut self.running, now);
        let essence = |pods: &RunningPods| {
            Vec::from_iter(
                pods.iter()
                    .map(|(&first, pod)| (first, pod.device.index, pod.lease.clone())),
            )
        };
        Ok(has_other_closed || essence(&before) != essence(&self.running))
    }

    /// Ours by their leases, since the API learns a pod's address late. Then those that an earlier
    /// network started.
    pub fn subjects(
        &self,
        listed: &BTreeMap<String, Arc<Holder>>,
        saved: &SavedPolicy,
    ) -> Vec<Subject> {
        let mut by_precedence = Vec::from_iter(listed.iter());
        by_precedence.sort_by_key(|(_, pod)| std::cmp::Reverse(pod.precedence));
        let mut subjects = Vec::from_iter(self.running.iter().map(|(&first, pod)| {
            let lease = &pod.lease;
            let name = format!("{}/{}", lease.pod_namespace, lease.pod_name);
            // A lease that was rebuilt from its veth has no name.
            let found = match lease.pod_name.is_empty() {
                true => by_precedence
                    .iter()
                    .copied()
                    .find(|(_, it)| it.addresses.contains(&first.0)),
                false => listed.get_key_value(&name),
            };
            let tag = self.closed.get(&first).copied().unwrap_or_default();
            let found = found.filter(|(_, pod)| tag.matches(pod.uid));
            Subject {
                name: match found {
                    None if lease.pod_name.is_empty() => first.0.to_string(),
                    _ => found.map_or(name, |(name, _)| name.clone()),
                },
                addresses: lease.addresses(first).collect(),
                device: Some(first),
                pod: found.map(|(_, pod)| pod.clone()),
                is_closed: found.is_none() && saved.may_cover(&lease.pod_namespace),
            }
        }));
        let names = BTreeSet::from_iter(subjects.iter().map(|it| it.name.clone()));
        let mut taken =
            BTreeSet::<IpAddr>::from_iter(subjects.iter().flat_map(|it| it.addresses.clone()));
        for (name, pod) in by_precedence
            .into_iter()
            .filter(|(name, _)| !names.contains(*name))
        {
            let addresses =
                Vec::from_iter(pod.addresses.iter().copied().filter(|&it| taken.insert(it)));
            subjects.extend((!addresses.is_empty()).then(|| Subject {
                name: name.clone(),
                addresses,
                device: None,
                pod: Some(pod.clone()),
                is_closed: false,
            }));
        }
        subjects
    }
}
