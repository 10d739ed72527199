//! Two nodes under flannel's bridge or under overlay, so that one scenario can run on each.

use std::net::IpAddr;

use overlay_tests::checks::live::side_by_side;
use overlay_tests::{
    Agent, Datapath, Fabric, Family, Flannel, Node, NodeSpec, Stack, product_binary,
};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Under {
    Flannel,
    Overlay(Datapath),
}

pub const OVERLAY: [Under; 2] = [
    Under::Overlay(Datapath::Tc),
    Under::Overlay(Datapath::Kernel),
];
pub const EACH: [Under; 3] = [Under::Flannel, OVERLAY[0], OVERLAY[1]];

pub struct Site {
    pub under: Under,
    pub agents: Vec<Agent>,
    pub nodes: [Node; 2],
    pub fabric: Fabric,
}

impl Site {
    pub fn start(under: Under, flags: &[&str]) -> Self {
        Self::start_after(under, flags, |_| ())
    }

    /// Both families. `prepare` runs on each node before its pod network does.
    pub fn start_after(under: Under, flags: &[&str], prepare: impl Fn(&Node)) -> Self {
        let (fabric, specs) = (Fabric::new(), NodeSpec::standard([Stack::DUAL; 2]));
        let nodes = specs.each_ref().map(|spec| fabric.add_node(spec));
        nodes.iter().for_each(prepare);
        let networks = Family::BOTH.map(Family::pod_network).join(",");
        let flags = [&["--pod-network", &networks], flags].concat();
        let agents = match under {
            Under::Flannel => {
                Flannel::install_mesh(&nodes.each_ref());
                Vec::new()
            }
            Under::Overlay(datapath) => (nodes.iter())
                .map(|node| Agent::start_on_nodes_file_with(node, &specs, datapath, &flags))
                .collect(),
        };
        Self {
            under,
            agents,
            nodes,
            fabric,
        }
    }

    pub fn each(all: impl IntoIterator<Item = Under>, flags: &[&str], test: impl Fn(&Self) + Sync) {
        side_by_side(all, |under| test(&Self::start(under, flags)));
    }
}

pub fn gateway(pod: &overlay_tests::Pod) -> IpAddr {
    let gateway = pod.result["ips"][0]["gateway"].as_str();
    gateway.expect("a gateway").parse().expect("an address")
}

/// The doctor's findings, each of which the manual explains.
pub fn findings(node: &Node) -> Vec<Value> {
    let mut doctor = node.command(product_binary("overlayctl"));
    let output = doctor.args(["doctor", "--output=json"]).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("the doctor gave no report: {output:?}"));
    assert!(
        !report["not_checked"].to_string().contains("pods' own"),
        "{report}"
    );
    let findings = report["findings"].as_array().expect("a list").clone();
    for finding in &findings {
        let code = format!("`{}`", text(finding, "code"));
        assert!(
            include_str!("../../../docs/troubleshooting.md").contains(&code),
            "{code}"
        );
    }
    findings
}

pub fn text<'a>(finding: &'a Value, field: &str) -> &'a str {
    finding[field].as_str().expect("text")
}

/// The findings, which must have exactly these codes. Repairs are not counted.
#[track_caller]
pub fn assert_finds(node: &Node, codes: &[&str]) -> Vec<Value> {
    let mut found = findings(node);
    found.retain(|finding| finding["code"] != "Repaired");
    let found_codes = Vec::from_iter(found.iter().map(|finding| text(finding, "code")));
    assert_eq!(found_codes, codes, "{found:#?}");
    found
}
