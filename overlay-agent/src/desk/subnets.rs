//! `subnets`: which node owns which subnet, and which pods are outside their node's.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use kube::ResourceExt;
use serde::Serialize;

use super::render::{View, or_dash, printable, table};
use super::survey::Survey;
use crate::compile::assignment::{Assignment, pod_cidrs};
use crate::model::config::{Addressing, SubnetSource};
use crate::model::subnet::{Subnet, listed};

#[derive(Serialize)]
pub struct Subnets(pub(crate) Vec<Row>);

#[derive(Default, Serialize)]
pub struct Row {
    pub node: String,
    pub subnets: Vec<Owned>,
    /// A podCIDR that pods' addresses do not come from.
    pub unused_pod_cidrs: Vec<Subnet>,
    pub pods_outside: Vec<PodOutside>,
    pub problem: Option<String>,
}

#[derive(Serialize)]
pub struct Owned {
    pub subnet: Subnet,
    pub origin: &'static str,
    /// `None` where that node's pods are not known.
    #[serde(skip)]
    pub pods: Option<u32>,
    #[serde(skip)]
    pub capacity: u128,
}

#[derive(Serialize)]
pub struct PodOutside {
    pub namespace: String,
    pub name: String,
    pub address: IpAddr,
}

impl Row {
    pub(crate) fn new(node: &str, source: SubnetSource, subnets: &[Subnet]) -> Self {
        let owned = |&subnet| Owned {
            subnet,
            origin: source.origin_of(subnet),
            pods: None,
            capacity: source.pods_in(subnet),
        };
        Self {
            node: node.to_owned(),
            subnets: subnets.iter().map(owned).collect(),
            ..Self::default()
        }
    }

    /// Call it before [`Self::check_pod`], since a subnet may have no pod at all.
    pub(crate) fn expect_pods(&mut self, are_known: bool) {
        for owned in &mut self.subnets {
            owned.pods = are_known.then_some(0);
        }
    }

    pub(crate) fn check_pod(&mut self, namespace: String, name: String, address: IpAddr) {
        // Calico's IPv6 pools are not followed.
        let is_followed = address.is_ipv4()
            || self
                .subnets
                .iter()
                .any(|owned| owned.subnet.family().has(address));
        let holder = (self.subnets.iter_mut()).find(|owned| owned.subnet.contains(address));
        if let Some(owned) = holder {
            owned.pods = owned.pods.map(|pods| pods + 1);
        } else if is_followed {
            self.pods_outside.push(PodOutside {
                namespace,
                name,
                address,
            });
        }
    }
}

impl Subnets {
    pub fn into_rows(self) -> Vec<Row> {
        self.0
    }

    pub async fn of_cluster(survey: &Survey, addressing: &Addressing) -> Result<Self> {
        let cluster = &survey.cluster;
        let requested = addressing.source.or(survey.evident_source());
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
        (rows.iter_mut()).for_each(|row| row.expect_pods(!cluster.is_offline));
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
            rows.iter_mut().for_each(|row| row.expect_pods(false));
            eprintln!(
                "Warning: cannot list pods, so their addresses are not checked: {}",
                printable(&error.to_string())
            );
        }
        for problem in &cluster.problems {
            eprintln!("Warning: {}", printable(&problem.to_string()));
        }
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
