//! Paths that are narrower than the NIC, and MTUs that change.

use std::time::Duration;

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::{
    Datapath, EchoServer, Fabric, Member, Network, NodeSpec, Offloads, transfer, wait_for,
};

use crate::checks::{
    join, pair, ping_output, set_mtu, side_by_side, wait_for_exchange, wait_for_pod_mtu,
};

/// A search by probes takes about 15 s, most of it waiting for those that are lost.
const SEARCH: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, Debug)]
enum Narrows {
    /// It fragments, or answers with ICMP.
    Router,
    /// It drops in silence.
    Switch,
    /// alder has jumbo frames, and its peer on the same switch does not.
    Peer,
}

/// The pod can send `mtu` bytes unfragmented, and is told so when it tries one more.
#[track_caller]
fn assert_limit(from: &Member, to: &Member, mtu: u32) {
    let send = |length: u32| ping_output(&from.pod, &format!("-M do -s {}", length - 28), &to.pod);
    let too_big = send(mtu + 1);
    assert!(
        too_big.contains(&format!("Frag needed and DF set (mtu = {mtu})")),
        "{too_big}"
    );
    let fits = send(mtu);
    assert!(fits.contains("1 received"), "{fits}");
}

fn the_path_is_measured(datapath: Datapath, narrows: Narrows) {
    let fabric = Fabric::new();
    let cluster = match narrows {
        Narrows::Peer => pair(),
        _ => [NodeSpec::alder(), NodeSpec::cedar()],
    };
    let nodes = cluster.each_ref().map(|spec| fabric.add_node(spec));
    nodes
        .iter()
        .for_each(|node| node.set_offloads(Offloads::Off));
    // A veth takes four bytes more than its MTU, for a VLAN tag, and so does a bridge port.
    let (path_mtu, measuring) = match narrows {
        Narrows::Router => {
            fabric.sh("ip link set lan0 mtu 1380; ip link set lan1 mtu 1380");
            (1380, &[0, 1][..])
        }
        Narrows::Switch => {
            fabric.sh(
                "ip link set lan1 mtu 1499; ip link set lan1 mtu 1500; ip link set cedar mtu 1376",
            );
            (1380, &[0, 1][..])
        }
        Narrows::Peer => {
            set_mtu(&fabric, &nodes[0], 9000);
            fabric.sh("ip link set birch mtu 1496");
            (1500, &[0][..])
        }
    };
    let flags = ["--datapath", &datapath.to_string(), "--peer-probes=true"];
    let members = nodes.map(|node| join(node, &cluster, &flags));
    if let Narrows::Router = narrows {
        // Fragments of the tunnel packet carry it until the probes have an answer.
        wait_for_exchange(&members[0].pod, &members[1].pod, 1422);
    }
    for &index in measuring {
        let found = wait_for("the path MTU", SEARCH, || {
            std::thread::sleep(Duration::from_millis(300));
            let peer = members[index].node.peers().remove(0);
            let is_known = peer["path_mtu"] == path_mtu && peer["mtu"] == path_mtu - 50;
            is_known.then(|| peer.clone()).ok_or(peer)
        });
        assert!(
            found["problem"]
                .to_string()
                .contains(&format!("only {path_mtu} bytes")),
            "{found}"
        );
    }
    let [near, far] = &members;
    assert_limit(near, far, path_mtu - 50);
    // A new pod has learnt nothing yet.
    let server = EchoServer::start(&far.pod, 0);
    transfer(&near.node.add_pod("new"), server.address, 2_000_000).unwrap();
    wait_for_exchange(&near.pod, &far.pod, 9000);
}

#[test]
fn p3_a_narrow_path_is_measured_reported_and_told_to_pods() {
    let kinds = [Narrows::Router, Narrows::Switch, Narrows::Peer];
    let variants = kinds
        .into_iter()
        .flat_map(|kind| [(Tc, kind), (Kernel, kind)]);
    side_by_side(variants, |(datapath, narrows)| {
        the_path_is_measured(datapath, narrows)
    });
}

#[test]
fn p3_running_pods_follow_the_mtu_of_the_nic() {
    let network = Network::start([Tc, Kernel]);
    let [alder, birch] = &network.members;
    network
        .members
        .iter()
        .for_each(|member| member.node.set_offloads(Offloads::Off));
    for mtu in [9000, 1300, 1500] {
        for member in &network.members {
            set_mtu(&network.fabric, &member.node, mtu);
            wait_for_pod_mtu(member, u64::from(mtu) - 50);
        }
        for (from, to) in [(alder, birch), (birch, alder)] {
            let full = ping_output(&from.pod, &format!("-M do -s {}", mtu - 78), &to.pod);
            assert!(full.contains("1 received"), "{full}");
            transfer(&from.pod, EchoServer::start(&to.pod, 0).address, 1_000_000).unwrap();
        }
    }
    let status = alder.node.status();
    assert!(status.packets("encap") > 0);
    assert_eq!(
        ["too_big", "outer_fragment"].map(|name| status.packets(name)),
        [0; 2]
    );
}
