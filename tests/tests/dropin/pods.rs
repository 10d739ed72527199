//! Pods that rearrange their own network. Each scenario runs behind flannel's bridge too.

use std::net::IpAddr;

use overlay_tests::checks::guards::{Listener, assert_dropped, send};
use overlay_tests::checks::live::{tunnelled, wait_for_exchange};
use overlay_tests::{
    Capture, Datapath, EchoServer, Family, Host, Namespace, Pod, PodSpec, Protocol, Sandbox,
    assert_mesh, assert_reaches, ping, seen_as, transfer,
};

use crate::site::{EACH, OVERLAY, Site, Under, gateway};

/// A pod to rearrange, one beside it, and one on the other node.
fn pods(site: &Site) -> [Pod; 3] {
    let [alder, birch] = &site.nodes;
    [
        alder.add_pod("odd"),
        alder.add_pod("near"),
        birch.add_pod("far"),
    ]
}

/// The kernel path would hide a fast path that fails.
#[track_caller]
fn assert_all_talk(site: &Site, hosts: [&Host; 3]) {
    let [odd, near, far] = hosts;
    for other in [near, far] {
        wait_for_exchange(odd, other, 64);
    }
    let before = (site.under == Under::Overlay(Datapath::Tc)).then(|| tunnelled(&site.nodes[0]));
    assert_mesh(&[odd, far]);
    if let Some(before) = before {
        let after = tunnelled(&site.nodes[0]);
        assert!(after[0] > before[0] && after[1] > before[1]);
    }
    assert_mesh(&[odd, near]);
    ping(&site.nodes[0], odd.address).unwrap();
}

/// Another network stack that hangs off the pod by the pod's device `inner`.
fn guest_of(pod: &Pod, address: IpAddr) -> Host {
    let namespace = Namespace::new("guest");
    pod.connect("inner", &namespace, "eth0");
    let mtu = pod.mtu("eth0");
    pod.sh(&format!("ip link set inner mtu {mtu} up"));
    namespace.sh(&format!("ip link set eth0 mtu {mtu} up"));
    Host { namespace, address }
}

