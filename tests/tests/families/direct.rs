//! When two nodes do without the tunnel, and what they still check then.

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::checks::guards::{Listener, assert_dropped, on_each_datapath, send, unused_in};
use overlay_tests::checks::paths::assert_way;
use overlay_tests::checks::{Cluster, Layout, PATIENCE, Way, peer, wait_for_ping};
use overlay_tests::{
    Agent, Connection, EchoServer, Fabric, Family, Member, NIC, Namespace, NodeSpec, Protocol,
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
            // The status comes last, when the maps agree with the routes.
            wait_until("the status to show it", PATIENCE, || {
                (peer(&from.node, to.node.name())["direct"] == true) == (way == Way::Direct)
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
    let (fabric, specs) = (Fabric::new(), NodeSpec::standard([Stack::DUAL; 3]));
    let node = fabric.add_node(&specs[0]);
    let agent = Agent::start_on_nodes_file_with(&node, &specs, Tc, Layout::DIRECT.flags());
    let pod = node.add_pod("pa");
    let (on_link, elsewhere) = (fabric.add_dual_stack_visitor(), Namespace::new("elsewhere"));
    node.connect("side0", &elsewhere, "side0");
    for (machine, host) in [(&node.namespace, 1), (&elsewhere, 2)] {
        machine.sh(&format!(
            "ip address add 203.0.113.{host}/24 dev side0
             ip address add 2001:db8:99::{host}/64 dev side0 nodad"
        ));
    }
    for family in Family::BOTH {
        let (pod, front) = (pod.using(family).address, node.using(family).address);
        let side = family.pick("203.0.113.1", "2001:db8:99::1");
        on_link.sh(&format!("ip route add {pod} via {front}"));
        elsewhere.sh(&format!("ip route add {pod} via {side}"));
        ping(&elsewhere, side.parse().unwrap()).unwrap();
    }

    let mut alder = Member { pod, agent, node };
    on_each_datapath(&mut alder, &[Kernel], Stack::DUAL, |alder, family| {
        let listener = Listener::start(&alder.pod.using(family));
        let [own, direct, tunnelled] = specs.clone().map(|spec| unused_in(spec, family));
        assert_dropped(&alder.node, "wrong_node", &[direct], |&source| {
            send(&elsewhere, source, listener.address, b"forged");
        });
        assert_dropped(
            &alder.node,
            "spoofed_source",
            &[own, tunnelled],
            |&source| {
                send(&on_link, source, listener.address, b"forged");
            },
        );
        // Nothing in a bare packet tells a direct peer from another machine on its link.
        send(&on_link, direct, listener.address, b"plausible");
        listener.assert_got_only("plausible");
    });
}
