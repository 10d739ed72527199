//! etcd and the API server, as plain processes on the fabric's router.

use std::net::UdpSocket;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::brief::Brief;
use crate::{Agent, Daemon, Datapath, Fabric, Family, Host, Namespace, Node, POD_NETWORK, http};

pub const SERVICE_NETWORK: &str = "10.96.0.0/16";

const DUAL_STACK_SERVICE_NETWORKS: &str = "10.96.0.0/16,fd96::/112";
const PORT: u16 = 6443;
const ETCD: &str = "127.0.0.1:2379";
const ADMIN_TOKEN: &str = "lab-admin";
const DIRECTORY: &str = "/run/kubernetes";
const ADMIN_KUBECONFIG: &str = "/run/kubernetes/admin.conf";
const AGENT_KUBECONFIG: &str = "/run/kubernetes/overlay.conf";
/// One self-signed certificate serves the API and is its own CA; its key also signs tokens.
const CERTIFICATE: &str = "/run/kubernetes/server.crt";
const KEY: &str = "/run/kubernetes/server.key";
const START_TIMEOUT: Duration = Duration::from_secs(120);

pub struct ControlPlane {
    host: Host,
    service_networks: &'static str,
    agent_token: OnceLock<String>,
    controller_manager: Option<Daemon>,
    api_server: Daemon,
    _etcd: Daemon,
}

impl ControlPlane {
    /// Returns once the API is ready. It enforces RBAC, and runs no controllers.
    pub fn start(fabric: &Fabric) -> Self {
        Self::start_with(fabric, SERVICE_NETWORK)
    }

    /// As [`Self::start`], with a Service range of each family.
    pub fn start_dual_stack(fabric: &Fabric) -> Self {
        Self::start_with(fabric, DUAL_STACK_SERVICE_NETWORKS)
    }

    fn start_with(fabric: &Fabric, service_networks: &'static str) -> Self {
        let host = Host::clone(fabric);
        let tokens = format!("{ADMIN_TOKEN},admin,admin,system:masters\n");
        host.write(format!("{DIRECTORY}/tokens.csv"), &tokens);
        let mut etcd = spawn_etcd(&host);
        // rustls refuses a server certificate that claims to be a CA.
        host.sh(&format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7 \
                 -subj /CN=kubernetes -addext subjectAltName=IP:{},IP:{},IP:10.96.0.1 \
                 -addext basicConstraints=critical,CA:FALSE -keyout {KEY} -out {CERTIFICATE}",
            host.address,
            host.twin(Family::V6).address,
        ));
        // An API server that finds etcd down backs off for a second or more.
        etcd.wait_for("health", START_TIMEOUT, |_| {
            http::expect_ok(&host, ETCD, "/health")
        });
        let mut plane = Self {
            api_server: spawn_api_server(&host, service_networks),
            service_networks,
            agent_token: OnceLock::new(),
            controller_manager: None,
            _etcd: etcd,
            host,
        };
        plane.install_admin_kubeconfig(&plane.host);
        plane.wait_ready();
        plane
    }

    /// Starts these controllers, such as `node-ipam-controller`, which gives each Node a /24.
    pub fn start_controllers(&mut self, controllers: &[&str]) {
        let pod_networks = match self.service_networks {
            SERVICE_NETWORK => POD_NETWORK.to_owned(),
            _ => Family::BOTH.map(Family::pod_network).join(","),
        };
        let mut command = self.host.command("kube-controller-manager");
        command
            .args(["--kubeconfig", ADMIN_KUBECONFIG])
            .args(["--controllers", &controllers.join(",")])
            .args(["--leader-elect=false", "--secure-port=0"])
            .args(["--allocate-node-cidrs", "--cluster-cidr", &pod_networks])
            .args(["--service-cluster-ip-range", self.service_networks])
            .args(["--service-account-private-key-file", KEY])
            .args(["--root-ca-file", CERTIFICATE])
            .arg(format!("--flex-volume-plugin-dir={DIRECTORY}/volumes"));
        self.controller_manager = Some(Daemon::spawn("kube-controller-manager", command));
    }

    /// Kills the API server. etcd keeps the objects.
    pub fn stop_api_server(&mut self) {
        self.api_server.kill();
    }

    pub fn restart_api_server(&mut self) {
        self.stop_api_server();
        self.api_server = spawn_api_server(&self.host, self.service_networks);
        self.wait_ready();
    }

    /// Gives a machine the administrator's kubeconfig, and returns its path there. It is not for
    /// agents: it would hide a right that the manifest lacks.
    pub fn install_admin_kubeconfig(&self, machine: &Namespace) -> &'static str {
        self.install_kubeconfig(machine, ADMIN_KUBECONFIG, ADMIN_TOKEN);
        ADMIN_KUBECONFIG
    }

    /// Gives a machine the kubeconfig of the manifest's ServiceAccount, and returns its path there.
    pub fn install_agent_kubeconfig(&self, machine: &Namespace) -> &'static str {
        let token = self
            .agent_token
            .get_or_init(|| self.install_agent_account());
        self.install_kubeconfig(machine, AGENT_KUBECONFIG, token);
        AGENT_KUBECONFIG
    }

    /// Writes a kubeconfig for any token, such as one from `kubectl create token`.
    pub fn install_kubeconfig(&self, machine: &Namespace, path: &str, token: &str) {
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "lab" } }],
            "users": [{ "name": "lab", "user": { "token": token.trim() } }],
            "clusters": [{ "name": "lab", "cluster": {
                "server": format!("https://{}", self.as_seen_from(machine).at(PORT)),
                "certificate-authority-data": self.host.sh(&format!("base64 -w0 {CERTIFICATE}")),
            }}],
        });
        machine.write(path, &config.to_string());
    }

    /// By its IPv6 address only to a machine that can reach no other.
    fn as_seen_from(&self, machine: &Namespace) -> Host {
        let has_route = |&family: &Family| {
            // Connecting a UDP socket looks the route up, and sends nothing.
            let socket = machine.run(|| UdpSocket::bind((family.unspecified(), 0)));
            socket.is_ok_and(|socket| socket.connect(self.host.twin(family).at(PORT)).is_ok())
        };
        let family = Family::BOTH.into_iter().find(has_route);
        self.host.twin(family.unwrap_or(Family::V4))
    }

    /// Starts an agent that watches this API, and waits until it is ready. Its Node must exist.
    pub fn start_agent(&self, node: &Node, datapath: Datapath) -> Agent {
        self.start_agent_with(node, datapath, &[])
    }

    pub fn start_agent_with(&self, node: &Node, datapath: Datapath, flags: &[&str]) -> Agent {
        let kubeconfig = self.install_agent_kubeconfig(node);
        let datapath = datapath.to_string();
        let usual = ["--kubeconfig", kubeconfig, "--datapath", &datapath];
        Agent::start(node, &[&usual, flags].concat())
    }

    pub fn try_kubectl(&self, arguments: &[&str], input: &str) -> Result<String> {
        kubectl(&self.host, arguments, input)
    }

    pub fn kubectl(&self, arguments: &[&str]) -> String {
        self.kubectl_with_input(arguments, "")
    }

    pub fn kubectl_with_input(&self, arguments: &[&str], input: &str) -> String {
        self.try_kubectl(arguments, input)
            .unwrap_or_else(|error| panic!("{error:#}"))
    }

    /// An object or a list, named as for `kubectl get`: `node/alder`, or `events`.
    pub fn get(&self, resource: &str) -> Value {
        serde_json::from_str(&self.kubectl(&["get", resource, "--output=json"]))
            .expect("kubectl prints JSON")
    }

    fn wait_ready(&mut self) {
        // kubectl is slow to start, and polling with it would take a core from the server.
        self.api_server
            .wait_for_log("Serving securely", START_TIMEOUT);
        for path in ["/readyz", "/api/v1/namespaces/default/services/kubernetes"] {
            self.api_server.wait_for(path, START_TIMEOUT, |_| {
                kubectl(&self.host, &["get", "--raw", path], "")
            });
        }
    }
}

