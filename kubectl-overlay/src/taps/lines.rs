//! A traced packet, with names for its addresses.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt};
use overlay_agent::desk::render::{Format, printable};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::api;
use crate::fleet::Fleet;
use crate::screen::WIDTH;

/// An address can pass to another pod.
const FRESH_FOR: Duration = Duration::from_secs(10);

#[derive(Deserialize, Serialize)]
pub struct Line {
    #[serde(default)]
    node: String,
    time: String,
    action: String,
    reason: String,
    protocol: Option<String>,
    source: Option<IpAddr>,
    destination: Option<IpAddr>,
    source_port: Option<u16>,
    destination_port: Option<u16>,
    source_name: Option<String>,
    destination_name: Option<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// The pods of each node that a packet has named.
pub struct Names<'a> {
    fleet: &'a Fleet,
    by_node: BTreeMap<String, (Instant, BTreeMap<IpAddr, String>)>,
}

impl<'a> Names<'a> {
    pub fn new(fleet: &'a Fleet) -> Self {
        Self {
            fleet,
            by_node: BTreeMap::new(),
        }
    }

    /// An agent knows only the node of a pod that is not its own.
    async fn complete(&mut self, address: Option<IpAddr>, name: &mut Option<String>) {
        let node = name.as_deref().and_then(|it| it.strip_prefix("pod on "));
        let Some((node, address)) = node.and_then(|it| self.fleet.member(it).ok()).zip(address)
        else {
            return;
        };
        if self
            .by_node
            .get(&node.name)
            .is_none_or(|(read, _)| read.elapsed() > FRESH_FOR)
        {
            let pods = Api::<Pod>::all(self.fleet.connection.client.clone());
            let fields = format!(
                "spec.nodeName={},status.phase!=Succeeded,status.phase!=Failed",
                node.name
            );
            let mut names = BTreeMap::new();
            for pod in api::list(&pods, &fields).await.unwrap_or_default() {
                let label = format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
                let addresses = pod.status.iter().flat_map(|it| it.pod_ips.iter().flatten());
                names.extend(
                    addresses.filter_map(|it| Some((it.ip.parse::<IpAddr>().ok()?, label.clone()))),
                );
            }
            self.by_node
                .insert(node.name.clone(), (Instant::now(), names));
        }
        if let Some(found) = self.by_node[&node.name].1.get(&address) {
            *name = Some(found.clone());
        }
    }
}

impl Line {
    pub async fn parse(node: &str, json: &[u8], names: &mut Names<'_>) -> Result<Self> {
        let mut line: Self = serde_json::from_slice(json)
            .with_context(|| format!("cannot read the trace of node {node}"))?;
        line.node = node.into();
        names.complete(line.source, &mut line.source_name).await;
        names
            .complete(line.destination, &mut line.destination_name)
            .await;
        Ok(line)
    }

    pub fn text(&self, format: Format) -> Result<String> {
        if format == Format::Json {
            return Ok(serde_json::to_string(self)?);
        }
        let end = |address: Option<IpAddr>, port: Option<u16>, name: &Option<String>| match (
            name, address, port,
        ) {
            (Some(name), _, Some(port)) => format!("{name}:{port}"),
            (Some(name), _, None) => name.clone(),
            (None, Some(address), Some(port)) => SocketAddr::new(address, port).to_string(),
            (None, address, _) => address.map(|it| it.to_string()).unwrap_or_default(),
        };
        let flow = self.protocol.as_ref().map_or("not IP".into(), |protocol| {
            let from = end(self.source, self.source_port, &self.source_name);
            printable(&format!(
                "{protocol} {from} -> {}",
                end(
                    self.destination,
                    self.destination_port,
                    &self.destination_name
                )
            ))
        });
        // The time of day, to the millisecond.
        let time = self.time.get(11..23).unwrap_or(&self.time);
        let head = printable(&format!(
            "{time}  {}  {}  {}",
            self.node, self.action, self.reason
        ));
        let between = if head.len() + 2 + flow.len() > WIDTH {
            "\n    "
        } else {
            "  "
        };
        Ok([head, flow].join(between))
    }
}
