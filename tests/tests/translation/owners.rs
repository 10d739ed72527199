//! A flow has one owner for life, and loses nothing when the programs or the agent go.

use std::net::SocketAddr;
use std::thread;

use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::services::{
    ECHO_PORT, NatMaps, PendingReply, QUIET_PORT, Site, TIMEOUT, assert_close_cleanly, assert_work,
};
use overlay_tests::checks::{Layout, PATIENCE, while_echoing};
use overlay_tests::{
    Connection, Datapath, EchoServer, Family, Pod, PodSpec, Protocol, ProxyMode, Service,
    wait_until,
};
use serde_json::{Value, json};

use crate::site::{
    WITNESS_PORT, ask, expose, expose_backends, keep_flows_young, landings, set_backends, set_mode,
    start, start_plain, witnesses,
};

/// Flows of both families whose backends have left their Services, so that a second choice would fail.
struct Stranded {
    idle: Vec<Connection>,
    busy: Vec<Connection>,
    pending: Vec<PendingReply>,
    services: Vec<Service>,
    _spare: Pod,
}

impl Stranded {
    fn open(site: &mut Site) -> Self {
        let (mut idle, mut busy, mut pending, mut services) = (vec![], vec![], vec![], vec![]);
        let spare = site.far.add_pod("spare");
        for family in Family::BOTH {
            site.use_family(family);
            let [echoing, quiet] = [ECHO_PORT, QUIET_PORT].map(|port| expose_backends(site, port));
            for connections in [&mut idle, &mut busy] {
                connections.extend(site.dial_services(&echoing));
            }
            pending.extend(PendingReply::ask_each(site, &quiet));
            services.extend(echoing);
        }
        let maps = NatMaps::open(&site.near);
        assert!(
            idle.iter()
                .chain(&busy)
                .all(|flow| maps.flags(flow).is_some())
        );
        // They still serve, so UDP stays too, but new flows go to a pod where nothing listens.
        for (service, backend) in services.iter().zip(site.backends().into_iter().cycle()) {
            let endpoint = |pod: &Pod, is_ready: bool| {
                let conditions =
                    json!({ "ready": is_ready, "serving": true, "terminating": !is_ready });
                json!({ "addresses": [pod.using(service.family()).address], "conditions": conditions })
            };
            let patch = json!({ "endpoints": [endpoint(backend, false), endpoint(&spare, true)] });
            site.plane()
                .patch(&format!("endpointslice/{}", service.name), &patch);
        }
        for service in &services {
            site.proxies[0].wait_for_service(service, &[&spare]);
            site.near.wait_for_backends(service, &[&spare]);
        }
        Self {
            idle,
            busy,
            pending,
            services,
            _spare: spare,
        }
    }

    /// The backends of the idle flows speak first afterwards.
    fn survive(&self, change: impl FnOnce()) {
        while_echoing(&self.busy, change);
        self.pending.iter().for_each(PendingReply::assert_arrives);
    }

    fn finish(self) {
        assert_work(&self.idle);
        assert_close_cleanly(self.idle);
        assert_close_cleanly(self.busy);
    }
}

fn dual(datapath: Datapath, mode: ProxyMode) -> (Site, Stranded) {
    let mut site = start(Layout::DUAL, datapath, mode);
    let flows = Stranded::open(&mut site);
    (site, flows)
}

#[test]
fn flows_stay_with_ebpf_through_a_restart_and_a_dead_agent() {
    let (mut site, flows) = dual(Tc, ProxyMode::Iptables);
    flows.survive(|| set_mode(&mut site, "auto"));
    flows.survive(|| {
        site.agents[0].kill();
        NatMaps::open(&site.near).wait_until_gate_closes();
    });
    let mut tcp = flows
        .busy
        .iter()
        .filter(|flow| flow.protocol() == Protocol::Tcp);
    assert!(tcp.all(|flow| site.near.translates(flow)));
    flows.survive(|| site.agents[0].restart());
    site.near.wait_for_ebpf(&flows.services);
    for flow in &flows.busy {
        wait_until("the fast path", PATIENCE, || site.near.translates(flow));
    }
    flows.finish();
}

