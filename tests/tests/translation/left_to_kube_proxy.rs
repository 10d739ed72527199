//! What eBPF does not take works as it did.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use overlay_tests::checks::PATIENCE;
use overlay_tests::checks::services::TIMEOUT;
use overlay_tests::{Protocol, wait_until};
use serde_json::json;

use crate::site::{WITNESS_PORT, Witness, expose, land, landings, start_plain, witnesses};

#[test]
fn a_pod_that_is_its_own_backend_sees_another_source() {
    let mut site = start_plain();
    let own = site.near.add_pod("own");
    let _server = Witness::start(&own, WITNESS_PORT);
    let service = expose(&mut site, "own", WITNESS_PORT, &[&own]);
    for protocol in Protocol::BOTH {
        let (backend, source) = own
            .run(|| land(protocol, service.cluster_address, TIMEOUT))
            .unwrap();
        assert!(
            backend == own.at(WITNESS_PORT) && source != own.address,
            "{source}"
        );
    }
    assert_eq!(site.near.status().packets("service_hairpin"), 2);
    let expected = (own.at(WITNESS_PORT), site.client.address);
    assert_eq!(landings(&site, service.cluster_address), [expected; 2]);
}

#[test]
fn a_cluster_ip_that_the_host_has_reaches_the_node_local_cache() {
    let mut site = start_plain();
    let ([backend], _server) = witnesses(&site);
    let service = expose(&mut site, "dns", WITNESS_PORT, &[&backend]);
    let (to, address) = (service.cluster_address, service.cluster_address.ip());

    // IPVS gives itself every ClusterIP, which means nothing.
    site.near.sh(&format!(
        "ip link add kube-ipvs0 type veth peer name nodelocaldns; ip address add {address} dev kube-ipvs0"
    ));
    site.near.sh(&format!(
        "ip address add {address} dev nodelocaldns
         iptables -w -t raw -A PREROUTING -d {address} -j NOTRACK
         iptables -w -t raw -A OUTPUT -s {address} -j NOTRACK"
    ));
    let _cache = Witness::start(&site.near.with_address(address), to.port());
    site.near.wait_for_owner(address, Some("host_address"));
    assert_eq!(landings(&site, to), [(to, site.client.address); 2]);

    site.near.sh("ip address flush dev nodelocaldns");
    site.near.wait_for_owner(address, None);
    assert_eq!(
        landings(&site, to).map(|at| at.0),
        [backend.at(WITNESS_PORT); 2]
    );
}

#[test]
fn nothing_is_taken_while_kube_proxy_masquerades_all() {
    let mut site = start_plain();
    let ([backend], _server) = witnesses(&site);
    let service = expose(&mut site, "masqueraded", WITNESS_PORT, &[&backend]);
    let (plane, to) = (site.plane(), service.cluster_address);
    site.proxies[0].restart_with(plane, &["--masquerade-all"]);
    site.near.wait_for_owner(to.ip(), Some("masquerade_all"));
    wait_until("kube-proxy to masquerade", PATIENCE, || {
        (landings(&site, to).iter()).all(|&(_, source)| source != site.client.address)
    });
    assert_eq!(site.near.status().packets("service_opened"), 0);
    site.proxies[0].restart_with(plane, &[]);
    site.near.wait_for_ebpf([&service]);
}

#[test]
fn an_external_address_is_taken_only_while_one_service_has_it_and_keeps_the_source() {
    let mut site = start_plain();
    let (pods, _servers) = witnesses::<2>(&site);
    let services = [0, 1].map(|at| {
        expose(
            &mut site,
            &format!("external{at}"),
            WITNESS_PORT,
            &[&pods[at]],
        )
    });
    let external: SocketAddr = "203.0.113.250:80".parse().unwrap();
    let claim = |at: usize, policy: &str| {
        let spec = json!({ "externalIPs": [external.ip()], "externalTrafficPolicy": policy });
        site.plane().patch(
            &format!("service/{}", services[at].name),
            &json!({ "spec": spec }),
        );
    };
    claim(0, "Cluster");
    site.near
        .wait_for_owner(external.ip(), Some("external_traffic_policy"));
    claim(0, "Local");
    site.near.wait_for_owner(external.ip(), None);
    let expected = (pods[0].at(WITNESS_PORT), site.client.address);
    assert_eq!(landings(&site, external), [expected; 2]);
    assert_eq!(site.near.status().packets("service_opened"), 2);

    claim(1, "Local");
    let rows = site
        .near
        .wait_for_owner(external.ip(), Some("shared_address"));
    assert_eq!(
        BTreeSet::from_iter(rows.iter().map(|row| &row.service)).len(),
        2
    );
    site.plane()
        .delete(&format!("service/{}", services[0].name));
    site.near.wait_for_owner(external.ip(), None);
    assert_eq!(landings(&site, external)[0].0, pods[1].at(WITNESS_PORT));
    site.plane()
        .delete(&format!("service/{}", services[1].name));
}
