//! The objects that kubelets and controllers would otherwise write.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use crate::{ControlPlane, Family, Pod, Protocol};

/// A NodePort Service that carries TCP and UDP on the same port numbers.
#[derive(Clone, Debug)]
pub struct Service {
    pub name: String,
    pub cluster_address: SocketAddr,
    pub node_port: u16,
    target_port: u16,
}

/// A ClusterIP Service and its EndpointSlice, as an API server stores them. Each of `ports` is a
/// protocol, the Service's port and the backends'.
pub fn service_objects(
    name: &str,
    address: IpAddr,
    ports: &[(Protocol, u16, u16)],
    backends: &[IpAddr],
) -> [Value; 2] {
    let listed = |is_target: bool| {
        Vec::from_iter(ports.iter().map(|&(protocol, own, target)| {
            let name = format!("{}-{own}", protocol.name()).to_lowercase();
            json!({ "name": name, "protocol": protocol.name(), "port": if is_target { target } else { own } })
        }))
    };
    let endpoints = backends.iter().map(|backend| {
        json!({
            "addresses": [backend],
            "conditions": { "ready": true, "serving": true, "terminating": false },
            "nodeName": "worker-00000",
            "targetRef": {
                "kind": "Pod", "namespace": "default", "name": format!("{name}-6d4cf56db6-x7k2p"),
                "uid": "0f0e0d0c-0b0a-4908-8706-050403020100",
            },
        })
    });
    let (family, labels) = (
        Family::of(address).name(),
        json!({ "kubernetes.io/service-name": name }),
    );
    [
        json!({
            "apiVersion": "v1", "kind": "Service", "metadata": { "name": name, "namespace": "default" },
            "spec": {
                "type": "ClusterIP", "clusterIP": address, "clusterIPs": [address],
                "ipFamilies": [family], "ports": listed(false), "sessionAffinity": "None",
            },
        }),
        json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": family,
            "metadata": { "name": name, "namespace": "default", "labels": labels },
            "ports": listed(true), "endpoints": Vec::from_iter(endpoints),
        }),
    ]
}

impl Service {
    pub fn family(&self) -> Family {
        Family::of(self.cluster_address.ip())
    }
}

impl ControlPlane {
    /// Creates an object or a List, and returns what the API stored. A Node keeps its status.
    pub fn create(&self, object: &Value) -> Value {
        let arguments = [
            "create",
            "--validate=false",
            "--output=json",
            "--filename=-",
        ];
        let stored = self.kubectl_with_input(&arguments, &object.to_string());
        // For a List, kubectl prints one document after another.
        let mut documents: Vec<Value> = (serde_json::Deserializer::from_str(&stored).into_iter())
            .map(|document| document.expect("kubectl prints JSON"))
            .collect();
        match documents.len() {
            1 => documents.remove(0),
            _ => json!({ "items": documents }),
        }
    }

    /// Creates or updates an object or a List.
    pub fn apply(&self, object: &Value) {
        let arguments = [
            "apply",
            "--server-side",
            "--force-conflicts",
            "--validate=false",
            "-f-",
        ];
        self.kubectl_with_input(&arguments, &object.to_string());
    }

    /// Applies a JSON merge patch to a resource such as `node/alder`.
    pub fn patch(&self, resource: &str, patch: &Value) {
        self.kubectl(&["patch", resource, "--type=merge", "-p", &patch.to_string()]);
    }

    pub fn patch_status(&self, resource: &str, status: &Value) {
        let patch = json!({ "status": status }).to_string();
        self.kubectl(&[
            "patch",
            resource,
            "--subresource=status",
            "--type=merge",
            "-p",
            &patch,
        ]);
    }

    pub fn delete(&self, resource: &str) {
        self.kubectl(&["delete", resource, "--wait=false"]);
    }

    pub fn set_node_address(&self, name: &str, address: IpAddr) {
        let status = json!({ "addresses": [{ "type": "InternalIP", "address": address }] });
        self.patch_status(&format!("node/{name}"), &status);
    }

    /// Creates a Service on port 80 that leads to `target_port` of the backends.
    pub fn create_service(&self, name: &str, target_port: u16, backends: &[&Pod]) -> Service {
        let [service] = self.create_services(Family::V4, target_port, [(name, backends)]);
        service
    }

    /// Several in one go, as kubectl is slow to start. IPv6 needs [`Self::start_dual_stack`].
    pub fn create_services<const N: usize>(
        &self,
        family: Family,
        target_port: u16,
        services: [(&str, &[&Pod]); N],
    ) -> [Service; N] {
        const PORT: u16 = 80;
        let objects = services.map(|(name, backends)| {
            let service = json!({
                "apiVersion": "v1",
                "kind": "Service",
                "metadata": { "name": name },
                "spec": {
                    "type": "NodePort",
                    "ipFamilies": [family.name()],
                    "ports": both_protocols(PORT),
                },
            });
            [service, endpoint_slice(name, family, target_port, backends)]
        });
        let stored =
            self.create(&json!({ "apiVersion": "v1", "kind": "List", "items": objects.concat() }));
        std::array::from_fn(|index| {
            let spec = &stored["items"][2 * index]["spec"];
            let cluster_ip =
                serde_json::from_value(spec["clusterIP"].clone()).expect("a ClusterIP");
            // The API gives ports of the same number the same node port.
            let node_port = serde_json::from_value(spec["ports"][0]["nodePort"].clone());
            Service {
                name: services[index].0.to_owned(),
                cluster_address: SocketAddr::new(cluster_ip, PORT),
                node_port: node_port.expect("a node port"),
                target_port,
            }
        })
    }

    /// Writes the Service's EndpointSlice.
    pub fn set_backends(&self, service: &Service, backends: &[&Pod]) {
        let (name, port) = (&service.name, service.target_port);
        self.apply(&endpoint_slice(name, service.family(), port, backends));
    }
}

fn endpoint_slice(service: &str, family: Family, port: u16, backends: &[&Pod]) -> Value {
    let endpoint = |pod: &&Pod| {
        json!({
            "addresses": [pod.using(family).address],
            "nodeName": pod.sandbox.node.name(),
            "conditions": { "ready": true },
        })
    };
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": { "name": service, "labels": { "kubernetes.io/service-name": service } },
        "addressType": family.name(),
        "ports": both_protocols(port),
        "endpoints": backends.iter().map(endpoint).collect::<Vec<_>>(),
    })
}

fn both_protocols(port: u16) -> [Value; 2] {
    Protocol::BOTH.map(|protocol| {
        let name = protocol.name();
        json!({ "name": name.to_lowercase(), "protocol": name, "port": port })
    })
}
