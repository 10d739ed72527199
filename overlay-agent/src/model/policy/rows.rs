//! Compiled policy. The eBPF maps and nftables hold these same rows, and `overlayctl explain` reads them.
//!
//! A peer's address leads to its class, a pod and a class lead to a list of ports, and a flow is
//! allowed if that list has its port.

use std::collections::BTreeMap;
use std::net::IpAddr;

use overlay_common::policy::NO_CLASS;

use super::Direction;
use super::ports::{PREFIX_LENGTHS, Prefix};
use crate::model::diff::Diff;
use crate::model::family::Family;
use crate::model::lease::PodAddress;
use crate::model::services::Protocol;
use crate::model::subnet::Subnet;

/// In the order in which to add them, so that none leads to a row that is not there yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Row {
    /// The list with this number has these ports.
    Ports(u32, Prefix),
    OtherProtocols(u32),
    /// Its value is a list. The row with no class serves the classes that have none, and is there if
    /// the pod is isolated in that direction.
    Grant(IpAddr, Direction, Option<u32>),
    /// Its value is a class. No two overlap, except that a single address overrides a range.
    Class(Subnet),
    /// Its value has a bit for each direction.
    Isolated(IpAddr),
    /// The veth of a pod that is isolated for egress, which may send from no other address.
    Device(PodAddress),
    /// The programs judge this pod's packets that have their mark.
    ByEbpf(IpAddr),
}

/// A row that has no value has 0.
pub type Rows = BTreeMap<Row, u32>;

/// Each row that has changed, with what it was and what it is.
#[derive(Default)]
pub struct Changes {
    pub rows: BTreeMap<Row, [Option<u32>; 2]>,
    /// Whether a flow that is judged halfway through could get neither its old verdict nor its new one.
    pub needs_pause: bool,
}

impl Changes {
    pub fn set(&mut self, rows: &mut Rows, row: Row, value: Option<u32>) {
        let old = match value {
            Some(value) => rows.insert(row, value),
            None => rows.remove(&row),
        };
        if old != value {
            let change = self.rows.entry(row).or_insert([old, old]);
            change[1] = value;
            if change[0] == value {
                self.rows.remove(&row);
            }
        }
    }

    pub fn apply(&mut self, rows: &mut Rows, diff: Diff<Row, u32>) {
        for (row, value) in diff.write {
            self.set(rows, row, Some(value));
        }
        for (row, _) in diff.remove {
            self.set(rows, row, None);
        }
    }
}

/// Looks a flow up as both datapaths do. With no port, it is of a protocol that has none.
pub fn allows(
    rows: &Rows,
    pod: IpAddr,
    direction: Direction,
    peer: IpAddr,
    port: Option<(Protocol, u16)>,
) -> bool {
    let mut ranges = (0..=Family::of(peer).bits())
        .rev()
        .filter_map(|bits| Subnet::around(peer, bits));
    let class = ranges.find_map(|range| rows.get(&Row::Class(range)).copied());
    let grant = |class| rows.get(&Row::Grant(pod, direction, class));
    let Some(&list) = grant(class.or(Some(NO_CLASS))).or(grant(None)) else {
        return true;
    };
    let Some((protocol, port)) = port else {
        return rows.contains_key(&Row::OtherProtocols(list));
    };
    PREFIX_LENGTHS.into_iter().any(|bits| {
        let first = port & u16::MAX << (16 - bits);
        rows.contains_key(&Row::Ports(
            list,
            Prefix {
                protocol,
                first,
                bits,
            },
        ))
    })
}
