//! Fifty real agents share out one pool while they are killed.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;
use overlay_tests::{Daemon, Node, NodeSpec, product_binary, wait_for};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::{Value, json};

use crate::cluster::{CLAIMS, Claim, Cluster, poll_until};
use crate::node_list::{NO_EBPF, list, standard_specs, without_pod_cidr};
use crate::observe::{PATIENCE, report};

const AGENTS: usize = 50;
const ROUNDS: usize = 3;
const KILLS_PER_ROUND: usize = 25;
/// Sixty-four of the largest blocks.
const POOL: &str = "10.71.0.0/20";

fn name(number: usize) -> String {
    format!("racer{number:02}")
}

/// All share one machine, which holds none of their addresses: they claim, and set nothing up.
fn spawn(machine: &Node, kubeconfig: &str, number: usize) -> Daemon {
    let name = name(number);
    let mut command = machine.command(product_binary("overlay-agent"));
    command
        .args(["--node-name", &name, "--kubeconfig", kubeconfig])
        .args(["--subnet-source=allocate", NO_EBPF])
        .args(["--http-address=127.0.0.1:0", "--peer-probes=false"])
        .arg(format!("--state-dir=/var/lib/{name}"))
        // Blocks of one size would be kept apart by their names alone.
        .arg(format!("--block-size={}", 26 + number % 3));
    Daemon::spawn(&name, command)
}

/// Every state that the API went through.
#[derive(Debug, Default)]
struct History {
    claims: BTreeMap<String, Claim>,
    created: usize,
    /// Claims that were created over another.
    contested: usize,
}

impl History {
    fn replay(watch: &str) -> Self {
        let mut history = Self::default();
        for line in watch
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
        {
            let event: Value = serde_json::from_str(line).unwrap();
            let uid = event["object"]["metadata"]["uid"].to_string();
            let claim: Claim = serde_json::from_value(event["object"]["spec"].clone()).unwrap();
            history.claims.remove(&uid);
            if event["type"] == "DELETED" {
                continue;
            }
            let rivals: Vec<_> = (history.claims.values())
                .filter(|other| {
                    other.subnet.contains(claim.subnet.ip())
                        || claim.subnet.contains(other.subnet.ip())
                })
                .collect();
            let is_doubled = claim.confirmed && rivals.iter().any(|other| other.confirmed);
            assert!(!is_doubled, "{claim:?} overlaps {rivals:?}");
            if event["type"] == "ADDED" {
                history.created += 1;
                history.contested += usize::from(!rivals.is_empty());
            }
            history.claims.insert(uid, claim);
        }
        history
    }
}

#[test]
fn fifty_agents_that_are_killed_as_they_race_never_overlap() {
    let cluster = Cluster::borrow();
    let machine = cluster.fabric.add_node(&NodeSpec::alder());
    let kubeconfig = cluster.plane.install_admin_kubeconfig(&machine);
    cluster.plane.create(&list((0..AGENTS).map(|number| {
        let address = format!("198.51.100.{}", 100 + number);
        without_pod_cidr(NodeSpec::new(&name(number), &address, POOL)).to_json()
    })));
    let mut watch = machine.command("kubectl");
    watch.args([
        "--kubeconfig",
        kubeconfig,
        "get",
        "--raw",
        &format!("{CLAIMS}?watch=true"),
    ]);
    let watch = Daemon::spawn("the watch of claims", watch);

    let mut agents: Vec<_> = (0..AGENTS)
        .map(|n| spawn(&machine, kubeconfig, n))
        .collect();
    for agent in &mut agents {
        agent.wait_for_log("NoPodNetwork", PATIENCE * 2);
    }
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[4; 32]);
    let mut earlier = BTreeSet::new();
    for round in 0..ROUNDS {
        let started = Instant::now();
        // Either sets all fifty off at once.
        match round {
            0 => cluster.add_pool(POOL),
            _ => drop(cluster.plane.kubectl(&["delete", "--raw", CLAIMS])),
        }
        for _ in 0..KILLS_PER_ROUND {
            thread::sleep(Duration::from_millis(random.next_u64() % 40));
            let victim = random.next_u32() as usize % AGENTS;
            agents[victim].kill();
            agents[victim] = spawn(&machine, kubeconfig, victim);
        }
        earlier = wait_for("one new block for each", PATIENCE * 3, || {
            thread::sleep(Duration::from_millis(200));
            let History { claims, .. } = History::replay(&watch.log());
            let served = claims
                .iter()
                .filter(|(uid, claim)| claim.confirmed && !earlier.contains(*uid));
            let served: BTreeSet<_> = served.map(|(_, claim)| &claim.node).collect();
            ensure!(
                served.len() == AGENTS && claims.len() == AGENTS,
                "{} of {} claims",
                served.len(),
                claims.len()
            );
            Ok(claims.into_keys().collect())
        });
        println!("round {round} settled in {:?}", started.elapsed());
    }
    let History {
        created, contested, ..
    } = History::replay(&watch.log());
    println!("{created} claims were created, {contested} of them over another");
    assert!(contested > 0, "the agents never raced");
    assert!(agents.iter_mut().all(|agent| agent.exit_status().is_none()));
}

/// Random kills may miss a state, so this starts agents on each that a dead one can leave.
#[test]
fn an_agent_that_died_before_confirming_finishes_or_withdraws_its_claim() {
    let cluster = Cluster::borrow();
    let [alder, birch, cedar] = cluster.register(standard_specs().map(without_pod_cidr));
    let objects = cluster.items("nodes");
    let claim = |owner: &Value, subnet: &str, confirmed: bool| {
        let (node, uid) = (&owner["metadata"]["name"], &owner["metadata"]["uid"]);
        json!({
            "apiVersion": "overlay.internal/v1", "kind": "SubnetClaim",
            "metadata": { "name": subnet.replace(['.', '/'], "-") },
            "spec": { "node": node, "nodeUID": uid, "subnet": subnet, "confirmed": confirmed },
        })
    };
    cluster.plane.create(&list([
        claim(&objects[0], "10.71.9.0/24", false),
        claim(&objects[1], "10.71.5.0/24", true),
        claim(&objects[2], "10.71.5.64/26", false),
    ]));
    let flags = ["--subnet-source=allocate", "--pod-network", POOL, NO_EBPF];
    let _agents = cluster.start_agents([&alder, &birch, &cedar], &flags);
    let subnets = [&alder, &birch, &cedar].map(|node| report(node).subnets[0].to_string());
    assert_eq!(subnets, ["10.71.9.0/24", "10.71.5.0/24", "10.71.0.0/24"]);
    poll_until("the withdrawal", || cluster.claims().len() == 3);
}
