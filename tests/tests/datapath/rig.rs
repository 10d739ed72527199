//! One real node with real pods, whose peers exist only in its tables.

use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};
use std::sync::{LazyLock, Mutex, PoisonError};

use etherparse::IpEcn;
use ipnetwork::IpNetwork;
use overlay_tests::{
    Agent, Connection, Fabric, NIC, NODES_FILE, Namespace, Node, NodeSpec, PluginCall, PodSpec,
    Protocol, Sandbox, VXLAN_DEVICE, Verb,
};
use serde_json::{Value, json};

use crate::frames::{Flow, Link, Mac, Packet, SERVER_PORT, Tunnel, VXLAN_HEADER, VXLAN_PORT};
use crate::maps::{self, Counters};
use crate::program::{Hook, Input, Output, run_tc, run_xdp};

pub const ALDER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 11);
/// A machine on alder's switch that is no node.
pub const STRANGER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 99);
pub const SERVICE: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 10);
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 71, 1, 1);
/// In alder's subnet, but no pod's.
pub const VACANT: Ipv4Addr = Ipv4Addr::new(10, 71, 1, 200);
const ROUTER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// Another node, which owns 10.71.`subnet`.0/24.
#[derive(Clone, Copy)]
pub struct Peer {
    pub address: Ipv4Addr,
    next_hop: Ipv4Addr,
    subnet: u8,
}

pub const BIRCH: Peer = Peer::on_link(2);
/// Behind the router.
pub const CEDAR: Peer = Peer {
    address: Ipv4Addr::new(198, 51, 100, 13),
    next_hop: ROUTER,
    subnet: 3,
};
/// The route to it has a locked MTU of [`NARROW_MTU`].
pub const NARROW: Peer = Peer::on_link(4);
pub const NARROW_MTU: usize = 1300;
/// The same without the lock, which the kernel honours only for the host's own packets.
pub const NARROW_UNLOCKED: Peer = Peer::on_link(7);
/// No route leads to it.
pub const CUT_OFF: Peer = Peer::on_link(5);
/// The route to it leads through a device without Ethernet headers.
pub const BEHIND_VPN: Peer = Peer::on_link(8);
pub const PEERS: [Peer; 6] = [BIRCH, CEDAR, NARROW, NARROW_UNLOCKED, CUT_OFF, BEHIND_VPN];

impl Peer {
    const fn on_link(subnet: u8) -> Self {
        let address = Ipv4Addr::new(192, 0, 2, 10 + subnet);
        let next_hop = address;
        Self {
            address,
            next_hop,
            subnet,
        }
    }

    pub const fn pod(self, host: u8) -> Ipv4Addr {
        Ipv4Addr::new(10, 71, self.subnet, host)
    }

    pub fn owns(self, address: Ipv4Addr) -> bool {
        self.pod(address.octets()[3]) == address
    }

    fn vtep_mac(self) -> Mac {
        [0x02, 0x7e, 0, 0, 0, self.subnet]
    }

    fn next_hop_mac(self) -> Mac {
        [0x02, 0x4e, 0, 0, 0, self.subnet]
    }

    fn to_json(self) -> Value {
        let (name, subnet) = (
            format!("peer{}", self.subnet),
            format!("{}/24", self.pod(0)),
        );
        let mut node = NodeSpec::new(&name, &self.address.to_string(), &subnet).to_json();
        let backend = json!({ "VNI": 1, "VtepMAC": mac_text(self.vtep_mac()) });
        node["metadata"]["annotations"] = json!({
            "flannel.alpha.coreos.com/backend-type": "vxlan",
            "flannel.alpha.coreos.com/backend-data": backend.to_string(),
            "flannel.alpha.coreos.com/public-ip": self.address,
            "flannel.alpha.coreos.com/kube-subnet-manager": "true",
        });
        node
    }
}

