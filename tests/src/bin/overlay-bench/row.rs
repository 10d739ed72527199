//! The set-ups that are compared. A new row is a variant here and an arm in each `match`.

use anyhow::{Result, ensure};
use overlay_tests::{
    Agent, Datapath, Flannel, Host, NIC, Node, NodeSpec, Offloads, Pod, VXLAN_DEVICE,
};
use serde::Serialize;

/// The least share of tunnelled packets that a fast-path row must carry in eBPF.
const MIN_FAST_SHARE: f64 = 0.99;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Row {
    /// Bridge, br_netfilter, conntrack, flannel's rules and kernel VXLAN
    Flannel,
    /// overlay with `--datapath tc`
    Tc,
    /// overlay with `--datapath xdp`
    Xdp,
    /// overlay with `--datapath kernel`
    Kernel,
    /// The limit: node to node, with no overlay and no netfilter
    Host,
}

impl Row {
    pub const BASELINE: Self = Self::Flannel;

    pub fn title(self) -> &'static str {
        match self {
            Self::Flannel => "flannel shape",
            Self::Tc => "overlay tc",
            Self::Xdp => "overlay xdp",
            Self::Kernel => "overlay kernel",
            Self::Host => "host to host",
        }
    }
}

/// Two nodes set up as one row, and the two ends of its traffic.
pub struct Testbed {
    pub row: Row,
    pub client: Host,
    pub server: Host,
    nodes: [Node; 2],
    _pods: Vec<Pod>,
    _agents: Vec<Agent>,
}

/// Packets that one node has counted so far.
pub struct Traffic {
    /// In and out of the NIC.
    on_the_wire: u64,
    /// In and out of the kernel's VXLAN device.
    kernel_tunnel: u64,
    /// Encapsulated, and decapsulated by the row's hook.
    fast_path: [u64; 2],
}

impl Testbed {
    pub fn build(row: Row) -> Self {
        let specs = [NodeSpec::alder(), NodeSpec::birch()];
        let nodes = Node::back_to_back(specs.each_ref());
        let start_agents = |datapath| {
            let start = |node| Agent::start_on_nodes_file(node, &specs, datapath);
            nodes.iter().map(start).collect()
        };
        let agents = match row {
            Row::Tc => start_agents(Datapath::Tc),
            Row::Xdp => start_agents(Datapath::Xdp),
            Row::Kernel => start_agents(Datapath::Kernel),
            Row::Flannel => {
                Flannel::install_mesh(&nodes.each_ref());
                Vec::new()
            }
            Row::Host => Vec::new(),
        };
        let pods: Vec<_> = match row {
            Row::Host => Vec::new(),
            _ => nodes.iter().map(|node| node.add_pod("pod")).collect(),
        };
        let end = |side: usize| Host::clone(pods.get(side).map_or(&nodes[side], |pod| pod));
        Self {
            row,
            client: end(0),
            server: end(1),
            nodes,
            _pods: pods,
            _agents: agents,
        }
    }

    pub fn set_offloads(&self, offloads: Offloads) {
        self.nodes
            .iter()
            .for_each(|node| node.set_offloads(offloads));
    }

    pub fn traffic(&self) -> [Traffic; 2] {
        self.nodes.each_ref().map(|node| {
            let counted = |names: [&str; 2]| {
                let status = node.status();
                names.map(|name| status.packets(name))
            };
            Traffic {
                on_the_wire: node.device_counters(NIC).packets(),
                kernel_tunnel: match self.row {
                    Row::Host => 0,
                    _ => node.device_counters(VXLAN_DEVICE).packets(),
                },
                fast_path: match self.row {
                    Row::Tc | Row::Kernel => counted(["encap", "decap"]),
                    Row::Xdp => counted(["encap", "decap_xdp"]),
                    Row::Flannel | Row::Host => [0, 0],
                },
            }
        })
    }

    /// Fails unless the traffic since `before` took the path that the row is named for.
    pub fn verify_path(&self, before: &[Traffic; 2]) -> Result<()> {
        let after = self.traffic();
        let total = |count: fn(&Traffic) -> u64| -> u64 {
            (after.iter().zip(before))
                .map(|(after, before)| count(after) - count(before))
                .sum()
        };
        let wire = total(|traffic| traffic.on_the_wire);
        let kernel = total(|traffic| traffic.kernel_tunnel);
        let encap = total(|traffic| traffic.fast_path[0]);
        let decap = total(|traffic| traffic.fast_path[1]);
        let fast_share = (encap + decap) as f64 / (encap + decap + kernel) as f64;
        let as_claimed = match self.row {
            Row::Tc | Row::Xdp => encap > 0 && decap > 0 && fast_share >= MIN_FAST_SHARE,
            Row::Flannel | Row::Kernel => kernel > 0 && encap + decap == 0,
            Row::Host => wire > 0,
        };
        ensure!(
            as_claimed,
            "the traffic took another path: the NICs counted {wire} packets, the kernel's VXLAN \
             devices {kernel}, eBPF encapsulation {encap} and decapsulation {decap}"
        );
        Ok(())
    }
}
