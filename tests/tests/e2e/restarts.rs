//! Forwarding never depends on the agent.

use std::thread;
use std::time::Duration;

use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::Streams;
use overlay_tests::{Agent, Connection, EchoServer, NODES_FILE, Network, Protocol, VXLAN_DEVICE};

#[test]
fn killing_an_agent_at_any_point_of_its_start_loses_no_packet() {
    let mut network = Network::start([Tc, Tc]);
    let [alder, birch] = &mut network.members;
    let streams = Streams::between(&[(&alder.pod, &birch.pod)]);
    alder.agent.kill();
    for milliseconds in [5, 10, 20, 40, 60, 90, 130, 200, 300, 500] {
        let _killed_on_drop = Agent::spawn(&alder.node, &["--nodes-file", NODES_FILE]);
        thread::sleep(Duration::from_millis(milliseconds));
    }
    alder.agent.restart();
    streams.assert_lossless();
    assert_eq!(alder.node.device_counters(VXLAN_DEVICE).tx_packets, 0);
}

#[test]
fn switching_the_datapath_of_a_live_node_loses_no_packet() {
    let mut network = Network::start([Tc, Tc]);
    let [alder, birch] = &mut network.members;
    alder.node.keep_receive_queue();
    let neighbour = alder.node.add_pod("neighbour");
    let server = EchoServer::start(&birch.pod, 0);
    let connection = Connection::open(Protocol::Tcp, &alder.pod, server.address).unwrap();
    for datapath in [Xdp, Kernel, Tc, Kernel, Xdp, Tc] {
        println!("switching to {datapath}");
        let streams = Streams::between(&[(&alder.pod, &birch.pod), (&alder.pod, &neighbour)]);
        alder.agent.switch_to(datapath);

        let read = || {
            let status = alder.node.status();
            let kernel = alder.node.device_counters(VXLAN_DEVICE).rx_packets;
            [status.packets("decap"), status.packets("decap_xdp"), kernel]
        };
        let before = read();
        connection.echo(100_000).unwrap();
        let after = read();
        let used = [0, 1, 2].map(|path| after[path] > before[path]);
        let expected = [Tc, Xdp, Kernel].map(|path| path == datapath);
        assert!(
            used == expected,
            "{used:?}\n{}",
            alder.node.overlayctl(&["status"])
        );
        streams.assert_lossless();
    }
    connection.close().unwrap();
}

#[test]
fn a_second_agent_on_a_node_refuses_to_start() {
    let network = Network::start([Tc]);
    let [alder] = &network.members;
    let error = crate::flags::refusal(&alder.node, &["--nodes-file", NODES_FILE], &[]);
    assert!(error.contains("another overlay-agent"), "{error}");
    assert!(alder.agent.is_ready() && alder.node.status().ready);
}
