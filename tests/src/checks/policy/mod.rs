//! Objects for NetworkPolicy, and real packets that tell what it allows.

mod objects;
mod probes;

pub use self::objects::{
    cluster_policy, install_cluster_policy_crd, namespace, network_policy, pod_object, pods_with,
};
pub use self::probes::{Listeners, Probe, Transport, assert_verdicts, wait_for_verdicts};
