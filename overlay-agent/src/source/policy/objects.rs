//! The parts of Pods, Nodes and Namespaces that policy reads.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use kube::core::ObjectMeta;
use serde::Deserialize;

use crate::model::policy::Holder;
use crate::model::policy::labels::Labels;
use crate::model::policy::mode::UidTag;
use crate::model::services::{Port, Protocol};
use crate::source::slim::resource;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Json")]
pub struct Object {
    meta: ObjectMeta,
    /// `None` for a pod that has no address of its own, and never will.
    pub holder: Option<Holder>,
    pub node: String,
    pub is_finished: bool,
    pub was_started_by_calico: bool,
    /// It is Calico's or Canal's own pod on a node.
    pub is_calico_node: bool,
}

macro_rules! kinds {
    ($($name:ident: $scope:ty, $kind:literal, $plural:literal;)+) => {$(
        #[derive(Clone, Debug, Deserialize)]
        #[serde(from = "Object")]
        pub struct $name {
            meta: ObjectMeta,
            pub object: Object,
        }

        impl From<Object> for $name {
            fn from(mut object: Object) -> Self {
                let meta = std::mem::take(&mut object.meta);
                Self { meta, object }
            }
        }
        resource!($name: $scope, "", $kind, $plural);
    )+};
}
kinds! {
    PodObject: NamespaceResourceScope, "Pod", "pods";
    NodeObject: ClusterResourceScope, "Node", "nodes";
    NamespaceObject: ClusterResourceScope, "Namespace", "namespaces";
}

impl NamespaceObject {
    pub fn labels(self) -> Labels {
        let own = self.object.holder.unwrap_or_default().labels;
        Labels::of_namespace(&self.meta.name.unwrap_or_default(), own.iter())
    }
}

#[derive(Deserialize)]
struct Json {
    metadata: Metadata,
    spec: Option<Spec>,
    status: Option<Status>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    creation_timestamp: Option<String>,
    deletion_timestamp: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    annotations: Option<Annotations>,
}

#[derive(Default, Deserialize)]
struct Annotations {
    /// The UID of the static pod that this one mirrors.
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirrored: Option<String>,
    #[serde(rename = "cni.projectcalico.org/podIP")]
    calico_address: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    node_name: Option<String>,
    host_network: Option<bool>,
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Container {
    ports: Option<Vec<ContainerPort>>,
    restart_policy: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerPort {
    name: Option<String>,
    protocol: Option<String>,
    container_port: Option<i64>,
}

#[derive(Default, Deserialize)]
struct Status {
    phase: Option<String>,
    #[serde(rename = "podIP")]
    pod_ip: Option<String>,
    #[serde(rename = "podIPs")]
    pod_ips: Option<Vec<Address>>,
    /// A Node's.
    addresses: Option<Vec<Address>>,
}

#[derive(Deserialize)]
struct Address {
    #[serde(alias = "address")]
    ip: Option<String>,
}

impl From<Json> for Object {
    fn from(
        Json {
            metadata,
            spec,
            status,
        }: Json,
    ) -> Self {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        // A finished pod goes on listing an address that another may have by now.
        let is_finished = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let listed = status.pod_ips.or(status.addresses).into_iter().flatten();
        let addresses = listed.filter_map(|it| it.ip).chain(status.pod_ip);
        let mut addresses =
            Vec::<IpAddr>::from_iter(addresses.filter_map(|text| text.parse().ok()));
        addresses.sort_unstable();
        addresses.dedup();
        let sidecars = (spec.init_containers.into_iter().flatten())
            .filter(|container| container.restart_policy.as_deref() == Some("Always"));
        let containers = spec.containers.into_iter().flatten().chain(sidecars);
        let named_port = |port: ContainerPort| {
            Some(Port {
                name: port.name?.into(),
                protocol: Protocol::named(port.protocol.as_deref())?,
                number: port.container_port?.try_into().ok()?,
            })
        };
        let created = (metadata.creation_timestamp).and_then(|time| time.parse::<Timestamp>().ok());
        let annotations = metadata.annotations.unwrap_or_default();
        let holder = Holder {
            uid: UidTag::of(&annotations.mirrored.or(metadata.uid).unwrap_or_default()),
            namespace: metadata.namespace.as_deref().unwrap_or_default().into(),
            labels: metadata.labels.into_iter().flatten().collect(),
            named_ports: containers
                .flat_map(|it| it.ports)
                .flatten()
                .filter_map(named_port)
                .collect(),
            addresses: addresses.into(),
            precedence: (
                metadata.deletion_timestamp.is_none(),
                created.map_or(0, |it| it.as_second()),
            ),
        };
        Self {
            is_calico_node: !is_finished
                && matches!(holder.labels.get("k8s-app"), Some("calico-node" | "canal")),
            meta: ObjectMeta {
                name: metadata.name,
                namespace: metadata.namespace,
                resource_version: metadata.resource_version,
                ..ObjectMeta::default()
            },
            holder: (!is_finished && spec.host_network != Some(true)).then_some(holder),
            is_finished,
            node: spec.node_name.unwrap_or_default(),
            was_started_by_calico: annotations.calico_address.is_some(),
        }
    }
}
