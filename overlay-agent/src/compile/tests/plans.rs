//! Whatever the Nodes hold, a plan is safe to apply.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::compile::compile;
use crate::compile::revision::{Fingerprints, Revision};
use crate::model::cluster::{Cluster, Listing};
use crate::model::config::{Config, Masquerade};
use crate::model::host::{Device, Host};
use crate::model::node::Node;
use crate::model::paths::{Paths, PinDir, StateDir};
use crate::model::plan::{Peer, Plan};
use crate::model::subnet::Subnet;
use crate::model::tables::{MapTables, TunnelTables};
use crate::resource::ruleset::{Element, Ruleset};

fn strings<const N: usize>(texts: [&str; N]) -> Vec<String> {
    texts.map(str::to_owned).into()
}

/// Dual-stack, and older than any other.
pub fn sound_node(name: &str, number: u8) -> Node {
    Node {
        name: name.into(),
        created: "2020".into(),
        pod_cidrs: strings([
            &format!("fd71:0:0:{number}::/64"),
            &format!("10.71.{number}.0/24"),
        ]),
        internal_ips: strings([&format!("192.0.2.{number}"), &format!("2001:db8::{number}")]),
        ..Node::default()
    }
}

pub fn host() -> Host {
    let nic = Device {
        index: 2,
        name: "up0".into(),
        mtu: 1500,
        addresses: ["192.0.2.1/24", "2001:db8::1/64"]
            .map(|text| text.parse().unwrap())
            .into(),
        ..Device::default()
    };
    Host {
        devices: vec![nic],
        ..Host::default()
    }
}

pub fn plan(others: &[Node]) -> Plan {
    alders_plan(&cluster(others))
}

fn alders_plan(cluster: &Cluster) -> Plan {
    compile(&config(), cluster, &host())
}

pub fn config() -> Config {
    Config {
        node_name: "alder".into(),
        addressing: Default::default(),
        ipam_plugin: String::new(),
        nic: Default::default(),
        public_ips: Vec::new(),
        advertise_external_ip: false,
        direct_routing: false,
        datapath: None,
        tunnel: Default::default(),
        masquerade: Masquerade::RandomPorts,
        forward_rules: true,
        peer_probes: true,
        paths: Paths {
            cni_conf_dir: "/".into(),
            cni_bin_dir: "/".into(),
            sysctl_dir: "/".into(),
            pins: PinDir("/".into()),
            state: StateDir("/".into()),
        },
    }
}

/// alder, birch and `others`.
pub fn cluster(others: &[Node]) -> Cluster {
    let nodes = [sound_node("alder", 1), sound_node("birch", 2)]
        .into_iter()
        .chain(others.to_vec());
    let nodes = Listing::of(nodes.map(|node| (node.name.clone(), node)).collect());
    Cluster {
        nodes,
        ..Cluster::offline()
    }
}

fn doubtful_nodes() -> impl Strategy<Value = Vec<Node>> {
    let range = prop_oneof![
        4 => "10\\.71\\.[0-9]\\.0/2[2-6]",
        2 => "fd71:0:0:[0-9]::/6[2-4]",
        1 => select(strings(["192.0.2.0/25", "0.0.0.0/0", "::/0", "fe80::/64", "10.71.9.1/32", "x", ""])),
    ];
    let address = prop_oneof![
        4 => "192\\.0\\.2\\.[1-9]{2}",
        2 => "2001:db8::[1-9]{2}",
        1 => select(strings(["10.71.1.5", "10.71.5.5", "127.0.0.1", "224.0.0.1", "::", "x"])),
    ];
    vec((vec(range, 0..3), vec(address, 0..3)), 0..8).prop_map(|nodes| {
        let node = |(number, (pod_cidrs, internal_ips))| Node {
            name: format!("node{number}"),
            created: "2021".into(),
            pod_cidrs,
            internal_ips,
            ..Node::default()
        };
        nodes.into_iter().enumerate().map(node).collect()
    })
}

/// The peers after a change of Nodes, if a revision can tell.
fn revised_peers(before: &[Node], after: &[Node]) -> Option<Vec<Peer>> {
    let (mut peers, after, measured) = (plan(before).peers, cluster(after), Default::default());
    let prints = Fingerprints::of(&cluster(before), &measured);
    let revision = Revision::find("alder", &peers, &prints, &after, &measured)?;
    let fresh = alders_plan(&revision.excerpt);
    (fresh.problems.is_empty() && revision.merge(&fresh.peers, &mut peers, &after)).then_some(peers)
}

