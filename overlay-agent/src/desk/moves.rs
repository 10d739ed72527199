//! For `plan`: how the nodes of each earlier network move to overlay.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use super::render::{View, printable};
use super::survey::Survey;
use crate::compile::preview::Preview;
use crate::model::net_conf::{NetConf, WireGuardConf};
use crate::model::node::Node;
use crate::model::subnet::{Subnet, counted};
use crate::model::tables::LAST_RESORT;
use crate::model::{calico, flannel, wireguard};

const NO_GAP: &str = "none";

/// The preview, and the moves.
#[derive(Serialize)]
pub struct Outlook {
    #[serde(flatten)]
    preview: Preview,
    moves: Vec<Move>,
}

#[derive(Serialize)]
struct Move {
    from: String,
    nodes: usize,
    /// Whether they can move one by one with their pods running, after `first`.
    node_by_node: bool,
    /// How long a node's pods cannot reach other nodes.
    gap: &'static str,
    first: Vec<String>,
}

/// What the earlier network's own settings say.
#[derive(Default)]
pub struct Predecessors {
    /// The number of Nodes that run each.
    networks: BTreeMap<Network, usize>,
    flannel: String,
    calico_version: Option<(u32, u32)>,
    felix_routes: Option<String>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Network {
    /// With its backend.
    Flannel(String),
    CalicoVxlan,
    CalicoIpip,
    CalicoUnencapsulated,
}

impl Network {
    fn of(node: &Node) -> Option<Self> {
        let has = |key| node.annotation(key).is_some();
        Some(match node.flannel_backend() {
            _ if node.runs_overlay => return None,
            Some(backend) => Self::Flannel(backend.to_owned()),
            None if !node.runs_calico() => return None,
            None if has(calico::IPIP_TUNNEL_ADDRESS) => Self::CalicoIpip,
            None if has(calico::TUNNEL_ADDRESS) => Self::CalicoVxlan,
            None => Self::CalicoUnencapsulated,
        })
    }
}

impl Predecessors {
    pub async fn find(survey: &Survey) -> Self {
        let mut found = Self::default();
        for network in survey.cluster.nodes.values().filter_map(Network::of) {
            *found.networks.entry(network).or_default() += 1;
        }
        if found
            .networks
            .contains_key(&Network::Flannel(wireguard::BACKEND.into()))
        {
            found.flannel = survey.flannels_configuration().await;
        }
        if found.networks.contains_key(&Network::CalicoIpip) {
            let text = |spec: Value, name| spec[name].as_str().map(String::from);
            let version = text(
                survey.calicos_default("clusterinformations").await,
                "calicoVersion",
            );
            found.calico_version = version.and_then(|version| {
                let mut numbers = version.trim_start_matches('v').split('.').map(str::parse);
                numbers.next()?.ok().zip(numbers.next()?.ok())
            });
            found.felix_routes = text(
                survey.calicos_default("felixconfigurations").await,
                "programClusterRoutes",
            );
        }
        found
    }

    pub fn beside(self, preview: Preview) -> Outlook {
        let moves = (self.networks.iter())
            .map(|(network, &nodes)| self.move_from(network, nodes, &preview.networks.pods));
        Outlook {
            moves: moves.collect(),
            preview,
        }
    }

