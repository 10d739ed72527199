//! The lab's own instruments, checked against the kernel's VXLAN so that no product code is
//! involved: a fault found with them is then the product's.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::path::Path;
use std::thread;
use std::time::Duration;

use overlay_tests::checks::PATIENCE;
use overlay_tests::{
    Capture, Connection, ControlPlane, Daemon, EchoServer, Fabric, Flannel, KubeProxy, NIC,
    Namespace, Node, NodeSpec, NumberedStream, Offloads, PodSpec, Protocol, ProxyMode,
    VXLAN_DEVICE, assert_mesh, ping, seen_as, transfer, wait_until,
};

fn flannel_nodes<const N: usize>(fabric: &Fabric, specs: [NodeSpec; N]) -> [Node; N] {
    let nodes = specs.map(|spec| fabric.add_node(&spec));
    Flannel::install_mesh(&nodes.each_ref());
    nodes
}

#[test]
fn a_node_shares_no_files_and_has_no_route_out() {
    let fabric = Fabric::new();
    let [alder, birch] = [NodeSpec::alder(), NodeSpec::birch()].map(|spec| fabric.add_node(&spec));
    for directory in ["/etc", "/opt", "/var/lib", "/run", "/sys/fs/bpf"] {
        let path = format!("{directory}/only-on-alder");
        alder.sh(&format!("mkdir {path}"));
        assert!(alder.exists(&path) && !birch.exists(&path) && !Path::new(&path).exists());
    }
    assert_eq!(alder.sh("uname -n"), "alder\n");
    assert_eq!(alder.list("/sys/class/net").unwrap()[0], NIC);
    assert_eq!(fabric.sh("ip route show default"), "");
    assert!(alder.try_sh("test -w /proc/sys/vm/swappiness").is_err());
}

#[test]
fn a_daemon_outlives_the_thread_that_started_it_but_not_its_guard() {
    let mut command = Namespace::new("sleeper").command("sleep");
    command.arg("60");
    let starter = thread::spawn(|| Daemon::spawn("sleep", command));
    let mut daemon = starter.join().unwrap();
    thread::sleep(Duration::from_millis(100));
    assert_eq!(daemon.exit_status(), None);
    let process = format!("/proc/{}", daemon.pid());
    drop(daemon);
    assert!(!Path::new(&process).exists());
}

#[test]
fn an_echo_server_finds_the_one_port_that_is_free_for_both_protocols() {
    let fabric = Fabric::new();
    let host = fabric.add_visitor();
    host.set_net_sysctl("ipv4/ip_local_port_range", "50000 50255");
    let bind = |port| UdpSocket::bind(host.at(port)).unwrap();
    let _held = host.run(|| Vec::from_iter((50_000..50_255).map(bind)));
    assert_eq!(EchoServer::start(&host, 0).address, host.at(50_255));
}

#[test]
fn neighbours_are_forgotten_although_some_go_meanwhile() {
    let fabric = Fabric::new();
    fabric
        .sh("seq -f 'neighbour add fd00::%g lladdr 02:00:00:00:00:01 dev lan0' 5000 | ip -batch -");
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| fabric.forget_neighbours("nud permanent"));
        }
    });
    assert_eq!(fabric.sh("ip neighbour show nud permanent"), "");
}

#[test]
fn flannel_nodes_form_a_mesh_across_the_router() {
    let fabric = Fabric::new();
    let nodes = flannel_nodes(
        &fabric,
        [NodeSpec::alder(), NodeSpec::birch(), NodeSpec::cedar()],
    );
    let [pa, pb, pc] = nodes.each_ref().map(|node| node.add_pod("pod"));
    for offloads in [Offloads::Off, Offloads::On] {
        nodes.iter().for_each(|node| node.set_offloads(offloads));
        let before = nodes[0].device_counters(VXLAN_DEVICE);
        assert_mesh(&[&pa, &pb, &pc]);
        assert!((nodes[0].device_counters(VXLAN_DEVICE) - before).tx_bytes > 40_000_000);
    }
    let device = format!("/sys/class/net/{}", pa.host_device());
    assert!(nodes[0].exists(&device));
    pa.delete().unwrap();
    assert!(!nodes[0].exists(&device));
}

#[test]
fn a_dropped_pod_takes_its_veth_along() {
    let fabric = Fabric::new();
    let [alder] = flannel_nodes(&fabric, [NodeSpec::alder()]);
    let device = format!("/sys/class/net/{}", alder.add_pod("pa").host_device());
    wait_until("the veth to go", PATIENCE, || !alder.exists(&device));
}

