//! Released methods of the lease store.

use anyhow::Result;
use futures::FutureExt;

use crate::ipam::store::{Shared, Store};
use crate::model::lease::{Lease, PodAddress};
use crate::model::subnet::Subnet;

impl Store {
    /// Leases the next free address of each family, and lets other plugins go on. `None` if there
    /// is none. `in_use` tells of pods whose lease was lost.
    pub fn allocate(
        &self,
        lock: &mut Shared,
        subnets: &[Subnet],
        lease: &mut Lease,
        in_use: impl Fn(PodAddress) -> bool,
    ) -> Result<Option<PodAddress>> {
        let leased = self.lease_next(lock, subnets, lease, async |address| in_use(address));
        leased.now_or_never().expect("it waits only for `in_use`")
    }
}
