//! What `overlayctl` and the metrics say about Services.

use overlay_tests::checks::services::{ECHO_PORT, NatMaps, TIMEOUT};
use overlay_tests::checks::{PATIENCE, assert_mentions};
use overlay_tests::{Daemon, Protocol, product_binary, wait_until};
use serde_json::Value;

use crate::site::{WITNESS_PORT, Witness, expose, expose_backends, land, start_plain};

#[test]
fn every_view_names_the_service_and_who_translates_it() {
    let mut site = start_plain();
    let [service, _] = expose_backends(&mut site, ECHO_PORT);
    let own = site.near.add_pod("own");
    let _server = Witness::start(&own, WITNESS_PORT);
    let hairpin = expose(&mut site, "own", WITNESS_PORT, &[&own]);
    let (node, name, to) = (
        &site.near,
        format!("default/{}", service.name),
        service.cluster_address,
    );
    let backend = site.remote.pod.at(ECHO_PORT).to_string();

    let table = node.overlayctl(&["services", &service.name]);
    assert_mentions(
        &table,
        &[
            &name,
            &format!("{to}/TCP"),
            &format!("{to}/UDP"),
            &backend,
            "eBPF",
        ],
    );
    assert_eq!(table.lines().count(), 3, "{table}");
    let api = node.overlayctl(&["services", "default/kubernetes"]);
    assert_mentions(
        &api,
        &[
            "10.96.0.1:443/TCP",
            "kube-proxy: a backend is outside the pod network",
        ],
    );
    let error = node.try_overlayctl(&["services", "nonsense"]).unwrap_err();
    assert_mentions(
        &format!("{error:#}"),
        &["\"nonsense\"", "`overlayctl services` lists"],
    );

    for destination in [
        to.to_string(),
        format!("svc/{name}"),
        format!("svc/{name}:80"),
    ] {
        let route = node.overlayctl(&["route", "client", &destination]);
        assert_mentions(
            &route,
            &["fast path", &name, "translated by eBPF", &backend],
        );
    }
    let route = node.overlayctl(&["route", "client", "10.96.0.1:443", "--output", "json"]);
    assert_eq!(
        serde_json::from_str::<Value>(&route).unwrap()["path"],
        "kernel"
    );
    assert_mentions(&route, &["default/kubernetes", "hostNetwork"]);

    let mut command = node.command(product_binary("overlayctl"));
    command.args(["trace", "--reason", "service_hairpin"]);
    let mut trace = Daemon::spawn("trace", command);
    trace.wait_for_log("Listening", PATIENCE);
    own.run(|| land(Protocol::Tcp, hairpin.cluster_address, TIMEOUT))
        .unwrap();
    trace.wait_for_log(&format!("(Service default/{})", hairpin.name), PATIENCE);

    let _connections = site.dial_services(&[service.clone(), service]);
    wait_until("the metrics", PATIENCE, || {
        let (_, metrics) = site.agents[0].get("/metrics").unwrap();
        let value = |series: &str| {
            let line = metrics.lines().find_map(|line| line.strip_prefix(series));
            line.expect(series).trim().parse::<f64>().unwrap()
        };
        assert_eq!(value("overlay_services_translating "), 1.0);
        assert_eq!(
            value(r#"overlay_service_flows_total{by="ebpf",reason="service_opened"}"#),
            4.0
        );
        assert_eq!(
            value(r#"overlay_service_flows_total{by="kube-proxy",reason="service_hairpin"}"#),
            1.0
        );
        assert!(value(r#"overlay_service_packets_total{direction="reply"}"#) >= 4.0);
        assert!(value(r#"overlay_service_frontends{by="ebpf"}"#) >= 6.0);
        assert!(value(r#"overlay_service_frontends{by="kube-proxy"}"#) >= 1.0);
        value(r#"overlay_map_entries{map="nat_flows_v4"}"#) >= 4.0
    });
    let dump = node.sh(&format!(
        "bpftool map dump pinned {}/nat_flows_v4",
        NatMaps::directory()
    ));
    assert_mentions(
        &dump,
        &["\"backend_port\": 8080", "\"destination_port\": 80"],
    );
}
