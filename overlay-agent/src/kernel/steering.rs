//! Reads what steers the host's own packets by their marks.

use anyhow::{Context, Result};
use rtnetlink::packet_route::rule::{RuleAttribute, RuleMessage};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage};
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use super::request::{self, Answers};
use super::{nft, xtables};
use crate::model::family::Family;
use crate::model::steering::{MarkRule, Marker, Steering};

/// A transaction in mid-reading can hide a rule, or take away a set that was about to be read.
const ATTEMPTS: usize = 3;

/// Most hosts have no routing rule that goes by a mark, and then no chain is read.
pub fn read() -> Result<Steering> {
    let rules = mark_rules().context("cannot list routing rules")?;
    if rules.is_empty() {
        return Ok(Steering::default());
    }
    let mut markers = [nftables_markers()?, xtables::markers()?].concat();
    markers.sort_by_key(|&(priority, _)| priority);
    let markers = markers.into_iter().map(|(_, marker)| marker);
    let markers = markers.filter(Marker::sets_marks).collect();
    Ok(Steering { rules, markers })
}

fn nftables_markers() -> Result<Vec<(i32, Marker)>> {
    for _ in 1..ATTEMPTS {
        let (before, markers) = (nft::generation()?, nft::markers());
        if nft::generation()? == before {
            return markers;
        }
    }
    nft::markers()
}

fn mark_rules() -> Result<Vec<MarkRule>> {
    let (all, mut rules) = (
        RouteNetlinkMessage::GetRule(RuleMessage::default()),
        Vec::new(),
    );
    let outcome = request::send(NETLINK_ROUTE, all, Answers::Dump, |answer| {
        if let RouteNetlinkMessage::NewRule(message) = answer {
            rules.extend(mark_rule(&message));
        }
    });
    match outcome {
        // A kernel without policy routing.
        Err(error) if request::failed_with(&error, libc::EOPNOTSUPP) => Ok(Vec::new()),
        other => other.map(|()| rules),
    }
}

fn mark_rule(message: &RuleMessage) -> Option<MarkRule> {
    let family = match message.header.family {
        AddressFamily::Inet => Family::V4,
        AddressFamily::Inet6 => Family::V6,
        _ => return None,
    };
    let (mut value, mut mask) = (0, 0);
    for attribute in &message.attributes {
        match *attribute {
            RuleAttribute::FwMark(found) => value = found,
            RuleAttribute::FwMask(found) => mask = found,
            _ => {}
        }
    }
    (mask != 0).then_some(MarkRule {
        family,
        value,
        mask,
    })
}
