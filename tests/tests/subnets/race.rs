//! Fifty real agents share out one pool while they are killed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use overlay_tests::{Daemon, Node, NodeSpec, product_binary, wait_for};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::{Value, json};

use crate::cluster::{CLAIMS, Claim, Cluster, poll_until};
use crate::node_list::{NO_EBPF, list, standard_specs, without_pod_cidr};
use crate::observe::{PATIENCE, report};

const AGENTS: usize = 50;
/// Sixty-four of the largest blocks.
const POOL: &str = "10.71.0.0/20";

fn name(number: usize) -> String {
    format!("racer{number:02}")
}

/// No machine holds its Node's address, so they claim, and set nothing up.
fn spawn(machines: &[(Node, &str)], number: usize) -> Daemon {
    let (name, (machine, kubeconfig)) = (name(number), &machines[number]);
    let mut command = machine.command(product_binary("overlay-agent"));
    command
        .args(["--node-name", &name, "--kubeconfig", kubeconfig])
        .args(["--subnet-source=allocate", NO_EBPF])
        .arg("--peer-probes=false")
        // Blocks of one size would be kept apart by their names alone.
        .arg(format!("--block-size={}", 26 + number % 3));
    Daemon::spawn(&name, command)
}

/// Every state that the API goes through.
#[derive(Debug, Default)]
struct History {
    version: String,
    claims: BTreeMap<String, Claim>,
    created: usize,
    /// Claims that were created over another.
    contested: usize,
}

impl History {
    fn from_now(cluster: &Cluster) -> Self {
        let list: Value =
            serde_json::from_str(&cluster.plane.kubectl(&["get", "--raw", CLAIMS])).unwrap();
        let version = list["metadata"]["resourceVersion"]
            .as_str()
            .unwrap()
            .to_owned();
        Self {
            version,
            ..Self::default()
        }
    }

    /// Each watch resumes the last, since the server ends one that it cannot feed fast enough.
    fn catch_up(&mut self, cluster: &Cluster) {
        let watch = format!(
            "{CLAIMS}?watch=true&timeoutSeconds=1&resourceVersion={}",
            self.version
        );
        for line in cluster.plane.kubectl(&["get", "--raw", &watch]).lines() {
            self.record(&serde_json::from_str(line).unwrap());
        }
    }

    fn record(&mut self, event: &Value) {
        let metadata = &event["object"]["metadata"];
        let claim: Claim = serde_json::from_value(event["object"]["spec"].clone())
            .unwrap_or_else(|error| panic!("{error}: {event}"));
        self.version = metadata["resourceVersion"].as_str().unwrap().to_owned();
        let uid = metadata["uid"].to_string();
        self.claims.remove(&uid);
        if event["type"] == "DELETED" {
            assert!(
                !claim.confirmed,
                "{claim:?} went, and pods may have used it"
            );
            return;
        }
        let overlaps = |other: &&Claim| {
            other.subnet.contains(claim.subnet.ip()) || claim.subnet.contains(other.subnet.ip())
        };
        let rivals: Vec<_> = self.claims.values().filter(overlaps).collect();
        let is_doubled = claim.confirmed && rivals.iter().any(|other| other.confirmed);
        assert!(!is_doubled, "{claim:?} overlaps {rivals:?}");
        if event["type"] == "ADDED" {
            self.created += 1;
            self.contested += usize::from(!rivals.is_empty());
        }
        self.claims.insert(uid, claim);
    }
}

#[test]
fn fifty_agents_that_are_killed_as_they_race_never_overlap() {
    let cluster = Cluster::borrow();
    let machines = Vec::from_iter((0..AGENTS).map(|number| {
        let address = format!("192.0.2.{}", 150 + number);
        let machine = (cluster.fabric).add_node(&NodeSpec::new(&name(number), &address, POOL));
        let kubeconfig = cluster.plane.install_agent_kubeconfig(&machine);
        (machine, kubeconfig)
    }));
    let (machine, kubeconfig) = (&machines[0].0, machines[0].1);
    cluster.plane.create(&list((0..AGENTS).map(|number| {
        let address = format!("198.51.100.{}", 100 + number);
        without_pod_cidr(NodeSpec::new(&name(number), &address, POOL)).to_json()
    })));
    let mut history = History::from_now(&cluster);
    let mut agents: Vec<_> = (0..AGENTS).map(|n| spawn(&machines, n)).collect();
    for agent in &mut agents {
        agent.wait_for_log("NoPodNetwork", PATIENCE * 2);
    }

    // A watch from "now" fails while the server's cache of claims is behind its other writes.
    let start = history.version.clone();
    let watch_claims = || {
        let mut command = machine.command("kubectl");
        command.args([
            "--kubeconfig",
            kubeconfig,
            "get",
            "--raw",
            &format!("{CLAIMS}?watch=true&resourceVersion={start}"),
        ]);
        Daemon::spawn("the watch of claims", command)
    };
    let mut watch = watch_claims();

    // It sets all fifty off at once.
    cluster.add_pool(POOL);
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[4; 32]);
    let mut spared = Vec::from_iter(0..AGENTS);
    let mut killed_midway = 0;
    // Paced by the claims, so that the kills land in the race however slow the machine is.
    for _ in 0..AGENTS / 3 {
        let claimant = wait_for("another claim", PATIENCE * 2, || {
            if watch.exit_status().is_some() {
                watch = watch_claims();
            }
            let seen = watch.log();
            let newest = (0..spared.len())
                .filter_map(|at| Some((seen.find(&name(spared[at]))?, at)))
                .max();
            newest.map(|(_, at)| spared.remove(at)).ok_or("none yet")
        });
        for victim in [claimant, random.next_u32() as usize % AGENTS] {
            agents[victim].kill();
            let had_confirmed = agents[victim].log().contains("INFO claimed");
            killed_midway += usize::from(victim == claimant && !had_confirmed);
            agents[victim] = spawn(&machines, victim);
        }
    }
    wait_for("one block for each", PATIENCE * 3, || {
        history.catch_up(&cluster);
        let claims = history.claims.values();
        let served = BTreeSet::from_iter(claims.clone().filter(|c| c.confirmed).map(|c| &c.node));
        let (served, claims) = (served.len(), claims.len());
        ensure!(
            (served, claims) == (AGENTS, AGENTS),
            "{served} nodes are served, by {claims} claims"
        );
        Ok(())
    });
    let History {
        created, contested, ..
    } = history;
    println!(
        "{created} claims, {contested} over another; {killed_midway} kills between create and confirm"
    );
    assert!(contested > 0 && killed_midway > 0, "the agents never raced");
    assert!(agents.iter_mut().all(|agent| agent.exit_status().is_none()));
}

/// Random kills may miss a state, so this starts agents on each that a dead one can leave.
#[test]
fn m5_an_agent_that_died_before_confirming_finishes_or_withdraws_its_claim() {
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
    // A cluster that upgrades only the image has no more rights than these.
    assert!(!cluster.plane.agent_may("get subnetclaims"));
}