    fn move_from(&self, network: &Network, nodes: usize, pods: &[Subnet]) -> Move {
        const TO_VXLAN: &str = "change its IPPools to `ipipMode: Never` and `vxlanMode: Always`, which keeps every pod's address, and run this again";
        let from = match network {
            Network::Flannel(backend) => format!("flannel's {backend} backend"),
            Network::CalicoVxlan => "Calico with VXLAN".into(),
            Network::CalicoIpip => "Calico with IPIP".into(),
            Network::CalicoUnencapsulated => "Calico with no tunnel".into(),
        };
        let refusal = |fix: &str| (false, "", vec![fix.to_owned()]);
        let (node_by_node, gap, first) = match network {
            Network::Flannel(backend) => match backend.as_str() {
                flannel::VXLAN | flannel::HOST_GW => (true, NO_GAP, Vec::new()),
                wireguard::BACKEND => match WireGuardConf::parse(&self.flannel).ok().flatten() {
                    Some(conf) if conf.shares_a_device => {
                        refusal("set flannel's Backend.Mode to \"separate\", and run this again")
                    }
                    conf => (
                        true,
                        "from flanneld's exit, which deletes its device, until the agent is ready",
                        self.before_wireguard(
                            conf.is_some_and(|conf| conf.preshared_key.is_some()),
                            pods,
                        ),
                    ),
                },
                _ => refusal("move flannel to vxlan, host-gw or wireguard, and run this again"),
            },
            Network::CalicoVxlan => (true, NO_GAP, Vec::new()),
            Network::CalicoUnencapsulated => refusal(TO_VXLAN),
            Network::CalicoIpip if self.calico_version.is_some_and(|version| version < (3, 32)) => {
                refusal(&format!(
                    "this Calico learns routes only by BGP, which overlay does not speak. Upgrade it to 3.32 or later; or {TO_VXLAN}"
                ))
            }
            Network::CalicoIpip => (
                true,
                "under a second, while peers change from IPIP to VXLAN",
                self.before_ipip(),
            ),
        };
        Move {
            from,
            nodes,
            node_by_node,
            gap,
            first,
        }
    }

    fn before_wireguard(&self, has_preshared_key: bool, pods: &[Subnet]) -> Vec<String> {
        let mut networks = NetConf::networks(&self.flannel)
            .unwrap_or(pods.into())
            .iter()
            .map(Subnet::to_string)
            .collect::<Vec<_>>();
        networks.extend(networks.is_empty().then(|| "POD_NETWORK".into()));
        let mut steps = Vec::from_iter(networks.iter().map(|network| {
            format!("on every node, so that nothing leaves in clear without flanneld: ip route replace unreachable {network} metric {LAST_RESORT}")
        }));
        steps.push("set the chart's encryption=wireguard".into());
        steps.extend(has_preshared_key.then(|| {
            "put flannel's Backend.PSK in a Secret of overlay-system under the key `key`, and name it in the chart's presharedKeySecret".into()
        }));
        steps
    }

    fn before_ipip(&self) -> Vec<String> {
        let has_routes = match self.felix_routes.as_deref() {
            Some(routes) => ["Enabled", "EnabledIPIPOnly"].contains(&routes),
            None => self.calico_version >= Some((3, 33)),
        };
        let steps = [
            "overlay speaks no BGP, so have Felix route from Calico's blocks, which needs Calico 3.32: set `programClusterRoutes: Enabled` in FelixConfiguration default",
            "set `programClusterRoutes: Disabled` in BGPConfiguration default, and create that if there is none",
        ];
        steps
            .into_iter()
            .filter(|_| !has_routes)
            .map(String::from)
            .collect()
    }
}

impl Outlook {
    /// Whether anything stands in the way, or needs a look first.
    pub fn has_problems(&self) -> bool {
        let Preview {
            problems, overlaps, ..
        } = &self.preview;
        !problems.is_empty() || !overlaps.is_empty() || self.moves.iter().any(|it| !it.node_by_node)
    }
}

impl View for Outlook {
    fn text(&self) -> String {
        let describe = |Move {
                            from,
                            nodes,
                            node_by_node,
                            gap,
                            first,
                        }: &Move| {
            let (from, nodes) = (printable(from), counted(*nodes as u128, "node"));
            let verdict = match node_by_node {
                true => format!(
                    "one node at a time, with pods running; see docs/migration.md.\n  Gap: {gap}."
                ),
                false => "not possible as it is.".into(),
            };
            let steps = first.iter().map(|step| format!("\n  First: {step}"));
            format!(
                "Moving {nodes} from {from}: {verdict}{}",
                String::from_iter(steps)
            )
        };
        let sections = [self.preview.text()]
            .into_iter()
            .chain(self.moves.iter().map(describe));
        Vec::from_iter(sections).join("\n\n")
    }
}
