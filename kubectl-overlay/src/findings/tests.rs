use overlay_agent::model::health::{PeerHealth, Reach};
use proptest::prelude::*;

use super::*;
use crate::answers::Status;
use crate::fleet::Member;

const NODES: [&str; 4] = ["alder", "birch", "cedar", "dogwood"];

fn report(node: &str, problem: Problem) -> Report {
    Report {
        node: node.into(),
        problem,
        evidence: None,
    }
}

/// In the agent's own words.
fn probed(node: &str, peer: &str, reach: Reach) -> Report {
    let health = PeerHealth {
        reach,
        endpoint: Some([192, 0, 2, 1].into()),
        ..PeerHealth::default()
    };
    report(node, health.problem(peer, node, 8472).unwrap())
}

/// What the nodes report when the packets of these pairs are dropped.
fn blocking(drops: impl Fn(&str, &str) -> bool) -> Vec<Finding> {
    let pairs = NODES
        .into_iter()
        .flat_map(|a| NODES.map(|b| (a, b)))
        .filter(|(a, b)| a != b);
    let reports = pairs.filter_map(|(a, b)| {
        let reach = match (drops(a, b), drops(b, a)) {
            (true, true) => Reach::Blocked,
            (true, false) => Reach::BlockedOutbound,
            (false, true) => Reach::BlockedInbound,
            (false, false) => return None,
        };
        Some(probed(a, b, reach))
    });
    merge(reports.collect(), &NODES.into())
}

#[test]
fn one_firewall_is_one_finding_with_both_ends() {
    type IsBlocked = fn(&str, &str) -> bool;
    let cases: [(IsBlocked, &str); 5] = [
        (
            |from, _| from == "alder",
            "from alder to all others (birch, cedar and dogwood),",
        ),
        (
            |_, to| to == "cedar",
            "from all others (alder, birch and dogwood) to cedar,",
        ),
        (
            |from, to| from == "birch" || to == "birch",
            "between birch and all others (alder, cedar and dogwood),",
        ),
        (
            |from, to| (from, to) == ("cedar", "birch"),
            "from cedar to birch,",
        ),
        (|_, _| true, "between all nodes,"),
    ];
    for (drops, ends) in cases {
        let found = blocking(drops);
        assert_eq!(found.len(), 1, "{found:#?}");
        assert!(
            found[0]
                .message
                .starts_with(&format!("UDP 8472 is blocked {ends}")),
            "{found:#?}"
        );
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_blocked_pair_goes_unnamed(dropped in prop::collection::btree_set((0..4_usize, 0..4_usize), 0..8)) {
        let found = blocking(|a, b| dropped.iter().any(|&(from, to)| (NODES[from], NODES[to]) == (a, b)));
        for &(from, to) in dropped.iter().filter(|(from, to)| from != to) {
            let names_both = |it: &Finding| [from, to].iter().all(|&end| it.text().contains(NODES[end]));
            prop_assert!(found.iter().any(names_both), "{:#?}", found);
        }
    }
}

#[test]
fn like_findings_of_different_nodes_are_one_and_those_of_one_node_stay_apart() {
    let lacks = |node: &str| {
        Problem::error(
            "NoPodCIDR",
            format!("node {node} has no spec.podCIDR"),
            "fix",
        )
    };
    let pin = |number| Problem::error("PinMissing", format!("link {number} is gone"), "fix");
    let reports = vec![
        report("alder", lacks("birch").of_peer("birch")),
        report("alder", pin(1)),
        report("alder", pin(2)),
        report("birch", lacks("birch")),
        report("cedar", lacks("cedar")),
        report("dogwood", pin(3)),
    ];
    let texts = Vec::from_iter(merge(reports, &NODES.into()).iter().map(Finding::text));
    assert_eq!(
        texts,
        [
            "Error on alder and dogwood: link 1 is gone\n  Fix: fix",
            "Error on alder: link 2 is gone\n  Fix: fix",
            "Error on birch and cedar: node birch has no spec.podCIDR\n  Seen from: alder\n  Fix: fix",
        ]
    );
}

#[test]
fn a_dead_host_is_one_finding_that_also_explains_its_silence() {
    let mut reports =
        Vec::from(["alder", "cedar"].map(|node| probed(node, "birch", Reach::HostDown)));
    reports.push(report(
        "birch",
        Problem::error(NO_ANSWER, "no answer", "fix"),
    ));
    let found = merge(reports, &["alder", "cedar"].into());
    let summary = Vec::from_iter(
        found
            .iter()
            .map(|it| (&*it.code, it.nodes.join(" "), it.seen_from.join(" "))),
    );
    assert_eq!(summary, [(PEER_DOWN, "birch".into(), "alder cedar".into())]);
}

#[test]
fn the_node_that_differs_is_named_and_an_unknown_value_is_no_difference() {
    let members = NODES.map(|name| Member {
        name: name.into(),
        ..Member::default()
    });
    let status = |version: &str, port| {
        Ok(Status {
            agent_version: version.into(),
            port,
            ..Status::default()
        })
    };
    let statuses = [
        status("2", Some(4789)),
        status("2", Some(8472)),
        status("1", Some(8472)),
        status("2", None),
    ];
    let found = differences(&Vec::from_iter(members.iter().zip(statuses)));
    let lines = Vec::from_iter(
        found
            .iter()
            .map(|it| it.text().lines().next().unwrap().to_owned()),
    );
    assert_eq!(
        lines,
        [
            "Warning on alder: the agents differ in --port: 8472 on birch and cedar; 4789 on alder",
            "Warning on cedar: the agents differ in version: 2 on alder, birch and dogwood; 1 on cedar",
        ]
    );
}
