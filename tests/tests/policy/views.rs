//! What `overlayctl`, the metrics and the API server show of a node under policy.

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::checks::policy::pods_with;
use overlay_tests::checks::taps::{assert_captures_all, interrupt, listen};
use overlay_tests::checks::{Layout, PATIENCE, assert_mentions};
use overlay_tests::wait_until;
use serde_json::{Value, json};

use crate::explain::run;
use crate::site::{Site, wait_until_fast};

fn check_route_by_name(site: &Site, db: &str) {
    let route = |to: &str| site.nodes[0].try_overlayctl(&["route", "shop/web", to]);
    for to in ["shop/db", db] {
        assert_mentions(&route(to).unwrap(), &[&format!("pod shop/db ({db})")]);
    }
    assert_mentions(&route(&format!("{db}0")).unwrap(), &["which no Pod has"]);
    for unknown in ["shop/nobody", "shop/db,spec.nodeName=x", "shop/"] {
        let error = format!("{:#}", route(unknown).unwrap_err());
        assert_mentions(&error, &[&format!("there is no pod {unknown:?}")]);
    }
}

#[test]
fn a_denied_flow_is_shown_with_both_names_on_both_datapaths() {
    let mut site = Site::start(Layout::IPV4, &[Tc, Kernel]);
    let pods = [(0, "shop/web"), (1, "shop/db")].map(|(node, name)| site.add_pod(node, name));
    check_route_by_name(&site, &pods[1].address.to_string());
    let from_before = listen(&site.nodes[0], "trace --drops --pod shop/web");
    site.policy("shop/deny-ingress", json!({}));
    site.wait_for(
        "the policy",
        &[
            (&pods[0], &pods[1], 81, false),
            (&pods[1], &pods[0], 81, false),
        ],
    );
    wait_until_fast(&site.nodes[0]);
    // nftables judges a ping, and had no rules when that trace began.
    wait_until("the denied ping", PATIENCE, || {
        pods[1].sh(&format!("! ping -c 1 -W 0.1 {}", pods[0].address));
        from_before.log().contains("by nftables")
    });
    interrupt(from_before);
    for (at, [own, other]) in [["shop/web", "shop/db"], ["shop/db", "shop/web"]]
        .into_iter()
        .enumerate()
    {
        let (node, server, client) = (&site.nodes[at], &pods[at], &pods[1 - at]);
        let mut trace = listen(node, "trace --drops --port 80 --count 2");
        // The pod's own attempt is captured, and the other's never reaches it.
        assert_captures_all(node, server, &format!("--pod {own}"), || {
            site.assert(
                "denials",
                &[(client, server, 80, false), (server, client, 81, false)],
            );
        });
        trace.wait_for_log("2 packets shown", PATIENCE);
        assert_mentions(
            &trace.log(),
            &[
                "policy_denied",
                &format!("({other}) -> {} ({own})", server.at(80)),
            ],
        );

        let drops: Vec<Value> = node.overlayctl_json("drops");
        let row = drops
            .iter()
            .find(|row| row["reason"] == "policy_denied")
            .unwrap();
        let flow = &row["flows"][0];
        assert_eq!(
            (
                &flow["source_name"],
                &flow["destination_name"],
                &flow["port"]
            ),
            (&json!(other), &json!(own), &json!(80))
        );
        assert_mentions(
            &node.overlayctl(&["drops"]),
            &["Policy dropped", own, other],
        );
        assert_mentions(&node.overlayctl(&["status"]), &["NetworkPolicy  enforce"]);
        let counter = ["overlay_drops_total", "overlay_kernel_path_drops_total"][at];
        wait_until("the metrics", PATIENCE, || {
            let metrics = site.agents[at].get("/metrics").unwrap().1;
            let denied = metrics.lines().find_map(|line| {
                line.strip_prefix(&format!("{counter}{{reason=\"policy_denied\"}} "))
            });
            denied.unwrap() != "0"
                && metrics.contains("overlay_policy_isolated_pods{direction=\"ingress\"} 1")
        });
        assert_mentions(&node.overlayctl(&["doctor"]), &["No problems"]);
        assert!(!site.agents[at].log().contains("Repaired"));
    }

    // With the agent's own kubeconfig and rights.
    let (alder, db) = (&site.nodes[0], pods[1].address);
    let (code, text) = run(alder, "shop/web shop/db:80");
    assert_eq!(code, 1, "{text}");
    assert_mentions(
        &text,
        &[
            "Isolated by NetworkPolicy shop/deny-ingress",
            &db.to_string(),
        ],
    );
    site.policy(
        "shop/web-to-db",
        json!({ "ingress": [{ "from": [pods_with("app", "web")] }] }),
    );
    let (code, text) = run(alder, &format!("{} {db}:80", pods[0].address));
    assert_eq!(code, 0, "{text}");
    assert_mentions(
        &text,
        &[
            "shop/web",
            "allowed by NetworkPolicy shop/web-to-db, ingress rule 1",
        ],
    );
    assert_mentions(
        &run(alder, &format!("{} shop/web:80", alder.address)).1,
        &["its own pods"],
    );
}

/// How many watches of that resource and scope are open.
fn watches(site: &Site, resource: &str, scope: &str) -> u32 {
    let metrics = site.api.request("GET /metrics", "json", "").unwrap();
    let wanted = [
        &format!("resource=\"{resource}\""),
        &format!("scope=\"{scope}\""),
        "verb=\"WATCH\"",
    ];
    let lines = metrics.lines().filter(|it| {
        it.starts_with("apiserver_longrunning_requests{")
            && wanted.iter().all(|part| it.contains(part))
    });
    lines
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap())
        .sum()
}

#[test]
fn remote_pods_are_watched_only_where_a_local_rule_can_match_them() {
    let mut site = Site::without_agents(Layout::IPV4, 1);
    // The API server's own, once the last test's agents have gone.
    let count = |site: &Site| ["cluster", "namespace"].map(|scope| watches(site, "pods", scope));
    wait_until("no agent's watch", PATIENCE, || count(&site) == [1, 0]);
    site.start_agents(overlay_tests::Build::Current, Layout::IPV4, &[Kernel]);
    let _pod = site.add_pod(0, "shop/web");
    let expect = |what: &str, [cluster, namespace]: [u32; 2]| {
        overlay_tests::wait_for(what, PATIENCE, || {
            let found = count(&site);
            (found == [1 + cluster, namespace])
                .then_some(())
                .ok_or(format!("{found:?}"))
        });
    };
    expect("only this node's pods", [1, 0]);
    let from = |peer: Value| json!({ "ingress": [{ "from": [peer] }] });
    site.policy("bank/far-away", from(json!({ "namespaceSelector": {} })));
    expect("this node's pods once more", [2, 0]);
    site.policy("shop/in", from(pods_with("app", "db")));
    expect("one namespace", [2, 1]);
    let wide = site.policy("shop/in", from(json!({ "namespaceSelector": {} })));
    expect("all pods", [3, 0]);
    site.api.delete(&wide);
    expect("none", [2, 0]);
}
