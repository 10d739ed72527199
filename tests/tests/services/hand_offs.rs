//! Flows that move between the fast path and the host stack, whole or for one packet.

use std::thread;

use overlay_tests::checks::PATIENCE;
use overlay_tests::checks::services::{
    ECHO_PORT, FlowMaps, PendingReply, QUIET_PORT, Site, assert_close_cleanly, assert_work,
};
use overlay_tests::{Connection, Datapath, Pod, Protocol, ProxyMode, wait_until};

const SETUPS: [(Datapath, ProxyMode); 2] = [
    (Datapath::Tc, ProxyMode::Iptables),
    (Datapath::Xdp, ProxyMode::Nftables),
];

fn set_spilled(site: &Site, [near, far]: &mut [FlowMaps; 2], spilled: bool) {
    near.set_spilled(&site.client, spilled);
    far.set_spilled(&site.remote.pod, spilled);
}

/// Connections whose first SYN crossed the stack and was lost, and whose next went fast.
fn dial_with_a_split_handshake(site: &Site, maps: &mut [FlowMaps; 2], to: &Pod) -> Vec<Connection> {
    const COUNT: usize = 2;
    to.sh("nft 'add table ip deaf
           add chain ip deaf input { type filter hook input priority 0; }
           add rule ip deaf input tcp flags syn drop'");
    set_spilled(site, maps, true);
    thread::scope(|scope| {
        let open =
            || Connection::open_with(Protocol::Tcp, &site.client, 0, to.at(ECHO_PORT), PATIENCE);
        let dials = [(); COUNT].map(|()| scope.spawn(open));
        let list = format!("conntrack -L -p tcp --state SYN_SENT -d {}", to.address);
        wait_until("conntrack to see the SYNs", PATIENCE, || {
            site.near.sh(&list).lines().count() >= COUNT
        });
        set_spilled(site, maps, false);
        to.sh("nft delete table ip deaf");
        let connections = dials.map(|dial| dial.join().unwrap().unwrap());
        assert!(connections.iter().all(|flow| site.is_fast(flow)));
        connections.into()
    })
}

#[test]
fn a_connection_whose_syn_took_both_paths_survives_a_later_hand_off() {
    for (datapath, mode) in SETUPS {
        let mut site = Site::start(datapath, mode);
        // kube-proxy drops invalid packets only once it has written its rules.
        site.expose_backends(ECHO_PORT);
        let mut maps = FlowMaps::of(&site);
        for backend in site.backends() {
            let mut used = dial_with_a_split_handshake(&site, &mut maps, backend);
            let only_closed = used.split_off(1);
            set_spilled(&site, &mut maps, true);
            assert_close_cleanly(only_closed);
            used[0].echo(500_000).unwrap();
            assert!(!site.is_fast(&used[0]));
            assert_close_cleanly(used);
        }
    }
}

#[test]
fn a_closed_port_refuses_directly_and_behind_a_service() {
    for (datapath, mode) in SETUPS {
        let mut site = Site::start(datapath, mode);
        let services = site.expose_backends(QUIET_PORT);
        for datapath in [datapath, Datapath::Kernel] {
            site.switch_to([datapath; 2]);
            println!("{datapath} and {mode:?}");
            site.assert_closed_ports_refuse(&services);
        }
    }
}

#[test]
fn connections_survive_switching_the_fast_path_on_and_off() {
    for (fast, mode) in SETUPS {
        let mut site = Site::start(Datapath::Kernel, mode);
        let services = site.expose_backends(ECHO_PORT);
        let quiet = site.expose_backends(QUIET_PORT);
        for next in [fast, Datapath::Kernel] {
            let dial_all = || [site.dial_backends(), site.dial_services(&services)];
            let ([direct, translated], only_closed) = (dial_all(), dial_all());
            let requests = PendingReply::ask_each(&site, &quiet);

            site.switch_to([next; 2]);
            // The backend speaks first, so only conntrack can have told the fast path of this flow.
            requests.iter().for_each(PendingReply::assert_arrives);
            only_closed.into_iter().for_each(assert_close_cleanly);
            assert_work(&translated);
            for flow in &direct {
                assert_eq!(site.is_fast(flow), next == fast, "{flow} with {next}");
            }
            assert_close_cleanly(direct);
            assert_close_cleanly(translated);
        }
    }
}

#[test]
fn a_fragmented_datagram_leaves_its_direct_flow_on_the_fast_path() {
    let mut site = Site::start(Datapath::Tc, ProxyMode::Iptables);
    site.expose_backends(ECHO_PORT);
    let mut maps = FlowMaps::of(&site);
    for datapath in [Datapath::Tc, Datapath::Xdp] {
        site.switch_to([datapath; 2]);
        let flows = site.backends().map(|backend| {
            let to = backend.at(ECHO_PORT);
            let flow = Connection::open(Protocol::Udp, &site.client, to).unwrap();
            let fragments = site.near.status().packets("fragment");
            flow.echo(9000).unwrap();
            assert!(site.near.status().packets("fragment") > fragments);
            assert!(!maps.iter().any(|maps| maps.holds(&flow, to)), "{flow}");
            flow
        });
        maps[0].sweep();
        assert!(flows.iter().all(|flow| site.is_fast(flow)));
    }
}