pub struct LocalPod {
    pub address: Ipv4Addr,
    /// From the pod to the host's end of its veth.
    pub uplink: Link,
    pub ifindex: u32,
    pub sandbox: Sandbox,
}

impl LocalPod {
    fn add(node: &Node, name: &str, runtime_config: Value) -> Self {
        let sandbox = Sandbox::new(node, PodSpec::new(name));
        // The pod must send nothing by itself, since that would move the counters.
        (sandbox.namespace).set_net_sysctl("ipv6/conf/default/disable_ipv6", "1");
        let mut config = node.cni_configs().remove(0);
        config["runtimeConfig"] = runtime_config;
        let result = PluginCall::new(node, Verb::Add, config).on(&sandbox).run();
        let result = result.expect("ADD");
        let address = serde_json::from_value(result["ips"][0]["address"].clone());
        let Ok(IpNetwork::V4(address)) = address else {
            panic!("no IPv4 address in {result}");
        };
        let (ifindex, to) = device(
            node,
            result["interfaces"][0]["name"].as_str().expect("a name"),
        );
        let (_, from) = device(&sandbox.namespace, "eth0");
        let gateway = format!(
            "ip neigh replace {GATEWAY} dev eth0 lladdr {}",
            mac_text(to)
        );
        sandbox.namespace.sh(&gateway);
        Self {
            address: address.ip(),
            uplink: Link { from, to },
            ifindex,
            sandbox,
        }
    }

    pub fn downlink(&self) -> Link {
        self.uplink.reversed()
    }

    pub fn hook(&self) -> Hook {
        Hook::Pod {
            ifindex: self.ifindex,
        }
    }

    pub fn sends(&self, packet: &Packet) -> Input {
        self.hook().gets(self.uplink.frame(packet))
    }

    pub fn to(&self, server: Ipv4Addr) -> Flow {
        Flow::new(self.address, server)
    }
}

pub struct Rig {
    pub node: Node,
    pub pa: LocalPod,
    pub pb: LocalPod,
    /// Has a bandwidth limit, and so keeps to the kernel path.
    pub limited: LocalPod,
    /// An open, idle TCP connection from `pa` to `pb`.
    pub connection: Flow,
    pub nic_mac: Mac,
    pub vtep_mac: Mac,
    pub tunnel_ifindex: u32,
    pub counters: Counters,
    nic_ifindex: u32,
    _alive: (Fabric, TcpStream, Connection),
}

impl Rig {
    /// Runs `work` alone and inside the node that most tests share, with no flow recorded. Its
    /// agent is gone, so that no sweep or repair changes a map meanwhile.
    pub fn shared<T: Send>(work: impl FnOnce(&Self) -> T + Send) -> T {
        static RIG: LazyLock<Mutex<Rig>> =
            LazyLock::new(|| Mutex::new(Rig::start(&["--datapath", "xdp"]).0));
        let rig = &*RIG.lock().unwrap_or_else(PoisonError::into_inner);
        rig.node.run(|| {
            rig.forget_flows();
            work(rig)
        })
    }