#[test]
fn a_host_port_leads_to_the_pod_and_a_closed_port_refuses() {
    let fabric = Fabric::new();
    let [alder] = flannel_nodes(&fabric, [NodeSpec::alder()]);
    let visitor = fabric.add_visitor();
    for protocol in Protocol::BOTH {
        let spec = PodSpec::new("web").host_port(protocol, 8080, 80);
        let pod = alder.try_add_pod(spec).unwrap();
        let server = EchoServer::start(&pod, 80);
        let connection = Connection::open(protocol, &visitor, alder.at(8080)).unwrap();
        assert_eq!(connection.seen_as().unwrap(), connection.local_address());
        connection.echo(4000).unwrap();
        drop(server);
        let refusal = seen_as(protocol, &visitor, alder.at(8080)).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    }
}

#[test]
fn a_numbered_stream_reports_exactly_the_packets_that_were_dropped() {
    let fabric = Fabric::new();
    let (alder, visitor) = (fabric.add_node(&NodeSpec::alder()), fabric.add_visitor());
    alder.sh("nft 'add table ip lossy
              add chain ip lossy input { type filter hook input priority 0; }
              add rule ip lossy input meta l4proto udp @th,64,32 { 3, 7 } drop'");
    let streams = [
        NumberedStream::start(&visitor, &alder),
        NumberedStream::start(&alder, &visitor),
    ];
    wait_until("some packets", PATIENCE, || {
        let counters = alder.device_counters(NIC);
        counters.rx_packets.min(counters.tx_packets) > 100
    });
    let [lossy, clean] = streams.map(NumberedStream::finish);
    assert_eq!(lossy.lost, [3, 7]);
    clean.assert_lossless();
}

#[test]
fn a_capture_sees_real_checksums_only_with_offloads_off() {
    let fabric = Fabric::new();
    let [alder, birch] = flannel_nodes(&fabric, [NodeSpec::alder(), NodeSpec::birch()]);
    let (pa, pb) = (alder.add_pod("pa"), birch.add_pod("pb"));
    let server = EchoServer::start(&pb, 0);
    let capture_with = |offloads| {
        alder.set_offloads(offloads);
        let capture = Capture::start(&alder, NIC, &format!("udp and src {}", alder.address));
        ping(&pa, pb.address).unwrap();
        transfer(&pa, server.address, 100_000).unwrap();
        capture.finish()
    };
    assert!(capture_with(Offloads::On).count("tcp.checksum.status == 0") > 0);
    let wire = capture_with(Offloads::Off);
    wire.assert_valid_vxlan();
    assert_eq!(wire.count("frame.len > 1514"), 0);
    assert_eq!(wire.fields("icmp", &["vxlan.vni"]), [["1"]]);
}

/// One test, since starting the API server costs more than all else in it.
#[test]
fn a_control_plane_drives_kube_proxy_and_allocates_ranges() {
    let fabric = Fabric::new();
    let mut plane = ControlPlane::start(&fabric);
    kube_proxy_serves_cluster_ips_and_node_ports_in_both_modes(&fabric, &plane);
    plane.kubectl(&["delete", "nodes", "--all"]);
    ranges_are_allocated_and_objects_outlast_a_restart(&mut plane);
}

fn kube_proxy_serves_cluster_ips_and_node_ports_in_both_modes(
    fabric: &Fabric,
    plane: &ControlPlane,
) {
    let nodes = flannel_nodes(fabric, [NodeSpec::alder(), NodeSpec::birch()]);
    let visitor = fabric.add_visitor();
    let mut proxies = [
        (&nodes[0], ProxyMode::Iptables),
        (&nodes[1], ProxyMode::Nftables),
    ]
    .map(|(node, mode)| {
        plane.create(&node.spec.to_json());
        KubeProxy::spawn(plane, node, mode)
    });
    let backend = nodes[1].add_pod("backend");
    let _server = EchoServer::start(&backend, 8080);
    let service = plane.create_service("echo", 8080, &[&backend]);
    for (node, proxy) in nodes.iter().zip(&mut proxies) {
        proxy.wait_for_service(&service, &[&backend]);
        let client = node.add_pod("client");
        for protocol in Protocol::BOTH {
            let seen = seen_as(protocol, &client, service.cluster_address).unwrap();
            assert_eq!(seen, client.address);
            let seen = seen_as(protocol, &visitor, node.at(service.node_port)).unwrap();
            assert!(
                node.spec.pod_cidrs[0].contains(seen),
                "masqueraded as {seen}"
            );
        }
    }
}

fn ranges_are_allocated_and_objects_outlast_a_restart(plane: &mut ControlPlane) {
    plane.start_controllers(&["node-ipam-controller"]);
    let mut alder = NodeSpec::alder();
    alder.pod_cidrs.clear();
    plane.create(&alder.to_json());
    wait_until("a pod range", PATIENCE, || {
        plane.get("node/alder")["spec"]["podCIDR"] == "10.71.0.0/24"
    });
    plane.set_node_address("alder", [192, 0, 2, 42].into());
    plane.restart_api_server();
    assert_eq!(
        plane.get("node/alder")["status"]["addresses"][0]["address"],
        "192.0.2.42"
    );
    plane.delete("node/alder");
    assert_eq!(plane.get("nodes")["items"], serde_json::json!([]));
}
