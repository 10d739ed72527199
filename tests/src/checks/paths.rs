//! Pods and hosts reach each other by the way that they should, with or without agents.

use std::net::IpAddr;

use super::{Cluster, Counts, Layout, Streams, Way, exchange};
use crate::{
    Datapath, EchoServer, Family, Host, Member, Node, Offloads, Pod, Protocol, assert_talk, ping,
    seen_as, transfer,
};

/// alder, birch and cedar on a real API server, with a second pod on alder and a visitor.
pub struct Trio {
    layout: Layout,
    datapaths: [Datapath; 3],
    neighbour: Pod,
    members: [Member; 3],
    visitor: Host,
}

impl Trio {
    pub fn join(cluster: &Cluster, layout: Layout, datapaths: [Datapath; 3]) -> Self {
        let members = cluster.join_three(layout, datapaths);
        Self {
            layout,
            datapaths,
            neighbour: members[0].node.add_pod("neighbour"),
            members,
            visitor: cluster.fabric.add_dual_stack_visitor(),
        }
    }

    /// In each family, with offloads on and off.
    pub fn check_paths(&self) {
        for offloads in [Offloads::On, Offloads::Off] {
            for Member { node, .. } in &self.members {
                node.set_offloads(offloads);
            }
            for &family in self.layout.stack.pods {
                println!("{family:?} with offloads {offloads:?}");
                self.check_pod_traffic(family);
                self.check_host_traffic(family);
            }
        }
    }

    /// cedar is behind the router.
    fn way_between(&self, ends: [usize; 2]) -> Way {
        match self.layout.direct_routing && !ends.contains(&2) {
            true => Way::Direct,
            false => Way::Tunnel,
        }
    }

    fn check_pod_traffic(&self, family: Family) {
        for ends in [[0, 1], [1, 2], [2, 0]] {
            let members = ends.map(|end| &self.members[end]);
            let datapaths = ends.map(|end| self.datapaths[end]);
            assert_way(members, datapaths, family, self.way_between(ends));
        }
        let alder = &self.members[0];
        let [from, to] = [&alder.pod, &self.neighbour].map(|pod| pod.using(family));
        let [counts] = exchange(&from, &to, [&alder.node]);
        counts.assert_only(Way::SameNode, self.datapaths[0], "same-node traffic");
    }

    fn check_host_traffic(&self, family: Family) {
        let [alder, birch, cedar] = self.members.each_ref().map(|at| at.node.using(family));
        let [pa, _, pc] = self.members.each_ref().map(|at| at.pod.using(family));
        let visitor = self.visitor.twin(family);
        let [pod, outside, other_node, own_node] =
            [&pa, &visitor, &birch, &alder].map(|host| EchoServer::start(host, 0));
        let birch_as_source = match self.way_between([0, 1]) {
            Way::Direct => birch.address,
            _ => tunnel_address(&birch, family),
        };
        for (from, to, source) in [
            (&pa, &outside, alder.address),
            (&pc, &outside, cedar.address),
            (&pa, &other_node, alder.address),
            (&pa, &own_node, pa.address),
            (&birch, &pod, birch_as_source),
            (&cedar, &pod, tunnel_address(&cedar, family)),
        ] {
            let case = format!("from {} to {}", from.name(), to.address);
            for protocol in Protocol::BOTH {
                let seen = seen_as(protocol, from, to.address).expect(&case);
                assert_eq!(seen, source, "{protocol:?} {case}");
            }
            transfer(from, to.address, 500_000).expect(&case);
        }
        // The way that the kubelet's probes take.
        transfer(&alder, pod.address, 500_000).unwrap();
        ping(&birch, pa.address).unwrap();
    }

    /// Killing and restarting every agent loses no packet, and moves none of alder's to the kernel.
    pub fn check_restarts(&mut self) {
        let families = self.layout.stack.pods.iter();
        let pods = Vec::from_iter(families.map(|&family| {
            let [alder, birch, cedar] = self.members.each_ref().map(|at| at.pod.using(family));
            [alder, birch, cedar, self.neighbour.using(family)]
        }));
        let pairs = (pods.iter()).flat_map(|[a, b, c, neighbour]| [(a, b), (b, c), (a, neighbour)]);
        let streams = Streams::between(&Vec::from_iter(pairs));
        let before = Counts::read(&self.members[0].node);
        for member in &mut self.members {
            member.agent.kill();
        }
        for [alder, birch, ..] in &pods {
            assert_talk(alder, birch);
        }
        for member in &mut self.members {
            member.agent.restart();
            assert!(member.agent.process.terminate().success());
            member.agent.restart();
        }
        streams.assert_lossless();
        let counts = Counts::read(&self.members[0].node).since(&before);
        assert_eq!([counts.vxlan_device, counts.forwarded], [0, 0]);
    }
}

/// The source of a node's own packets to pods behind the tunnel.
pub fn tunnel_address(node: &Node, family: Family) -> IpAddr {
    let range = node.spec.pod_cidr_in(family);
    range.expect("the node has pods of that family").network()
}

/// Traffic between two members' pods takes this way, and no other, on both nodes.
#[track_caller]
pub fn assert_way(members: [&Member; 2], datapaths: [Datapath; 2], family: Family, way: Way) {
    let [from, to] = members.map(|member| member.pod.using(family));
    // Neighbours get resolved, which is the kernel's work on every datapath.
    ping(&from, to.address).unwrap();
    let nodes = members.map(|member| &member.node);
    for (end, counts) in exchange(&from, &to, nodes).iter().enumerate() {
        let case = format!(
            "{} to {} on {}",
            from.address,
            to.address,
            nodes[end].name()
        );
        counts.assert_only(way, datapaths[end], &case);
    }
}