    pub fn start(flags: &[&str]) -> (Self, Agent) {
        let fabric = Fabric::new();
        let node = fabric.add_node(&NodeSpec::alder());
        node.write_nodes_file(
            PEERS
                .map(Peer::to_json)
                .into_iter()
                .chain([node.spec.to_json()]),
        );
        for (peer, mtu) in [(NARROW, "mtu lock"), (NARROW_UNLOCKED, "mtu")] {
            node.sh(&format!(
                "ip route add {} dev {NIC} {mtu} {NARROW_MTU}",
                peer.address
            ));
        }
        node.sh(&format!(
            "ip tuntap add vpn0 mode tun
             ip link set vpn0 up
             ip route add {} dev vpn0",
            BEHIND_VPN.address
        ));
        let agent = Agent::start(&node, &[&["--nodes-file", NODES_FILE], flags].concat());
        let neighbours = PEERS.map(|peer| {
            let mac = mac_text(peer.next_hop_mac());
            format!(
                "ip neigh replace {} dev {NIC} lladdr {mac}\n",
                peer.next_hop
            )
        });
        node.sh(&format!(
            "{}ip route add unreachable {}",
            neighbours.concat(),
            CUT_OFF.address
        ));

        let [pa, pb] = ["pa", "pb"].map(|name| LocalPod::add(&node, name, json!({})));
        let limits = PodSpec::new("limited").bandwidth(1_000_000).capabilities;
        let limited = LocalPod::add(&node, "limited", limits.into());
        let server = SocketAddrV4::new(pb.address, SERVER_PORT);
        let listener =
            (pb.sandbox.namespace).run(|| TcpListener::bind(server).expect("a listener"));
        let client = Connection::open(Protocol::Tcp, &pa.sandbox.namespace, server.into());
        let client = client.expect("pa reaches pb");
        // Once accepted, the handshake's last packet has been counted.
        let accepted = listener.accept().expect("the connection").0;

        let (nic_ifindex, nic_mac) = device(&node, NIC);
        let (tunnel_ifindex, vtep_mac) = device(&node, VXLAN_DEVICE);
        let rig = Self {
            connection: pa
                .to(pb.address)
                .with_client_port(client.local_address().port()),
            counters: node.run(Counters::open),
            _alive: (fabric, accepted, client),
            node,
            pa,
            pb,
            limited,
            nic_mac,
            vtep_mac,
            tunnel_ifindex,
            nic_ifindex,
        };
        (rig, agent)
    }

    pub fn pods(&self) -> [&LocalPod; 3] {
        [&self.pa, &self.pb, &self.limited]
    }

    pub fn forget_flows(&self) {
        maps::forget_flows(&self.pods().map(|pod| pod.address));
    }

    pub fn tunnel_to(&self, peer: Peer) -> Tunnel {
        let mut outer = Flow::new(ALDER, peer.address);
        outer.to.set_port(VXLAN_PORT);
        Tunnel {
            link: Link {
                from: self.nic_mac,
                to: peer.next_hop_mac(),
            },
            outer,
            id: 0,
            ecn: IpEcn::NotEct,
            vxlan: VXLAN_HEADER,
            inner_link: Link {
                from: self.vtep_mac,
                to: peer.vtep_mac(),
            },
        }
    }

    pub fn tunnel_from(&self, peer: Peer) -> Tunnel {
        self.tunnel_to(peer).with(|tunnel| {
            tunnel.link = tunnel.link.reversed();
            tunnel.inner_link = tunnel.inner_link.reversed();
            tunnel.outer.from.set_ip(peer.address);
            tunnel.outer.to.set_ip(ALDER);
        })
    }

    /// Call inside the node, whose pins, devices and routes the run uses.
    pub fn run(&self, input: &Input) -> Output {
        let ((verdict, frame, mark), counted) = self.counters.during(|| match input.hook {
            Hook::Pod { ifindex } => run_tc("overlay_pod", ifindex, input),
            Hook::Stack { ifindex } => run_tc("overlay_stack", ifindex, input),
            Hook::Wire => run_tc("overlay_wire", self.nic_ifindex, input),
            Hook::Xdp => run_xdp(self.nic_ifindex, input),
        });
        Output {
            verdict,
            frame,
            mark,
            counted,
        }
    }
}

fn device(namespace: &Namespace, name: &str) -> (u32, Mac) {
    let link = &namespace.json(&format!("ip -j link show dev {name}"))[0];
    let digits = link["address"].as_str().expect("a MAC").replace(':', "");
    let [_, _, mac @ ..] = u64::from_str_radix(&digits, 16).expect("hex").to_be_bytes();
    (link["ifindex"].as_u64().expect("an index") as u32, mac)
}

fn mac_text(mac: Mac) -> String {
    mac.map(|octet| format!("{octet:02x}")).join(":")
}
