//! The parts of a Service and an EndpointSlice that overlay reads. Values are taken as text and
//! numbers, so that one odd object does not fail a whole list.

use std::net::IpAddr;

use k8s_openapi::NamespaceResourceScope;
use kube::core::ObjectMeta;
use serde::{Deserialize, Deserializer};

use super::slim::resource;
use crate::model::family::Family;
use crate::model::services::{AddressKind, Endpoint, Port, Protocol, Service, Slice};

const SERVICE_NAME: &str = "kubernetes.io/service-name";

#[derive(Clone, Debug, Deserialize)]
pub struct ServiceObject {
    #[serde(rename = "metadata", deserialize_with = "slim_meta")]
    meta: ObjectMeta,
    spec: Option<Spec>,
    status: Option<Status>,
}
resource!(ServiceObject: NamespaceResourceScope, "", "Service", "services");

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SliceObject {
    #[serde(rename = "metadata", deserialize_with = "slim_meta")]
    meta: ObjectMeta,
    address_type: Option<String>,
    ports: Option<Vec<PortJson>>,
    endpoints: Option<Vec<EndpointJson>>,
}
resource!(SliceObject: NamespaceResourceScope, "discovery.k8s.io", "EndpointSlice", "endpointslices");

/// Keeps the name, the version and one label.
fn slim_meta<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Metadata {
        name: Option<String>,
        namespace: Option<String>,
        resource_version: Option<String>,
        labels: Option<Labels>,
    }
    #[derive(Deserialize)]
    struct Labels {
        #[serde(rename = "kubernetes.io/service-name")]
        service: Option<String>,
    }
    let meta = Metadata::deserialize(deserializer)?;
    let service = meta.labels.and_then(|labels| labels.service);
    Ok(ObjectMeta {
        name: meta.name,
        namespace: meta.namespace,
        resource_version: meta.resource_version,
        labels: service.map(|name| [(SERVICE_NAME.into(), name)].into()),
        ..ObjectMeta::default()
    })
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    #[serde(rename = "clusterIPs")]
    cluster_ips: Option<Vec<String>>,
    #[serde(rename = "externalIPs")]
    external_ips: Option<Vec<String>>,
    ports: Option<Vec<PortJson>>,
    session_affinity: Option<String>,
    internal_traffic_policy: Option<String>,
    external_traffic_policy: Option<String>,
    load_balancer_source_ranges: Option<Vec<String>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    load_balancer: Option<LoadBalancer>,
}

#[derive(Clone, Debug, Deserialize)]
struct LoadBalancer {
    ingress: Option<Vec<Ingress>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Ingress {
    ip: Option<String>,
    ip_mode: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
struct PortJson {
    name: Option<String>,
    protocol: Option<String>,
    port: Option<i64>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct EndpointJson {
    addresses: Option<Vec<String>>,
    conditions: Option<Conditions>,
    node_name: Option<String>,
    hints: Option<Hints>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Hints {
    for_nodes: Option<Vec<Named>>,
    for_zones: Option<Vec<Named>>,
}

#[derive(Clone, Debug, Deserialize)]
struct Named {
    #[serde(default)]
    name: String,
}

fn ports(all: Option<Vec<PortJson>>) -> Vec<Port> {
    let port = |port: PortJson| {
        Some(Port {
            name: port.name.unwrap_or_default().into(),
            protocol: Protocol::named(port.protocol.as_deref())?,
            number: u16::try_from(port.port?)
                .ok()
                .filter(|&number| number != 0)?,
        })
    };
    tight(all.into_iter().flatten().filter_map(port))
}

/// With no spare capacity, since thousands are held.
fn tight<T>(items: impl Iterator<Item = T>) -> Vec<T> {
    Box::<[T]>::from_iter(items).into()
}

/// kube-proxy takes an IPv4 address in IPv6's form for IPv4.
fn address(text: &str) -> Option<IpAddr> {
    (text.parse().ok()).filter(|address: &IpAddr| address.to_canonical() == *address)
}

impl ServiceObject {
    /// `None` if it has no ClusterIP, and so nothing that kube-proxy translates.
    pub fn read(self) -> Option<Service> {
        let spec = self.spec?;
        let cluster_ips = spec.cluster_ips.iter().flatten();
        let cluster_ips = Vec::from_iter(cluster_ips.filter_map(|text| address(text)));
        let ingress = (self.status).and_then(|status| status.load_balancer?.ingress);
        let captured = (ingress.into_iter().flatten())
            .filter(|ingress| ingress.ip_mode.as_deref().is_none_or(|mode| mode == "VIP"))
            .filter_map(|ingress| Some((ingress.ip?, AddressKind::LoadBalancer)));
        let external = (spec.external_ips.into_iter().flatten())
            .map(|text| (text, AddressKind::ExternalIP))
            .chain(captured)
            .filter_map(|(text, kind)| Some((address(&text)?, kind)))
            .filter(|&(other, _)| cluster_ips.iter().any(|&own| Family::of(own).has(other)));
        let internal = cluster_ips.iter().map(|&own| (own, AddressKind::ClusterIP));
        let is_local = |policy: Option<String>| policy.as_deref() == Some("Local");
        (!cluster_ips.is_empty()).then(|| Service {
            addresses: tight(internal.chain(external)),
            ports: ports(spec.ports),
            has_affinity: (spec.session_affinity).is_some_and(|affinity| affinity != "None"),
            has_source_ranges: (spec.load_balancer_source_ranges)
                .is_some_and(|all| !all.is_empty()),
            is_internal_local: is_local(spec.internal_traffic_policy),
            is_external_local: is_local(spec.external_traffic_policy),
        })
    }
}

impl SliceObject {
    /// As `node` sees it. `None` if it is of no Service, or lists names.
    pub fn read(self, node: &str) -> Option<Slice> {
        let family = match self.address_type?.as_str() {
            "IPv4" => Family::V4,
            "IPv6" => Family::V6,
            _ => return None,
        };
        let mut has_odd_address = false;
        let endpoint = |endpoint: EndpointJson| {
            let address = address(endpoint.addresses?.first()?).filter(|&at| family.has(at));
            has_odd_address |= address.is_none();
            let (conditions, hints) = (
                endpoint.conditions.unwrap_or_default(),
                endpoint.hints.unwrap_or_default(),
            );
            let for_nodes = hints.for_nodes.filter(|nodes| !nodes.is_empty());
            let for_zones = hints.for_zones.into_iter().flatten();
            Some(Endpoint {
                address: address?,
                is_ready: conditions.ready.unwrap_or(true),
                is_serving: conditions.serving.unwrap_or(true),
                is_terminating: conditions.terminating.unwrap_or(false),
                is_on_this_node: endpoint.node_name.as_deref() == Some(node),
                is_for_this_node: for_nodes.map(|all| all.iter().any(|hint| hint.name == node)),
                for_zones: for_zones.map(|zone| zone.name.into()).collect(),
            })
        };
        let endpoints = tight(self.endpoints.into_iter().flatten().filter_map(endpoint));
        let service = self.meta.labels?.remove(SERVICE_NAME)?;
        Some(Slice {
            service: format!("{}/{service}", self.meta.namespace?),
            family,
            ports: ports(self.ports),
            endpoints,
            has_odd_address,
        })
    }
}
