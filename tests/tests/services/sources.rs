//! Every way into a Service or hostPort works, and shows the backend the source that flannel does.

use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::Layout;
use overlay_tests::checks::services::Site;
use overlay_tests::checks::services::sources::Routes;
use overlay_tests::{Offloads, ProxyMode};

fn check_every_datapath(mode: ProxyMode) {
    let mut site = Site::start(Tc, mode);
    let settings = [
        ([Tc, Tc], Offloads::On),
        ([Tc, Tc], Offloads::Off),
        ([Xdp, Xdp], Offloads::Off),
        ([Kernel, Xdp], Offloads::Off),
        ([Kernel, Kernel], Offloads::On),
        ([Tc, Kernel], Offloads::On),
    ];
    Routes::of(&mut site).assert_work_on(&mut site, &settings);
}

#[test]
fn services_and_host_ports_work_on_every_datapath_with_iptables() {
    check_every_datapath(ProxyMode::Iptables);
}

#[test]
fn services_and_host_ports_work_on_every_datapath_with_nftables() {
    check_every_datapath(ProxyMode::Nftables);
}

#[test]
fn the_expected_sources_are_those_of_a_flannel_node() {
    for mode in [ProxyMode::Iptables, ProxyMode::Nftables] {
        let mut site = Site::on_flannel(Layout::IPV4, mode);
        Routes::of(&mut site).assert_sources(&format!("flannel and {mode:?}"));
    }
}
