//! Keeps masqueraded connections alive while their route moves to another tunnel device.
//!
//! Netfilter ends a masqueraded connection as soon as a packet of it leaves by a new device. So each
//! is written again as a plain translation to the same address, which every tunnel device has. A
//! packet that found no entry meanwhile would be answered with a reset, so those are dropped.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use overlay_common::address::{Address, Ipv4, Ipv6};
use overlay_common::wire::PROTOCOL_TCP;
use rtnetlink::sys::Socket;

use super::ruleset::{RAW, SRCNAT, set};
use crate::kernel::conntrack::{self, Change, Entry};
use crate::kernel::nft::clause::Field::{Destination, DestinationPort, SourcePort};
use crate::kernel::nft::clause::keys::{Key, Part};
use crate::kernel::nft::clause::{discard, has_nat, is_new, is_tcp};
use crate::kernel::nft::definition::{Chain, Definition, Hook, KeyType, Members, Set, Use};
use crate::kernel::nft::{Member, Transaction};
use crate::model::family::Family;
use crate::model::subnet::Subnet;

const TABLE: &str = "inet overlay_moving";
const PORTS: &str = "ports";
/// Conntrack gives a connection that is closing no more than this.
const CLOSING: Duration = Duration::from_secs(120);

/// Until it is dropped, no translated connection to the subnets begins. Its table ends with its socket,
/// so a crash leaves nothing behind.
pub struct Hold(Socket);

/// `addresses` are those of the tunnel devices. Change the routes before dropping the result.
pub fn keep(subnets: Vec<Subnet>, addresses: &[IpAddr]) -> Result<Hold> {
    let subnets = Subnet::union(subnets);
    let (hold, mut transaction) = (Hold(Transaction::socket()?), Transaction::on(TABLE)?);
    transaction.own_table();
    transaction.add(&definition(&subnets));
    transaction.commit_on(&hold.0)?;
    for family in addresses.iter().map(|&address| Family::of(address)) {
        match family {
            Family::V4 => hold.write_again::<Ipv4>(&subnets, addresses)?,
            Family::V6 => hold.write_again::<Ipv6>(&subnets, addresses)?,
        }
    }
    Ok(hold)
}

fn definition(subnets: &[Subnet]) -> Definition {
    let mut sets = Vec::from(Family::ALL.map(|family| Set {
        name: set("subnets", family),
        members: Members::Ranges(family, Subnet::only(family, subnets)),
    }));
    sets.push(Set {
        name: PORTS.into(),
        members: Members::Keys(vec![KeyType::Port; 2], Use::Set),
    });
    let beginning = Family::ALL.map(|family| {
        is_tcp()
            + Destination(family).is_in_set(&set("subnets", family))
            + is_new()
            + has_nat()
            + discard()
    });
    let ports = [SourcePort, DestinationPort].map(Part::Field);
    let held = || vec![is_tcp() + Key::of(&ports).found_in(PORTS) + discard()];
    Definition {
        table: TABLE,
        sets,
        counters: Vec::new(),
        chains: vec![
            Chain::new("beginning", beginning.into()).at(Hook::Postrouting, SRCNAT + 30),
            Chain::new("arriving", held()).at(Hook::Prerouting, RAW - 10),
            Chain::new("sent", held()).at(Hook::Output, RAW - 10),
        ],
    }
}

impl Hold {
    fn write_again<A: Address>(&self, subnets: &[Subnet], addresses: &[IpAddr]) -> Result<()> {
        let (mut changes, mut ports) = (Vec::new(), Vec::new());
        conntrack::for_each_entry::<A>(
            |Entry {
                 connection,
                 time_left,
                 ..
             }| {
                let (original, reply) = (connection.original.tuple(), connection.reply.tuple());
                let remote: IpAddr = reply.source.into();
                let place = subnets.partition_point(|subnet| subnet.last() < remote);
                let is_masqueraded = connection.original.source != connection.reply.destination
                    && addresses.contains(&reply.destination.into());
                if is_masqueraded
                    && connection.original.protocol == PROTOCOL_TCP
                    && time_left > CLOSING
                    && subnets
                        .get(place)
                        .is_some_and(|subnet| subnet.contains(remote))
                {
                    // Each part of a key fills a register.
                    let key = |ports: [u16; 2]| {
                        ports
                            .map(|port| (u32::from(port) << 16).to_be_bytes())
                            .concat()
                    };
                    ports.extend(
                        [original, reply]
                            .map(|it| Member::Value(key([it.source_port, it.destination_port]))),
                    );
                    let (translated, timeout) = (reply.reversed(), time_left);
                    changes.extend([
                        Change::Delete(original),
                        Change::Add {
                            original,
                            translated,
                            timeout,
                        },
                    ]);
                }
            },
        )?;
        if changes.is_empty() {
            return Ok(());
        }
        let mut transaction = Transaction::on(TABLE)?;
        transaction.add_members(PORTS, &ports);
        transaction.commit_on(&self.0)?;
        // One that has ended meanwhile comes back, until it times out. That harms nothing.
        conntrack::apply(&changes).map(drop)
    }
}
