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
use super::pods::Pod;
use super::render::{Format, printable, styled};
use super::rule_denials::RuleDenials;
use super::tapped::{self, Batch, Ends, Flow, HEADERS, Output, Packet, Recorder, Selection, Until};
use crate::model::lease::PodAddress;
use crate::model::paths::StateDir;
use crate::model::subnet::listed;
use crate::resource::policy::denials::AUDITED;

struct Tracer<'a> {
    state: &'a StateDir,
    ends: Ends,
    reasons: &'a [String],
    only_drops: bool,
    format: Format,
    by_rules: RuleDenials,
    far_pods: FarPods,
}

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
    /// The local pod that sent it, if its source address does not tell.
    #[serde(skip_serializing_if = "Option::is_none")]
    sent_by: Option<String>,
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
    run_until(
        state,
        selection,
        reasons,
        only_drops,
        format,
        Until::Stopped,
    )
    .await
}

pub async fn run_until(
    state: &StateDir,
    selection: &Selection,
    reasons: &[String],
    only_drops: bool,
    format: Format,
    until: Until,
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
    let (names, mode) = (Names::read(state)?, super::policy_mode(state));
    let ends = Ends::resolve(selection, &names)?;
    if tapped::has_programs(&names) {
        for pod in ends.local_pods(&names).filter(|pod| pod.is_inherited()) {
            tapped::say(&format!(
                "An earlier network started {}, so eBPF sees nothing that it sends; a capture does.",
                pod.label()
            ));
        }
    } else {
        ensure!(
            mode.is_some(),
            "this node is on the kernel path and has no policy, so there is nothing to trace; see a \
             pod's packets with `kubectl overlay capture NAMESPACE/POD | tcpdump -nr -`, and count \
             drops with `overlayctl drops`"
        );
        tapped::say("This node is on the kernel path, so only what policy denies is shown.");
    }
    let tracer = Tracer {
        by_rules: RuleDenials::new(mode),
        far_pods: FarPods::new(state),
        state,
        ends,
        reasons,
        only_drops,
        format,
    };
    tapped::run(state, names, selection, until, tracer, Output::stdout()?).await
}

impl Tracer<'_> {
    /// `None` if it was not asked for.
    fn line(&mut self, packet: &Packet, names: &Names) -> Option<Result<Vec<u8>>> {
        let outcome = packet.outcome;
        if self.only_drops && outcome.action != Action::Drop
            || !self.reasons.is_empty() && !self.reasons.iter().any(|it| it == outcome.name)
            || !self.ends.has_port_of(packet.flow.as_ref())
        {
            return None;
        }
        let origin = hidden_origin(packet, names);
        if !self.ends.has_address_of(packet) && !origin.is_some_and(|pod| self.ends.has_pod(pod)) {
            return None;
        }
        let is_of_policy = Refusal::ALL.iter().any(|it| it.slot() == outcome.slot);
        let line = Line::new(packet, origin, |address| match is_of_policy {
            true => self.far_pods.describe(address, names),
            false => names.describe(address),
        });
        Some(line.and_then(|line| {
            let text = match self.format {
                Format::Table => printable(&line.text(names)),
                Format::Json => serde_json::to_string(&line)?,
            };
            Ok(format!("{}\n", styled(&text, self.format)).into_bytes())
        }))
    }
}

impl Recorder for Tracer<'_> {
    const TAP: u32 = TRACE;

    fn snap_length(&self) -> u32 {
        HEADERS
    }

    fn preamble(&self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn records(&mut self, batch: Batch, names: &Names) -> Result<Vec<Vec<u8>>> {
        let packets = (batch.packets.into_iter()).chain(self.by_rules.poll(batch.is_last));
        let lines = packets.filter_map(|packet| self.line(&packet, names));
        lines.take(batch.room).collect()
    }

    fn refresh(&mut self, _: &Names) {
        self.by_rules.mode = super::policy_mode(self.state);
    }

    fn lost(&self) -> u64 {
        0
    }
}

/// The pod that sent a frame with another's source address, or with none. Its veth's MACs tell.
fn hidden_origin<'a>(packet: &Packet, names: &'a Names) -> Option<&'a Pod> {
    let macs = packet.frame.get(..12).filter(|_| packet.sender.is_none())?;
    let (to, from) = macs.split_at(6);
    let pod = names.pods.0.iter().find(|pod| {
        let address = PodAddress(pod.address);
        to == address.host_mac().0 || from == address.pod_mac().0
    })?;
    let is_plain = (packet.flow.as_ref()).is_some_and(|flow| pod.addresses.contains(&flow.source));
    (!is_plain).then_some(pod)
}

impl Line {
    fn new(
        packet: &Packet,
        origin: Option<&Pod>,
        mut describe: impl FnMut(IpAddr) -> Option<String>,
    ) -> Result<Self> {
        let flow = packet.flow.as_ref();
        Ok(Self {
            time: format!("{:.6}", Timestamp::try_from(packet.time)?),
            action: packet.outcome.action.name(),
            reason: packet.outcome.name,
            source_name: flow.and_then(|flow| describe(flow.source)),
            destination_name: flow.and_then(|flow| describe(flow.destination)),
            flow: flow.cloned(),
            sender: packet.sender,
            sent_by: origin.map(Pod::label).filter(|label| !label.is_empty()),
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
        let sent_by = self.sent_by.as_ref().map(|pod| format!(", sent by {pod}"));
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
            sender.or(sent_by).unwrap_or_default()
        )
    }
}
