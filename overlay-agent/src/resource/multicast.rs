//! With `--multicast`, copies each pod's multicast and broadcast frames to the other pods of this
//! node, as a bridge does. The copies pass no policy enforcer, so a pod under a policy takes no part.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;
use parking_lot::Mutex;

use super::pods::{self, KnownLeases};
use super::{Context, Drift, Failures, Kind, Postponed, Reaction, Resource, RowDiff, Rows};
use crate::kernel::events::HostChange;
use crate::kernel::nft::clause::Field::{Destination, Source};
use crate::kernel::nft::clause::{Clause, copy_to, device_is_not, is_udp, jump, source_is};
use crate::kernel::nft::definition::{Chain, Definition, Hook};
use crate::kernel::nft::{self, Layout, Table, Transaction};
use crate::kernel::runtime::unblock;
use crate::model::config::SubnetSource;
use crate::model::desired::Input;
use crate::model::family::Family;
use crate::model::lease::Lease;
use crate::model::subnet::Subnet;

const TABLE: &str = "netdev overlay";

pub static KIND: Kind = Kind {
    inputs: &[Input::OptOuts],
    // The kernel edits the table when a pod goes.
    drift: Drift::Never,
    ..Kind::named("multicast rules")
};

#[derive(Default)]
pub struct Multicast {
    /// The last members written, and what the kernel made of them.
    written: Mutex<Option<(Vec<Member>, Layout)>>,
    generation: Mutex<Vec<u8>>,
}

#[derive(Clone, PartialEq)]
pub struct Member {
    device: String,
    index: u32,
    /// Each with its subnet's broadcast address, if there is one.
    addresses: Vec<(IpAddr, Option<IpAddr>)>,
}

/// It takes no lock, so that a hung plugin cannot keep a policy out.
async fn members(cx: &Context) -> Result<Vec<Member>> {
    let (Some(local), Some(opt_outs)) = (&cx.desired.local, &cx.desired.opt_outs) else {
        return Ok(Vec::new());
    };
    let mut devices = pods::devices(&cx.netlink).await?;
    devices.retain(|_, device| device.alias.is_some());
    let with_broadcast = |address| {
        let subnet = local.subnets.iter().find(|own| own.contains(address))?;
        // Calico gives a block's last address to a pod.
        let has_broadcast = local.subnet_source != SubnetSource::Calico;
        Some((address, has_broadcast.then(|| subnet.last())))
    };
    let mut members = Vec::new();
    for (first, pod) in pods::running(devices, &cx.store, &mut KnownLeases::new()) {
        // The copies do pass the bandwidth plugin's queue.
        let lease = Lease {
            bandwidth_limited: false,
            ..pod.lease
        };
        let addresses = Vec::from_iter(lease.addresses(first).filter_map(with_broadcast));
        if opt_outs.reason(&lease).is_none() && !addresses.is_empty() {
            members.push(Member {
                device: pod.device.name,
                index: pod.device.index,
                addresses,
            });
        }
    }
    Ok(members)
}

/// What a pod with this address may send to all. For IPv6 it is UDP alone, which keeps out router
/// and neighbour advertisements.
fn shared_packets(address: IpAddr, broadcast: Option<IpAddr>) -> Vec<Clause> {
    let family = Family::of(address);
    let to = |range| Destination(family).is_in(range);
    match family {
        Family::V4 => {
            let broadcasts =
                (broadcast.into_iter().chain([Ipv4Addr::BROADCAST.into()])).map(Subnet::single);
            let groups = [family.multicast()].into_iter().chain(broadcasts);
            groups.map(|group| source_is(address) + to(group)).collect()
        }
        Family::V6 => [
            source_is(address),
            Source(family).is_in(Subnet::link_local()),
        ]
        .map(|source| source + to(family.multicast()) + is_udp())
        .into(),
    }
}

fn definition(members: &[Member]) -> Definition {
    let copies = (members.iter()).map(|to| device_is_not(to.index) + copy_to(to.index));
    let mut chains = vec![Chain::new("flood", copies.collect())];
    chains.extend(members.iter().map(|member| {
        let packets = (member.addresses.iter())
            .flat_map(|&(address, broadcast)| shared_packets(address, broadcast));
        let rules = packets.map(|packets| packets + jump("flood")).collect();
        Chain::new(&member.device, rules).at(Hook::Ingress(member.device.clone()), 0)
    }));
    Definition {
        table: TABLE,
        sets: Vec::new(),
        counters: Vec::new(),
        chains,
    }
}

fn write_table(members: &[Member]) -> Result<Option<Layout>> {
    let mut transaction = Transaction::on(TABLE)?;
    transaction.replace_table(&definition(members));
    transaction.commit()?;
    Table::named(TABLE)?.layout()
}

pub fn remove() -> Result<()> {
    // Deleting adds the table first, which a kernel without that family would refuse.
    if Table::named(TABLE)?.layout()?.is_none() {
        return Ok(());
    }
    let mut transaction = Transaction::on(TABLE)?;
    transaction.delete_table();
    transaction.commit()
}

impl Resource for Multicast {
    type Key = ();
    /// Empty for a table that is not as this process wrote it.
    type Value = Vec<Member>;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        if !cx.options.multicast {
            return Ok(Some(Rows::<Self>::new()));
        }
        // A restart must not interrupt it.
        if cx.desired.opt_outs.is_none() {
            return Ok(None);
        }
        let members = Some(members(cx).await?).filter(|members| members.len() > 1);
        Ok(Some(members.map(|all| ((), all)).into_iter().collect()))
    }

    async fn read(&self, _: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let held = unblock(|| Table::named(TABLE)?.layout()).await?;
        let members = held.map(|held| match &*self.written.lock() {
            Some((members, layout)) if *layout == held => members.clone(),
            _ => Vec::new(),
        });
        Ok(members.map(|all| ((), all)).into_iter().collect())
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let Some(((), wanted)) = diff.write.first().cloned() else {
            return unblock(remove).await.map(|()| Vec::new());
        };
        let to_write = wanted.clone();
        match unblock(move || write_table(&to_write)).await {
            Ok(layout) => *self.written.lock() = layout.map(|layout| (wanted, layout)),
            Err(_) if members(cx).await? != wanted => return Ok(vec![((), Postponed.into())]),
            Err(error) => {
                // The old table may have a pod that a policy now covers.
                unblock(remove).await?;
                return Ok(vec![((), error)]);
            }
        }
        Ok(Vec::new())
    }

    async fn may_have_drifted(&self, cx: &Context) -> bool {
        cx.options.multicast && {
            let generation = nft::generation().unwrap_or_default();
            std::mem::replace(&mut *self.generation.lock(), generation.clone()) != generation
        }
    }

    fn react(&self, change: &HostChange, _: &Rows<Self>) -> Reaction {
        pods::react(change)
    }
}
