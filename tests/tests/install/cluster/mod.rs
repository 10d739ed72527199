//! Kubernetes with real kubelets, containerd and runc, inside the lab's namespaces.

mod cgroups;
mod kubelet;
mod workload;

use std::thread;
use std::time::{Duration, Instant};

use overlay_tests::{
    ControlPlane, Daemon, Fabric, Family, Host, KubeProxy, NIC, NodeSpec, ProxyMode, Stack,
    product_binary,
};

pub use self::kubelet::RealNode;
pub use self::workload::{ECHO_PORT, HOST_PORT, RealPod, Workload};
use crate::artifacts::{NAMESPACE, checkout, dist, fixture};

pub const TIMEOUT: Duration = Duration::from_secs(120);

const CONTROLLERS: [&str; 8] = [
    "daemonset-controller",
    "endpointslice-controller",
    "garbage-collector-controller",
    "namespace-controller",
    "node-ipam-controller",
    "node-lifecycle-controller",
    "root-ca-certificate-publisher-controller",
    "serviceaccount-controller",
];

/// Two nodes with overlay's image and no pod network. alder has a BPF file system and its own
/// portmap and bandwidth plugins. birch has neither, and a CNI directory that is not root's.
pub struct Cluster {
    proxies: Vec<KubeProxy>,
    pub nodes: [RealNode; 2],
    _scheduler: Daemon,
    pub plane: ControlPlane,
    pub visitor: Host,
    pub fabric: Fabric,
    started: Instant,
}

impl Cluster {
    pub fn start(stack: Stack) -> Self {
        Self::start_with(stack, &CONTROLLERS)
    }

    pub fn start_without_pod_cidrs() -> Self {
        let others = CONTROLLERS
            .into_iter()
            .filter(|name| !name.contains("ipam"));
        Self::start_with(Stack::IPV4, &Vec::from_iter(others))
    }

    fn start_with(stack: Stack, controllers: &[&str]) -> Self {
        let started = Instant::now();
        let fabric = Fabric::new();
        let [alder, birch] = [NodeSpec::alder(), NodeSpec::birch()]
            .map(|spec| fabric.add_node(&spec.with_stack(stack)));
        // The lab's links lead outside the directory, where a container cannot follow.
        alder.sh("cd /opt/cni/bin; for name in *; do cp --remove-destination $(readlink $name) $name; done");
        birch.sh("umount /sys/fs/bpf; rm /opt/cni/bin/*; chown 1000 /opt/cni/bin");
        // The API server dials a kubelet by its host name.
        let hosts = format!(
            "127.0.0.1 localhost\n{} alder\n{} birch\n",
            alder.address, birch.address
        );
        fabric.write("/run/hosts", &hosts);
        fabric.sh("mount --bind /run/hosts /etc/hosts");

        let mut plane = match stack {
            Stack::IPV4 => ControlPlane::start(&fabric),
            _ => ControlPlane::start_dual_stack(&fabric),
        };
        plane.start_controllers(controllers);
        let mut scheduler = fabric.command("kube-scheduler");
        scheduler
            .args(["--kubeconfig", plane.install_admin_kubeconfig(&fabric)])
            .args(["--leader-elect=false", "--secure-port=0"]);
        let mut cluster = Self {
            proxies: Vec::new(),
            nodes: [alder, birch].map(|node| RealNode::boot(node, &plane)),
            _scheduler: Daemon::spawn("kube-scheduler", scheduler),
            plane,
            visitor: fabric.add_visitor(),
            fabric,
            started,
        };
        cluster.import_image(&fixture("workload-image.tar"));
        let archives = [
            "overlay-image.tar",
            concat!("overlay-", env!("CARGO_PKG_VERSION"), "-oci.tar"),
        ];
        for (node, archive) in cluster.nodes.iter_mut().zip(archives) {
            node.import_image(&dist(archive));
        }
        cluster.wait(&["--for=create", "node/alder"]);
        cluster.wait(&["--for=create", "node/birch"]);
        cluster.wait(&["--for=condition=Ready=false", "node/alder", "node/birch"]);
        cluster
    }

