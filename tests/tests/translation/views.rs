//! What `overlayctl` and the metrics say about Services.

use overlay_tests::checks::services::{ECHO_PORT, NatMaps, Site, TIMEOUT};
use overlay_tests::checks::taps::{assert_captures_all, listen};
use overlay_tests::checks::{PATIENCE, assert_mentions};
use overlay_tests::{Connection, Datapath, Offloads, Protocol, Service, ping, wait_until};
use serde_json::Value;

use crate::site::{WITNESS_PORT, Witness, expose, expose_backends, land, set_mode, start_plain};

#[test]
fn every_view_names_the_service_and_who_translates_it() {
    let mut site = start_plain();
    let services = expose_backends(&mut site, ECHO_PORT);
    let service = services[0].clone();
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

    let no_service = "10.96.0.254";
    for (destination, words) in [
        (no_service.to_owned(), "no Service has it"),
        (format!("svc/{name}:81"), "has no port 81; it has 80"),
        ("svc/default/nonsense".into(), "knows no Service"),
    ] {
        let error = node.try_overlayctl(&["route", "client", &destination]);
        assert_mentions(&format!("{:#}", error.unwrap_err()), &[words]);
    }

    let mut trace = listen(node, "trace --reason service_hairpin");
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

    check_capture(&site, &services);
    site.agents[0].switch_to(Datapath::Xdp);
    site.near.wait_for_ebpf(&services);
    // XDP cannot tell that a veth has left a checksum unfinished, as no NIC does.
    site.far.set_offloads(Offloads::Off);
    check_capture(&site, &services);
    // The hook that goes must not count as one that has yet to get the new programs.
    site.agents[0].switch_to(Datapath::Tc);
    site.near.wait_for_ebpf(&services);
    set_mode(&mut site, "off");
    wait_until("route to say that it cannot tell", PATIENCE, || {
        let route = site.near.try_overlayctl(&["route", "client", no_service]);
        route.is_ok_and(|text| text.contains("cannot tell") && text.contains("--services off"))
    });
}

/// The client's packets by every way, so with each Service's address and not its backend's.
fn check_capture(site: &Site, services: &[Service; 2]) {
    assert_captures_all(&site.near, &site.client, "--pod client", || {
        for service in services {
            for protocol in Protocol::BOTH {
                let open = |to| Connection::open(protocol, &site.client, to).unwrap();
                let flows = [service.cluster_address, site.near.at(service.node_port)].map(open);
                // GRO would merge longer ones after XDP has copied them.
                flows.iter().for_each(|flow| flow.echo(100).unwrap());
                assert_eq!(
                    flows.each_ref().map(|it| site.near.translates(it)),
                    [true, false]
                );
            }
        }
        for from in [&*site.near, &site.remote.pod, &site.neighbour.pod] {
            ping(from, site.client.address).unwrap();
        }
    });
}