#[test]
fn flows_go_to_conntrack_with_services_off_and_stay_there() {
    for (datapath, mode) in [(Tc, ProxyMode::Iptables), (Xdp, ProxyMode::Nftables)] {
        let (mut site, flows) = dual(datapath, mode);
        flows.survive(|| {
            site.agents[0].set_flag("--services", "off");
            site.agents[0].restart();
            let maps = NatMaps::open(&site.near);
            wait_until("an empty map", PATIENCE, || maps.is_empty());
        });
        let view: Value = site.near.overlayctl_json("services");
        assert_eq!(
            (&view["reason"], &view["frontends"]),
            (&json!("off"), &json!([]))
        );
        flows.survive(|| {
            set_mode(&mut site, "auto");
            site.near.wait_for_ebpf(&flows.services);
        });
        assert!(!flows.busy.iter().any(|flow| site.near.translates(flow)));
        flows.finish();
    }
}

#[test]
fn flows_survive_the_removal_of_the_programs() {
    let (mut site, flows) = dual(Xdp, ProxyMode::Iptables);
    flows.survive(|| site.agents[0].switch_to(Kernel));
    assert!(!site.near.exists(NatMaps::directory()));
    flows.survive(|| site.agents[0].switch_to(Tc));
    flows.finish();
}

#[test]
fn flows_survive_an_uninstall_that_leaves_the_pods_running() {
    let mut site = start(Layout::DUAL, Tc, ProxyMode::Nftables);
    let services = Family::BOTH.map(|family| {
        site.use_family(family);
        expose_backends(&mut site, ECHO_PORT)
    });
    // So that only the uninstaller can have made the copies.
    keep_flows_young(&mut site);
    let connections = Vec::from_iter(services.iter().flat_map(|pair| site.dial_services(pair)));
    assert!(connections.iter().all(|flow| site.near.translates(flow)));
    let flannel =
        json!({ "name": "cbr0", "cniVersion": "1.0.0", "plugins": [{ "type": "flannel" }] });
    (site.near).write("/etc/cni/net.d/10-flannel.conflist", &flannel.to_string());
    while_echoing(&connections, || {
        assert!(site.near.overlayctl(&["uninstall"]).contains("stay"));
    });
    assert!(!site.near.exists("/sys/fs/bpf/overlay") && !site.near.exists("/var/lib/overlay"));
    assert_work(&connections);
    assert_close_cleanly(connections);
}

#[test]
fn lasting_flows_survive_the_loss_of_every_pin() {
    let (site, flows) = dual(Tc, ProxyMode::Iptables);
    for connections in [&flows.idle, &flows.busy] {
        NatMaps::open(&site.near).wait_for_copies(connections);
    }
    while_echoing(&flows.busy, || {
        (site.near).sh("mv /sys/fs/bpf/overlay /sys/fs/bpf/old; rm -r /sys/fs/bpf/old");
        wait_until("new pins", PATIENCE, || {
            site.near
                .exists(format!("{}/overlay_nat", NatMaps::directory()))
        });
        site.near.wait_for_ebpf(&flows.services);
    });
    flows.finish();
}

#[test]
fn flows_follow_their_pod_to_the_kernel_path_and_back() {
    let mut site = start_plain();
    site.agents[0].set_flag("--network-policy", "off");
    site.agents[0].restart();
    let services = expose_backends(&mut site, ECHO_PORT);
    let namespace = site.service_name("guarded");
    let spec = PodSpec {
        kubernetes_namespace: namespace.clone(),
        ..PodSpec::new("client")
    };
    site.client = site.near.try_add_pod(spec).unwrap();
    let connections = site.dial_services(&services);
    let wait_for_path = |path: &str| {
        wait_until(&format!("the {path} path"), PATIENCE, || {
            let pods: Vec<Value> = site.near.overlayctl_json("pods");
            let name = json!(site.client.address);
            (pods.iter()).any(|pod| pod["addresses"][0] == name && pod["path"] == path)
        });
    };
    let plane = site.plane();
    while_echoing(&connections, || {
        plane.create(
            &json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": namespace } }),
        );
        plane.create(&json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
            "metadata": { "name": "any", "namespace": namespace }, "spec": { "podSelector": {} },
        }));
        wait_for_path("kernel");
    });
    NatMaps::open(&site.near).wait_for_copies(&connections);
    assert!(!connections.iter().any(|flow| site.near.translates(flow)));

    let of_kube_proxy = site.dial_services(&services);
    assert_eq!(site.near.status().packets("service_kernel_path"), 4);
    while_echoing(&connections, || {
        plane.kubectl(&["delete", "networkpolicy/any", "--namespace", &namespace]);
        wait_for_path("fast");
    });
    for flow in &connections {
        wait_until("the fast path", PATIENCE, || site.near.translates(flow));
    }
    assert!(!of_kube_proxy.iter().any(|flow| site.near.translates(flow)));
    assert_close_cleanly(connections);
}

