//! Nodes and Services that exist only as objects. Their addresses are from the range set aside for benchmarks,
//! and no route to them leaves the lab.

use std::net::Ipv4Addr;

use ipnetwork::IpNetwork;
use overlay_tests::{Host, NodeSpec, Protocol, service_objects};
use serde_json::{Value, json};

const ADDRESSES: &str = "198.18.0.0/15";
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// Holds the subnets of all of them.
pub const POD_NETWORK: &str = "10.128.0.0/9";
const FIRST_SUBNET: Ipv4Addr = Ipv4Addr::new(10, 128, 0, 0);
/// Small enough for 65,536 nodes.
const SUBNET_PREFIX: u8 = 25;
pub const ENDPOINTS: u32 = 10;
const IMAGES: u32 = 50;
pub const PUBLIC_IP: &str = "flannel.alpha.coreos.com/public-ip";

pub fn node(index: u32) -> NodeSpec {
    let subnet = IpNetwork::new(in_subnet(index, 0).into(), SUBNET_PREFIX);
    NodeSpec {
        name: format!("worker-{index:05}"),
        address: address(index).into(),
        second_address: None,
        pod_cidrs: vec![subnet.expect("the prefix is valid")],
    }
}

pub fn address(index: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + index)
}

pub fn in_subnet(index: u32, host: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(FIRST_SUBNET.to_bits() + (index << (32 - SUBNET_PREFIX)) + host)
}

/// One node with the pods of all.
pub fn node_of_all_pods() -> NodeSpec {
    let pod_cidrs = vec![POD_NETWORK.parse().expect("a range")];
    NodeSpec {
        pod_cidrs,
        ..node(0)
    }
}

pub fn cluster_ip(index: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 96, 1, 0).to_bits() + index)
}

/// A Service and its EndpointSlice. Each `version` has another first endpoint.
pub fn service(index: u32, version: u32) -> [Value; 2] {
    let hosts = [20 + version % 100].into_iter().chain(2..=ENDPOINTS);
    let backends = Vec::from_iter(hosts.map(|host| in_subnet(index, host).into()));
    let (name, ports) = (format!("service-{index:05}"), [(Protocol::Tcp, 80, 8080)]);
    service_objects(&name, cluster_ip(index).into(), &ports, &backends)
}

/// Sends what `node` addresses to them to its neighbour `router`.
pub fn route(node: &Host, router: &Host) {
    node.sh(&format!("ip route add {ADDRESSES} via {}", router.address));
}

/// Makes their addresses `owner`'s own, so that probes end there.
pub fn house(owner: &Host) {
    owner.sh(&format!("ip route add local {ADDRESSES} dev lo"));
}

/// The object as a kubelet with 50 images and an agent would leave it.
pub fn realistic(index: u32) -> Value {
    let spec = node(index);
    let digest = |seed: u32| format!("{:08x}", seed.wrapping_mul(0x9e37_79b9)).repeat(8);
    let images = (1..=IMAGES).map(|image| {
        let name = format!("registry.example.com/team-{}/service-{image}", image % 7);
        let names = [
            format!("{name}@sha256:{}", digest(image)),
            format!("{name}:v1.{image}.0"),
        ];
        json!({ "names": names, "sizeBytes": 7_654_321 * image })
    });
    let [_, high, middle, low] = index.to_be_bytes();
    let mac = format!("02:7e:00:{high:02x}:{middle:02x}:{low:02x}");
    let resources = json!({
        "cpu": "64", "memory": "263921764Ki", "ephemeral-storage": "937234648Ki",
        "hugepages-1Gi": "0", "hugepages-2Mi": "0", "pods": "110",
    });
    let mut object = spec.to_json();
    object["metadata"]["labels"] = json!({
        "kubernetes.io/arch": "amd64",
        "kubernetes.io/os": "linux",
        "kubernetes.io/hostname": spec.name,
        "topology.kubernetes.io/zone": format!("rack-{}", index / 40),
    });
    object["metadata"]["annotations"] = json!({
        PUBLIC_IP: spec.address,
        "flannel.alpha.coreos.com/kube-subnet-manager": "true",
        "flannel.alpha.coreos.com/backend-type": "vxlan",
        "flannel.alpha.coreos.com/backend-data": format!(r#"{{"VNI":1,"VtepMAC":"{mac}"}}"#),
        "node.alpha.kubernetes.io/ttl": "300",
        "volumes.kubernetes.io/controller-managed-attach-detach": "true",
    });
    object["status"] = json!({
        "addresses": [
            { "type": "InternalIP", "address": spec.address },
            { "type": "Hostname", "address": spec.name },
        ],
        "capacity": resources,
        "allocatable": resources,
        "conditions": conditions(0),
        "daemonEndpoints": { "kubeletEndpoint": { "Port": 10_250 } },
        "images": images.collect::<Vec<_>>(),
        "nodeInfo": {
            "architecture": "amd64", "operatingSystem": "linux", "kubeletVersion": "v1.34.3",
            "machineID": digest(index)[..32], "systemUUID": digest(index)[..36],
            "bootID": digest(index)[..36], "kernelVersion": "6.1.0-40-amd64",
            "osImage": "Debian GNU/Linux 12", "containerRuntimeVersion": "containerd://1.7.24",
        },
    });
    object
}

/// A Node's conditions, which differ from one `heartbeat` to the next only in their time.
pub fn conditions(heartbeat: u32) -> Value {
    let conditions = [
        ("NetworkUnavailable", "False", "OverlayIsUp"),
        ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
        ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
        ("PIDPressure", "False", "KubeletHasSufficientPID"),
        ("Ready", "True", "KubeletReady"),
    ];
    Value::from_iter(conditions.map(|(kind, status, reason)| {
        json!({
            "type": kind, "status": status, "reason": reason,
            "message": format!("the node reports {reason}"),
            "lastTransitionTime": "2025-01-01T00:00:00Z",
            "lastHeartbeatTime": format!("{}-01-01T00:00:00Z", 2025 + heartbeat),
        })
    }))
}