    /// Notes how far a long test has come, and when.
    pub fn passed(&self, what: &str) {
        eprintln!("{:>4} s: {what}", self.started.elapsed().as_secs());
    }

    pub fn import_image(&mut self, archive: &str) {
        for node in &mut self.nodes {
            node.import_image(archive);
        }
    }

    pub fn start_kube_proxy(&mut self, mode: ProxyMode) {
        self.start_kube_proxy_with(mode, &[]);
    }

    pub fn start_kube_proxy_with(&mut self, mode: ProxyMode, flags: &[&str]) {
        let spawn = |node: &RealNode| KubeProxy::spawn_with(&self.plane, node, mode, flags);
        self.proxies = self.nodes.iter().map(spawn).collect();
    }

    pub fn outside_over_ipv6(&self) -> Host {
        self.fabric.twin(Family::V6)
    }

    /// Runs a script as the administrator would, in the checkout.
    pub fn try_shell(&self, script: &str) -> anyhow::Result<String> {
        let kubeconfig = self.plane.install_admin_kubeconfig(&self.fabric);
        let checkout = checkout().display().to_string();
        (self.fabric).try_sh(&format!(
            "export KUBECONFIG={kubeconfig}; cd '{checkout}'\n{script}"
        ))
    }

    pub fn shell(&self, script: &str) -> String {
        (self.try_shell(script)).unwrap_or_else(|error| panic!("{error:#}"))
    }

    pub fn shell_twice(&self, script: &str) {
        self.shell(&format!("{script}\n{script}"));
    }

    pub fn helm(&self, arguments: &str) {
        self.shell(&format!("helm {arguments}"));
    }

    /// `kubectl` in overlay's namespace.
    pub fn kubectl(&self, arguments: &[&str]) -> String {
        self.plane
            .kubectl(&[&["--namespace", NAMESPACE], arguments].concat())
    }

    pub fn wait(&self, arguments: &[&str]) {
        self.plane
            .kubectl(&[&["wait", &timeout_flag()], arguments].concat());
    }

    pub fn wait_for_rollout(&self) {
        self.kubectl(&["rollout", "status", "daemonset/overlay", &timeout_flag()]);
    }

    pub fn wait_until_installed(&self) {
        // A DaemonSet that wants no pods yet counts as rolled out.
        let both_ready = "--for=jsonpath={.status.numberReady}=2";
        self.wait(&["--namespace", NAMESPACE, both_ready, "daemonset/overlay"]);
        self.wait(&["--for=condition=Ready", "node/alder", "node/birch"]);
    }

    /// The name of the node's pod of the DaemonSet.
    pub fn agent_pod(&self, node: &RealNode) -> String {
        let on_node = format!("--field-selector=spec.nodeName={}", node.name());
        let name = self.kubectl(&["get", "pods", &on_node, "--output=name"]);
        name.trim().to_owned()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if !thread::panicking() {
            return;
        }
        for command in [
            "get nodes,pods --all-namespaces --output=wide",
            "get events --all-namespaces --field-selector=type=Warning",
        ] {
            let output = self
                .plane
                .try_kubectl(&command.split(' ').collect::<Vec<_>>(), "");
            eprintln!("{}", output.unwrap_or_else(|error| format!("{error:#}")));
        }
        for node in &self.nodes {
            // For a test that lost a packet.
            let drops = node.try_sh(&format!(
                "'{}' status; nft list counters; ip -s -s link; ethtool -S {NIC}; nstat -as",
                product_binary("overlayctl").display()
            ));
            eprintln!("{}", drops.unwrap_or_else(|error| format!("{error:#}")));
            let logs = node.try_sh(&format!("tail -n 40 /var/log/pods/{NAMESPACE}_*/*/*.log"));
            eprintln!("{}", logs.unwrap_or_else(|error| format!("{error:#}")));
        }
    }
}

fn timeout_flag() -> String {
    format!("--timeout={}s", TIMEOUT.as_secs())
}
