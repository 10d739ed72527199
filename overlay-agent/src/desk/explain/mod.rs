//! `explain`: whether policy allows a connection, and why.

mod ends;

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::Client;
use serde::Serialize;
use tokio::time::timeout;

use self::ends::Place;
pub use self::ends::{Name, Port};
use super::render::View;
use crate::compile::policy::explain::{Citation, Finding, Question};
use crate::model::policy::{Action, Direction};
use crate::model::services::Protocol;
use crate::model::subnet::listed;
use crate::source::policy::snapshot::Snapshot;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);
/// Of a Service's backends, as text.
const SHOWN: usize = 3;

/// What was typed, parsed.
pub struct Request {
    from: Name,
    to: Vec<(Name, Port)>,
    protocol: Protocol,
}

impl Request {
    /// Each of `to` ends in `:PORT`. `namespace` is for names that have none.
    pub fn parse(from: &str, to: &[String], protocol: Protocol, namespace: &str) -> Result<Self> {
        let destination = |text: &String| {
            let (name, port) = Port::split(text)?;
            Ok((Name::parse(name, namespace)?, port))
        };
        Ok(Self {
            to: to.iter().map(destination).collect::<Result<_>>()?,
            from: Name::parse(from, namespace)?,
            protocol,
        })
    }

    pub async fn ask(&self, client: &Client) -> Result<Explanation> {
        let fetched = timeout(TIMEOUT, self.fetch(client)).await;
        let snapshot = fetched.context("the API server did not answer")??;
        Explanation::of(self, &snapshot, Vec::new(), false)
    }

    pub(crate) async fn fetch(&self, client: &Client) -> Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        snapshot.add_policies(client).await?;
        snapshot.add_namespaces(client).await?;
        snapshot.add_nodes(client).await?;
        for name in self.to.iter().map(|(name, _)| name).chain([&self.from]) {
            name.fetch(&mut snapshot, client).await?;
        }
        Ok(snapshot)
    }
}

#[derive(Serialize)]
pub struct Explanation {
    /// For a Service, whether it is to every backend.
    allowed: bool,
    protocol: Protocol,
    /// The denied ones first.
    pub connections: Vec<Connection>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct Connection {
    pub allowed: bool,
    pub from: Endpoint,
    pub to: Endpoint,
    pub port: u16,
    /// Why no policy has a say, if none can.
    exemption: Option<&'static str>,
    /// `None` where that end is no pod.
    egress: Option<Finding>,
    ingress: Option<Finding>,
}

#[derive(Serialize)]
pub struct Endpoint {
    pub name: String,
    /// `None` for a pod that has not started.
    pub address: Option<IpAddr>,
    /// `None` outside the cluster, and before a pod is scheduled.
    pub node: Option<String>,
    labels: Option<String>,
}

impl Explanation {
    /// With `lints`, it warns of every flawed policy, and not only of those that have a say.
    pub(crate) fn of(
        request: &Request,
        snapshot: &Snapshot,
        mut warnings: Vec<String>,
        lints: bool,
    ) -> Result<Self> {
        let protocol = request.protocol;
        // What was skipped may be why an end is missing.
        let with_warnings = |error: anyhow::Error| {
            let notes = warnings
                .iter()
                .take(SHOWN)
                .map(|warning| format!(". {warning}"));
            anyhow::anyhow!("{error:#}{}", String::from_iter(notes))
        };
        let from = ends::place(&request.from, snapshot).map_err(with_warnings)?;
        let mut connections = Vec::new();
        for (name, port) in &request.to {
            for (to, port) in
                ends::destinations(name, port, protocol, snapshot).map_err(with_warnings)?
            {
                connections.push(Connection::judge(&from, &to, (protocol, port), snapshot)?);
            }
        }
        connections.sort_by_key(|connection| connection.allowed);
        let findings = connections
            .iter()
            .flat_map(|it| [&it.egress, &it.ingress])
            .flatten();
        let involved = Vec::from_iter(findings.flat_map(|finding| &finding.policies));
        for policy in snapshot.policies.iter().filter(|it| !it.flaws.is_empty()) {
            if lints || involved.contains(&&policy.to_string()) {
                let flaws = policy.flaws.iter().take(SHOWN);
                warnings.extend(
                    flaws.map(|flaw| format!("{policy} has a part that fails closed: {flaw}")),
                );
            }
        }
        Ok(Self {
            allowed: connections.iter().all(|connection| connection.allowed),
            protocol,
            connections,
            warnings,
        })
    }

    pub fn is_allowed(&self) -> bool {
        self.allowed
    }
}

impl Connection {
    /// Egress is enforced on the source's node, and ingress on the destination's.
    pub fn denying_nodes(&self) -> impl Iterator<Item = &String> {
        let ends = [(&self.egress, &self.from), (&self.ingress, &self.to)].into_iter();
        let denying = ends.filter(|(finding, _)| finding.as_ref().is_some_and(|it| !it.allowed));
        denying.filter_map(|(_, end)| end.node.as_ref())
    }

