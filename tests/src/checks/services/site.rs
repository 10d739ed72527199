//! Two nodes with kube-proxy. Each test has its own, and all share one control plane.

use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, UdpSocket};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering};

use serde_json::json;

use crate::checks::{Layout, PATIENCE};
use crate::{
    Agent, Build, Connection, ControlPlane, Datapath, EchoServer, Fabric, Family, Flannel, Host,
    KubeProxy, Node, NodeSpec, Pod, PodSpec, Protocol, ProxyMode, Service, seen_as,
};

pub const ECHO_PORT: u16 = 8080;
/// Nothing listens here unless a test does.
pub const QUIET_PORT: u16 = 9000;

struct Shared {
    plane: ControlPlane,
    visitor: Host,
    fabric: Fabric,
}

/// Never dropped: its daemons and namespaces end with the process.
static SHARED: LazyLock<Shared> = LazyLock::new(|| {
    let fabric = Fabric::new();
    Shared {
        plane: ControlPlane::start_dual_stack(&fabric),
        visitor: fabric.add_dual_stack_visitor(),
        fabric,
    }
});

fn serial() -> u8 {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A pod with an echo server, which a hostPort also leads to.
pub struct Backend {
    pub pod: Pod,
    pub host_port: u16,
    _servers: Vec<EchoServer>,
}

impl Backend {
    fn start(node: &Node, name: &str, host_port: u16) -> Self {
        let spec = PodSpec::new(name)
            .host_port(Protocol::Tcp, host_port, ECHO_PORT)
            .host_port(Protocol::Udp, host_port, ECHO_PORT);
        let pod = node.try_add_pod(spec).unwrap();
        // Otherwise only the first few closed ports would be reported.
        pod.set_net_sysctl("ipv4/icmp_ratelimit", "0");
        pod.set_net_sysctl("ipv6/icmp/ratelimit", "0");
        let serve = |family| EchoServer::start(&pod.using(family), ECHO_PORT);
        Self {
            _servers: node.spec.pod_families().map(serve).collect(),
            pod,
            host_port,
        }
    }
}

/// `client` and `neighbour` run on `near`, and `remote` on `far`. All go by one family at a time.
pub struct Site {
    pub layout: Layout,
    pub client: Pod,
    pub neighbour: Backend,
    pub remote: Backend,
    pub near: Node,
    pub far: Node,
    pub agents: Vec<Agent>,
    pub proxies: [KubeProxy; 2],
}

impl Site {
    pub fn start(datapath: Datapath, mode: ProxyMode) -> Self {
        Self::start_in(Layout::IPV4, datapath, mode)
    }

    pub fn start_in(layout: Layout, datapath: Datapath, mode: ProxyMode) -> Self {
        Self::with_network(layout, mode, |nodes| {
            let specs = nodes.map(|node| node.spec.clone());
            let start =
                |node| Agent::start_on_nodes_file_with(node, &specs, datapath, layout.flags());
            nodes.map(start).into()
        })
    }

    /// The agents of `near` and `far` follow the API, and so see the nodes of all other sites too.
    pub fn start_on_api(
        build: Build,
        layout: Layout,
        datapaths: [Datapath; 2],
        mode: ProxyMode,
    ) -> Self {
        Self::with_network(layout, mode, |nodes| {
            let start = |(node, datapath): (&Node, Datapath)| {
                let kubeconfig = SHARED.plane.install_agent_kubeconfig(node);
                let flags = [
                    "--kubeconfig",
                    kubeconfig,
                    "--datapath",
                    &datapath.to_string(),
                ];
                let mut agent = Agent::spawn_as(build, node, &[&flags, layout.flags()].concat());
                agent.wait_ready();
                agent
            };
            nodes.into_iter().zip(datapaths).map(start).collect()
        })
    }

    pub fn on_flannel(layout: Layout, mode: ProxyMode) -> Self {
        Self::with_network(layout, mode, |nodes| {
            match layout.direct_routing {
                true => Flannel::install_direct_mesh(&nodes),
                false => drop(Flannel::install_mesh(&nodes)),
            }
            Vec::new()
        })
    }

    fn with_network(
        layout: Layout,
        mode: ProxyMode,
        install: impl FnOnce([&Node; 2]) -> Vec<Agent>,
    ) -> Self {
        let [near, far] = ["near", "far"].map(|role| {
            let number = serial();
            let spec = NodeSpec::new(
                &format!("{role}-{number}"),
                &format!("192.0.2.{}", 100 + number),
                &format!("10.71.{number}.0/24"),
            )
            .with_stack(layout.stack);
            let node = SHARED.fabric.add_node(&spec);
            // On a loaded machine an idle flow could otherwise end before its test does.
            node.set_net_sysctl("netfilter/nf_conntrack_udp_timeout", "120");
            node
        });
        let items = [&near, &far].map(|node| node.spec.to_json());
        SHARED
            .plane
            .create(&json!({ "apiVersion": "v1", "kind": "List", "items": items }));
        let proxies = [&near, &far].map(|node| KubeProxy::spawn(&SHARED.plane, node, mode));
        Self {
            layout,
            agents: install([&near, &far]),
            client: near.add_pod("client"),
            neighbour: Backend::start(&near, "neighbour", 7001),
            remote: Backend::start(&far, "remote", 7002),
            near,
            far,
            proxies,
        }
    }

    pub fn family(&self) -> Family {
        self.client.family()
    }

    /// Makes every pod and node go by its address of that family, and later Services too.
    pub fn use_family(&mut self, family: Family) {
        for pod in [
            &mut self.client,
            &mut self.neighbour.pod,
            &mut self.remote.pod,
        ] {
            pod.switch_to(family);
        }
        [self.near, self.far] = [&self.near, &self.far].map(|node| node.using(family));
    }

    /// A machine outside the cluster.
    pub fn visitor(&self) -> Host {
        SHARED.visitor.twin(self.family())
    }

    pub fn plane(&self) -> &'static ControlPlane {
        &SHARED.plane
    }

    /// One that no other site has.
    pub fn service_name(&self, label: &str) -> String {
        format!("{}-{label}-{}", self.near.name(), self.family().name()).to_lowercase()
    }

    pub fn backends(&self) -> [&Pod; 2] {
        [&self.remote.pod, &self.neighbour.pod]
    }

    /// A Service for each of [`Self::backends`], in the same order.
    pub fn expose_backends(&mut self, port: u16) -> [Service; 2] {
        let pods = [&self.remote.pod, &self.neighbour.pod];
        let names = pods.map(|pod| self.service_name(&format!("{}-{port}", pod.name())));
        let each = [0, 1].map(|at| (names[at].as_str(), &pods[at..=at]));
        let services = SHARED.plane.create_services(self.family(), port, each);
        for proxy in &mut self.proxies {
            for (service, pod) in services.iter().zip(pods) {
                proxy.wait_for_service(service, &[pod]);
            }
        }
        services
    }

    /// A Service that leads to `port` of these pods, once kube-proxy has it.
    pub fn expose(&mut self, label: &str, port: u16, backends: &[&Pod]) -> Service {
        let name = self.service_name(label);
        let [service] = (SHARED.plane).create_services(self.family(), port, [(&name, backends)]);
        self.proxies[0].wait_for_service(&service, backends);
        service
    }

    /// A Service for `remote` with `externalTrafficPolicy: Local`.
    pub fn expose_remote_locally(&mut self) -> Service {
        let backends = [&self.remote.pod];
        let name = self.service_name("local");
        let [service] = SHARED
            .plane
            .create_services(self.family(), ECHO_PORT, [(&name, &[])]);
        let policy = json!({ "spec": { "externalTrafficPolicy": "Local" } });
        SHARED.plane.patch(&format!("service/{name}"), &policy);
        // The backend comes last, so that rules which lead to it also have the policy.
        SHARED.plane.set_backends(&service, &backends);
        for proxy in &mut self.proxies {
            proxy.wait_for_service(&service, &backends);
        }
        service
    }

    pub fn switch_to(&mut self, datapaths: [Datapath; 2]) {
        for (agent, datapath) in self.agents.iter_mut().zip(datapaths) {
            agent.switch_to(datapath);
        }
    }

    /// Used TCP and UDP connections from `client` straight to each backend.
    pub fn dial_backends(&self) -> Vec<Connection> {
        self.dial(self.backends().map(|pod| pod.at(ECHO_PORT)))
    }

    /// Used TCP and UDP connections from `client` to each Service.
    pub fn dial_services(&self, services: &[Service; 2]) -> Vec<Connection> {
        self.dial(services.each_ref().map(|service| service.cluster_address))
    }

    fn dial(&self, targets: [SocketAddr; 2]) -> Vec<Connection> {
        let open = |to| Protocol::BOTH.map(|how| Connection::open(how, &self.client, to).unwrap());
        let connections: Vec<_> = targets.into_iter().flat_map(open).collect();
        assert_work(&connections);
        connections
    }

    /// The `services` lead to [`QUIET_PORT`], which is closed.
    #[track_caller]
    pub fn assert_closed_ports_refuse(&self, services: &[Service; 2]) {
        let translated = services.iter().map(|service| service.cluster_address);
        for to in translated.chain(self.backends().map(|pod| pod.at(QUIET_PORT))) {
            for protocol in Protocol::BOTH {
                let error = seen_as(protocol, &self.client, to).map_err(|error| error.kind());
                assert_eq!(
                    error,
                    Err(ErrorKind::ConnectionRefused),
                    "{protocol:?} to {to}"
                );
            }
        }
    }

    /// Whether both directions of a connection of `client` skip its node's stack.
    pub fn is_fast(&self, connection: &Connection) -> bool {
        const ROUND_TRIPS: u64 = 20;
        let before = self.near.status().fast_packets();
        for _ in 0..ROUND_TRIPS {
            connection.echo(100).unwrap();
        }
        self.near.status().fast_packets() - before >= 2 * ROUND_TRIPS
    }
}

