//! The host's IPsec policies.

use std::io;
use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::FutureExt;
use netlink_packet_xfrm::policy::{DefaultMessage, DelGetMessage, ModifyMessage};
use netlink_packet_xfrm::{
    Address, XFRM_POLICY_ALLOW, XFRM_USERPOLICY_BLOCK, XFRMNLGRP_POLICY, XfrmAttrs, XfrmMessage,
};
use rtnetlink::sys::protocols::NETLINK_XFRM;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, TokioSocket};

use super::request::{self, Answers};
use crate::model::family::Family;
use crate::model::host_rules::IpsecPolicy;
use crate::model::subnet::Subnet;

/// By the kernel's numbers. Higher ones belong to the policies of single sockets.
const DIRECTIONS: [&str; 3] = ["in", "out", "fwd"];

/// Tells when a policy is added, changed or deleted.
pub struct Changes(TokioSocket);

impl Changes {
    /// `None` if the kernel has no IPsec.
    pub fn subscribe() -> io::Result<Option<Self>> {
        let mut socket = match TokioSocket::new(NETLINK_XFRM) {
            Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => return Ok(None),
            other => other?,
        };
        socket.socket_mut().bind_auto()?;
        socket.socket_mut().add_membership(XFRMNLGRP_POLICY)?;
        Ok(Some(Self(socket)))
    }

    /// Takes all the events that are there. An error says that some were lost, and so counts as one.
    pub async fn wait(&self) {
        let _ = self.0.recv_from_full().await;
        while let Some(Ok(_)) = self.0.recv_from_full().now_or_never() {}
    }
}

pub fn policies() -> Result<Vec<IpsecPolicy>> {
    let mut found = Vec::new();
    let all = XfrmMessage::GetPolicy(DelGetMessage::default());
    request::send(NETLINK_XFRM, all, Answers::Dump, |answer| {
        if let XfrmMessage::AddPolicy(message) = answer {
            found.extend(policy(&message));
        }
    })?;
    (found.into_iter())
        .chain(blocking_defaults()?.into_iter().map(Ok))
        .collect()
}

/// `None` if it leaves the host's plain traffic as it is.
fn policy(message: &ModifyMessage) -> Option<Result<IpsecPolicy>> {
    let (info, attributes) = (&message.user_policy_info, &message.nlas);
    let direction = DIRECTIONS.get(usize::from(info.direction))?;
    let transforms = (attributes.iter())
        .any(|found| matches!(found, XfrmAttrs::Template(all) if !all.is_empty()));
    // It applies only on routes through an xfrm device, which the fast path does not take.
    let is_for_device = (attributes.iter()).any(|found| matches!(found, XfrmAttrs::IfId(1..)));
    if is_for_device || !transforms && info.action == XFRM_POLICY_ALLOW {
        return None;
    }
    let selector = &info.selector;
    let range = |address: &Address, prefix| {
        let address = match i32::from(selector.family) {
            libc::AF_INET => IpAddr::from(address.to_ipv4()),
            libc::AF_INET6 => IpAddr::from(address.to_ipv6()),
            _ => return None,
        };
        Subnet::around(address, prefix)
    };
    let ranges = range(&selector.saddr, selector.prefixlen_s)
        .zip(range(&selector.daddr, selector.prefixlen_d))
        .with_context(|| format!("policy {} selects neither IPv4 nor IPv6", info.index));
    Some(ranges.map(|(source, destination)| IpsecPolicy {
        direction,
        source,
        destination,
        protocol: selector.proto,
        port: selector.dport,
        port_mask: selector.dport_mask,
        is_default: false,
    }))
}

fn blocking_defaults() -> Result<Vec<IpsecPolicy>> {
    let mut actions = [0; 3];
    let question = XfrmMessage::GetPolicyDefault(DefaultMessage::default());
    let outcome = request::send(NETLINK_XFRM, question, Answers::One, |answer| {
        if let XfrmMessage::GetPolicyDefault(DefaultMessage { user_policy: found }) = answer {
            actions = [found.input, found.output, found.forward];
        }
    });
    match outcome {
        // Before Linux 5.15 the default is always to accept.
        Err(error) if request::failed_with(&error, libc::EINVAL) => {}
        other => other?,
    }
    let blocked = (DIRECTIONS.into_iter().zip(actions))
        .filter(|&(_, action)| action == XFRM_USERPOLICY_BLOCK);
    let in_each_family = |(direction, _)| {
        Family::ALL.map(Subnet::everything).map(|all| IpsecPolicy {
            direction,
            source: all,
            destination: all,
            protocol: 0,
            port: 0,
            port_mask: 0,
            is_default: true,
        })
    };
    Ok(blocked.flat_map(in_each_family).collect())
}
