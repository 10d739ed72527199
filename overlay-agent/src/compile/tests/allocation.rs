//! The allocator under any order of events: agents act on stale views of one simulated API.

use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::compile::allocation::{Situation, Step, Taken};
use crate::model::cluster::{Claim, Cluster, Listing};
use crate::model::node::Node;
use crate::model::plan::Networks;
use crate::model::subnet::Subnet;
use crate::seeded;

type Claims = BTreeMap<String, Claim>;

fn subnet(text: &str) -> Subnet {
    text.parse().unwrap()
}

struct Simulation {
    nodes: Vec<Node>,
    networks: Networks,
    /// Each agent's `--block-size`.
    sizes: Vec<Option<u8>>,
    /// Every state that the API has been in.
    history: Vec<Claims>,
}

impl Simulation {
    fn new(pools: &[&str], sizes: Vec<Option<u8>>) -> Self {
        let node = |number| Node {
            name: format!("node{number}"),
            uid: format!("uid{number}"),
            internal_ips: vec![format!("10.71.0.{}", 1 + number)],
            ..Node::default()
        };
        Self {
            nodes: (0..sizes.len()).map(node).collect(),
            networks: Networks {
                pods: pools.iter().copied().map(subnet).collect(),
                services: vec![subnet("10.71.1.0/25"), subnet("fd71::/112")],
                ..Networks::default()
            },
            sizes,
            history: vec![Claims::new()],
        }
    }

    fn claims(&self) -> &Claims {
        self.history.last().unwrap()
    }

    /// An agent decides on the state numbered `seen`, and the API answers from the newest.
    fn act(&mut self, agent: usize, seen: usize) -> Step {
        let node = &self.nodes[agent];
        let nodes = self.nodes.iter().map(|n| (n.name.clone(), n.clone()));
        let cluster = Cluster {
            nodes: Listing::of(nodes.collect()),
            claims: Listing::of(self.history[seen].clone()),
            ..Cluster::default()
        };
        let situation = Situation {
            node,
            cluster: &cluster,
            networks: &self.networks,
            block_prefix: self.sizes[agent],
            underlay: &[],
            pods: &[],
        };
        let (step, mut claims) = (situation.next_step(), self.claims().clone());
        match &step {
            &Step::Create(subnet) => {
                claims.entry(Claim::name_for(subnet)).or_insert(Claim {
                    uid: self.history.len().to_string(),
                    node: node.name.clone(),
                    node_uid: node.uid.clone(),
                    subnet,
                    confirmed: false,
                });
            }
            Step::Confirm(claim) => {
                for held in claims.values_mut() {
                    held.confirmed |= held.uid == claim.uid;
                }
            }
            Step::Withdraw(claim) => claims.retain(|_, held| held.uid != claim.uid),
            Step::Release(claim) => panic!("{claim:?} has a Node"),
            Step::Wait(_) => return step,
        }
        self.history.push(claims);
        self.assert_sound();
        step
    }

    fn assert_sound(&self) {
        let Networks { pods, services, .. } = &self.networks;
        let mut taken = services.clone();
        taken.push(subnet("10.71.0.1/32"));
        for claim in self.claims().values().filter(|claim| claim.confirmed) {
            let block = claim.subnet;
            assert!(pods.iter().any(|pool| pool.covers(block)), "{claim:?}");
            assert!(
                taken.iter().all(|other| !other.overlaps(block)),
                "{claim:?}"
            );
            taken.push(block);
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    /// A killed agent is one that skips turns, since each step rests on the API alone.
    #[test]
    fn racing_agents_never_overlap_and_each_ends_with_a_block_or_a_full_pool(
        pools in select(vec![
            &["10.71.0.0/22"][..],
            &["10.71.0.0/24", "10.73.0.0/27"][..],
            &["fd71::/61"][..],
            &["10.71.0.0/20", "fd71::/48"][..],
        ]),
        sizes in vec(proptest::option::of(25..=28_u8), 2..8),
        turns in vec((any::<Index>(), 0..4_usize), 0..80),
    ) {
        let agents = sizes.len();
        let (mut simulation, mut seen) = (Simulation::new(pools, sizes), vec![0; agents]);
        for (agent, news) in turns {
            let agent = agent.index(agents);
            seen[agent] = (seen[agent] + news).min(simulation.history.len() - 1);
            simulation.act(agent, seen[agent]);
        }
        let mut round = || Vec::from_iter((0..agents).map(|agent| simulation.act(agent, simulation.history.len() - 1)));
        let is_settled = |steps: &Vec<Step>| steps.iter().all(|step| matches!(step, Step::Wait(_)));
        let steps = (0..100).map(|_| round()).find(is_settled).expect("the agents settle");
        prop_assert!(simulation.claims().values().all(|claim| claim.confirmed));
        for (node, step) in simulation.nodes.iter().zip(steps) {
            let is_full = matches!(step, Step::Wait(Some(problem)) if problem.code == "PodNetworkFull");
            for pool in &simulation.networks.pods {
                let is_served = |claim: &Claim| claim.belongs_to(node) && claim.subnet.family() == pool.family();
                prop_assert!(is_full || simulation.claims().values().any(is_served), "{}", node.name);
            }
        }
    }

    #[test]
    fn the_free_blocks_are_those_that_touch_nothing(
        ranges in vec((any::<u8>(), 25..=32_u8), 0..8),
        prefix in 24..=29_u8,
    ) {
        let around = |(host, prefix): (u8, u8)| Subnet::around([10, 71, 0, host].into(), prefix).unwrap();
        let ranges = Vec::from_iter(ranges.into_iter().map(around));
        let taken = Taken::new(&Cluster::default(), &Networks::default(), ranges.iter().copied());
        let blocks = (0..=255).step_by(1 << (32 - prefix)).map(|host| around((host, prefix)));
        let free = blocks.filter(|block| ranges.iter().all(|range| !range.overlaps(*block)));
        let pool = [subnet("10.71.0.0/24")];
        prop_assert_eq!(Vec::from_iter(taken.free_blocks(&pool, prefix)), Vec::from_iter(free));
    }
}
