//! `overlayctl trace`: packets that eBPF drops or passes to the kernel path, as it happens.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use k8s_openapi::jiff::Timestamp;
use overlay_common::outcome::Action;
use overlay_common::policy::Refusal;
use overlay_common::tap::TRACE;
use overlay_common::wire::ETHERTYPE_ARP;
use serde::Serialize;

use super::far_pods::FarPods;
use super::names::Names;
use super::render::{Format, emit, printable};
use super::tapped::{self, Flow, Packet, Selection, Taken};
use crate::model::paths::StateDir;
use crate::model::subnet::listed;
use crate::resource::policy::denials::AUDITED;

/// Enough for the longest IP and TCP headers.
const SNAP_LENGTH: u32 = 160;

#[derive(Serialize)]
struct Line {
    time: String,
    action: &'static str,
    reason: &'static str,
    #[serde(flatten)]
    flow: Option<Flow>,
    source_name: Option<String>,
    destination_name: Option<String>,
    /// The outer source of a tunnel packet.
    sender: Option<IpAddr>,
    length: u32,
    #[serde(skip)]
    is_arp: bool,
}

pub async fn run(
    state: &StateDir,
    selection: &Selection,
    reasons: &[String],
    only_drops: bool,
    format: Format,
) -> Result<()> {
    let traced = super::counters::all().filter(|counter| counter.tap == Some(TRACE));
    let known: Vec<&str> = traced
        .map(|counter| counter.name)
        .chain([AUDITED])
        .collect();
    for reason in reasons {
        ensure!(
            known.contains(&reason.as_str()),
            "--reason {reason:?} is unknown; choose from {}",
            listed(&known)
        );
    }
    let mut far_pods = FarPods::new(state);
    tapped::read(state, TRACE, SNAP_LENGTH, selection, |packet, names| {
        let outcome = packet.outcome;
        if only_drops && outcome.action != Action::Drop
            || !reasons.is_empty() && !reasons.iter().any(|reason| reason == outcome.name)
        {
            return Ok(Taken::No);
        }
        let is_of_policy = Refusal::ALL.iter().any(|it| it.slot() == outcome.slot);
        let line = Line::new(packet, |address| match is_of_policy {
            true => far_pods.describe(address, names),
            false => names.describe(address),
        })?;
        let text = match format {
            Format::Table => printable(&line.text(names)),
            Format::Json => serde_json::to_string(&line)?,
        };
        Ok(if emit(&text, format)? {
            Taken::Yes
        } else {
            Taken::Stop
        })
    })
    .await
}

impl Line {
    fn new(packet: &Packet, mut describe: impl FnMut(IpAddr) -> Option<String>) -> Result<Self> {
        let flow = packet.flow.as_ref();
        Ok(Self {
            time: format!("{:.6}", Timestamp::try_from(packet.time)?),
            action: packet.outcome.action.name(),
            reason: packet.outcome.name,
            source_name: flow.and_then(|flow| describe(flow.source)),
            destination_name: flow.and_then(|flow| describe(flow.destination)),
            flow: flow.cloned(),
            sender: packet.sender,
            length: packet.length,
            is_arp: packet.flow.is_none()
                && packet.frame.get(12..14) == Some(&ETHERTYPE_ARP.to_ne_bytes()),
        })
    }

    fn text(&self, names: &Names) -> String {
        let end = |address: IpAddr, port: Option<u16>, name: &Option<String>| {
            let socket = port.map_or(address.to_string(), |port| {
                SocketAddr::new(address, port).to_string()
            });
            let name = name.as_ref().map(|name| format!(" ({name})"));
            format!("{socket}{}", name.unwrap_or_default())
        };
        let flow = self.flow.as_ref().map_or(
            if self.is_arp { "ARP" } else { "not IP" }.to_owned(),
            |flow| {
                let (from, to) = (
                    end(flow.source, flow.source_port, &self.source_name),
                    end(
                        flow.destination,
                        flow.destination_port,
                        &self.destination_name,
                    ),
                );
                format!("{} {from} -> {to}", flow.protocol)
            },
        );
        let sender = self.sender.map(|sender| {
            format!(
                ", tunnelled by {}",
                end(sender, None, &names.describe(sender))
            )
        });
        let Self {
            time,
            action,
            reason,
            length,
            ..
        } = self;
        let size = match length {
            0 => "by nftables".into(),
            _ => format!("{length} bytes"),
        };
        format!(
            "{time}  {action:6}  {reason:19}  {flow}, {size}{}",
            sender.unwrap_or_default()
        )
    }
}
