//! The parts of the shipped manifest that an agent needs when it runs as a plain process.

use crate::checks::PATIENCE;
use crate::{ControlPlane, wait_until};

const MANIFEST: &str = include_str!("../../../deploy/overlay.yaml");

impl ControlPlane {
    pub fn install_crds(&self) {
        self.apply_from_manifest(&["Namespace", "CustomResourceDefinition"]);
        self.kubectl(&["wait", "--for=condition=Established", "crd", "--all"]);
    }

    /// Whether RBAC lets the agent make a request, written as for `kubectl auth can-i`.
    pub fn agent_may(&self, request: &str) -> bool {
        let agent = "--as=system:serviceaccount:overlay-system:overlay";
        let mut arguments = vec!["auth", "can-i", agent];
        arguments.extend(request.split(' '));
        let Err(refusal) = self.try_kubectl(&arguments, "") else {
            return true;
        };
        assert!(format!("{refusal:#}").contains("\nno"), "{refusal:#}");
        false
    }

    /// Returns a token of the ServiceAccount, once its rights are in force.
    pub(super) fn install_agent_account(&self) -> String {
        self.apply_from_manifest(&[
            "Namespace",
            "ServiceAccount",
            "ClusterRole",
            "ClusterRoleBinding",
            "Role",
            "RoleBinding",
        ]);
        // The manifest grants this one last.
        wait_until("the agent's rights", PATIENCE, || {
            self.agent_may("create events")
        });
        let request = "create token overlay --namespace=overlay-system --duration=48h";
        self.kubectl(&Vec::from_iter(request.split(' ')))
    }

    fn apply_from_manifest(&self, kinds: &[&str]) {
        let is_wanted =
            |line: &str| (line.strip_prefix("kind: ")).is_some_and(|kind| kinds.contains(&kind));
        let documents = MANIFEST.split("\n---\n");
        let wanted = Vec::from_iter(documents.filter(|text| text.lines().any(is_wanted)));
        let arguments = ["apply", "--validate=false", "-f-"];
        self.kubectl_with_input(&arguments, &wanted.join("\n---\n"));
    }
}
