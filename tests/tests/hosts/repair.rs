//! Whatever else on the host undoes the agent's work, the running agent puts it back.

use std::thread;
use std::time::Duration;

use anyhow::ensure;
use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::{
    Connection, Datapath, EchoServer, Family, NIC, Network, NodeSpec, Protocol, Stack, assert_mesh,
    ping, wait_for, wait_until,
};

use crate::checks::{
    PATIENCE, assert_carries, exchange, repairs, side_by_side, status_json, timed,
    wait_for_exchange,
};
use crate::damage::{self, DEVICES, Damage, EBPF, IPV6, ROUTING, SETTINGS, SETUP};

/// Every damage is tried even if one fails, so that a run shows all that is not repaired.
fn repairs_each(stack: Stack, datapath: Datapath, damages: &[Damage]) {
    let mut failed = Vec::new();
    let start = || Network::start_with([stack; 2], [datapath, Kernel], &[]);
    let mut network = start();
    for damage in damages {
        let outcome = thread::scope(|scope| {
            let attempt = || assert_repaired(&network, datapath, damage);
            scope.spawn(attempt).join()
        });
        if outcome.is_err() {
            failed.push(damage.0);
            network = start();
        }
    }
    assert!(failed.is_empty(), "not repaired: {failed:?}");
    let [alder, birch] = &network.members;
    assert_mesh(&[&alder.node.add_pod("new"), &birch.pod]);
}

fn assert_repaired(network: &Network<2>, datapath: Datapath, (what, script): &Damage) {
    let [alder, birch] = &network.members;
    let run = |script| damage::run(alder, script);
    let (whole, reported) = (run(SETUP).unwrap(), repairs(&alder.agent).len());
    run(script).unwrap();
    timed(&format!("{datapath}: {what}"), || {
        ensure!(
            repairs(&alder.agent).len() > reported,
            "no repair is logged"
        );
        Ok(())
    });
    wait_for(what, PATIENCE, || {
        let now = run(SETUP)?;
        let [gone, new] = [(&whole, &now), (&now, &whole)].map(|(one, other)| {
            let is_unmatched = |line: &&str| other.lines().all(|kept| kept != *line);
            one.lines().filter(is_unmatched).collect::<Vec<_>>()
        });
        ensure!(now == whole, "it lost {gone:#?} and gained {new:#?}");
        Ok(())
    });
    assert_carries(alder, birch, datapath);
    if alder.node.spec.pod_cidr_in(Family::V6).is_some() {
        let [near, far] = [alder, birch].map(|member| member.pod.using(Family::V6));
        for length in [64, 3000] {
            wait_for_exchange(&near, &far, length);
        }
    }
}

#[test]
fn u7_what_ipv6_needs_is_put_back() {
    repairs_each(Stack::DUAL, Tc, IPV6);
}

#[test]
fn u7_routes_and_neighbours_are_put_back() {
    repairs_each(Stack::IPV4, Tc, ROUTING);
}

#[test]
fn u8_devices_are_put_back() {
    repairs_each(Stack::IPV4, Tc, DEVICES);
}

#[test]
fn rules_sysctls_and_cni_files_are_put_back() {
    repairs_each(Stack::IPV4, Kernel, SETTINGS);
}

#[test]
fn p7_pins_and_attachments_are_put_back() {
    repairs_each(Stack::IPV4, Tc, EBPF);
    repairs_each(Stack::IPV4, Xdp, &EBPF[..2]);
}

#[test]
fn u7_the_host_stays_reachable_without_the_agent_and_its_routes() {
    let mut network = Network::start([Tc, Tc]);
    let visitor = network.fabric.add_visitor();
    let [alder, birch] = &mut network.members;
    let server = EchoServer::start(&alder.node, 0);
    let session = Connection::open(Protocol::Tcp, &visitor, server.address).unwrap();
    assert_eq!(alder.node.sh("ip rule"), visitor.sh("ip rule"));

    alder.agent.kill();
    for script in [
        "ip route flush root 10.71.0.0/16",
        "nft flush ruleset",
        "ip link del flannel.1",
        "rm -r /sys/fs/bpf/overlay",
    ] {
        alder.node.sh(script);
        session.echo(100_000).expect(script);
        ping(&birch.node, alder.node.address).expect(script);
    }
    alder.agent.restart();
    assert_carries(alder, birch, Tc);
    session.close().unwrap();
}

