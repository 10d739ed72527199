//! A machine that is no node, where an ordinary user runs `overlayctl`.

use std::fs;

use overlay_tests::{Namespace, product_binary};
use serde_json::Value;

use crate::cluster::Cluster;

const OVERLAYCTL: &str = "/run/overlayctl";
const KUBECONFIG: &str = "/run/kubeconfig";
const NOBODY: [&str; 3] = ["--reuid=65534", "--regid=65534", "--clear-groups"];

pub struct Workstation(pub Namespace);

impl Workstation {
    pub fn offline() -> Self {
        Self::on(Namespace::new("workstation"))
    }

    /// Its `KUBECONFIG` is that of an account that can only read.
    pub fn of(cluster: &Cluster) -> Self {
        let reader = "
            {apiVersion: v1, kind: List, items: [
              {apiVersion: v1, kind: ServiceAccount, metadata: {name: reader}},
              {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: reader},
               rules: [{apiGroups: ['*'], resources: ['*'], verbs: [get, list, watch]}]},
              {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding,
               metadata: {name: reader},
               roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: reader},
               subjects: [{kind: ServiceAccount, name: reader, namespace: default}]}]}";
        let plane = &cluster.plane;
        plane.kubectl_with_input(
            &["apply", "--validate=false", "-f-"],
            &format!("---{reader}"),
        );
        let machine = cluster
            .fabric
            .add_host("workstation", [192, 0, 2, 98].into());
        let token = plane.kubectl(&["create", "token", "reader"]);
        plane.install_kubeconfig(&machine, KUBECONFIG, &token);
        machine.sh(&format!("chown 65534 {KUBECONFIG}"));
        Self::on(machine.namespace)
    }

    fn on(machine: Namespace) -> Self {
        // The checkout may be where only its owner can look.
        let binary = product_binary("overlayctl");
        machine.sh(&format!(
            "install -m 755 '{}' {OVERLAYCTL}",
            binary.display()
        ));
        Self(machine)
    }

    /// Returns the file's path.
    pub fn save(&self, bytes: impl AsRef<[u8]>) -> &'static str {
        let (path, bytes) = ("/run/saved-nodes", bytes.as_ref());
        self.0.run(|| fs::write(path, bytes)).unwrap();
        self.0.sh(&format!("chmod 644 {path}"));
        path
    }

    /// What it prints, or its complaint.
    pub fn try_overlayctl(&self, arguments: &[&str]) -> Result<String, String> {
        let mut command = self.0.command("setpriv");
        command
            .env("KUBECONFIG", KUBECONFIG)
            .args(NOBODY)
            .arg(OVERLAYCTL);
        let output = command.args(arguments).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        match output.status.code() {
            Some(0) => Ok(text(output.stdout)),
            Some(1) => Err(text(output.stderr)),
            _ => panic!("overlayctl {arguments:?} crashed: {output:?}"),
        }
    }

    #[track_caller]
    pub fn overlayctl(&self, arguments: &[&str]) -> String {
        self.try_overlayctl(arguments).unwrap()
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.overlayctl(&[arguments, &["--output=json"]].concat())).unwrap()
    }
}
