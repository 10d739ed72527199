//! `plan`: what each node would get, before anything is installed.

use anyhow::Result;

use super::render::{View, or_dash, printable, problem_text, table};
use super::survey::Survey;
use crate::compile::preview::{Capacity, Preview};
use crate::model::code::Code;
use crate::model::config::{Addressing, SubnetSource};
use crate::model::subnet::{Subnet, counted, listed};

pub async fn preview(mut survey: Survey, mut addressing: Addressing) -> Result<Preview> {
    addressing.source = addressing.source.or(survey.evident_source());
    let controller_ranges = controller_ranges(&survey).await;
    let declared = survey.cluster.declared.get_or_insert_default();
    if declared.pod_networks.is_empty() {
        declared.pod_networks = controller_ranges.clone();
        declared.origin = "kube-controller-manager's --cluster-cidr".into();
    }
    let mut preview = Preview::of(&addressing, &survey.cluster)?;
    let mut problems = preview.problems.iter();
    if problems.any(|it| it.code == Code::FlannelPeerCannotReachClaims.name()) {
        // That problem's fix asks for them.
        addressing.source = Some(SubnetSource::Node);
        preview.pod_cidr_commands = Preview::of(&addressing, &survey.cluster)?.pod_cidr_commands;
    }
    let is_inside = |range: &Subnet| controller_ranges.iter().any(|outer| outer.covers(*range));
    if !controller_ranges.is_empty()
        && !preview.networks.pods.iter().all(is_inside)
        && !preview.pod_cidr_commands.is_empty()
    {
        preview.pod_cidr_commands.clear();
        preview.problems.push(Code::OutsideClusterCIDR.warning(format!(
                "no podCIDRs are suggested: the pod network is not inside kube-controller-manager's --cluster-cidr {}, and a podCIDR outside that range makes kube-controller-manager crash at its next start",
                listed(&controller_ranges)
            ),
            "run `overlayctl plan` again with a --pod-network inside that range",
        ));
    }
    Ok(preview)
}

/// Its `--cluster-cidr`, where it runs as a pod that we may see.
async fn controller_ranges(survey: &Survey) -> Vec<Subnet> {
    let mut ranges = Vec::new();
    let visit = survey.each_pod(Some("component=kube-controller-manager"), |pod| {
        let container = &pod.data["spec"]["containers"][0];
        let words = ["command", "args"]
            .into_iter()
            .filter_map(|key| container[key].as_array());
        let values = words
            .flatten()
            .filter_map(|word| word.as_str()?.strip_prefix("--cluster-cidr="));
        ranges.extend(
            values
                .flat_map(|list| list.split(','))
                .filter_map(|text| text.parse::<Subnet>().ok()),
        );
    });
    let _ = visit.await;
    Subnet::union(ranges)
}

impl View for Preview {
    fn text(&self) -> String {
        let networks = &self.networks;
        let mut facts = vec![
            ["Subnet source".into(), self.subnet_source.to_string()],
            [
                "Pod network".into(),
                match networks.pods.is_empty() {
                    true => "unknown; pass --pod-network to see how many nodes fit".into(),
                    false => format!("{} (from {})", listed(&networks.pods), networks.origin),
                },
            ],
            ["Services".into(), or_dash(listed(&networks.services))],
        ];
        facts.extend(self.capacity.as_ref().map(|Capacity { prefix, nodes, pods_per_node, pods }| {
            let [nodes, registered] = [*nodes, self.nodes.len() as u128].map(|n| counted(n, "node"));
            let room = format!("{nodes}, each with a /{prefix} for {pods_per_node} pods ({pods} pods in all); the cluster has {registered}");
            ["Room for".into(), room]
        }));
        let rows = self.nodes.iter().map(|node| {
            let allocated = node
                .if_allocated
                .map(|subnet| format!("would get {subnet} with --subnet-source allocate"));
            [
                node.name.clone(),
                or_dash(listed(&node.subnets)),
                node.pods.to_string(),
                allocated.unwrap_or_default(),
            ]
        });
        let mut sections = vec![
            table(&[], facts),
            table(&["NODE", "SUBNETS", "MAX PODS", ""], rows),
        ];
        sections.push(match self.overlaps.as_slice() {
            [] => "No overlaps.".into(),
            all => all
                .iter()
                .map(|line| format!("Overlap: {}", printable(line)))
                .collect::<Vec<_>>()
                .join("\n"),
        });
        sections.extend(self.problems.iter().map(problem_text));
        if !self.pod_cidr_commands.is_empty() {
            sections.push(format!(
                "Windows and flannel nodes need podCIDRs. The commands below set free ones inside {}.\nA podCIDR cannot be changed later. First check that this range is inside kube-controller-manager's\n--cluster-cidr, or it will crash at its next start.\n\n{}",
                listed(&networks.pods),
                self.pod_cidr_commands.join("\n")
            ));
        }
        sections.join("\n\n")
    }
}
