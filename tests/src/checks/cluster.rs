//! One control plane, lent to one test at a time.

use std::net::IpAddr;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use anyhow::ensure;
use serde_json::Value;

use super::{Layout, PATIENCE};
use crate::{ControlPlane, Datapath, Fabric, Member, Node, NodeSpec, ping, wait_for};

pub struct Cluster {
    pub plane: ControlPlane,
    pub fabric: Fabric,
}

/// Never dropped: its daemons and namespaces end with the process.
static CLUSTER: LazyLock<Mutex<Cluster>> = LazyLock::new(|| {
    let fabric = Fabric::new();
    let plane = ControlPlane::start(&fabric);
    Mutex::new(Cluster { plane, fabric })
});

impl Cluster {
    /// The cluster with no Nodes, no events, no machines and no NAT.
    pub fn borrow() -> MutexGuard<'static, Self> {
        let cluster = CLUSTER.lock().unwrap_or_else(PoisonError::into_inner);
        let wipe = ["delete", "nodes,events", "--all", "--wait=false"];
        cluster.plane.kubectl(&wipe);
        cluster.fabric.unplug_all();
        cluster
    }

    /// Boots and registers a node, and gives it a ready agent and a pod.
    pub fn join(&self, spec: &NodeSpec, datapath: Datapath) -> Member {
        self.join_with(spec, datapath, &[])
    }

    pub fn join_with(&self, spec: &NodeSpec, datapath: Datapath, flags: &[&str]) -> Member {
        let node = self.fabric.add_node(spec);
        self.plane.create(&spec.to_json());
        let agent = self.plane.start_agent_with(&node, datapath, flags);
        let pod = node.add_pod(&format!("on-{}", spec.name));
        Member { pod, agent, node }
    }

    /// alder, birch and cedar, once they all reach each other.
    pub fn join_three(&self, layout: Layout, datapaths: [Datapath; 3]) -> [Member; 3] {
        let specs = NodeSpec::standard([layout.stack; 3]);
        let members = std::array::from_fn(|index| {
            self.join_with(&specs[index], datapaths[index], layout.flags())
        });
        for (one, other) in [(0, 1), (0, 2), (1, 2)] {
            // A ping may pass by the kernel path before the maps are written. The status comes last.
            for (at, peer) in [(one, other), (other, one)] {
                let (node, name) = (&members[at].node, &specs[peer].name);
                wait_for_peer(node, name, "state", "routed");
                // cedar is behind the router.
                if layout.direct_routing && other != 2 {
                    wait_for_peer(node, name, "direct", true);
                }
            }
            wait_for_ping(&members[one], &members[other]);
        }
        members
    }
}

/// In each family that both pods have.
#[track_caller]
pub fn wait_for_ping(from: &Member, to: &Member) {
    let is_shared = |address: &IpAddr| {
        (from.pod.addresses().iter()).any(|own| own.is_ipv4() == address.is_ipv4())
    };
    for address in to.pod.addresses().into_iter().filter(is_shared) {
        let what = format!("{} to reach {address}", from.pod.name());
        wait_for(&what, PATIENCE, || ping(&from.pod, address));
    }
}

/// The row of `overlayctl peers` for a node, or null.
pub fn peer(node: &Node, name: &str) -> Value {
    let row = node.peers().into_iter().find(|row| row["name"] == name);
    row.unwrap_or_default()
}

/// Waits until a field of that row has a value. Null waits for the row to go.
#[track_caller]
pub fn wait_for_peer(node: &Node, name: &str, field: &str, value: impl Into<Value>) {
    let value = value.into();
    let what = format!("{} to have {value} as {name}'s {field}", node.name());
    wait_for(&what, PATIENCE, || {
        let row = peer(node, name);
        ensure!(row[field] == value, "it has {row}");
        Ok(())
    });
}
