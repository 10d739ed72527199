//! The role `overlay-viewer`, against a real API server. Its pod is on no node, so no command runs.

use overlay_tests::checks::assert_mentions;
use overlay_tests::checks::policy::pod_object;
use serde_json::json;

use crate::admission::render;
use crate::cluster::{Cluster, poll_until};

/// The server's answer to an exec that RBAC and admission have let through.
const ADMITTED: &str = "does not have a host assigned";
const REFUSED: &str = "ValidatingAdmissionPolicy 'overlay-viewer'";
const MANUAL: &str = include_str!("../../../docs/security.md");

fn install_and_bind(cluster: &Cluster) {
    let viewer = render(cluster, "viewer.yaml", "");
    (cluster.plane).kubectl_with_input(&["apply", "--validate=false", "-f-"], &viewer);
    let bindings = (MANUAL.lines()).filter(|line| line.contains("binding overlay-viewer"));
    let own_roles = [
        "-n overlay-system create role exec --verb=get,create --resource=pods/exec",
        "-n overlay-system create rolebinding exec --role=exec --user=local",
        "-n overlay-system create role patch --verb=patch --resource=daemonsets --resource-name=overlay",
        "-n overlay-system create rolebinding patch --role=patch --user=patcher",
        "-n overlay-system create role pods --verb=create --resource=pods",
        "-n overlay-system create rolebinding pods --role=pods --user=creator",
        "create clusterrole exec --verb=get,create --resource=pods/exec",
        "create clusterrolebinding exec --clusterrole=exec --user=everywhere",
    ];
    for command in bindings.chain(own_roles) {
        let words = command.trim_start_matches("kubectl ").split(' ');
        cluster.plane.kubectl(&Vec::from_iter(words));
    }
    // This makes the ServiceAccount.
    cluster.plane.install_agent_kubeconfig(&cluster.fabric);
    let mut pod = pod_object("overlay-system/viewed", "", json!({}), &[]);
    pod["spec"]["serviceAccountName"] = "overlay".into();
    pod["spec"]["containers"] =
        json!([{ "name": "agent", "image": "none" }, { "name": "other", "image": "none" }]);
    cluster.plane.create(&pod);
}

#[test]
fn a_viewer_runs_only_commands_that_read_and_others_keep_their_rights() {
    let cluster = Cluster::borrow();
    install_and_bind(&cluster);
    let exec = |user: &str, method: &str, options: &str, command: &str| {
        let argv = command
            .split(' ')
            .map(|word| format!("&command={}", word.replace('=', "%3D")));
        let path = format!(
            "/api/v1/namespaces/overlay-system/pods/viewed/exec?stdout=true&{options}{}",
            String::from_iter(argv)
        );
        let request = format!("{method} --raw {path} --as={user}");
        let answer = (cluster.plane).try_kubectl(&Vec::from_iter(request.split(' ')), "");
        format!("{:#}", answer.expect_err("the pod is on no node"))
    };
    const VIEWER: &str = "ann --as-group=support";
    const AGENT: &str = "container=agent";
    let view = |command: &str| exec(VIEWER, "get", AGENT, command);
    poll_until("the policy", || view("sh").contains(REFUSED));

    for arguments in [
        "status",
        "doctor",
        "route shop/web svc/shop/db:80",
        "trace --until-stdin-closes --drops --pod=a/b --port=1 --count=1 --seconds=1 --reason=c",
    ] {
        let answer = view(&format!("overlayctl --output=json {arguments}"));
        assert_mentions(&answer, &[ADMITTED]);
    }
    for (command, words) in [
        ("overlayctl", "may run only"),
        ("overlayctl status", "may run only"),
        ("iptables --output=json status", "may run only"),
        ("overlayctl --output=json uninstall", "may run only"),
        ("overlayctl --output=json rotate-key", "may run only"),
        (
            "overlayctl --output=json capture",
            "the contents of packets",
        ),
        (
            "overlayctl --output=json doctor --state-dir=/a",
            "only the flags",
        ),
        ("overlayctl --output=json status -w", "only the flags"),
    ] {
        assert_mentions(&view(command), &[REFUSED, words]);
    }
    let status = "overlayctl --output=json status";
    for options in ["container=other", "container=", "container=agent&tty=true"] {
        let answer = exec(VIEWER, "get", options, status);
        assert_mentions(&answer, &[REFUSED, "only in the container agent"]);
    }
    for (command, answer) in [(status, ADMITTED), ("sh", REFUSED)] {
        let with_input = "container=agent&stdin=true";
        assert_mentions(&exec(VIEWER, "create -f-", with_input, command), &[answer]);
    }
    for user in [
        "local",
        "patcher --as-group=support",
        "creator --as-group=support",
        "everywhere --as-group=support",
    ] {
        assert_mentions(&exec(user, "get", AGENT, "sh"), &[ADMITTED]);
    }

    let get = |what: &str| {
        let request = format!("get {what} --as={VIEWER}");
        (cluster.plane).try_kubectl(&Vec::from_iter(request.split(' ')), "")
    };
    get(
        "-A nodes,namespaces,pods,services,endpointslices,servicecidrs,subnetclaims,ippools,events",
    )
    .unwrap();
    get("-n overlay-system daemonsets,configmaps").unwrap();
    for what in ["-n overlay-system secrets", "-n kube-system configmaps"] {
        assert_mentions(&format!("{:#}", get(what).unwrap_err()), &["forbidden"]);
    }
    let unguarded = render(&cluster, "viewer.yaml", "--set admissionPolicy=false");
    assert!(unguarded.contains("pods/log") && !unguarded.contains("pods/exec"));
}
