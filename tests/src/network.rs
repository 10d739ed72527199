//! The usual starting point: nodes on a fabric, each with a ready agent and one pod.

use crate::{Agent, Datapath, Fabric, Host, Node, NodeSpec, Pod, Stack, assert_mesh};

pub struct Member {
    pub pod: Pod,
    pub agent: Agent,
    pub node: Node,
}

pub struct Network<const NODES: usize> {
    pub members: [Member; NODES],
    pub fabric: Fabric,
}

impl<const NODES: usize> Network<NODES> {
    /// Starts alder, birch and cedar, or the first of them, on a nodes file: one for each datapath
    /// given. Their pods are pa, pb and pc.
    pub fn start(datapaths: [Datapath; NODES]) -> Self {
        Self::start_with([Stack::IPV4; NODES], datapaths, &[])
    }

    /// As [`Self::start`], with each node's families and further flags for every agent.
    pub fn start_with(
        stacks: [Stack; NODES],
        datapaths: [Datapath; NODES],
        flags: &[&str],
    ) -> Self {
        let specs = NodeSpec::standard(stacks);
        let fabric = Fabric::new();
        let members = std::array::from_fn(|index| {
            let node = fabric.add_node(&specs[index]);
            let agent = Agent::start_on_nodes_file_with(&node, &specs, datapaths[index], flags);
            let pod = node.add_pod(["pa", "pb", "pc"][index]);
            Member { pod, agent, node }
        });
        Self { members, fabric }
    }

    pub fn pods(&self) -> [&Host; NODES] {
        self.members.each_ref().map(|member| &*member.pod)
    }

    pub fn assert_mesh(&self) {
        assert_mesh(&self.pods());
    }
}
