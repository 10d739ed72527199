//! The HTTP port, the metrics, and the files of deploy/monitoring that use them.

use std::collections::BTreeSet;

use overlay_tests::{NodeSpec, ping};
use serde_json::{Value, json};

use crate::site::{
    assert_mentions, checkout_file, metric, metrics, routed_pair, start, wait_for_health,
};
use crate::views::spoof;

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("overlay_")).collect()
}

fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = checkout_file("deploy/monitoring/dashboard.json")
        .parse()
        .unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = targets.map(|target| target["expr"].as_str().unwrap());
    queries
        .map(|query| query.replace("$__rate_interval", "1m"))
        .collect()
}

#[test]
fn the_metrics_are_right_and_are_those_that_the_rules_dashboard_and_page_name() {
    let network = routed_pair();
    let [alder, cedar] = &network.members;
    ping(&alder.pod, cedar.pod.address).unwrap();
    spoof(&alder.pod, &cedar.pod);
    wait_for_health(&alder.node, "cedar", "up");
    for (series, value) in [
        ("overlay_ready", 1),
        (r#"overlay_packets_total{path="fast",reason="encap"}"#, 1),
        (r#"overlay_bytes_total{path="fast",reason="encap"}"#, 98),
        (r#"overlay_drops_total{reason="spoofed_source"}"#, 3),
        (r#"overlay_kernel_path_drops_total{reason="wrong_node"}"#, 0),
        (r#"overlay_peers{health="up"}"#, 1),
        ("overlay_pod_addresses_used", 1),
        ("overlay_pod_addresses_capacity", 253),
        ("overlay_pod_network_addresses_used", 512),
        ("overlay_pod_network_addresses_capacity", 65_536),
        ("overlay_reconcile_errors_total", 0),
    ] {
        assert_eq!(metric(&alder.agent, series), f64::from(value), "{series}");
    }
    assert!(metric(&alder.agent, "overlay_peer_round_trip_max_seconds") > 0.0);

    let text = metrics(&alder.agent);
    alder.node.write("/run/metrics", &text);
    alder.node.sh("promtool check metrics < /run/metrics");
    let served = metric_names(&text);
    let page = checkout_file("docs/monitoring.md");
    let (page, _) = page.split_once("## Logs").unwrap();
    for (user, text) in [
        (
            "alerts.yaml",
            &checkout_file("deploy/monitoring/alerts.yaml"),
        ),
        ("dashboard.json", &dashboard_queries().join("\n")),
        ("monitoring.md", &page.to_owned()),
    ] {
        let named = metric_names(text);
        let unknown = Vec::from_iter(named.difference(&served));
        assert!(
            !named.is_empty() && unknown.is_empty(),
            "{user} names {unknown:?}"
        );
    }
    let families = text
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    for family in families {
        assert!(
            page.contains(&format!("`{family}`")),
            "monitoring.md lacks {family}"
        );
    }
}

#[test]
fn promtool_accepts_the_rules_and_the_dashboards_queries_and_the_alerts_fire() {
    let scratch = overlay_tests::Namespace::new("promtool");
    let record = |(index, query)| json!({ "record": format!("panel:{index}"), "expr": query });
    let rules = Vec::from_iter(dashboard_queries().into_iter().enumerate().map(record));
    let group = json!({ "groups": [{ "name": "dashboard", "rules": rules }] });
    scratch.write("/run/queries.yaml", &group.to_string());
    let alerts = checkout_file("deploy/monitoring/alerts.yaml");
    scratch.write("/run/alerts.yaml", &alerts);
    let cases = include_str!("alert-cases.yaml");
    scratch.write("/run/cases.yaml", cases);
    scratch.sh(
        "cd /run; promtool check rules alerts.yaml queries.yaml; promtool test rules cases.yaml",
    );
    let names = alerts
        .lines()
        .filter_map(|line| line.trim().strip_prefix("- alert: "));
    let names = Vec::from_iter(names);
    assert_mentions(cases, &names);
    assert_mentions(&checkout_file("docs/monitoring.md"), &names);
}

#[test]
fn the_agent_offers_only_health_and_metrics_and_only_root_can_tap() {
    let network = start([NodeSpec::alder()]);
    let member = &network.members[0];
    for (path, code) in [
        ("/healthz", 200),
        ("/readyz", 200),
        ("/metrics", 200),
        ("/", 404),
        ("/status", 404),
        ("/debug/pprof/", 404),
        ("/metrics/../status.json", 404),
    ] {
        assert_eq!(member.agent.get(path).unwrap().0, code, "{path}");
    }
    // There is no control socket: overlayctl works on files and pins, which the kernel guards.
    let listeners = member
        .node
        .sh("ss --no-header --listening --numeric --tcp --unix");
    assert_eq!(listeners.lines().count(), 1, "{listeners}");
    assert_mentions(&listeners, &["127.0.0.1:9473"]);
    assert_eq!(
        member.node.sh("find /var/lib/overlay ! -type l -perm /022"),
        ""
    );

    let binary = overlay_tests::product_binary("overlayctl");
    member.node.sh(&format!(
        "install -m 755 '{}' /run/overlayctl",
        binary.display()
    ));
    for command in [
        "capture --seconds 1",
        "trace --seconds 1",
        "doctor",
        "uninstall",
    ] {
        let as_nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups";
        let refusal = member
            .node
            .sh(&format!("! {as_nobody} /run/overlayctl {command} 2>&1"));
        assert!(
            refusal.contains("root") || refusal.contains("sudo"),
            "{command}: {refusal}"
        );
    }
}