#[test]
fn u6_a_flapped_renamed_or_recreated_nic_is_taken_up_again() {
    side_by_side([Tc, Xdp, Kernel], |datapath| {
        let network = Network::start([datapath, Tc]);
        let [alder, birch] = &network.members;
        let server = EchoServer::start(&birch.pod, 0);
        let connection = Connection::open(Protocol::Tcp, &alder.pod, server.address).unwrap();
        let recovers = |what: &str| {
            timed(&format!("{datapath}: {what}"), || {
                exchange(&alder.pod, &birch.pod, 64)
            });
            assert_carries(alder, birch, datapath);
            connection.echo(100_000).expect(what);
        };
        alder
            .node
            .sh(&format!("ip link set {NIC} down; ip link set {NIC} up"));
        recovers("a flapped NIC");

        let reported = repairs(&alder.agent).len();
        alder.node.sh(&format!("ip link del {NIC}"));
        network.fabric.plug_in(&alder.node);
        recovers("a recreated NIC");
        // The kernel path holds nothing that names the NIC.
        if datapath != Kernel {
            wait_until("the repair to be logged", PATIENCE, || {
                repairs(&alder.agent).len() > reported
            });
        }

        alder.node.sh(&format!(
            "ip link set {NIC} down name up0; ip link set up0 up"
        ));
        recovers("a renamed NIC");
        wait_until("the status to show the datapath", PATIENCE, || {
            alder.node.status().datapath == Some(datapath)
        });
    });
}

/// A reboot loses the device, and peers that never hear of it need the same MAC.
#[test]
fn u8_the_tunnel_keeps_its_mac_over_a_reboot() {
    let mut network = Network::start([Tc]);
    let [alder] = &mut network.members;
    let mac = "cat /sys/class/net/flannel.1/address";
    let before = alder.node.sh(mac);
    alder.agent.kill();
    alder
        .node
        .sh("ip link del flannel.1; rm -r /sys/fs/bpf/overlay /var/lib/overlay");
    alder.agent.restart();
    assert_eq!(alder.node.sh(mac), before);
}

#[test]
fn pods_and_nodes_that_come_and_go_are_no_damage() {
    let network = Network::start([Tc, Kernel]);
    for round in 0..12 {
        for member in &network.members {
            let pod = member.node.add_pod("passing");
            wait_for_exchange(&pod, &member.pod, 64);
            // The others vanish without a DEL.
            if round % 3 != 0 {
                pod.delete().unwrap();
            }
            let specs = [NodeSpec::alder(), NodeSpec::birch(), NodeSpec::cedar()];
            let listed = specs[..2 + round % 2].iter().map(NodeSpec::to_json);
            member.node.write_nodes_file(listed);
        }
        // Spreads the churn over several of the agent's looks.
        thread::sleep(Duration::from_millis(150));
    }
    for member in &network.members {
        // A real repair, which also shows that the agent has seen all that came before it.
        member.node.sh("ip route flush type unreachable");
        wait_for("the repair", PATIENCE, || {
            let logged = repairs(&member.agent);
            logged
                .iter()
                .any(|line| line.contains("routes"))
                .then_some(())
                .ok_or("none")
        });
        let logged = repairs(&member.agent);
        assert_eq!(logged.len(), 1, "{logged:#?}");
        assert!(
            logged[0].contains("changed routes and neighbours (1);"),
            "{logged:#?}"
        );
    }
}

/// A VPN's rule, for one, leads route lookups past the pods' routes, which are still there.
#[test]
fn a_routing_rule_that_covers_the_pods_is_no_damage() {
    let network = Network::start([Kernel]);
    let [alder] = &network.members;
    alder.node.sh("ip route add default via 192.0.2.1 table 100
                   ip rule add to 10.71.0.0/16 lookup 100 priority 100");
    let lookup = format!("ip -j route get {}", alder.pod.address);
    assert_eq!(alder.node.json(&lookup)[0]["dev"], NIC);
    // Each real repair shows that the agent has looked the node over once more.
    for round in 1..=3 {
        alder.node.sh("ip route flush type unreachable");
        let counted = || status_json(&alder.node)["repairs"].as_u64().unwrap();
        wait_until("the repair", PATIENCE, || counted() >= round);
        assert_eq!(counted(), round, "{:#?}", repairs(&alder.agent));
    }
    let logged = repairs(&alder.agent);
    let is_real = |line: &String| line.contains("changed routes and neighbours (1);");
    assert!(
        !logged.is_empty() && logged.iter().all(is_real),
        "{logged:#?}"
    );
}
