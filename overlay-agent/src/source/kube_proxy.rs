//! Reads kube-proxy's settings. It is asked itself, as flags may override its ConfigMap, and many
//! clusters have none.

use std::time::{Duration, Instant};

use anyhow::Result;
use http_body_util::{BodyExt, Limited};
use kube::Client;
use kube::client::Body;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{config_map, discovery};
use crate::model::family::Family;
use crate::model::limits;
use crate::model::services::{ProxySettings, Sources};
use crate::model::subnet::Subnet;

/// kube-proxy's default `metricsBindAddress`.
const ADDRESS: &str = "http://127.0.0.1:10249";
const TIMEOUT: Duration = Duration::from_secs(5);
const PERIOD: Duration = Duration::from_secs(2);
const CONFIG_MAP_PERIOD: Duration = Duration::from_secs(120);

/// The last answer stands while kube-proxy restarts, as its rules do.
pub async fn follow(api: Client, sources: watch::Sender<Sources>) {
    let mut config = kube::Config::new(hyper::Uri::from_static(ADDRESS));
    // Or the client would need the system's certificates, and the image has none.
    config.root_cert = Some(Vec::new());
    let proxy = Client::try_from(config);
    let (mut has_answered, mut config_map_due) = (false, Instant::now());
    loop {
        let mut found = match &proxy {
            Ok(proxy) => (timeout(TIMEOUT, ask(proxy)).await.ok()).and_then(Result::ok),
            Err(_) => None,
        };
        has_answered |= found.is_some();
        if !has_answered && Instant::now() >= config_map_due {
            let text = discovery::entry(&api, "kube-system", "kube-proxy", "config.conf").await;
            if let Ok(text) = text {
                found = Some(config_map::yaml("kube-system/kube-proxy", &text));
                config_map_due = Instant::now() + CONFIG_MAP_PERIOD;
            }
        }
        if let Some(found) = found.as_ref().map(settings) {
            sources.send_if_modified(|sources| sources.proxy.replace(found) != sources.proxy);
        }
        sleep(PERIOD).await;
    }
}

async fn ask(proxy: &Client) -> Result<Value> {
    let request = hyper::Request::get("/configz").body(Body::empty())?;
    let body = Limited::new(proxy.send(request).await?.into_body(), limits::CONFIG.0);
    let body = body.collect().await.map_err(anyhow::Error::from_boxed)?;
    let mut all: Value = serde_json::from_slice(&body.to_bytes())?;
    let own = all.get_mut("kubeproxy.config.k8s.io").map(Value::take);
    own.ok_or_else(|| anyhow::anyhow!("it is not kube-proxy"))
}

/// Some releases answer with the names of their Go fields, which differ from the file's in case.
fn at<'a>(config: &'a Value, path: &str) -> &'a Value {
    path.split('.').fold(config, |value, name| {
        let mut fields = value.as_object().into_iter().flatten();
        let field = fields.find(|(key, _)| key.eq_ignore_ascii_case(name));
        field.map_or(&Value::Null, |(_, value)| value)
    })
}

fn settings(config: &Value) -> ProxySettings {
    let text = |path| at(config, path).as_str().unwrap_or_default();
    let is_ipvs = text("mode") == "ipvs";
    let listed = at(config, "detectLocal.clusterCIDRs").as_array();
    let ranges = (listed.into_iter().flatten().filter_map(Value::as_str))
        .chain(text("clusterCIDR").split(','))
        .filter_map(|range| range.trim().parse::<Subnet>().ok());
    ProxySettings {
        masquerades_all: ["linux", "iptables", "nftables"]
            .iter()
            .any(|section| at(at(config, section), "masqueradeAll") == true),
        has_own_scheduler: is_ipvs && !["", "rr"].contains(&text("ipvs.scheduler")),
        knows_pods_in: match text("detectLocalMode") {
            _ if is_ipvs => Vec::new(),
            "" | "ClusterCIDR" => ranges.map(Subnet::family).collect(),
            "NodeCIDR" => Family::ALL.into(),
            _ => Vec::new(),
        },
        ignores_external_ips: at(config, "featureGates.AllowServiceExternalIPs") == false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_file_and_the_go_fields_read_alike() {
        let file = json!({
            "mode": "nftables", "clusterCIDR": "10.71.0.0/16, fd71::/48",
            "nftables": { "masqueradeAll": true }, "ipvs": { "scheduler": "sh" },
        });
        let fields = json!({
            "Mode": "nftables", "DetectLocalMode": "ClusterCIDR", "Linux": { "MasqueradeAll": true },
            "DetectLocal": { "ClusterCIDRs": ["10.71.0.0/16", "fd71::/48"] },
        });
        let expected = ProxySettings {
            masquerades_all: true,
            knows_pods_in: Family::ALL.into(),
            ..ProxySettings::default()
        };
        assert_eq!(
            [settings(&file), settings(&fields)],
            [expected.clone(), expected]
        );
        for odd in [
            Value::Null,
            json!([1]),
            json!({ "mode": 7, "iptables": "x" }),
        ] {
            assert_eq!(settings(&odd), ProxySettings::default());
        }
    }

    #[test]
    fn only_ipvs_has_a_scheduler_and_it_recognises_no_pod() {
        let ipvs = |scheduler| {
            settings(
                &json!({ "mode": "ipvs", "clusterCIDR": "10.71.0.0/16", "ipvs": { "scheduler": scheduler } }),
            )
        };
        assert_eq!(["", "rr"].map(ipvs), <[ProxySettings; 2]>::default());
        assert!(ipvs("sh").has_own_scheduler);
    }
}
