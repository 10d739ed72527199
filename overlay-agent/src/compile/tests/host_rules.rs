//! Which of the host's rules take the fast path away, and which do not.

use proptest::prelude::*;

use super::plans::plan;
use crate::compile::host_rules::obey;
use crate::model::config::Datapath;
use crate::model::desired::Desired;
use crate::model::host_rules::{HostRules, IpsecPolicy};
use crate::model::steering::Steering;
use crate::model::subnet::Subnet;
use crate::seeded;

const UDP: u8 = 17;
const TCP: u8 = 6;

/// alder is 192.0.2.1 with 10.71.1.0/24, and birch 192.0.2.2 with 10.71.2.0/24.
fn alder(datapath: Datapath) -> Desired {
    let plan = plan(&[]);
    Desired::running(plan.local.unwrap(), plan.peers, Some(datapath))
}

fn policy(source: &str, destination: &str, protocol: u8, port: u16) -> IpsecPolicy {
    IpsecPolicy {
        direction: "out",
        source: source.parse().unwrap(),
        destination: destination.parse().unwrap(),
        protocol,
        port,
        port_mask: if port == 0 { 0 } else { u16::MAX },
        is_default: false,
    }
}

fn under(mut desired: Desired, ipsec: Result<Vec<IpsecPolicy>, String>) -> Desired {
    let steering = Ok(Steering::default());
    obey(&mut desired, &HostRules { ipsec, steering }, None);
    desired
}

#[test]
fn m1_only_a_policy_that_can_match_the_fast_paths_packets_stops_it() {
    for (source, destination, protocol, port, stops) in [
        ("192.0.2.1/32", "192.0.2.2/32", 0, 0, true),
        ("192.0.2.2/32", "192.0.2.1/32", UDP, 8472, true),
        ("2001:db8::/64", "2001:db8::/64", UDP, 0, true),
        ("0.0.0.0/0", "0.0.0.0/0", TCP, 443, true),
        ("10.71.2.7/32", "10.71.1.9/32", 0, 0, true),
        ("10.71.1.7/32", "10.71.1.9/32", 0, 0, true),
        ("fd71:0:0:1::/64", "fd71::/48", 0, 0, true),
        ("192.0.2.1/32", "192.0.2.2/32", TCP, 0, false),
        ("192.0.2.1/32", "192.0.2.2/32", UDP, 1701, false),
        ("192.0.2.1/32", "192.0.2.3/32", 0, 0, false),
        ("0.0.0.0/0", "172.16.0.0/12", 0, 0, false),
        ("10.71.0.0/16", "192.0.2.2/32", 0, 0, false),
        ("10.71.2.0/24", "10.71.2.0/24", 0, 0, false),
        ("::/0", "fd00::/64", 0, 0, false),
    ] {
        let policy = policy(source, destination, protocol, port);
        let desired = under(alder(Datapath::Xdp), Ok(vec![policy]));
        assert_eq!(desired.features.is_empty(), stops, "{policy:?}");
        assert_eq!(desired.problems.len(), usize::from(stops), "{policy:?}");
    }
}

#[test]
fn m1_doubt_stops_the_fast_path_and_troubles_no_node_that_has_none() {
    let unrelated = Ok(vec![policy("0.0.0.0/0", "172.16.0.0/12", 0, 0)]);
    assert!(under(Desired::default(), unrelated).overruled_by.is_some());
    assert_eq!(
        under(Desired::default(), Ok(Vec::new())),
        Desired::default()
    );
    let unread = |datapath| under(alder(datapath), Err("refused".into()));
    assert_eq!(unread(Datapath::Tc).problems[0].code, "HostRulesUnreadable");
    assert_eq!(unread(Datapath::Kernel), alder(Datapath::Kernel));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn m1_a_policy_over_pods_is_judged_as_by_trying_each_subnet(
        others in prop::collection::vec(3..32u8, 0..12),
        source in "10\\.71\\.[0-3]\\.0/2[2-5]",
        destination in "10\\.71\\.[12]?[0-9]\\.128/2[0-5]",
    ) {
        let mut desired = alder(Datapath::Tc);
        let subnet = |number: u8| format!("10.71.{number}.0/24").parse::<Subnet>().unwrap();
        std::sync::Arc::make_mut(&mut desired.peers[0]).peer.subnets = others.iter().copied().map(subnet).collect();
        let policy = policy(&source, &destination, 0, 0);
        let matches = |from, to| policy.source.overlaps(subnet(from)) && policy.destination.overlaps(subnet(to));
        let covers = others.iter().chain(&[1]).any(|&other| matches(1, other) || matches(other, 1));
        prop_assert_eq!(under(desired, Ok(vec![policy])).features.is_empty(), covers);
    }
}
