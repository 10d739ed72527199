//! Every kind of peer at once.

use overlay_tests::Datapath::{Tc, Xdp};
use overlay_tests::Family::{V4, V6};
use overlay_tests::checks::paths::assert_way;
use overlay_tests::checks::{Cluster, Layout, PATIENCE, Way, exchange, wait_for_ping};
use overlay_tests::{Family, Flannel, NodeSpec, Offloads, Stack, Vtep, ping, wait_for};

/// alder and birch share a link. cedar shares another with elm, which runs flannel. dogwood is
/// behind NAT. All of them are dual-stack, and ask for direct routing.
#[test]
fn direct_routed_translated_and_flannel_peers_work_at_once() {
    let cluster = Cluster::borrow();
    let dual = |name, address, range| NodeSpec::new(name, address, range).with_stack(Stack::DUAL);
    let datapaths = [Tc, Tc, Xdp, Tc];
    let [alder, birch, cedar] = cluster.join_three(Layout::DIRECT, [Tc, Tc, Xdp]);

    let public = ["203.0.113.14", "2001:db8:99::14"];
    let flags = [
        "--direct-routing",
        "--public-ip",
        public[0],
        "--public-ipv6",
        public[1],
    ];
    let dogwood = cluster.join_with(&dual("dogwood", "172.31.73.14", "10.71.4.0/24"), Tc, &flags);
    for (family, public) in Family::BOTH.into_iter().zip(public) {
        let private = dogwood.node.using(family);
        cluster.fabric.translate(&private, public.parse().unwrap());
    }

    let elm = (cluster.fabric).add_node(&dual("elm", "198.51.100.15", "10.71.5.0/24"));
    let flannel = Flannel::install(&elm);
    cluster.plane.create(&flannel.node_json());
    let bridged = elm.add_pod("bridged");

    let members = [&alder, &birch, &cedar, &dogwood];
    for member in members {
        let name = member.node.name();
        for family in Family::BOTH {
            let vtep = wait_for("the annotations", PATIENCE, || {
                Vtep::announced(&cluster.plane.get(&format!("node/{name}")), family)
            });
            match name {
                "cedar" => flannel.add_direct_peer(&vtep),
                _ => flannel.add_peer(&vtep),
            }
            let to = bridged.using(family).address;
            wait_for("flannel's pod", PATIENCE, || ping(&member.pod, to));
        }
        wait_for_ping(member, &dogwood);
    }

    for offloads in [Offloads::On, Offloads::Off] {
        for node in members.iter().map(|member| &member.node).chain([&elm]) {
            node.set_offloads(offloads);
        }
        for family in Family::BOTH {
            println!("{family:?} with offloads {offloads:?}");
            for (ends, way) in [
                ([0, 1], Way::Direct),
                ([0, 2], Way::Tunnel),
                ([0, 3], Way::Tunnel),
                ([3, 2], Way::Tunnel),
            ] {
                let pair = ends.map(|end| members[end]);
                assert_way(pair, ends.map(|end| datapaths[end]), family, way);
            }
            // flannel's IPv6 device wants checksums, which only the kernel's own device computes.
            let tunnel = family.pick(Way::Tunnel, Way::KernelOut);
            for (end, way) in [(0, tunnel), (2, Way::Direct), (3, tunnel)] {
                let (node, pod) = (&members[end].node, members[end].pod.using(family));
                let [counts] = exchange(&pod, &bridged.using(family), [node]);
                counts.assert_only(way, datapaths[end], &format!("{} with elm", node.name()));
            }
        }
    }
    for family in [V4, V6] {
        ping(&elm, alder.pod.using(family).address).unwrap();
        ping(&alder.node, bridged.using(family).address).unwrap();
    }
}
