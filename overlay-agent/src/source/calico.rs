//! Reads Calico's objects, and its CNI configuration on this host.

use kube::api::DynamicObject;
use kube::{Api, Client};
use serde_json::{Value, json};

use super::api::dynamic;
use crate::input;
#[cfg(feature = "node")]
use crate::kernel::files;
use crate::model::calico::{Block, Pool};
use crate::model::config::Config;
use crate::model::lease::Delegate;
use crate::model::limits;
use crate::model::subnet::Subnet;

pub fn apis(client: &Client, plural: &str) -> Vec<Api<DynamicObject>> {
    let groups = ["crd.projectcalico.org/v1", "projectcalico.org/v3"];
    groups.map(|group| dynamic(client, group, plural)).into()
}

/// `deleted` is a string in one API version and a boolean in the other.
fn live_subnet(spec: &Value) -> Option<Subnet> {
    let is_deleted = spec["deleted"] == true || spec["deleted"] == "true";
    spec["cidr"].as_str().filter(|_| !is_deleted)?.parse().ok()
}

pub fn block(spec: &Value) -> Option<Block> {
    let subnet = live_subnet(spec)?;
    let node = spec["affinity"]
        .as_str()
        .and_then(|text| text.strip_prefix("host:"));
    let allocations = (0..).zip(spec["allocations"].as_array().into_iter().flatten());
    let borrowed = allocations.filter_map(|(ordinal, attribute)| {
        let attribute = &spec["attributes"][attribute.as_u64()? as usize];
        let user = attribute["secondary"]["node"].as_str()?;
        (Some(user) != node && attribute["releasedAt"].is_null())
            .then(|| (subnet.nth(ordinal), user.to_owned()))
    });
    Some(Block {
        subnet,
        node: node.map(str::to_owned),
        borrowed: borrowed.collect(),
    })
}

pub fn affinity(spec: &Value) -> Option<Block> {
    let counts = spec["state"] == "confirmed" && spec["type"] != "virtual";
    Some(Block {
        subnet: live_subnet(spec).filter(|_| counts)?,
        node: Some(spec["node"].as_str()?.to_owned()),
        borrowed: Vec::new(),
    })
}

pub fn pool(spec: &Value) -> Option<Pool> {
    let is_on = |mode: &str| spec[mode] == "Always" || spec[mode] == "CrossSubnet";
    let uses = spec["allowedUses"]
        .as_array()
        .filter(|uses| !uses.is_empty());
    let is_for_pods = uses.is_none_or(|uses| uses.iter().any(|purpose| purpose == "Workload"));
    Some(Pool {
        subnet: live_subnet(spec).filter(|_| is_for_pods)?,
        uses_ipip: is_on("ipipMode"),
        uses_vxlan: is_on("vxlanMode"),
        cross_subnet: ["vxlanMode", "ipipMode"]
            .iter()
            .any(|mode| spec[mode] == "CrossSubnet"),
    })
}

/// How to call the IPAM plugin: as Calico's own configuration does, since the plugin finds its
/// datastore there and names its allocations after the network.
#[cfg(feature = "node")]
pub fn delegate(config: &Config) -> Delegate {
    let directory = &config.paths.cni_conf_dir;
    let of_calico = |(_, path): (String, std::path::PathBuf)| {
        let list: Value = serde_json::from_slice(&input::read(&path, limits::CONFIG).ok()?).ok()?;
        let mut plugins = list["plugins"].as_array()?.iter();
        let mut plugin = plugins.find(|plugin| plugin["type"] == "calico")?.clone();
        plugin["name"] = list["name"].clone();
        plugin["ipam"].is_object().then_some(plugin)
    };
    let mut candidates = files::list(directory).unwrap_or_default();
    candidates.sort();
    let mut network = candidates
        .into_iter()
        .find_map(of_calico)
        .unwrap_or_else(|| {
            json!({
                "name": "k8s-pod-network",
                "type": "calico",
                "datastore_type": "kubernetes",
                "kubernetes": {"kubeconfig": directory.join("calico-kubeconfig")},
                "ipam": {},
            })
        });
    network["cniVersion"] = "0.3.1".into();
    network["nodename"] = config.node_name.clone().into();
    network["ipam"]["type"] = config.ipam_plugin.clone().into();
    Delegate {
        plugin: config.ipam_plugin.clone(),
        config: network,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_live_allocations_of_other_nodes_are_borrowed() {
        let spec = json!({
            "cidr": "10.2.56.0/29",
            "affinity": "host:alder",
            "allocations": [0, null, 1, 2, 9],
            "attributes": [
                {"secondary": {"node": "alder"}},
                {"secondary": {"node": "birch"}},
                {"secondary": {"node": "cedar"}, "releasedAt": "2026-01-01T00:00:00Z"},
            ],
        });
        let block = block(&spec).unwrap();
        assert_eq!(block.node.as_deref(), Some("alder"));
        assert_eq!(
            block.borrowed,
            [([10, 2, 56, 2].into(), "birch".to_owned())]
        );
    }

    #[test]
    fn only_a_confirmed_affinity_of_a_host_counts() {
        let with = |key: &str, value: Value| {
            let mut spec = json!({"cidr": "10.2.56.0/26", "node": "alder", "state": "confirmed"});
            spec[key] = value;
            affinity(&spec).is_some()
        };
        assert!(with("deleted", "false".into()) && with("type", "host".into()));
        assert!(!with("deleted", "true".into()) && !with("deleted", true.into()));
        assert!(!with("state", "pending".into()) && !with("type", "virtual".into()));
    }
}