#[test]
fn a_udp_flow_of_kube_proxy_keeps_its_backend_when_translation_is_turned_on() {
    let mut site = start_plain();
    set_mode(&mut site, "off");
    let (pods, _servers) = witnesses::<4>(&site);
    let service = site.expose("many", WITNESS_PORT, &pods.each_ref());
    let open = |_| Connection::open(Protocol::Udp, &site.client, service.cluster_address).unwrap();
    let flows = Vec::from_iter((0..30).map(open));
    let ask_all = || Vec::from_iter(flows.iter().map(|flow| ask(&flow.socket).unwrap()));
    let first = ask_all();

    set_mode(&mut site, "auto");
    site.near.wait_for_ebpf([&service]);
    assert_eq!(ask_all(), first);
    assert_eq!(site.near.status().packets("service_sent"), 0);
}

#[test]
fn a_repeated_syn_gets_no_second_backend_from_either_owner() {
    let mut site = start_plain();
    let pods = ["deaf", "other"].map(|name| site.far.add_pod(name));
    let [deaf, other] = pods.each_ref();
    let _server = EchoServer::start(deaf, ECHO_PORT);
    let service = expose(&mut site, "repeat", ECHO_PORT, &[deaf]);
    let client = site.client.using(Family::V4);
    for first_owner in ["off", "auto"] {
        set_backends(&mut site, &service, &[deaf]);
        set_mode(&mut site, first_owner);
        if first_owner == "auto" {
            site.near.wait_for_ebpf([&service]);
        }
        deaf.sh("nft 'add table ip deaf
            add chain ip deaf input { type filter hook input priority 0; }
            add rule ip deaf input tcp flags syn counter drop'");
        let to: SocketAddr = service.cluster_address;
        let connection = thread::scope(|scope| {
            let dial =
                scope.spawn(|| Connection::open_with(Protocol::Tcp, &client, 0, to, 2 * PATIENCE));
            wait_until("the first SYN", PATIENCE, || {
                !deaf.sh("nft list table ip deaf").contains("packets 0 ")
            });
            if first_owner == "off" {
                set_mode(&mut site, "auto");
            }
            // Nothing listens there.
            set_backends(&mut site, &service, &[other]);
            deaf.sh("nft delete table ip deaf");
            dial.join().unwrap().expect("the first backend answers")
        });
        assert_eq!(site.near.translates(&connection), first_owner == "auto");
    }
}

#[test]
fn with_a_dead_agent_kube_proxy_decides_for_new_flows_and_for_udp() {
    let mut site = start_plain();
    let ([old, new], _servers) = witnesses(&site);
    let service = expose(&mut site, "moving", WITNESS_PORT, &[&old]);
    let to = service.cluster_address;
    let lasting = Connection::open_with(Protocol::Udp, &site.client, 0, to, TIMEOUT).unwrap();
    let maps = NatMaps::open(&site.near);
    wait_until("a copy", PATIENCE, || {
        assert_eq!(ask(&lasting.socket).unwrap().0, old.at(WITNESS_PORT));
        maps.flags(&lasting).unwrap() & overlay_common::services::flag::COPIED != 0
    });

    site.agents[0].kill();
    maps.wait_until_gate_closes();
    site.near.wait_for_owner(to.ip(), Some("agent_down"));
    site.plane().set_backends(&service, &[&new]);
    site.proxies[0].wait_for_service(&service, &[&new]);
    let expected = (new.at(WITNESS_PORT), site.client.address);
    assert_eq!(landings(&site, to), [expected; 2]);
    assert_eq!(site.near.status().packets("service_paused"), 2);
    wait_until("kube-proxy to move the flow", PATIENCE, || {
        ask(&lasting.socket).unwrap() == expected
    });

    // The old backend serves again, and the flow must not go back to it.
    site.plane().set_backends(&service, &[&old, &new]);
    site.agents[0].restart();
    site.near.wait_for_backends(&service, &[&old, &new]);
    assert!((0..20).all(|_| ask(&lasting.socket).unwrap() == expected));
}
