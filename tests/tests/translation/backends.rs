//! Backends that come and go under traffic.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use overlay_tests::checks::PATIENCE;
use overlay_tests::checks::services::{ECHO_PORT, NatMaps, QUIET_PORT, Site, TIMEOUT};
use overlay_tests::{Connection, Pod, Protocol, Service, wait_until};
use serde_json::{Value, json};

use crate::site::{
    WITNESS_PORT, Witness, expose, expose_backends, land, set_backends, set_mode, start_plain,
};

#[test]
fn one_way_udp_leaves_a_backend_that_is_gone_and_tcp_stays() {
    let mut site = start_plain();
    let [echoing, _] = expose_backends(&mut site, ECHO_PORT);
    let pods = [
        site.far.add_pod("first"),
        site.near.add_pod("second"),
        site.far.add_pod("third"),
    ];
    let sinks = pods
        .each_ref()
        .map(|pod| pod.run(|| UdpSocket::bind(pod.at(QUIET_PORT))).unwrap());
    let service = expose(&mut site, "logs", QUIET_PORT, &[&pods[0]]);
    let flow = Connection::open(Protocol::Udp, &site.client, service.cluster_address).unwrap();
    let wait_for_sink = |at: usize| {
        sinks[at].set_nonblocking(true).unwrap();
        wait_until(&format!("a datagram at {at}"), PATIENCE, || {
            let _ = flow.socket.send(b"log line");
            sinks[at].recv(&mut [0; 16]).is_ok()
        });
    };
    let maps = NatMaps::open(&site.near);
    wait_for_sink(0);
    assert!(maps.flags(&flow).is_some());
    set_backends(&mut site, &service, &[&pods[1]]);
    wait_for_sink(1);

    // A pod of this node is gone before its slice says so.
    let tcp = Connection::open(Protocol::Tcp, &site.client, echoing.cluster_address).unwrap();
    pods[1].delete().unwrap();
    wait_until("the flow to go", PATIENCE, || maps.flags(&flow).is_none());
    set_backends(&mut site, &service, &[&pods[2]]);
    wait_for_sink(2);

    // The last backend goes, with its Service or without.
    let udp = Connection::open(Protocol::Udp, &site.client, echoing.cluster_address).unwrap();
    maps.wait_for_copies(std::slice::from_ref(&udp));
    site.plane().delete(&format!("service/{}", echoing.name));
    site.plane().set_backends(&service, &[]);
    wait_until("both flows to go", PATIENCE, || {
        let copies = format!("conntrack -L -p udp -d {}", echoing.cluster_address.ip());
        maps.flags(&flow).or(maps.flags(&udp)).is_none() && site.near.sh(&copies).is_empty()
    });
    assert!(site.near.translates(&tcp));
}

/// Sends requests on new flows while `work` runs. Returns how many it sent, and how many failed.
fn under_load(
    site: &mut Site,
    service: &Service,
    work: impl FnOnce(&mut Site),
) -> (u64, Vec<String>) {
    const MOST_REQUESTS: u64 = 20_000;
    let (client, is_done) = (site.client.using(site.family()), AtomicBool::new(false));
    let load = || {
        let (mut sent, mut failures) = (0, Vec::new());
        while !is_done.load(Relaxed) && sent < MOST_REQUESTS {
            for protocol in Protocol::BOTH {
                let failure = land(protocol, service.cluster_address, TIMEOUT).err();
                failures.extend(failure.map(|error| format!("{protocol:?}: {error}")));
                sent += 1;
            }
            thread::sleep(Duration::from_millis(2));
        }
        (sent, failures)
    };
    thread::scope(|scope| {
        let load = scope.spawn(|| client.run(load));
        work(site);
        is_done.store(true, Relaxed);
        load.join().unwrap()
    })
}

/// As a Deployment does it: a new pod gets ready, and an old one terminates and then stops.
fn roll(site: &mut Site, service: &Service, replicas: &mut Vec<(Pod, Witness)>, uses_ebpf: bool) {
    let endpoint = |pod: &Pod, is_terminating: bool| {
        let conditions =
            json!({ "ready": !is_terminating, "serving": true, "terminating": is_terminating });
        json!({ "addresses": [pod.address], "conditions": conditions })
    };
    for turn in 0..replicas.len() {
        let pod = [&site.far, &site.near][turn % 2].add_pod("replica");
        let server = Witness::start(&pod, WITNESS_PORT);
        replicas.push((pod, server));
        let (old, server) = replicas.remove(0);
        let ready = Vec::from_iter(replicas.iter().map(|(pod, _)| pod));
        let mut endpoints: Vec<Value> = ready.iter().map(|pod| endpoint(pod, false)).collect();
        endpoints.push(endpoint(&old, true));
        let slice = format!("endpointslice/{}", service.name);
        site.plane()
            .patch(&slice, &json!({ "endpoints": endpoints }));
        // The pod's grace period.
        site.proxies[0].wait_for_service(service, &ready);
        if uses_ebpf {
            site.near.wait_for_backends(service, &ready);
        }
        site.plane().set_backends(service, &ready);
        wait_until("the old pod's last request", PATIENCE, || {
            old.sh("ss -Htn state connected exclude time-wait")
                .is_empty()
        });
        drop(server);
        old.delete().unwrap();
    }
}

#[test]
fn a_rolling_update_under_load_fails_no_more_requests_than_with_kube_proxy_alone() {
    let mut site = start_plain();
    // A UDP port that comes round again would be an old flow.
    site.client
        .set_net_sysctl("ipv4/ip_local_port_range", "1024 65535");
    let mut replicas = Vec::from_iter((0..4).map(|_| {
        let pod = site.far.add_pod("replica");
        let server = Witness::start(&pod, WITNESS_PORT);
        (pod, server)
    }));
    let pods = Vec::from_iter(replicas.iter().map(|(pod, _)| pod));
    let service = expose(&mut site, "web", WITNESS_PORT, &pods);

    let (sent, with_ebpf) = under_load(&mut site, &service, |site| {
        roll(site, &service, &mut replicas, true)
    });
    // No change of the list made a flow miss its backend, and go to kube-proxy.
    let status = site.near.status();
    let handed_over = ["service_unseeded", "service_kernel_path", "service_paused"]
        .map(|name| status.packets(name));
    assert!(
        handed_over == [0; 3] && status.packets("service_opened") > sent * 9 / 10,
        "{handed_over:?}"
    );

    set_mode(&mut site, "off");
    let (_, alone) = under_load(&mut site, &service, |site| {
        roll(site, &service, &mut replicas, false)
    });
    println!("{sent} requests; failed with eBPF: {with_ebpf:?}; with kube-proxy alone: {alone:?}");
    assert!(with_ebpf.len() <= alone.len());
}
