//! Two nodes joined by a veth and set up as one row, and the proof that traffic took its path.

use anyhow::{Context, Result, ensure};
use overlay_tests::checks::wait_for_peer;
use overlay_tests::{
    Agent, Backend, Datapath, Fabric, Flannel, Flanneld, Host, MockApi, NIC, Node, NodeSpec,
    Offloads, POD_NETWORK, Pod, Stack,
};

use crate::kube_proxy::ProxyRules;
use crate::options::Scale;
use crate::row::{Route, Row};
use crate::workload::Ends;
use crate::{devices, made_up, policy, shapes};

/// The share of packets that may miss the fast path in a row that is named for it.
const SLOW_SHARE: f64 = 0.01;
/// Neighbour discovery and the like, which weigh on a very short run.
const STRAY_PACKETS: u64 = 30;

pub struct Testbed {
    pub row: Row,
    pub ends: Ends,
    route: Route,
    nodes: [Node; 2],
    /// The switch, and the machine on it that is no node.
    outside: Option<(Fabric, Host)>,
    _pods: Vec<Pod>,
    _agents: Vec<(Agent, Option<MockApi>)>,
}

/// Packets that both nodes have counted.
#[derive(Debug, Default)]
struct Traffic {
    wire: u64,
    tunnel_device: u64,
    encrypted: u64,
    fast: u64,
    by_xdp: u64,
    direct: u64,
    translated: u64,
    handed_on: u64,
    past_the_flowtable: u64,
}

impl Testbed {
    pub fn build(
        row: Row,
        route: Route,
        rules: Option<&ProxyRules>,
        scale: &Scale,
    ) -> Result<Self> {
        eprintln!("setting up {}", row.title());
        let specs = NodeSpec::standard([row.stack(); 2]);
        let outside = matches!(route, Route::NodePort | Route::ToOutside).then(|| {
            let fabric = Fabric::new();
            let visitor = fabric.add_visitor();
            (fabric, visitor)
        });
        let nodes = match &outside {
            Some((fabric, _)) => specs.each_ref().map(|spec| fabric.add_node(spec)),
            None if route == Route::OverVirtio => devices::on_virtio(specs.each_ref(), row)?,
            None => Node::back_to_back(specs.each_ref()),
        };
        let rules = rules.filter(|_| {
            route == Route::Service || Route::OF_HOSTS.contains(&route) || row == Row::KubeProxy
        });
        if let Some(rules) = rules {
            // First, since kube-proxy puts its rules ahead of any others.
            nodes.iter().for_each(|node| rules.install(node));
        }
        let homes = [0, usize::from(route != Route::SameNode)];
        let (mut pods, mut agents) = (Vec::new(), Vec::new());
        let mut add_pods = || {
            let added =
                homes.map(|home| nodes[home].add_pod(&format!("pod-{}", nodes[home].name())));
            let hosts = added.each_ref().map(|pod| Host::clone(pod));
            pods.extend(added);
            hosts
        };
        let [client, server] = match (row, row.datapath()) {
            (_, Some(datapath)) => {
                agents = start_agents(row, datapath, &nodes, rules, scale);
                let ends = add_pods();
                if row.has_policy() {
                    pods.extend(policy::finish(row, &nodes, &ends));
                }
                ends
            }
            (Row::KubeProxy | Row::Host, _) => nodes.each_ref().map(|node| Host::clone(node)),
            (Row::Calico, _) => shapes::calico(&nodes, homes),
            (Row::Cilium, _) => shapes::cilium(&nodes, homes)?,
            (Row::FlannelWireguard, _) => {
                Flanneld::install_mesh(nodes.each_ref(), Backend::WIREGUARD);
                add_pods()
            }
            (Row::FlannelDirect, _) => {
                Flannel::install_direct_mesh(&nodes.each_ref());
                add_pods()
            }
            _ => {
                Flannel::install_mesh(&nodes.each_ref());
                add_pods()
            }
        };
        if row == Row::Flowtable {
            nodes.iter().for_each(shapes::add_flowtable);
        }
        if row == Row::Netkit {
            agents.clear();
            (nodes.iter().zip(&pods)).try_for_each(|(node, pod)| devices::use_netkit(node, pod))?;
        }
        if row.datapath().is_none() {
            nodes.iter().try_for_each(ensure_free_of_overlay)?;
        }
        let visitor = outside.as_ref().map(|(_, visitor)| visitor);
        Ok(Self {
            row,
            ends: ends(row, route, &nodes, [client, server], visitor, rules)?,
            route,
            nodes,
            outside,
            _pods: pods,
            _agents: agents,
        })
    }

    pub fn set_offloads(&self, offloads: Offloads) {
        if self.route != Route::OverVirtio {
            (self.nodes.iter()).for_each(|node| node.set_offloads(offloads));
        }
        if let Some((fabric, visitor)) = &self.outside {
            visitor.set_device_offloads(NIC, offloads);
            fabric.set_device_offloads(visitor.name(), offloads);
        }
    }

