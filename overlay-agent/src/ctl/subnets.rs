//! `overlayctl subnets`: which node owns which subnet, and which pods are outside their node's.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use kube::ResourceExt;
use serde::Serialize;

use super::pods::Pods;
use super::render::{View, or_dash, printable, table};
use super::survey::Survey;
use crate::compile::assignment::{Assignment, pod_cidrs};
use crate::model::config::{Addressing, SubnetSource};
use crate::model::paths::StateDir;
use crate::model::subnet::{Subnet, listed};

#[derive(Serialize)]
pub struct Subnets(Vec<Row>);

#[derive(Default, Serialize)]
struct Row {
    node: String,
    subnets: Vec<Owned>,
    /// A podCIDR that pods' addresses do not come from.
    unused_pod_cidrs: Vec<Subnet>,
    pods_outside: Vec<PodOutside>,
    problem: Option<String>,
}

#[derive(Serialize)]
struct Owned {
    subnet: Subnet,
    origin: &'static str,
}

#[derive(Serialize)]
struct PodOutside {
    namespace: String,
    name: String,
    address: IpAddr,
}

impl Row {
    fn new(node: &str, source: SubnetSource, subnets: &[Subnet]) -> Self {
        let owned = |&subnet| Owned {
            subnet,
            origin: source.origin_of(subnet),
        };
        Self {
            node: node.to_owned(),
            subnets: subnets.iter().map(owned).collect(),
            ..Self::default()
        }
    }

    fn check_pod(&mut self, namespace: String, name: String, address: IpAddr) {
        // Calico's IPv6 pools are not followed.
        let is_followed = address.is_ipv4()
            || self
                .subnets
                .iter()
                .any(|owned| owned.subnet.family().has(address));
        if is_followed
            && !self
                .subnets
                .iter()
                .any(|owned| owned.subnet.contains(address))
        {
            self.pods_outside.push(PodOutside {
                namespace,
                name,
                address,
            });
        }
    }
}

impl Subnets {
    pub async fn of_cluster(survey: &Survey, addressing: &Addressing) -> Result<Self> {
        let cluster = &survey.cluster;
        let has_claims = cluster.claims.values().next().is_some();
        let requested = addressing
            .source
            .or(has_claims.then_some(SubnetSource::Allocate));
        let assignment = Assignment::new(requested, cluster)?;
        let source = assignment.source;
        let rows = cluster.nodes.values().map(|node| {
            let subnets = assignment.of(node);
            Row {
                unused_pod_cidrs: pod_cidrs(node)
                    .ok()
                    .filter(|_| source != SubnetSource::Node)
                    .unwrap_or_default(),
                problem: subnets
                    .as_ref()
                    .err()
                    .map(|problem| problem.message.clone()),
                ..Row::new(&node.name, source, subnets.as_deref().unwrap_or_default())
            }
        });
        let mut rows: Vec<Row> = rows.collect();
        let listed = survey.each_pod(None, |pod| {
            let (spec, status) = (&pod.data["spec"], &pod.data["status"]);
            let has_ended = status["phase"] == "Succeeded" || status["phase"] == "Failed";
            let node = spec["nodeName"].as_str().unwrap_or_default();
            if let Ok(position) = rows.binary_search_by_key(&node, |row| &row.node)
                && spec["hostNetwork"] != true
                && !has_ended
            {
                let all = status["podIPs"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(|entry| &entry["ip"]);
                let addresses = all
                    .chain([&status["podIP"]])
                    .filter_map(|text| text.as_str()?.parse().ok());
                for address in BTreeSet::from_iter(addresses) {
                    rows[position].check_pod(
                        pod.namespace().unwrap_or_default(),
                        pod.name_any(),
                        address,
                    );
                }
            }
        });
        if let Err(error) = listed.await {
            eprintln!(
                "overlayctl: cannot list pods, so their addresses are not checked: {}",
                printable(&error.to_string())
            );
        }
        for problem in &cluster.problems {
            eprintln!("overlayctl: {}", printable(&problem.to_string()));
        }
        Ok(Self(rows))
    }

    /// From this node's agent, which knows only its own pods.
    pub fn of_this_node(state: &StateDir) -> Result<Self> {
        let status = super::saved_status(state)?;
        let local = status.local.as_ref();
        let source = local.map_or(SubnetSource::Node, |local| local.subnet_source);
        let mut own = Row::new(
            &status.node,
            source,
            local.map_or(&[], |local| &local.subnets),
        );
        own.problem = status
            .errors()
            .next()
            .map(|problem| problem.message.clone());
        for pod in Pods::of(&status, state)?.0 {
            for address in pod.addresses {
                own.check_pod(pod.namespace.clone(), pod.name.clone(), address);
            }
        }
        let mut rows = vec![own];
        rows.extend(
            status
                .peers
                .iter()
                .map(|peer| Row::new(&peer.name, source, &peer.subnets)),
        );
        rows.extend(status.skipped_peers().map(|(name, problem)| Row {
            problem: Some(problem.message.clone()),
            ..Row::new(name, source, &[])
        }));
        rows.sort_by(|a, b| a.node.cmp(&b.node));
        Ok(Self(rows))
    }
}

impl View for Subnets {
    fn text(&self) -> String {
        let mut lines = Vec::new();
        for row in &self.0 {
            let line = |subnet: String, origin: String| [row.node.clone(), or_dash(subnet), origin];
            lines.extend(
                row.subnets
                    .iter()
                    .map(|o| line(o.subnet.to_string(), o.origin.into())),
            );
            if !row.unused_pod_cidrs.is_empty() {
                lines.push(line(
                    String::new(),
                    format!("podCIDR {} is not used", listed(&row.unused_pod_cidrs)),
                ));
            }
            if row.subnets.is_empty() {
                lines.push(line(
                    String::new(),
                    row.problem.clone().unwrap_or("none yet".into()),
                ));
            }
        }
        let mut text = table(&["NODE", "SUBNET", "FROM"], lines);
        let outside = self
            .0
            .iter()
            .flat_map(|row| row.pods_outside.iter().map(move |pod| (row, pod)));
        let outside: Vec<_> = outside
            .map(|(row, pod)| {
                [
                    format!("{}/{}", pod.namespace, pod.name),
                    pod.address.to_string(),
                    row.node.clone(),
                ]
            })
            .collect();
        if !outside.is_empty() {
            text += "\n\nThese pods are outside their node's subnets. Delete them to give them new addresses.\n";
            text += &table(&["POD", "ADDRESS", "NODE"], outside);
        }
        text
    }
}