fn kubectl(host: &Host, arguments: &[&str], input: &str) -> Result<String> {
    let command = Brief::new(host, "kubectl").envs([("KUBECONFIG", ADMIN_KUBECONFIG)]);
    (command.args(arguments).stdout(input))
        .with_context(|| format!("kubectl {}", arguments.join(" ")))
}

fn spawn_etcd(host: &Host) -> Daemon {
    let mut command = host.command("etcd");
    command
        .arg(format!("--data-dir={DIRECTORY}/etcd"))
        .arg(format!("--listen-client-urls=http://{ETCD}"))
        .arg(format!("--advertise-client-urls=http://{ETCD}"))
        .arg("--listen-peer-urls=http://127.0.0.1:2380")
        // A lone member still waits out an election before it serves.
        .args(["--heartbeat-interval=20", "--election-timeout=100"]);
    Daemon::spawn("etcd", command)
}

fn spawn_api_server(host: &Host, service_networks: &str) -> Daemon {
    let mut command = host.command("kube-apiserver");
    command
        // Start-up is mostly allocation, so collecting less often shortens it.
        .env("GOGC", "400")
        .arg(format!("--etcd-servers=http://{ETCD}"))
        .arg(format!("--advertise-address={}", host.address))
        .arg(format!("--secure-port={PORT}"))
        .arg(format!("--token-auth-file={DIRECTORY}/tokens.csv"))
        .args([
            "--tls-cert-file",
            CERTIFICATE,
            "--tls-private-key-file",
            KEY,
        ])
        .args(["--service-account-key-file", CERTIFICATE])
        .args(["--service-account-signing-key-file", KEY])
        .arg("--service-account-issuer=https://kubernetes.default.svc")
        .args(["--service-cluster-ip-range", service_networks])
        .args(["--authorization-mode=Node,RBAC", "--allow-privileged"])
        .arg("--enable-priority-and-fairness=false");
    Daemon::spawn("kube-apiserver", command)
}