#[test]
fn a_node_that_joins_moves_or_leaves_needs_only_a_revision() {
    let before = [sound_node("cedar", 3), sound_node("elm", 4)];
    let after = [sound_node("ash", 5), sound_node("cedar", 6)];
    assert_eq!(revised_peers(&before, &after), Some(plan(&after).peers));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_revision_gives_what_a_whole_compile_would(
        ranges in [1..9_u8, 1..9],
        ipv4 in select(strings(["192.0.2.3", "192.0.2.44", "10.71.3.3", "10.71.8.8"])),
        ipv6 in "2001:db8::[3-9]",
        created in "20[12]1",
        keeps_elm: bool,
    ) {
        let before = [sound_node("cedar", 3), sound_node("elm", 4)];
        let pod_cidrs = vec![format!("10.71.{}.0/24", ranges[0]), format!("fd71:0:0:{}::/64", ranges[1])];
        let newcomer = Node { pod_cidrs, internal_ips: vec![ipv4, ipv6], created, ..sound_node("fir", 9) };
        let after = [&[newcomer][..], &before[..1 + usize::from(keeps_elm)]].concat();
        let whole = plan(&after);
        match revised_peers(&before, &after) {
            Some(peers) => prop_assert_eq!((peers, vec![]), (whole.peers, whole.problems)),
            None => prop_assert!(!whole.problems.is_empty()),
        }
    }

    #[test]
    fn a_bad_node_is_named_and_disturbs_no_other(others in doubtful_nodes()) {
        let (alone, plan) = (plan(&[]), plan(&others));
        prop_assert!(plan.local.is_some());
        prop_assert_eq!(&plan.local, &alone.local);
        prop_assert_eq!(&plan.peers[0], &alone.peers[0]);
        for Node { name, .. } in &others {
            let is_explained = plan.problems.iter().any(|problem| problem.peer.as_ref() == Some(name));
            prop_assert!(is_explained || plan.peers.iter().any(|peer| peer.name == *name), "{name}");
        }
    }

    #[test]
    fn no_routed_subnet_holds_another_or_an_address_of_the_underlay(others in doubtful_nodes()) {
        let Plan { local, peers, .. } = plan(&others);
        let mut taken: Vec<Subnet> = host().underlay().into_iter().map(|(range, _)| range).collect();
        taken.extend(peers.iter().flat_map(|peer| &peer.ends).map(|end| Subnet::single(end.address)));
        for subnet in peers.into_iter().flat_map(|peer| peer.subnets).chain(local.unwrap().subnets) {
            prop_assert!(taken.iter().all(|range| !range.overlaps(subnet)), "{subnet}");
            taken.push(subnet);
        }
    }

    #[test]
    fn the_maps_the_routes_and_the_rules_name_the_same_owners(others in doubtful_nodes()) {
        let Plan { local, peers, .. } = plan(&others);
        let local = local.unwrap();
        let tunnel = TunnelTables::of(&local, &peers);
        let by_routes = BTreeSet::from_iter(tunnel.routes.iter().map(|(&subnet, (_, route))| {
            let (&(family, _), &mac) = tunnel.neighbours.iter().find(|((_, via), _)| *via == route.via).unwrap();
            (subnet, tunnel.forwarding[&(family, mac)])
        }));
        let rows = MapTables::of(&local, &peers).peers.into_iter().filter(|(subnet, _)| !local.subnets.contains(subnet));
        let by_maps = BTreeSet::from_iter(rows.map(|(subnet, row)| match row.is_over_v6() {
            true => (subnet, row.endpoint_v6.into()),
            false => (subnet, row.endpoint.into()),
        }));
        let by_rules = BTreeSet::from_iter(Ruleset::of(&local, &peers).elements.into_keys().filter_map(|element| match element {
            Element::Owner(subnet, node) => Some((subnet, node)),
            _ => None,
        }));
        prop_assert!(by_routes.len() >= 2);
        prop_assert_eq!(&by_routes, &by_maps);
        prop_assert_eq!(&by_routes, &by_rules);
    }
}