    /// All namespaces share one hash table, so one row's entries would slow the others.
    pub fn forget_connections(&self) {
        for node in &self.nodes {
            let count = node.read("/proc/sys/net/netfilter/nf_conntrack_count");
            if count.is_ok_and(|count| count.trim() != "0") {
                node.sh("conntrack --flush");
            }
        }
    }

    /// Runs `work`, and fails unless each testbed's traffic took the path that it is named for.
    /// A flowtable takes only flows that are `long_lived`: answered, and more than a few packets.
    pub fn verifying<T>(
        testbeds: &[Self],
        long_lived: bool,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let before: Vec<_> = testbeds.iter().map(Self::traffic).collect();
        let result = work()?;
        for (testbed, before) in testbeds.iter().zip(before) {
            let verified = testbed.verify(&testbed.traffic().since(&before), long_lived);
            verified.context(testbed.row.title())?;
        }
        Ok(result)
    }

    fn traffic(&self) -> Traffic {
        let mut traffic = Traffic::default();
        for node in &self.nodes {
            traffic.wire += node.device_counters(NIC).packets();
            if self.route == Route::Encrypted {
                traffic.encrypted += node
                    .device_counters(node.family().wireguard_device())
                    .packets();
            } else if !matches!(self.row, Row::KubeProxy | Row::Host) {
                let tunnel = node.family().vxlan_device();
                traffic.tunnel_device += node.device_counters(tunnel).packets();
            }
            if self.row == Row::Flowtable {
                traffic.past_the_flowtable += shapes::packets_past_the_flowtable(node);
            }
            if self.row.datapath().is_some() {
                let status = node.status();
                let slow = (status.counters.values()).filter(|count| count.action == "kernel");
                traffic.handed_on += slow.map(|count| count.packets).sum::<u64>();
                traffic.fast += status.fast_packets();
                traffic.by_xdp += status.packets("decap_xdp");
                traffic.direct += status.packets("direct_in");
                traffic.translated += status.packets("service_sent");
            }
        }
        traffic
    }

    fn verify(&self, traffic: &Traffic, long_lived: bool) -> Result<()> {
        let allowance = (traffic.fast as f64 * SLOW_SHARE) as u64 + STRAY_PACKETS;
        let is_fast = traffic.fast > 0 && traffic.handed_on.max(traffic.tunnel_device) <= allowance;
        let is_tunnelled = traffic.tunnel_device > 0;
        let as_claimed = match (self.route, self.row) {
            (Route::Service, Row::Tc | Row::Xdp | Row::Services | Row::Policy) => {
                is_fast && traffic.translated > 0
            }
            (Route::Service, Row::Straight) => is_fast && traffic.translated == 0,
            // Only kube-proxy's rules lead from the ClusterIP to the server.
            (Route::Service, _) => is_tunnelled,
            (Route::Encrypted, row) => traffic.encrypted > 0 && is_fast == (row == Row::Wireguard),
            (Route::NodeToNode | Route::ToOutside, _) => {
                traffic.wire > 0 && traffic.tunnel_device.max(traffic.fast) <= STRAY_PACKETS
            }
            (Route::NodeToPod | Route::NodeToService | Route::NodePort, _) => is_tunnelled,
            (Route::SameNode, Row::Tc) => is_fast && traffic.wire <= STRAY_PACKETS,
            (Route::SameNode, _) => traffic.wire <= STRAY_PACKETS,
            (
                _,
                Row::Tc | Row::Ipv6 | Row::Ipv6OverIpv4 | Row::Peers | Row::Released | Row::Netkit,
            ) => is_fast && traffic.by_xdp + traffic.direct == 0,
            (_, row) if row.has_policy() => is_fast,
            (_, Row::Direct) => is_fast && traffic.direct > 0,
            (_, Row::Xdp) => is_fast && traffic.by_xdp > 0,
            (_, Row::Flowtable) if long_lived => {
                traffic.past_the_flowtable < traffic.tunnel_device / 2
            }
            (_, Row::FlannelDirect | Row::KubeProxy | Row::Host) => {
                traffic.wire > 0 && traffic.tunnel_device <= STRAY_PACKETS
            }
            _ => is_tunnelled && traffic.fast == 0,
        };
        ensure!(as_claimed, "the traffic took another path: {traffic:?}");
        Ok(())
    }
}

impl Traffic {
    fn since(&self, earlier: &Self) -> Self {
        Self {
            wire: self.wire - earlier.wire,
            tunnel_device: self.tunnel_device - earlier.tunnel_device,
            encrypted: self.encrypted - earlier.encrypted,
            fast: self.fast - earlier.fast,
            by_xdp: self.by_xdp - earlier.by_xdp,
            direct: self.direct - earlier.direct,
            translated: self.translated - earlier.translated,
            handed_on: self.handed_on - earlier.handed_on,
            past_the_flowtable: self.past_the_flowtable - earlier.past_the_flowtable,
        }
    }
}

