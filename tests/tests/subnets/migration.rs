//! One node moves from flannel to overlay and back, beside one that stays. flanneld itself does not
//! run: the lab makes the devices, rules and annotations that it leaves, around the real plugins.

use overlay_tests::checks::policy::pod_object;
use overlay_tests::checks::taps::assert_captures_all;
use overlay_tests::{
    Connection, EchoServer, Fabric, Flannel, Host, NIC, Node, NodeSpec, NumberedStream, PluginCall,
    Pod, PodSpec, Protocol, VXLAN_DEVICE, Verb, ping, transfer,
};
use serde_json::{Value, json};

use crate::cluster::{Cluster, poll_until};
use crate::footprint::Footprint;
use crate::kernel_peer::{KernelPeer, PORT, VNI};
use crate::node_list::{FLANNEL, NO_EBPF, flannel_node, list, start_on_file};
use crate::observe::{assert_fast, assert_mentions, report, wait_for_contact, wait_for_mesh};

pub const HOST_LOCAL: &str = "/var/lib/cni/networks/cbr0";

/// alder and birch on flannel, behind Docker's drop policy and kube-proxy's rule for what conntrack
/// calls invalid.
pub fn flannel_pair(fabric: &Fabric) -> ([Node; 2], Vec<Value>) {
    let nodes = [NodeSpec::alder(), NodeSpec::birch()].map(|spec| fabric.add_node(&spec));
    let flannels = Flannel::install_mesh(&nodes.each_ref());
    for node in &nodes {
        node.sh("iptables -P FORWARD DROP
                 iptables -I FORWARD -m conntrack --ctstate INVALID -j DROP");
    }
    (nodes, flannels.iter().map(Flannel::node_json).collect())
}

pub fn connect(from: &Host, to: &Host) -> Connection {
    let server = EchoServer::start(to, 0);
    let connection = Connection::open(Protocol::Tcp, from, server.address).unwrap();
    connection.echo(100_000).unwrap();
    connection
}

#[track_caller]
pub fn assert_open(connections: &[Connection], when: &str) {
    for connection in connections {
        if let Err(error) = connection.echo(1_000_000) {
            panic!("{connection} broke {when}: {error}");
        }
    }
}

pub fn is_leased(pod: &Pod) -> bool {
    pod.sandbox
        .node
        .exists(format!("{HOST_LOCAL}/{}", pod.address))
}

fn tunnel(node: &Node) -> [Value; 4] {
    let link = &node.json(&format!("ip -j link show dev {VXLAN_DEVICE}"))[0];
    ["ifindex", "address", "mtu", "flags"].map(|key| link[key].clone())
}

#[test]
fn a_node_moves_from_flannel_to_overlay_and_back_while_connections_stay_open() {
    let cluster = Cluster::borrow();
    let ([alder, birch], objects) = flannel_pair(&cluster.fabric);
    cluster.plane.create(&list(objects.clone()));
    let [old, doomed] = ["old", "doomed"].map(|name| alder.add_pod(name));
    let pb = birch.add_pod("pb");
    let mut connections = vec![connect(&old, &pb), connect(&pb, &old), connect(&alder, &pb)];
    let visitor = cluster.fabric.add_visitor();
    connections.push(connect(&old, &visitor));
    let streams = [
        NumberedStream::start(&old, &pb),
        NumberedStream::start(&pb, &old),
    ];
    let device = tunnel(&alder);

    let [mut agent] = cluster.start_agents([&alder], &[]);
    assert_open(&connections, "as overlay started");
    assert_eq!(tunnel(&alder), device);
    assert_eq!(alder.cni_configs()[0]["type"], "overlay-cni");
    poll_until("alder to announce itself", || {
        cluster
            .plane
            .get("node/alder")
            .to_string()
            .contains("OverlayIsUp")
    });
    // flanneld, here or on birch, would find nothing new.
    let published = cluster.plane.get("node/alder")["metadata"]["annotations"].take();
    for (key, value) in objects[0]["metadata"]["annotations"].as_object().unwrap() {
        assert_eq!(published[key], *value, "{key}");
    }

    let new = alder.add_pod("new");
    assert_eq!(new.address.to_string(), "10.71.1.4");
    assert_fast(&alder, &[&new], &pb);
    wait_for_mesh(&[&old, &new]);
    connections.extend([connect(&new, &pb), connect(&pb, &new), connect(&old, &new)]);
    let object = pod_object("default/doomed", "alder", json!({}), &[doomed.address]);
    cluster.plane.create(&object);
    cluster.plane.patch_status("pod/doomed", &object["status"]);
    let unlisted = format!("flannel/{}", &old.sandbox.container_id[..12]);
    assert_mentions(&alder.overlayctl(&["pods"]), &["default/doomed", &unlisted]);
    assert_mentions(&alder.overlayctl(&["status"]), &["3 of 253"]);
    // The bridge has forgotten this idle pod, and its neighbour's packets are none of its own.
    ping(&alder, doomed.address).unwrap();
    let port = doomed.host_device();
    alder.sh(&format!("ip link set {port} type bridge_slave fdb_flush"));
    assert_captures_all(&alder, &doomed, "--pod default/doomed", || {
        for from in [&*alder, &old, &new, &pb] {
            ping(from, doomed.address).unwrap();
        }
    });
    assert!(is_leased(&doomed));
    doomed.delete().unwrap();
    assert!(!is_leased(&doomed) && is_leased(&old));
    assert!(!doomed.sh("ip link").contains("eth0"));
    agent.restart();
    assert_open(&connections, "as overlay restarted");

    assert!(agent.process.terminate().success());
    assert_mentions(
        &alder.overlayctl(&["uninstall"]),
        &["1 running pod", "start it now"],
    );
    assert_open(&connections, "as overlay left");
    assert_eq!(tunnel(&alder), device);
    assert_eq!(alder.cni_configs()[0]["type"], "bridge");
    // host-local's turn has come to the address that overlay gave out.
    let latest = alder.add_pod("latest");
    assert_eq!(latest.address.to_string(), "10.71.1.5");
    wait_for_contact(&[&new, &latest, &pb]);
    for connection in connections {
        connection.close().unwrap();
    }
    streams
        .map(NumberedStream::finish)
        .iter()
        .for_each(|stream| stream.assert_lossless());

    // flannel's plugin answers DEL by replaying the record that it keeps of each container.
    let record = alder.json(&format!(
        "cat /var/lib/cni/flannel/{}",
        new.sandbox.container_id
    ));
    PluginCall::new(&alder, Verb::Del, record)
        .on(&new.sandbox)
        .run()
        .unwrap();
    assert!(!is_leased(&new) && !new.sh("ip link").contains("eth0"));
}

#[test]
fn n4_rolling_back_and_uninstalling_twice_leaves_the_host_as_it_was() {
    let fabric = Fabric::new();
    let ([alder, birch], objects) = flannel_pair(&fabric);
    let (pa, pb) = (alder.add_pod("pa"), birch.add_pod("pb"));
    alder.sh(&format!(
        "ip route add 203.0.113.0/24 via 192.0.2.1
         ip rule add from 192.0.2.11 table 7
         nft add table inet theirs
         tc qdisc add dev {NIC} clsact"
    ));
    let settings = || {
        alder.sh(
            "tc qdisc; bridge fdb show dev flannel.1; iptables -S FORWARD; cd /proc/sys/net/ipv4
                  grep . conf/cni0/proxy_arp neigh/cni0/proxy_delay; ls /var/lib/cni/networks/cbr0",
        )
    };
    let (before, settings_before) = (Footprint::of(&alder), settings());
    let visitor = fabric.add_visitor();
    let connections = [connect(&visitor, &alder), connect(&pa, &pb)];

    let mut agent = start_on_file(&alder, &objects, &[]);
    let new = alder.add_pod("new");
    assert!(Footprint::of(&alder).mentions("overlay"));
    wait_for_mesh(&[&pa, &new, &pb]);
    let refusal = alder.try_overlayctl(&["uninstall"]).unwrap_err();
    assert_mentions(&format!("{refusal:#}"), &["stop it first"]);
    new.delete().unwrap();

    agent.process.terminate();
    for _ in 0..2 {
        alder.overlayctl(&["uninstall"]);
        Footprint::of(&alder).assert_same_as(&before);
        assert_eq!(settings(), settings_before);
        assert_open(&connections, "after uninstalling");
    }
    wait_for_contact(&[&pa, &alder.add_pod("bridged"), &pb]);
}

#[test]
fn a_node_that_had_no_flannel_pod_moves_back_with_its_pods_reachable() {
    let fabric = Fabric::new();
    let ([alder, birch], objects) = flannel_pair(&fabric);
    let mut agent = start_on_file(&alder, &objects, &[NO_EBPF]);
    let routed = alder.add_pod("routed");
    agent.process.terminate();
    alder.overlayctl(&["uninstall"]);
    let bridged = alder.add_pod("bridged");
    assert_ne!(bridged.address, routed.address);
    wait_for_contact(&[&routed, &bridged, &birch.add_pod("pb")]);
}

#[test]
fn a_host_port_of_flannels_pod_works_until_our_del_removes_it() {
    let fabric = Fabric::new();
    let ([alder, _birch], objects) = flannel_pair(&fabric);
    alder.sh("iptables -P FORWARD ACCEPT");
    let web = alder
        .try_add_pod(PodSpec::new("web").host_port(Protocol::Tcp, 8080, 80))
        .unwrap();
    let (_server, visitor) = (EchoServer::start(&web, 80), fabric.add_visitor());
    let _agent = start_on_file(&alder, &objects, &[]);
    transfer(&visitor, alder.at(8080), 100_000).unwrap();
    web.delete().unwrap();
    assert!(!alder.sh("iptables-save; nft list ruleset").contains("8080"));
}

#[test]
fn flannels_leases_are_honoured_while_its_bridge_exists_and_not_after_a_reboot() {
    let fabric = Fabric::new();
    let alder = fabric.add_node(&NodeSpec::new("alder", "192.0.2.11", "10.71.1.0/29"));
    let flannel = Flannel::install(&alder);
    let old = ["a", "b", "c", "d"].map(|name| alder.add_pod(name));
    // Older releases of host-local wrote no interface name.
    alder.write(
        format!("{HOST_LOCAL}/{}", old[1].address),
        &old[1].sandbox.container_id,
    );
    let mut agent = start_on_file(&alder, &[flannel.node_json()], &[NO_EBPF]);
    let last = alder.add_pod("last");
    assert_eq!(last.address.to_string(), "10.71.1.6");
    assert!(alder.try_add_pod(PodSpec::new("extra")).is_err());
    old[1].delete().unwrap();
    let heir = alder.add_pod("heir");
    assert_eq!(heir.address, old[1].address);
    wait_for_contact(&[&old[0], &heir]);

    agent.kill();
    for device in [
        "cni0",
        VXLAN_DEVICE,
        &last.host_device(),
        &heir.host_device(),
    ] {
        alder.sh(&format!("ip link delete {device}"));
    }
    agent.restart();
    let refilled = ["e", "f", "g", "h", "i"].map(|name| alder.add_pod(name));
    // The runtime sends the DELs of the last boot's pods late, and they must free nothing.
    old[0].delete().unwrap();
    assert!(refilled.iter().all(is_leased));
}

#[test]
fn a_custom_vni_port_mtu_and_nic_are_adopted_and_outlive_the_device() {
    const MACS: [&str; 2] = ["02:00:00:00:00:01", "02:00:00:00:00:02"];
    let fabric = Fabric::new();
    let [alder, birch] = [NodeSpec::alder(), NodeSpec::birch()].map(|spec| fabric.add_node(&spec));
    alder.sh(&format!(
        "ip address add 192.0.2.111/24 dev {NIC}
         ip link add flannel.{VNI} up address {} mtu 1350 type vxlan \
             id {VNI} local 192.0.2.111 dev {NIC} dstport {PORT} nolearning",
        MACS[0]
    ));
    let peer = KernelPeer::install(&birch, "flannel.4096", MACS[1], "10.71.2.2");
    peer.route("10.71.1.0/24", "10.71.1.0", MACS[0], "192.0.2.111");
    let mut objects = [
        flannel_node(&alder.spec, VNI, MACS[0]),
        flannel_node(&birch.spec, VNI, MACS[1]),
    ];
    objects[0]["metadata"]["annotations"][format!("{FLANNEL}/public-ip")] = json!("192.0.2.111");

    let mut agent = start_on_file(&alder, &objects, &[]);
    let pa = alder.add_pod("pa");
    for _before_and_after_a_reboot in 0..2 {
        let status: Value = alder.overlayctl_json("status");
        let adopted = ["vni", "port", "mtu", "endpoint"].map(|key| status[key].clone());
        assert_eq!(
            adopted,
            [json!(VNI), json!(PORT), json!(1350), json!("192.0.2.111")]
        );
        assert_fast(&alder, &[&pa], &peer.pod);
        agent.kill();
        alder.sh(&format!("ip link delete flannel.{VNI}"));
        agent.restart();
    }
}

#[test]
fn without_flannels_device_the_vni_and_mac_come_from_the_annotation() {
    const MAC: &str = "02:00:00:00:00:01";
    let fabric = Fabric::new();
    let alder = fabric.add_node(&NodeSpec::alder());
    let _agent = start_on_file(&alder, &[flannel_node(&alder.spec, 7, MAC)], &[NO_EBPF]);
    assert_eq!(
        (report(&alder).vni, report(&alder).port),
        (Some(7), Some(8472))
    );
    assert_eq!(
        alder
            .read("/sys/class/net/flannel.7/address")
            .unwrap()
            .trim(),
        MAC
    );
}
