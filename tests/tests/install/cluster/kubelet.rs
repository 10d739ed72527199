//! A lab node that runs containerd and a kubelet.

use std::fs::{self, File};
use std::net::IpAddr;
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::unistd::Pid;
use overlay_tests::{ControlPlane, Daemon, Host, Node};

use super::TIMEOUT;
use super::cgroups::Cgroups;

pub struct RealNode {
    init: Daemon,
    _cgroups: Cgroups,
    node: Node,
}

impl RealNode {
    /// Starts it without waiting.
    pub fn boot(node: Node, plane: &ControlPlane) -> Self {
        let cgroups = Cgroups::new();
        node.write("/run/node/mount-cgroups.sh", &cgroups.mount_script);
        node.write("/run/node/containerd.toml", include_str!("containerd.toml"));
        node.write("/run/node/kubelet.yaml", include_str!("kubelet.yaml"));
        node.sh("mount -t tmpfs tmpfs /var/log
             rm -f /etc/machine-id /etc/resolv.conf
             tr -d - < /proc/sys/kernel/random/uuid > /etc/machine-id
             touch /etc/resolv.conf
             mount --make-rshared /");
        let addresses = Vec::from_iter(node.spec.addresses().iter().map(IpAddr::to_string));
        let mut command = node.command("unshare");
        command
            .args(["--pid", "--mount", "--ipc", "--cgroup", "--kill-child"])
            .args([
                "--propagation=unchanged",
                "sh",
                "-c",
                include_str!("boot.sh"),
                "init",
            ])
            .args(["--kubeconfig", plane.install_admin_kubeconfig(&node)])
            .arg("--config=/run/node/kubelet.yaml")
            .arg(format!("--node-ip={}", addresses.join(",")));
        cgroups.adopt(&mut command);
        Self {
            init: Daemon::spawn(
                &format!("containerd and kubelet on {}", node.name()),
                command,
            ),
            _cgroups: cgroups,
            node,
        }
    }

    pub fn import_image(&mut self, archive: &str) {
        self.init.wait_for("containerd's socket", TIMEOUT, |_| {
            self.node.try_sh("test -S /run/containerd/containerd.sock")
        });
        self.sh(&format!("ctr --namespace k8s.io images import '{archive}'"));
    }

    /// Those of the host's network whose command lines begin like this, with NUL between words.
    pub fn processes(&self, command: &str) -> Vec<Pid> {
        let identity = |path: PathBuf| fs::metadata(path).ok().map(|file| file.ino());
        let own = identity(self.net_path()).expect("the node has a network");
        let all = fs::read_dir("/proc").expect("/proc is mounted").flatten();
        let matching = all.filter(|entry| {
            identity(entry.path().join("ns/net")) == Some(own)
                && fs::read(entry.path().join("cmdline"))
                    .is_ok_and(|line| line.starts_with(command.as_bytes()))
        });
        matching
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw))
            .collect()
    }

    /// The network stack of the pod with this address, for the lab's traffic helpers.
    pub fn pod_network(&self, name: &str, address: IpAddr) -> Host {
        let namespaces = self
            .list("/run/netns")
            .expect("containerd names its namespaces");
        let has_address = |namespace: &&String| {
            let listing = self.try_sh(&format!("ip -n {namespace} address show to {address}"));
            listing.is_ok_and(|text| !text.is_empty())
        };
        let found = namespaces.iter().find(has_address);
        let found = found.unwrap_or_else(|| panic!("no pod on {} has {address}", self.name()));
        let handle = self.run(|| File::open(format!("/run/netns/{found}")));
        let namespace = self.with_network(name, handle.expect("the namespace still exists"));
        Host { namespace, address }
    }
}

impl Deref for RealNode {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}