/// A baseline that paid for our rules or programs would flatter us.
fn ensure_free_of_overlay(node: &Node) -> Result<()> {
    let found = node.sh("nft list tables; ls /sys/fs/bpf");
    ensure!(!found.contains("overlay"), "a baseline has {found}");
    Ok(())
}

/// `pods` are the row's own ends, on the first node and the second.
fn ends(
    row: Row,
    route: Route,
    nodes: &[Node; 2],
    [near_pod, far_pod]: [Host; 2],
    visitor: Option<&Host>,
    rules: Option<&ProxyRules>,
) -> Result<Ends> {
    let [near, far] = nodes.each_ref().map(|node| Host::clone(node));
    let visitor = || visitor.cloned().context("there is no outside");
    let rules = || rules.context("there are no rules");
    let cluster_ip = || rules()?.leading_to(&far_pod);
    let service = match route {
        Route::Service => {
            if matches!(row, Row::Tc | Row::Xdp | Row::Services | Row::Policy) {
                nodes[0].wait_for_owner(cluster_ip()?.ip(), None);
            }
            Some(cluster_ip()?).filter(|_| row != Row::Straight)
        }
        Route::NodeToService => {
            // As a default route would.
            near.sh(&format!(
                "ip route add {} via {}",
                cluster_ip()?.ip(),
                far.address
            ));
            Some(cluster_ip()?)
        }
        Route::NodePort => Some(near.at(rules()?.node_port)),
        _ => None,
    };
    if matches!(route, Route::NodeToService | Route::NodePort) {
        // kube-proxy masquerades to a random port. If an earlier sample has left that one in
        // TIME_WAIT, the SYN may be refused, and the core idles until it is sent again.
        far_pod.set_net_sysctl("ipv4/tcp_max_tw_buckets", "0");
    }
    let (client, server) = match route {
        Route::NodeToNode => (near, far),
        Route::NodeToPod | Route::NodeToService => (near, far_pod),
        Route::NodePort => (visitor()?, far_pod),
        Route::ToOutside => (near_pod, visitor()?),
        _ => (near_pod, far_pod),
    };
    Ok(Ends {
        client,
        server,
        service,
    })
}

/// With a Service or a policy, each agent reads a stand-in for the API server, which then stays idle.
fn start_agents(
    row: Row,
    datapath: Datapath,
    nodes: &[Node; 2],
    rules: Option<&ProxyRules>,
    scale: &Scale,
) -> Vec<(Agent, Option<MockApi>)> {
    if row == Row::Wireguard {
        return start_encrypting_agents(nodes);
    }
    let mut cluster: Vec<_> = nodes.iter().map(|node| node.spec.clone()).collect();
    match row {
        Row::Peers => cluster.extend((0..scale.nodes).map(made_up::node)),
        Row::Services => cluster.push(made_up::node_of_all_pods()),
        _ => {}
    }
    if cluster.len() > nodes.len() {
        made_up::route(&nodes[0], &nodes[1]);
        made_up::route(&nodes[1], &nodes[0]);
    }
    let datapath = datapath.to_string();
    let start = |node: &Node| {
        // With a nodes file, the programs would leave out what a cluster's pay for policy.
        let api = MockApi::start_on(node, &cluster);
        if let Some(rules) = rules {
            let others = (0..scale.services).take_while(|_| row == Row::Services);
            let own = rules.objects();
            let others = (others.map(|index| made_up::service(index, 0)))
                .filter(|[other, _]| other["spec"]["clusterIP"] != own[0]["spec"]["clusterIP"]);
            api.set_services(others.chain([own.clone()]));
        }
        let mut flags = vec!["--kubeconfig", api.install_kubeconfig(node)];
        flags.extend(["--datapath", &datapath]);
        if cluster.len() == nodes.len() && row.stack() == Stack::IPV4 {
            // As kubeadm, kube-proxy or flannel would declare it.
            flags.extend(["--pod-network", POD_NETWORK]);
        }
        flags.extend((row == Row::Direct).then_some("--direct-routing"));
        if row.has_policy() {
            api.add(&policy::objects(row, nodes));
            flags.push("--network-policy=enforce");
        }
        let mut agent = Agent::spawn_as(row.build(), node, &flags);
        agent.wait_ready();
        (agent, Some(api))
    };
    nodes.iter().map(start).collect()
}

/// They learn each other's keys through one stand-in.
fn start_encrypting_agents(nodes: &[Node; 2]) -> Vec<(Agent, Option<MockApi>)> {
    let api = MockApi::start_live(&nodes[0], nodes.iter().map(|node| node.spec.to_json()));
    let agents = nodes.each_ref().map(|node| {
        let kubeconfig = api.install_kubeconfig(node);
        Agent::start(
            node,
            &[
                "--kubeconfig",
                kubeconfig,
                "--encryption=wireguard",
                "--pod-network",
                POD_NETWORK,
            ],
        )
    });
    for [at, other] in [[0, 1], [1, 0]] {
        wait_for_peer(&nodes[at], nodes[other].name(), "transport", "wireguard");
    }
    agents.into_iter().zip([Some(api), None]).collect()
}
