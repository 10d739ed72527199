//! Finds the pod and Service ranges in the cluster's own configuration.

use std::time::Duration;

use kube::api::{DynamicObject, ListParams};
use kube::{Api, Client};
use serde_json::Value;
use tokio::sync::watch;

use super::api::{dynamic, resource};
use crate::model::cluster::{Cluster, Declared};
use crate::model::net_conf::NetConf;
use crate::model::subnet::Subnet;

const PERIOD: Duration = Duration::from_secs(120);
const RETRY: Duration = Duration::from_secs(1);

pub async fn run(client: Client, cluster: watch::Sender<Cluster>) {
    loop {
        let found = discover(&client).await;
        let pause = if found.is_ok() { PERIOD } else { RETRY };
        match found {
            Ok(found) => {
                cluster.send_if_modified(|c| c.declared.replace(found) != c.declared);
            }
            Err(error) => tracing::debug!("cannot read the cluster's configuration: {error}"),
        }
        tokio::time::sleep(pause).await;
    }
}

async fn discover(client: &Client) -> kube::Result<Declared> {
    let (kubeadm, proxy, flannel, older_flannel, services) = tokio::try_join!(
        entry(
            client,
            "kube-system",
            "kubeadm-config",
            "ClusterConfiguration"
        ),
        entry(client, "kube-system", "kube-proxy", "config.conf"),
        entry(client, "kube-flannel", "kube-flannel-cfg", "net-conf.json"),
        entry(client, "kube-system", "kube-flannel-cfg", "net-conf.json"),
        service_cidrs(client),
    )?;
    let yaml = |text: &str| serde_saphyr::from_str::<Value>(text).unwrap_or_default();
    let (kubeadm, proxy) = (yaml(&kubeadm), yaml(&proxy));
    let of_flannel = |json: &str| NetConf::networks(json).unwrap_or_default();
    let (pod_networks, origin) = [
        (
            ranges(&kubeadm["networking"]["podSubnet"]),
            "kube-system/kubeadm-config",
        ),
        (ranges(&proxy["clusterCIDR"]), "kube-system/kube-proxy"),
        (of_flannel(&flannel), "kube-flannel/kube-flannel-cfg"),
        (of_flannel(&older_flannel), "kube-system/kube-flannel-cfg"),
    ]
    .into_iter()
    .find(|(ranges, _)| !ranges.is_empty())
    .map(|(ranges, name)| (ranges, format!("ConfigMap {name}")))
    .unwrap_or_default();
    Ok(Declared {
        pod_networks,
        origin,
        direct_routing: [flannel, older_flannel]
            .iter()
            .any(|json| NetConf::parse(json).is_ok_and(|conf| conf.direct_routing)),
        service_networks: [services, ranges(&kubeadm["networking"]["serviceSubnet"])].concat(),
    })
}

/// Ranges separated by commas.
fn ranges(value: &Value) -> Vec<Subnet> {
    let texts = value.as_str().unwrap_or_default().split(',');
    texts.filter_map(|text| text.parse().ok()).collect()
}

/// Empty where the cluster has no such thing, or does not show it to us.
fn or_absent<T: Default>(result: kube::Result<T>) -> kube::Result<T> {
    match result {
        Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => Ok(T::default()),
        other => other,
    }
}

async fn entry(client: &Client, namespace: &str, name: &str, key: &str) -> kube::Result<String> {
    let maps = Api::namespaced_with(client.clone(), namespace, &resource("v1", "configmaps"));
    let text = |map: DynamicObject| {
        map.data["data"][key]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    };
    or_absent(maps.get(name).await.map(text))
}

async fn service_cidrs(client: &Client) -> kube::Result<Vec<Subnet>> {
    let api = dynamic(client, "networking.k8s.io/v1", "servicecidrs");
    let objects = or_absent(
        api.list(&ListParams::default())
            .await
            .map(|list| list.items),
    )?;
    let cidrs = objects
        .iter()
        .filter_map(|object| object.data["spec"]["cidrs"].as_array());
    Ok(cidrs.flatten().flat_map(ranges).collect())
}
