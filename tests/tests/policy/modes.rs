//! The mode is decided once for a cluster, and no upgrade or rollback costs traffic.

use overlay_tests::Build::{Current, Released};
use overlay_tests::Datapath::Tc;
use overlay_tests::checks::live::{problem, wait_for_problem};
use overlay_tests::checks::policy::pod_object;
use overlay_tests::checks::{Layout, PATIENCE, Way, assert_mentions, exchange};
use overlay_tests::{Datapath, NumberedStream, wait_until};
use serde_json::{Value, json};

use crate::site::{Site, has_policy_rules, wait_until_fast};

fn record(site: &Site) -> Value {
    let path = "GET /api/v1/namespaces/overlay-system/configmaps/overlay-network-policy";
    let text = overlay_tests::wait_for("the record", PATIENCE, || {
        site.api.request(path, "json", "")
    });
    serde_json::from_str::<Value>(&text).unwrap()["data"].take()
}

#[test]
fn a_dormant_default_deny_is_audited_after_an_upgrade_and_a_rollback_leaves_no_rule() {
    let mut site = Site::without_agents(Layout::IPV4, 2);
    site.start_agents(Released, Layout::IPV4, &[Tc, Tc]);
    let [client, server] =
        [(0, "shop/client"), (1, "shop/server")].map(|(node, name)| site.add_pod(node, name));
    let [alder, birch] = [0, 1].map(|at| site.nodes[at].clone());
    site.deny_all("shop");
    let stream = NumberedStream::start(&client, &server);
    site.agents
        .iter_mut()
        .for_each(|agent| agent.restart_as(Current));
    let (_, fix) = wait_for_problem(&alder, "PolicyAuditOnly");
    wait_for_problem(&birch, "PolicyAuditOnly");
    assert_eq!(record(&site)["mode"], "audit");
    assert_mentions(
        record(&site)["reason"].as_str().unwrap(),
        &["NetworkPolicy shop/deny-all", "shop/client"],
    );
    let late = site.add_pod(0, "shop/late");
    site.assert(
        "audit",
        &[
            (&client, &server, 80, true),
            (&late, &server, 81, true),
            (&server, &late, 80, true),
        ],
    );
    for counts in exchange(&client, &server, [&alder, &birch]) {
        counts.assert_only(
            Way::Tunnel,
            Datapath::Kernel,
            "an audited pod, which another enforcer must see",
        );
    }
    stream.finish().assert_lossless();
    wait_until("the list", PATIENCE, || {
        site.assert("audit", &[(&late, &server, 81, true)]);
        birch
            .overlayctl(&["drops"])
            .contains(&format!("shop/late ({})", late.address))
    });
    assert_mentions(
        &birch.overlayctl(&["drops"]),
        &["would drop", &format!("shop/server ({})", server.at(81))],
    );
    let metrics = site.agents[1].get("/metrics").unwrap().1;
    assert_mentions(&metrics, &["overlay_policy_mode{mode=\"audit\"} 1"]);
    assert!(
        !metrics.contains("overlay_policy_audited_packets_total 0")
            && !metrics.contains("audited_packets_total{} 0")
    );

    let command = fix
        .split('`')
        .find(|text| text.starts_with("kubectl"))
        .unwrap();
    let kubeconfig = site.plane.install_admin_kubeconfig(&site.fabric);
    site.fabric
        .sh(&format!("KUBECONFIG={kubeconfig} {command}"));
    site.wait_for(
        "the printed command",
        &[(&client, &server, 80, false), (&server, &late, 80, false)],
    );
    wait_until("no warning", PATIENCE, || {
        problem(&alder, "PolicyAuditOnly").is_none()
    });
    site.nodes.iter().for_each(wait_until_fast);

    // Policies now select running pods, so deciding anew would give audit.
    site.plane.kubectl(&[
        "delete",
        "configmaps",
        "--all",
        "--namespace",
        "overlay-system",
    ]);
    assert_eq!(record(&site)["mode"], "enforce");
    assert!(
        !site
            .plane
            .agent_may("patch configmaps --namespace=overlay-system")
    );

    site.agents[0].kill();
    let closed = site.add_pod(0, "shop/closed");
    site.agents[0].restart_as(Released);
    site.agents[1].set_flag("--network-policy", "off");
    site.agents[1].restart();
    site.wait_for(
        "the rollback",
        &[
            (&client, &server, 80, true),
            (&server, &closed, 80, true),
            (&closed, &late, 80, true),
        ],
    );
    assert!(!has_policy_rules(&alder) && !has_policy_rules(&birch));
    assert!(!alder.exists("/sys/fs/bpf/overlay/flows-v1-policy"));
}

#[test]
fn a_new_cluster_and_one_that_calico_guarded_enforce_and_one_from_flannel_audits() {
    let running = |labels| pod_object("shop/old", "birch", labels, &[[10, 71, 9, 9].into()]);
    let mut of_calico = running(json!({}));
    of_calico["metadata"]["annotations"] = json!({ "cni.projectcalico.org/podIP": "10.71.9.9/32" });
    let mut canal = pod_object("mail/canal", "birch", json!({ "k8s-app": "canal" }), &[]);
    canal["spec"]["hostNetwork"] = true.into();
    for (pods, mode) in [
        (
            vec![pod_object("shop/pending", "birch", json!({}), &[])],
            "enforce",
        ),
        (vec![of_calico], "enforce"),
        (vec![running(json!({})), canal], "enforce"),
        (vec![running(json!({}))], "audit"),
    ] {
        let mut site = Site::without_agents(Layout::IPV4, 1);
        site.deny_all("shop");
        pods.iter().for_each(|pod| site.api.apply(pod));
        site.start_agents(Current, Layout::IPV4, &[Datapath::Kernel]);
        let [client, server] = ["shop/client", "bank/server"].map(|name| site.add_pod(0, name));
        site.assert(mode, &[(&client, &server, 80, mode == "audit")]);
        assert_eq!(record(&site)["mode"], mode, "{pods:?}");
    }
}
