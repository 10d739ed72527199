//! Puts compiled policy into nftables and the eBPF maps. It has a thread of its own, so that no other
//! resource's fault delays a policy.

mod chains;
pub mod denials;
pub mod flows;
pub mod maps;
pub mod rules;

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::kernel::policy_maps;
use crate::model::lease::Lease;
use crate::model::opt_out::OptOuts;
use crate::model::paths::PinDir;

/// The pods whose policies, if they have any, the programs enforce. Each has its veth's index.
pub struct Served(BTreeMap<IpAddr, u32>);

impl Served {
    pub fn read(pins: &PinDir) -> Self {
        let subjects = policy_maps::subjects(pins).unwrap_or_default().into_iter();
        Self(
            subjects
                .map(|(pod, subject)| (pod, subject.ifindex))
                .collect(),
        )
    }

    /// Why a pod takes the kernel path.
    pub fn reason(
        &self,
        opt_outs: &OptOuts,
        (address, ifindex): (IpAddr, u32),
        lease: &Lease,
    ) -> Option<&'static str> {
        match self.0.get(&address) == Some(&ifindex) {
            true => opt_outs.reason_under_enforcement(lease),
            false => opt_outs.reason(lease),
        }
    }
}
