//! When two nodes do without the tunnel, and what they still check then.

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::checks::guards::{Listener, assert_dropped, send, unused_in};
use overlay_tests::checks::paths::assert_way;
use overlay_tests::checks::{Cluster, Layout, PATIENCE, Way, wait_for_ping};
use overlay_tests::{
    Connection, EchoServer, Family, Host, Member, NIC, Namespace, Network, NodeSpec, Protocol,
    Stack, ping, wait_until,
};

/// Waits until the kernel's routes of both nodes take that way, then checks the traffic.
#[track_caller]
fn assert_settles_on(way: Way, [one, other]: [&Member; 2]) {
    for family in Family::BOTH {
        for (from, to) in [(one, other), (other, one)] {
            let lookup = format!("ip -j route get {}", to.pod.using(family).address);
            let device = match way {
                Way::Direct => NIC,
                _ => family.vxlan_device(),
            };
            wait_until(&format!("a route by {device}"), PATIENCE, || {
                from.node.json(&lookup)[0]["dev"] == device
            });
        }
        wait_for_ping(one, other);
        assert_way([one, other], [Tc; 2], family, way);
    }
}

#[test]
fn the_tunnel_goes_only_while_both_nodes_allow_it() {
    let cluster = Cluster::borrow();
    let specs = NodeSpec::standard([Stack::DUAL; 2]);
    let alder = cluster.join_with(&specs[0], Tc, &["--direct-routing"]);
    let mut birch = cluster.join(&specs[1], Tc);
    assert_settles_on(Way::Tunnel, [&alder, &birch]);
    let servers = Family::BOTH.map(|family| EchoServer::start(&birch.pod.using(family), 0));
    let connections = (servers.each_ref())
        .map(|server| Connection::open(Protocol::Tcp, &alder.pod, server.address).unwrap());

    const NET_CONF: &str = "/etc/kube-flannel/net-conf.json";
    for (direct_routing, way) in [(true, Way::Direct), (false, Way::Tunnel)] {
        let settings = serde_json::json!({
            "Network": Family::V4.pod_network(),
            "EnableIPv6": true,
            "IPv6Network": Family::V6.pod_network(),
            "Backend": { "Type": "vxlan", "DirectRouting": direct_routing },
        });
        birch.node.write(NET_CONF, &settings.to_string());
        birch.agent.restart();
        assert_settles_on(way, [&alder, &birch]);
        for connection in &connections {
            connection.echo(100_000).unwrap();
        }
    }
}

#[test]
fn a_pod_address_is_accepted_only_by_the_way_that_leads_to_it() {
    for datapath in [Tc, Kernel] {
        let layout = Layout::DIRECT;
        let network = Network::start_with([layout.stack; 3], [datapath; 3], layout.flags());
        let [alder, birch, _] = &network.members;
        let on_link = network.fabric.add_dual_stack_visitor();
        let elsewhere = Namespace::new("elsewhere");
        alder.node.connect("side0", &elsewhere, "side0");
        for family in Family::BOTH {
            println!("{family:?} with {datapath}");
            let pod = alder.pod.using(family);
            let listener = Listener::start(&pod);
            let nodad = family.pick("", "nodad");
            let [near, far] = family.pick(
                ["203.0.113.1/24", "203.0.113.2/24"],
                ["2001:db8:99::1/64", "2001:db8:99::2/64"],
            );
            (alder.node).sh(&format!("ip address add {near} dev side0 {nodad}"));
            elsewhere.sh(&format!("ip address add {far} dev side0 {nodad}"));
            let side_door = Host {
                namespace: elsewhere.clone(),
                address: near.split('/').next().unwrap().parse().unwrap(),
            };
            let front_door = on_link.with_address(alder.node.using(family).address);
            for door in [&front_door, &side_door] {
                door.sh(&format!(
                    "ip route add {} via {}",
                    pod.address, door.address
                ));
                ping(door, door.address).unwrap();
            }
            for (door, owner, reason) in [
                (&side_door, NodeSpec::birch(), "wrong_node"),
                (&front_door, NodeSpec::cedar(), "spoofed_source"),
                (&front_door, NodeSpec::alder(), "spoofed_source"),
            ] {
                let source = unused_in(owner, family);
                door.sh(&format!("ip address add {source} dev lo {nodad}"));
                assert_dropped(&alder.node, reason, || {
                    send(door, source, listener.address, b"forged");
                });
            }
            let honest = birch.pod.using(family);
            send(&honest, honest.address, listener.address, b"honest");
            listener.assert_got_only("honest");
        }
    }
}