#[track_caller]
pub fn assert_work(connections: &[Connection]) {
    for connection in connections {
        if let Err(error) = connection.echo(1000) {
            panic!("{connection} is broken: {error}");
        }
    }
}

/// Closes those that are TCP, with no data first.
#[track_caller]
pub fn assert_close_cleanly(connections: Vec<Connection>) {
    for connection in connections {
        let name = connection.to_string();
        if connection.protocol() == Protocol::Tcp
            && let Err(error) = connection.close()
        {
            panic!("{name} does not close: {error}");
        }
    }
}

/// A UDP request to a Service that the backend has read and not yet answered.
pub struct PendingReply {
    client: Connection,
    server: UdpSocket,
    asker: SocketAddr,
}

impl PendingReply {
    /// One for each Service, which must lead to [`QUIET_PORT`].
    pub fn ask_each(site: &Site, services: &[Service; 2]) -> Vec<Self> {
        let ask = |(service, pod): (&Service, &Pod)| -> io::Result<Self> {
            let server = pod.run(|| UdpSocket::bind(pod.at(QUIET_PORT)))?;
            server.set_read_timeout(Some(PATIENCE))?;
            let client = Connection::open(Protocol::Udp, &site.client, service.cluster_address)?;
            client.socket.send(b"question")?;
            let (_, asker) = server.recv_from(&mut [0; 16])?;
            Ok(Self {
                client,
                server,
                asker,
            })
        };
        let pairs = services.iter().zip(site.backends());
        pairs.map(|pair| ask(pair).unwrap()).collect()
    }

    /// The client's socket is connected, so it takes a reply only from the Service's address.
    #[track_caller]
    pub fn assert_arrives(&self) {
        self.server.send_to(b"answer", self.asker).unwrap();
        let mut answer = [0; 6];
        if let Err(error) = (&self.client.socket).read_exact(&mut answer) {
            panic!("{} gets no late reply: {error}", self.client);
        }
        assert_eq!(&answer, b"answer");
    }
}
