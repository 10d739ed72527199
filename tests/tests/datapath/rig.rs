//! One real dual-stack node with real pods.

use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::ops::Deref;
use std::sync::{LazyLock, Mutex, PoisonError};

use etherparse::IpEcn;
use ipnetwork::IpNetwork;
use overlay_tests::{
    Agent, Fabric, Family, NIC, NODES_FILE, Namespace, Node, NodeSpec, PluginCall, PodSpec,
    Sandbox, Stack, Verb,
};
use serde_json::{Value, json};

use crate::address;
use crate::frames::{
    Flow, Link, Mac, Packet, SERVER_PORT, Tunnel, VXLAN_HEADER, VXLAN_PORT, mac_text,
};
use crate::maps::{self, Counters};
use crate::peers::{self, Peer, Way};
use crate::program::{Hook, Input, Output, run_tc, run_xdp};
use crate::service_maps;

/// The family of the pods, and that of the underlay.
pub type Families = (Family, Family);
/// Enough for a table that the underlay has little part in.
pub const ALIKE: &[Families] = &[(Family::V4, Family::V4), (Family::V6, Family::V6)];
pub const MIXED: &[Families] = &[(Family::V4, Family::V6), (Family::V6, Family::V4)];
pub const ALL: &[Families] = &[ALIKE[0], ALIKE[1], MIXED[0], MIXED[1]];

/// The NIC's 1,500 bytes, less the tunnel over IPv6.
pub const POD_MTU: usize = 1430;

#[derive(Clone, Copy)]
pub struct Device {
    pub ifindex: u32,
    pub mac: Mac,
}

impl Device {
    fn named(namespace: &Namespace, name: &str) -> Self {
        let read = |file| {
            namespace
                .read(format!("/sys/class/net/{name}/{file}"))
                .expect(name)
        };
        let digits = read("address").trim().replace(':', "");
        let [_, _, mac @ ..] = u64::from_str_radix(&digits, 16).expect("hex").to_be_bytes();
        let ifindex = read("ifindex").trim().parse().expect("an index");
        Self { ifindex, mac }
    }
}

/// A pod, at one of its addresses.
#[derive(Clone, Copy)]
pub struct LocalPod {
    pub address: IpAddr,
    /// From the pod to the host's end of its veth.
    pub uplink: Link,
    pub ifindex: u32,
}

impl LocalPod {
    pub fn downlink(self) -> Link {
        self.uplink.reversed()
    }

    pub fn hook(self) -> Hook {
        Hook::Pod {
            ifindex: self.ifindex,
        }
    }

    pub fn sends(self, packet: &Packet) -> Input {
        self.hook().gets(self.uplink.frame(packet))
    }

    pub fn to(self, server: IpAddr) -> Flow {
        Flow::new(self.address, server)
    }
}

pub struct DualStackPod {
    pub sandbox: Sandbox,
    by_family: [LocalPod; 2],
}

impl DualStackPod {
    fn add(node: &Node, name: &str, runtime_config: Value) -> Self {
        let sandbox = Sandbox::new(node, PodSpec::new(name));
        // The pod must send nothing by itself, since that would move the counters.
        sandbox.namespace.sh("nft 'add table ip6 quiet
                  add chain ip6 quiet output { type filter hook output priority 0; }
                  add rule ip6 quiet output meta l4proto ipv6-icmp drop'");
        let mut config = node.cni_configs().remove(0);
        config["runtimeConfig"] = runtime_config;
        let result = PluginCall::new(node, Verb::Add, config).on(&sandbox).run();
        let result = result.expect("ADD");
        let host_end = Device::named(
            node,
            result["interfaces"][0]["name"].as_str().expect("a name"),
        );
        let uplink = Link {
            from: Device::named(&sandbox.namespace, "eth0").mac,
            to: host_end.mac,
        };
        let by_family = [0, 1].map(|index| {
            let ip = &result["ips"][index];
            let address = serde_json::from_value::<IpNetwork>(ip["address"].clone());
            let address = address
                .unwrap_or_else(|error| panic!("{error}: {result}"))
                .ip();
            let (gateway, mac) = (&ip["gateway"], mac_text(uplink.to));
            (sandbox.namespace).sh(&format!(
                "ip neighbour replace {gateway} dev eth0 lladdr {mac}"
            ));
            LocalPod {
                address,
                uplink,
                ifindex: host_end.ifindex,
            }
        });
        Self { sandbox, by_family }
    }

    fn at(&self, family: Family) -> LocalPod {
        self.by_family[family as usize]
    }
}

pub struct Rig {
    pub node: Node,
    /// pa, pb, and one with a bandwidth limit, which keeps it to the kernel path.
    pub local_pods: [DualStackPod; 3],
    pub nic: Device,
    /// On another link than any peer.
    pub second_nic: Device,
    pub counters: Counters,
    tunnels: [Device; 2],
    /// Both ends of an idle TCP connection from pa to pb, in each family.
    connections: [[TcpStream; 2]; 2],
    _fabric: Fabric,
}

impl Rig {
    /// Runs `work` alone and inside the node that most tests share, with no flow recorded. Its
    /// agent is gone, so that no sweep or repair changes a map meanwhile.
    pub fn shared<T: Send>(work: impl FnOnce(&Self) -> T + Send) -> T {
        static RIG: LazyLock<Mutex<Rig>> =
            LazyLock::new(|| Mutex::new(Rig::start(&["--datapath=xdp", "--direct-routing"]).0));
        let rig = &*RIG.lock().unwrap_or_else(PoisonError::into_inner);
        rig.node.run(|| {
            rig.forget_flows();
            work(rig)
        })
    }

