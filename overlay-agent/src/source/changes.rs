//! Tells when the host's devices or addresses change.

use std::sync::Arc;

use anyhow::{Context, Result};
use futures::StreamExt;
use rtnetlink::MulticastGroup;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::address::AddressAttribute;
use rtnetlink::packet_route::link::LinkAttribute;
use tokio::sync::Notify;

use crate::model::lease::POD_DEVICE_PREFIX;

pub fn subscribe() -> Result<Arc<Notify>> {
    let groups = [MulticastGroup::Link, MulticastGroup::Ipv4Ifaddr];
    let (connection, handle, mut messages) =
        rtnetlink::new_multicast_connection(&groups).context("cannot listen to netlink")?;
    tokio::spawn(connection);
    let changed = Arc::new(Notify::new());
    let notifier = changed.clone();
    tokio::spawn(async move {
        let _keeps_the_connection_open = handle;
        while let Some((message, _)) = messages.next().await {
            // An overrun counts as a change too.
            if !matches!(&message.payload, NetlinkPayload::InnerMessage(m) if is_about_a_pod(m)) {
                notifier.notify_one();
            }
        }
    });
    Ok(changed)
}

/// The plugin looks after pods as they come and go.
fn is_about_a_pod(message: &Message) -> bool {
    let is_pod = |name: &str| name.starts_with(POD_DEVICE_PREFIX);
    match message {
        Message::NewLink(link) | Message::DelLink(link) => (link.attributes.iter())
            .any(|attribute| matches!(attribute, LinkAttribute::IfName(name) if is_pod(name))),
        Message::NewAddress(address) | Message::DelAddress(address) => (address.attributes.iter())
            .any(|attribute| matches!(attribute, AddressAttribute::Label(name) if is_pod(name))),
        _ => false,
    }
}
