//! Routing rules that discard what a device would have the host forward from a range.

use anyhow::{Context, Result};
use futures::TryStreamExt;
use rtnetlink::IpVersion;
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};

use super::netlink::{Netlink, errno, unless_gone};
use super::routes::{OUR_PROTOCOL, family};
use crate::model::subnet::Subnet;

/// After the rule for the host's own addresses, and before those that others add by default.
const PRIORITY: u32 = 79;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Blackhole {
    pub from: Subnet,
    pub device: String,
}

impl Blackhole {
    fn message(&self) -> RuleMessage {
        let mut message = RuleMessage::default();
        message.header.family = family(self.from.first());
        message.header.src_len = self.from.prefix();
        message.header.action = RuleAction::Blackhole;
        message.attributes = vec![
            RuleAttribute::Source(self.from.first()),
            RuleAttribute::Iifname(self.device.clone()),
            RuleAttribute::Priority(PRIORITY),
            RuleAttribute::Protocol(OUR_PROTOCOL),
        ];
        message
    }

    /// `None` for a rule that is not ours.
    fn of(message: RuleMessage) -> Option<Self> {
        let (mut from, mut device, mut is_ours) = (None, None, false);
        for attribute in message.attributes {
            match attribute {
                RuleAttribute::Source(first) => {
                    from = Subnet::around(first, message.header.src_len)
                }
                RuleAttribute::Iifname(name) => device = Some(name),
                RuleAttribute::Protocol(protocol) => is_ours = protocol == OUR_PROTOCOL,
                _ => {}
            }
        }
        (is_ours && message.header.action == RuleAction::Blackhole).then_some(Self {
            from: from?,
            device: device?,
        })
    }
}

impl Netlink {
    pub(crate) async fn blackholes(&self) -> Result<Vec<Blackhole>> {
        let mut found = Vec::new();
        for version in [IpVersion::V4, IpVersion::V6] {
            let mut request = self.handle.rule().get(version);
            // Strict checking refuses a dump whose header has more than the family.
            request.message_mut().header.table = 0;
            match request.execute().try_collect::<Vec<_>>().await {
                // A kernel without policy routing, or without that family.
                Err(error)
                    if matches!(errno(&error), Some(libc::EOPNOTSUPP | libc::EAFNOSUPPORT)) => {}
                listed => found.extend(
                    listed
                        .context("cannot list routing rules")?
                        .into_iter()
                        .filter_map(Blackhole::of),
                ),
            }
        }
        Ok(found)
    }

    pub(crate) async fn add_blackhole(&self, rule: &Blackhole) -> Result<()> {
        let mut request = self.handle.rule().add();
        *request.message_mut() = rule.message();
        let added = request.execute().await;
        added.with_context(|| format!("cannot add the routing rule for {}", rule.from))
    }

    pub(crate) async fn delete_blackhole(&self, rule: &Blackhole) -> Result<()> {
        unless_gone(self.handle.rule().del(rule.message()).execute().await)
            .with_context(|| format!("cannot delete the routing rule for {}", rule.from))
    }
}
