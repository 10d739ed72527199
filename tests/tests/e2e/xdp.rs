//! What XDP has stripped, only TC can deliver.

use std::net::UdpSocket;
use std::thread;

use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::guards::{self, Listener};
use overlay_tests::{Agent, Fabric, NIC, NodeSpec, Stack};

/// GRO is made to hold each frame for some milliseconds between the two. It holds none that the
/// kernel knows to be encapsulated, so the peer is a plain host that writes its own tunnel packets.
#[test]
fn frames_on_their_way_from_xdp_to_tc_outlast_the_end_of_xdp() {
    let (fabric, specs) = (Fabric::new(), NodeSpec::standard([Stack::IPV4; 2]));
    let alder = fabric.add_node(&specs[0]);
    let mut agent = Agent::start_on_nodes_file(&alder, &specs, Xdp);
    let pod = alder.add_pod("pa");
    let birch = fabric.add_host("birch", specs[1].address);
    alder.keep_receive_queue();
    alder.sh(&format!(
        "ethtool -K {NIC} rx-udp-gro-forwarding on
         echo 10000000 > /sys/class/net/{NIC}/gro_flush_timeout"
    ));
    let sender = birch.run(|| UdpSocket::bind(birch.at(0))).unwrap();
    let listener = Listener::start(&pod);
    let source = guards::unused_in(NodeSpec::birch(), pod.family());
    let packet = guards::vxlan(&alder, source, listener.address, b"held");
    let assert_arrives = || {
        sender.send_to(&packet, alder.at(8472)).unwrap();
        listener.assert_got_only("held");
    };

    for datapath in [Tc, Kernel] {
        agent.switch_to(Xdp);
        let before = alder.status().packets("decap_xdp");
        assert_arrives();
        assert_eq!(alder.status().packets("decap_xdp"), before + 1);
        println!("switching to {datapath}");
        thread::scope(|scope| {
            let switch = scope.spawn(|| agent.switch_to(datapath));
            while !switch.is_finished() {
                assert_arrives();
            }
        });
    }
}
