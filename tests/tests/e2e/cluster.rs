//! One control plane, lent to one test at a time.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::ensure;
use overlay_tests::{ControlPlane, Datapath, Fabric, Member, Node, NodeSpec, ping, wait_for};
use serde_json::Value;

pub const PATIENCE: Duration = Duration::from_secs(30);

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
    /// The cluster with no Nodes, no events and no machines.
    pub fn borrow() -> MutexGuard<'static, Self> {
        let cluster = CLUSTER.lock().unwrap_or_else(PoisonError::into_inner);
        let wipe = ["delete", "nodes,events", "--all", "--wait=false"];
        cluster.plane.kubectl(&wipe);
        // The last test's machines may still be going away by themselves.
        cluster.fabric.sh(
            "for port in $(ip -o link show type veth | awk -F '[ @]' '{ print $2 }'); do
                 ip link delete $port || true
             done
             ip neighbour flush all",
        );
        cluster
    }

    /// Boots and registers a node, and gives it a ready agent and a pod.
    pub fn join(&self, spec: &NodeSpec, datapath: Datapath) -> Member {
        let node = self.fabric.add_node(spec);
        self.plane.create(&spec.to_json());
        let agent = self.plane.start_agent(&node, datapath);
        let pod = node.add_pod(&format!("on-{}", spec.name));
        Member { pod, agent, node }
    }

    /// alder, birch and cedar, once they all reach each other.
    pub fn join_three(&self, datapaths: [Datapath; 3]) -> [Member; 3] {
        let specs = [NodeSpec::alder(), NodeSpec::birch(), NodeSpec::cedar()];
        let members = std::array::from_fn(|index| self.join(&specs[index], datapaths[index]));
        for (one, other) in [(0, 1), (0, 2), (1, 2)] {
            wait_for_ping(&members[one], &members[other]);
        }
        members
    }
}

#[track_caller]
pub fn wait_for_ping(from: &Member, to: &Member) {
    let what = format!("{} to reach {}", from.pod.name(), to.pod.name());
    wait_for(&what, PATIENCE, || ping(&from.pod, to.pod.address));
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