    pub fn start(flags: &[&str]) -> (Self, Agent) {
        let fabric = Fabric::new();
        let node = fabric.add_node(&NodeSpec::alder().with_stack(Stack::DUAL));
        node.write_nodes_file(
            Peer::all(Family::V4)
                .map(Peer::to_json)
                .chain([node.spec.to_json()]),
        );
        node.sh(&peers::wiring());
        node.sh("ip link add second type veth peer name second-far");
        let agent = Agent::start(&node, &[&["--nodes-file", NODES_FILE], flags].concat());

        let limits = PodSpec::new("limited").bandwidth(1_000_000).capabilities;
        let local_pods = [
            ("pa", json!({})),
            ("pb", json!({})),
            ("limited", limits.into()),
        ]
        .map(|(name, config)| DualStackPod::add(&node, name, config));
        let [pa, pb, _] = &local_pods;
        let connections = Family::BOTH.map(|family| {
            let server = SocketAddr::new(pb.at(family).address, SERVER_PORT);
            let listener = (pb.sandbox.namespace).run(|| TcpListener::bind(server));
            let client = (pa.sandbox.namespace).run(|| TcpStream::connect(server));
            let client = client.expect("pa reaches pb");
            // Once accepted, the handshake's last packet has been counted.
            [
                client,
                listener
                    .and_then(|listener| listener.accept())
                    .expect("the connection")
                    .0,
            ]
        });
        let rig = Self {
            nic: Device::named(&node, NIC),
            second_nic: Device::named(&node, "second"),
            tunnels: Family::BOTH.map(|underlay| Device::named(&node, underlay.vxlan_device())),
            counters: node.run(Counters::open),
            node,
            local_pods,
            connections,
            _fabric: fabric,
        };
        (rig, agent)
    }

    pub fn lane(&self, (pods, underlay): Families) -> Lane<'_> {
        let [pa, pb, limited] = self.local_pods.each_ref().map(|pod| pod.at(pods));
        let [birch, cedar] = [Way::OnLink, Way::Routed].map(|way| Peer {
            way,
            underlay,
            pods,
        });
        Lane {
            rig: self,
            pods,
            underlay,
            pa,
            pb,
            limited,
            birch,
            cedar,
        }
    }

    pub fn lanes(&self, families: &'static [Families]) -> impl Iterator<Item = Lane<'_>> {
        families.iter().map(|&families| self.lane(families))
    }

    /// pa or pb, which the fast path may deliver to.
    pub fn fast_pod_at(&self, address: IpAddr) -> Option<LocalPod> {
        let mut pods = self.local_pods[..2].iter().flat_map(|pod| pod.by_family);
        pods.find(|pod| pod.address == address)
    }

    pub fn pod_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let pods = self.local_pods.iter().flat_map(|pod| pod.by_family);
        pods.map(|pod| pod.address)
    }

    pub fn forget_flows(&self) {
        maps::forget_flows(self.pod_addresses());
        service_maps::forget_all();
    }

    pub fn tunnel_device(&self, underlay: Family) -> Device {
        self.tunnels[underlay as usize]
    }

    pub fn link_to(&self, peer: Peer) -> Link {
        Link {
            from: self.nic.mac,
            to: peer.next_hop_mac(),
        }
    }

    pub fn tunnel_to(&self, peer: Peer) -> Tunnel {
        let mut outer = Flow::new(address::alder(peer.underlay), peer.address());
        outer.to.set_port(VXLAN_PORT);
        Tunnel {
            link: self.link_to(peer),
            outer,
            id: 0,
            ecn: IpEcn::NotEct,
            vxlan: VXLAN_HEADER,
            inner_link: Link {
                from: self.tunnel_device(peer.underlay).mac,
                to: peer.vtep_mac(),
            },
        }
    }

    pub fn tunnel_from(&self, peer: Peer) -> Tunnel {
        self.tunnel_to(peer).with(|tunnel| {
            tunnel.link = tunnel.link.reversed();
            tunnel.inner_link = tunnel.inner_link.reversed();
            tunnel.outer.from.set_ip(peer.address());
            tunnel.outer.to.set_ip(address::alder(peer.underlay));
        })
    }

    /// Call inside the node, whose pins, devices and routes the run uses.
    pub fn run(&self, input: &Input) -> Output {
        let ((verdict, frame, mark), counted) = self.counters.during(|| match input.hook {
            Hook::Pod { ifindex } => run_tc("overlay_pod", ifindex, input),
            Hook::Stack { ifindex } => run_tc("overlay_stack", ifindex, input),
            Hook::NicExit => run_tc("overlay_direct", self.nic.ifindex, input),
            Hook::Wire => run_tc("overlay_wire", self.nic.ifindex, input),
            Hook::SecondWire => run_tc("overlay_wire", self.second_nic.ifindex, input),
            Hook::Xdp => run_xdp(self.nic.ifindex, input),
        });
        Output {
            verdict,
            frame,
            mark,
            counted,
        }
    }
}

/// The rig as the pods of one family see it, with the peers of one underlay.
pub struct Lane<'a> {
    rig: &'a Rig,
    pub pods: Family,
    pub underlay: Family,
    pub pa: LocalPod,
    pub pb: LocalPod,
    pub limited: LocalPod,
    /// On the link.
    pub birch: Peer,
    /// Behind the router.
    pub cedar: Peer,
}

impl Lane<'_> {
    pub fn peer(&self, way: Way) -> Peer {
        Peer { way, ..self.birch }
    }

    /// An open TCP connection from `pa` to `pb`.
    pub fn connection(&self) -> Flow {
        let [from, to] = self.connections[self.pods as usize]
            .each_ref()
            .map(|end| end.local_addr().expect("a bound socket"));
        Flow { from, to }
    }
}

impl Deref for Lane<'_> {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        self.rig
    }
}