#[test]
fn f2_a_vpn_that_takes_the_default_route_leaves_the_pod_in_the_cluster() {
    Site::each(EACH, &[], |site| {
        let pods = pods(site);
        pods[0].sh("ip tuntap add tun0 mode tun; ip link set tun0 up
                    ip route replace default dev tun0; ip -6 route replace default dev tun0");
        for family in Family::BOTH {
            assert_all_talk(
                site,
                pods.each_ref().map(|pod| pod.using(family)).each_ref(),
            );
            let routes = pods[0].result["routes"].to_string();
            assert!(routes.contains(family.pod_network()), "{routes}");
        }
    });
}

#[test]
fn a_pod_may_bounce_its_link_or_change_its_mac() {
    Site::each(EACH, &[], |site| {
        let pods = pods(site);
        pods[0].sh("ip link set eth0 address 02:00:00:00:00:42");
        for family in Family::BOTH {
            assert_all_talk(
                site,
                pods.each_ref().map(|pod| pod.using(family)).each_ref(),
            );
        }
        // Only the route to its own subnet comes back by itself.
        pods[0].sh("ip link set eth0 down; ip link set eth0 up");
        wait_for_exchange(&pods[0], &pods[1], 64);
        pods[0].sh(&format!("ip route add default via {}", gateway(&pods[0])));
        assert_all_talk(site, pods.each_ref().map(|pod| &**pod));
    });
}

#[test]
fn a_virtual_machine_with_its_own_mac_may_take_over_the_pods_address() {
    Site::each(EACH, &[], |site| {
        let [pod, near, far] = pods(site);
        let machine = guest_of(&pod, pod.address);
        pod.sh("ip address flush dev eth0; ip link add hub type bridge
                ip link set eth0 master hub; ip link set inner master hub; ip link set hub up
                bridge link set dev eth0 learning off");
        machine.sh(&format!(
            "ip address add {}/24 dev eth0; ip route add default via {}",
            pod.address,
            gateway(&pod)
        ));
        assert_all_talk(site, [&machine, &near, &far]);
        if site.under != Under::Flannel {
            // Each new pod makes the agent go over its map of pods.
            let _another = site.nodes[0].add_pod("another");
            crate::site::assert_finds(&site.nodes[0], &[]);
            assert_reaches(&far, &machine);
        }
    });
}

#[test]
fn a_changed_mac_is_known_when_the_fast_path_starts() {
    const MAC: &str = "02:00:00:00:00:42";
    let mut site = Site::start(OVERLAY[1], &[]);
    let [pod, _, far] = pods(&site);
    pod.sh(&format!("ip link set eth0 address {MAC}"));
    wait_for_exchange(&pod, &far, 64);
    site.agents[0].switch_to(Datapath::Tc);
    let capture = Capture::start(&pod, "eth0", "icmp");
    ping(&far, pod.address).unwrap();
    assert_eq!(
        capture.finish().fields("icmp.type == 8", &["eth.dst"]),
        [[MAC]]
    );
    assert!(tunnelled(&site.nodes[0])[1] > 0);
}

#[test]
fn a_pod_may_masquerade_for_containers_of_its_own_and_run_its_own_tunnel() {
    Site::each(EACH, &[], |site| {
        let [pod, near, far] = pods(site);
        let container = guest_of(&pod, "172.17.0.2".parse().unwrap());
        pod.set_net_sysctl("ipv4/ip_forward", "1");
        pod.sh("ip address add 172.17.0.1/24 dev inner
                iptables -t nat -A POSTROUTING -o eth0 -j MASQUERADE");
        container.sh("ip address add 172.17.0.2/24 dev eth0; ip route add default via 172.17.0.1");
        for other in [&near, &far] {
            let server = EchoServer::start(other, 0);
            for protocol in Protocol::BOTH {
                assert_eq!(
                    seen_as(protocol, &container, server.address).unwrap(),
                    pod.address
                );
            }
            transfer(&container, server.address, 1_000_000).unwrap();
        }

        let ends =
            [(&pod, &far, "172.18.0.1"), (&far, &pod, "172.18.0.2")].map(|(own, other, inner)| {
                own.sh(&format!(
                    "ip link add nested type vxlan id 7 remote {} dstport 4789 dev eth0
                 ip address add {inner}/24 dev nested; ip link set nested up",
                    other.address
                ));
                own.with_address(inner.parse().unwrap())
            });
        assert_mesh(&ends.each_ref());
    });
}

#[test]
fn as_a_pods_second_interface_it_leaves_the_first_its_default_route() {
    Site::each(OVERLAY, &[], |site| {
        let [_, near, far] = pods(site);
        let sandbox = Sandbox::new(&site.nodes[0], PodSpec::new("second"));
        sandbox.namespace.sh(
            "ip link add first type veth peer name other; ip link set first up; ip link set other up
             ip address add 172.19.0.2/24 dev first; ip route add default via 172.19.0.1",
        );
        let pod = sandbox.add().unwrap();
        assert_eq!(pod.json("ip -j route show default")[0]["dev"], "first");
        assert!(!pod.result["routes"].to_string().contains("0.0.0.0/0"));
        assert_all_talk(site, [&pod, &near, &far]);
    });
}

#[test]
fn f4_a_pod_may_send_from_exactly_the_ranges_that_its_node_routes_to_it() {
    Site::each(EACH, &[], |site| {
        let ([router, near, far], alder) = (pods(site), &site.nodes[0]);
        for (family, range, [inner, behind]) in [
            (Family::V4, "10.8.0.0/24", ["10.8.0.1", "10.8.0.2"]),
            (Family::V6, "fd08::/64", ["fd08::1", "fd08::2"]),
        ] {
            let guest = guest_of(&router, behind.parse().unwrap());
            let (prefix, nodad) = (family.pick(24, 64), family.pick("", "nodad"));
            router.set_net_sysctl(
                family.pick("ipv4/ip_forward", "ipv6/conf/all/forwarding"),
                "1",
            );
            router.sh(&format!(
                "ip address add {inner}/{prefix} dev inner {nodad}"
            ));
            guest.sh(&format!(
                "ip address add {behind}/{prefix} dev eth0 {nodad}; ip route add default via {inner}"
            ));
            let [router, near, far] = [&router, &near, &far].map(|pod| pod.using(family));
            let assert_refused = |from: &Host, to: &Host| {
                if site.under != Under::Flannel {
                    let listener = Listener::start(to);
                    assert_dropped(alder, "spoofed_source", &[()], |()| {
                        send(from, guest.address, listener.address, b"forged")
                    });
                }
            };
            assert_refused(&router, &near);

            alder.sh(&format!("ip route add {range} via {}", router.address));
            wait_for_exchange(&guest, &near, 64);
            assert_reaches(&guest, &near);
            // The other node has no route back, so it sees this node.
            wait_for_exchange(&guest, &far, 64);
            assert_refused(&near, &far);

            alder.sh(&format!("ip route delete {range}"));
            assert_refused(&router, &far);
            router.sh("ip link delete inner");
        }
    });
}
