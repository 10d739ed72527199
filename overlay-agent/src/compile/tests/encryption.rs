//! Whatever the Nodes announce, nothing that must be encrypted has another way out.

use std::collections::{BTreeMap, BTreeSet};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::plans::{cluster, config, host, sound_node};
use crate::compile::compile_within;
use crate::compile::encryption::Keys;
use crate::compile::transports::{Abilities, Chosen, choose};
use crate::model::annotations::Annotations;
use crate::model::node::Node;
use crate::model::plan::Plan;
use crate::model::subnet::Subnet;
use crate::model::wireguard::{Encryption, MODE, OFFER, Offer, PORT, Ports, PublicKey};

const OWN_KEY: u8 = 1;

/// With the key that is all that byte, or a broken one for zero.
fn announcing(number: u8, mode: Encryption, key: u8) -> Node {
    let offer = Offer {
        key: PublicKey([key; 32]),
        ports: Ports::from(PORT),
    };
    let offer = if key == 0 {
        "{".into()
    } else {
        offer.annotation()
    };
    let values = BTreeMap::from([(MODE, mode.name().to_owned()), (OFFER, offer)]);
    Node {
        annotations: Annotations::select(|key| values.get(key)),
        created: format!("20{number}"),
        ..sound_node(&format!("node{number}"), number)
    }
}

fn alder(encryption: Encryption, proven: &[u8], others: &[Node], network: &str) -> (Plan, Chosen) {
    let keys = Keys {
        encryption,
        own: (encryption != Encryption::Off).then_some(PublicKey([OWN_KEY; 32])),
        proven: proven.iter().map(|&key| PublicKey([key; 32])).collect(),
        ..Keys::default()
    };
    let (cluster, mut config) = (cluster(others), config());
    config.direct_routing = true;
    let abilities = Abilities::of("alder", encryption, &cluster);
    let mut plan = compile_within(abilities, &config, &cluster, &host());
    plan.local.as_mut().unwrap().networks.pods =
        vec![network.parse().unwrap(), "fd71::/48".parse().unwrap()];
    let chosen = choose(&mut plan, "alder", abilities, &keys, &cluster, &host());
    (plan, chosen)
}

#[test]
fn a_pod_network_that_holds_a_node_is_left_open_and_named() {
    for (network, is_closed) in [("10.71.0.0/16", true), ("128.0.0.0/1", false)] {
        let (plan, chosen) = alder(Encryption::Wireguard, &[], &[], network);
        assert_eq!(
            chosen.own.closed.contains(&network.parse().unwrap()),
            is_closed
        );
        assert_eq!(
            plan.problems
                .iter()
                .any(|it| it.code == "EncryptionIncomplete"),
            !is_closed
        );
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn each_peer_is_encrypted_or_closed_where_either_end_requires_it(
        own in select(&Encryption::ALL[..]),
        announced in vec((select(&Encryption::ALL[..]), 0..6_u8), 0..6),
        proven in vec(2..6_u8, 0..4),
    ) {
        let nodes = Vec::from_iter(announced.iter().zip(30..).map(|(&(mode, key), number)| announcing(number, mode, key)));
        // The pod network covers none of them, so each must be closed by itself.
        let (plan, chosen) = alder(own, &proven, &nodes, "10.71.1.0/24");
        let mut taken = BTreeSet::from([0, OWN_KEY]);
        for (node, (mode, key)) in nodes.iter().zip(announced) {
            let has_own_key = mode != Encryption::Off && taken.insert(key) && own != Encryption::Off;
            let is_required = own.is_required() || mode.is_required();
            let peer = plan.peers.iter().find(|peer| peer.name == node.name);
            let is_encrypted = chosen.peers.get(&node.name).is_some_and(|it| it.is_encrypted());
            prop_assert_eq!(is_encrypted, has_own_key && (is_required || proven.contains(&key)));
            prop_assert_eq!(peer.is_some(), has_own_key || !is_required);
            prop_assert!(!is_encrypted || !peer.unwrap().allows_direct);
            for subnet in node.pod_cidrs.iter().filter(|_| peer.is_none() || own.is_required()) {
                let subnet: Subnet = subnet.parse().unwrap();
                prop_assert!(chosen.own.closed.iter().any(|range| range.covers(subnet)));
                prop_assert!(peer.is_some() || plan.problems.iter().any(|it| it.peer.as_ref() == Some(&node.name)));
            }
        }
    }
}
