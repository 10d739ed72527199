//! Finds the pod and Service ranges in the cluster's own configuration.

use std::time::Duration;

use kube::api::{DynamicObject, ListParams};
use kube::{Api, Client};
use serde_json::Value;
use tokio::sync::watch;

use super::api::{dynamic, resource};
use super::config_map;
use super::tracker::jittered;
use crate::model::cluster::{Cluster, Declared};
use crate::model::net_conf::NetConf;
use crate::model::subnet::Subnet;

const PERIOD: Duration = Duration::from_secs(120);
const RETRY: Duration = Duration::from_secs(2);
/// A restarting API server answers 403 for about 5 s, which reads as "no such ConfigMap". So a
/// setting is dropped only if a second reading lacks it too.
const RECHECK: Duration = Duration::from_secs(20);

pub async fn run(client: Client, cluster: watch::Sender<Cluster>) {
    let mut is_rechecking = false;
    loop {
        let found = discover(&client).await;
        let held = cluster.borrow().declared.clone().unwrap_or_default();
        let was_rechecking = std::mem::take(&mut is_rechecking);
        let pause = match found {
            Ok(found) if !was_rechecking && loses_any(&held, &found) => {
                is_rechecking = true;
                RECHECK
            }
            Ok(found) => {
                cluster.send_if_modified(|c| c.declared.replace(found) != c.declared);
                PERIOD
            }
            Err(error) => {
                tracing::debug!("cannot read the cluster's configuration: {error}");
                RETRY
            }
        };
        tokio::time::sleep(jittered(pause)).await;
    }
}

fn loses_any(held: &Declared, found: &Declared) -> bool {
    let shrinks = |held: &[Subnet], found: &[Subnet]| held.iter().any(|s| !found.contains(s));
    shrinks(&held.pod_networks, &found.pod_networks)
        || shrinks(&held.service_networks, &found.service_networks)
        || (held.direct_routing && !found.direct_routing)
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
    let kubeadm = config_map::yaml("kube-system/kubeadm-config", &kubeadm);
    let proxy = config_map::yaml("kube-system/kube-proxy", &proxy);
    let of_flannel = config_map::flannel_networks;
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

pub async fn entry(
    client: &Client,
    namespace: &str,
    name: &str,
    key: &str,
) -> kube::Result<String> {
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

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use kube::client::Body;

    use super::*;

    #[tokio::test]
    async fn one_round_of_refusals_does_not_drop_the_known_ranges() {
        let (requests, mut seen) = watch::channel(0);
        let refuse = tower::service_fn(move |_: hyper::Request<Body>| {
            requests.send_modify(|count| *count += 1);
            let response = hyper::Response::builder().status(403).body(Body::empty());
            std::future::ready(Ok::<_, Infallible>(response.unwrap()))
        });
        let client = Client::new(refuse, "default");
        assert_eq!(discover(&client).await.unwrap(), Declared::default());
        let round = *seen.borrow();

        let known = Cluster {
            declared: Some(Declared {
                pod_networks: vec!["10.71.0.0/16".parse().unwrap()],
                ..Declared::default()
            }),
            ..Cluster::default()
        };
        let (sender, cluster) = watch::channel(known.clone());
        tokio::spawn(run(client, sender));
        seen.wait_for(|&count| count >= 2 * round).await.unwrap();
        tokio::time::sleep(Duration::from_millis(100)).await;
        assert_eq!(*cluster.borrow(), known);
    }
}