    fn judge(from: &Place, to: &Place, port: (Protocol, u16), snapshot: &Snapshot) -> Result<Self> {
        let (family, is_itself) = (from.family_with(to)?, from.name == to.name);
        let (source, destination) = (from.end(family, 1), to.end(family, 2));
        let exemption = match () {
            () if is_itself => Some("a pod can always reach its own address"),
            () if from.is_host && !from.node.is_empty() && from.node == to.node => {
                Some("a node can always reach its own pods")
            }
            () => None,
        };
        let question = Question {
            policies: &snapshot.policies,
            namespaces: &snapshot.namespaces,
            from: &source,
            to: &destination,
            port: Some(port),
        };
        let [ingress, egress] =
            Direction::BOTH.map(|it| question.answer(it).filter(|_| exemption.is_none()));
        let [from, to] = [(from, &source), (to, &destination)].map(|(place, end)| Endpoint {
            name: place.name.clone(),
            address: place.has_address().then_some(end.address),
            node: Some(place.node.clone()).filter(|node| !node.is_empty()),
            labels: end.holder.as_ref().map(|holder| holder.labels.to_string()),
        });
        Ok(Self {
            allowed: egress.iter().chain(&ingress).all(|finding| finding.allowed),
            from,
            to,
            port: port.1,
            exemption,
            egress,
            ingress,
        })
    }

    fn text(&self, protocol: Protocol) -> String {
        let end = |end: &Endpoint| match end.address {
            Some(address) if address.to_string() != end.name => format!("{} ({address})", end.name),
            _ => end.name.clone(),
        };
        let verdict = if self.allowed { "Allowed" } else { "Denied" };
        let mut lines = vec![format!(
            "{verdict}: {} -> {}, port {}/{protocol}",
            end(&self.from),
            end(&self.to),
            self.port
        )];
        lines.extend(
            self.exemption
                .map(|why| format!("  No policy applies: {why}.")),
        );
        for (finding, peer) in [(&self.egress, &self.to), (&self.ingress, &self.from)] {
            lines.extend(
                finding
                    .iter()
                    .flat_map(|finding| finding_lines(finding, peer)),
            );
        }
        lines.join("\n")
    }
}

fn finding_lines(finding: &Finding, peer: &Endpoint) -> Vec<String> {
    let (side, preposition) = match finding.direction {
        Direction::Egress => ("Egress from", "to"),
        Direction::Ingress => ("Ingress to", "from"),
    };
    let rule = |cited: &Citation| {
        let name = cited
            .rule_name
            .as_ref()
            .map(|name| format!(" ({name})"))
            .unwrap_or_default();
        format!(
            "{}, {} rule {}{name}",
            cited.policy,
            finding.direction.name(),
            cited.rule
        )
    };
    let terms = |cited: &Citation| format!("{preposition} {}, on {}", cited.peers, cited.ports);
    let summary = match &finding.decided_by {
        _ if finding.is_oversized => "denied, because its policies are too large to enforce".into(),
        Some(cited) if cited.action == Action::Deny => format!("denied by {}", rule(cited)),
        Some(cited) => format!("allowed by {}", rule(cited)),
        None if finding.policies.is_empty() => "allowed, because no policy isolates it".into(),
        None if finding.allowed => "allowed, because no rule denies it".into(),
        None => "denied, because no rule allows it".into(),
    };
    let mut details = Vec::from_iter(
        finding
            .passed_by
            .iter()
            .map(|it| format!("Passed on by {}", rule(it))),
    );
    match &finding.decided_by {
        Some(cited) => details.push(format!("The rule matches traffic {}", terms(cited))),
        None if finding.allowed => {}
        None => details.push(format!("Isolated by {}", listed(&finding.policies))),
    }
    if let Some(nearest) = &finding.nearest {
        let labels = peer
            .labels
            .as_ref()
            .map(|it| format!(", which has {it}"))
            .unwrap_or_default();
        details.extend([
            format!("Nearest rule: {}", rule(nearest)),
            format!("It allows traffic {}", terms(nearest)),
        ]);
        details.extend(
            (!nearest.matches_peer).then(|| format!("It does not match {}{labels}", peer.name)),
        );
        details.extend((!nearest.matches_port).then(|| "It does not match this port".into()));
    }
    let details = details.into_iter().map(|line| format!("    {line}."));
    [format!("  {side} {} is {summary}.", finding.pod)]
        .into_iter()
        .chain(details)
        .collect()
}

impl View for Explanation {
    fn text(&self) -> String {
        let mut parts = Vec::from_iter(
            self.connections
                .iter()
                .take(SHOWN)
                .map(|it| it.text(self.protocol)),
        );
        if self.connections.len() > SHOWN {
            let allowed = self.connections.iter().filter(|it| it.allowed).count();
            parts.push(format!(
                "{allowed} of {} backends are allowed; --output json has them all.",
                self.connections.len()
            ));
        }
        parts.extend(
            self.warnings
                .iter()
                .map(|warning| format!("Warning: {warning}.")),
        );
        parts.join("\n\n")
    }
}
