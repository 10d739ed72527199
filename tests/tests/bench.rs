//! Every section of the benchmark runs. Samples this short say nothing about speed, so no test
//! judges one. The benchmark itself fails if a row's traffic takes another path than it claims.

use std::fs;
use std::process::{Command, Output};
use std::time::Duration;

use overlay_tests::{Daemon, Node, NodeSpec};
use serde_json::Value;

const BENCH: &str = env!("CARGO_BIN_EXE_overlay-bench");
const BRIEFLY: [&str; 4] = ["--rounds=2", "--millis=10", "--nodes=20", "--services=20"];

fn run(mut command: Command, options: &str) -> Output {
    command.args(BRIEFLY).args(options.split_whitespace());
    command.output().unwrap()
}

fn printed(output: Output) -> String {
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{log}");
    String::from_utf8(output.stdout).unwrap()
}

fn report(options: &str) -> Value {
    let output = run(Command::new(BENCH), &format!("--json {options}"));
    serde_json::from_str(&printed(output)).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn in_section<'a>(entries: &'a Value, section: &str) -> Vec<&'a Value> {
    let entries = list(entries).iter();
    entries
        .filter(|entry| entry["section"] == section)
        .collect()
}

/// Each section has that many tables and targets, and a number in every cell.
fn assert_complete(report: &Value, sections: &[(&str, usize, usize)]) {
    for &(section, tables, targets) in sections {
        let count = |kind| in_section(&report[kind], section).len();
        assert_eq!(
            (count("tables"), count("targets")),
            (tables, targets),
            "{section}"
        );
    }
    for table in list(&report["tables"]) {
        assert!(!list(&table["lines"]).is_empty(), "{table}");
        for figures in list(&table["lines"])
            .iter()
            .map(|line| list(&line["figures"]))
        {
            let is_number = |figure: &Value| figure.get("median").unwrap_or(figure).is_number();
            assert_eq!(figures.len(), list(&table["columns"]).len(), "{table}");
            assert!(figures.iter().all(is_number), "{table}");
        }
    }
    for target in list(&report["targets"]) {
        assert!(
            target["measured"].is_number() && target["met"].is_boolean(),
            "{target}"
        );
    }
}

#[test]
fn every_row_carries_the_five_workloads_and_an_agent_follows_a_real_api() {
    let report = report(
        "--sections=pod-to-pod,service,same-node,latency,nodes --changes=5 --idle-seconds=1
         --released --starts=1
         --workloads=udp,request,connect,bulk,wire-bulk",
    );
    let sections = [
        ("pod-to-pod", 3, 52),
        ("service", 3, 23),
        ("same-node", 3, 4),
        ("latency", 1, 0),
        ("nodes", 2, 8),
    ];
    assert_complete(&report, &sections);
    let results = list(&report["results"]);
    // Only some kernels have flowtables.
    let always = results.iter().filter(|cell| cell["row"] != "flowtable");
    assert_eq!(always.count(), 18 * 5 + 9 * 5 + 4 * 4);
    for cell in results {
        assert_eq!(list(&cell["samples"]).len(), 2);
        assert!(cell["per_cpu_second"]["median"].as_f64().unwrap() > 0.0);
        assert_eq!(cell["ratio"]["median"] == 1.0, cell["row"] == "flannel");
    }
}

#[test]
fn a_hosts_own_ways_and_two_cores_are_measured() {
    let report = report("--sections=host,cores --rows=tc,host --workloads=udp,connect");
    assert_complete(&report, &[("host", 10, 10)]);
    assert_eq!(in_section(&report["tables"], "cores").len(), 1);
}

#[test]
fn only_the_chosen_routes_are_measured() {
    let report =
        report("--sections=host,same-node --routes=to-outside --rows=tc --workloads=request");
    let routes = list(&report["results"]).iter().map(|cell| &cell["route"]);
    assert_eq!(Vec::from_iter(routes), ["to-outside"; 2]);
}

#[test]
fn many_services_and_many_connections_are_measured() {
    let report = report(
        "--sections=services,connections --changes=3 --idle-seconds=1 --connections=100 --churn-seconds=1",
    );
    assert_complete(&report, &[("services", 1, 4), ("connections", 1, 2)]);
    assert_eq!(list(&report["tables"][0]["lines"]).len(), 3);
    assert_eq!(report["targets"][5]["measured"], 0.0);
}

#[test]
fn many_pods_and_policies_are_measured() {
    let report = report("--sections=policies --namespaces=10 --changes=2 --idle-seconds=1");
    assert_complete(&report, &[("policies", 1, 12)]);
}

#[test]
fn the_programs_a_nodes_file_and_add_are_measured() {
    let report = report("--sections=refusal,programs,subnets,add --subnets=100 --pods=3");
    let sections = [
        ("refusal", 1, 0),
        ("programs", 3, 2),
        ("subnets", 1, 3),
        ("add", 1, 1),
    ];
    assert_complete(&report, &sections);
}

#[test]
fn many_flows_and_the_outside_tools_are_saved_as_markdown_json_and_a_chart() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new(BENCH);
    command.arg("--save").arg(directory.path());
    let options = "--sections=pod-to-pod,tools --rows=tc --workloads=udp,flows";
    let markdown = printed(run(command, options));
    let saved = |name| fs::read_to_string(directory.path().join(name)).unwrap();

    assert_eq!(saved("figures.md"), markdown);
    for text in ["| overlay tc ", "10,000 flows", "| at least 2.2 |"] {
        assert!(markdown.contains(text), "no {text} in {markdown}");
    }
    let report = serde_json::from_str(&saved("figures.json")).unwrap();
    assert_complete(&report, &[("pod-to-pod", 2, 1), ("tools", 1, 0)]);
    let chart = saved("benchmark.svg");
    let ratio = report["results"][1]["ratio"]["median"].as_f64().unwrap();
    assert!(chart.contains(&format!(">{ratio:.2}</text>")), "{chart}");
}

#[test]
fn two_hosts_are_measured_from_a_host_and_from_another_namespace() {
    let [near, far] = Node::back_to_back([&NodeSpec::alder(), &NodeSpec::birch()]);
    let address = far.at(5301);
    let mut command = far.command(BENCH);
    command.arg(format!("--serve={address}"));
    let mut server = Daemon::spawn("overlay-bench --serve", command);
    server.wait_for_log("serving on", Duration::from_secs(30));

    let namespace = far.net_path();
    let options = format!(
        "--json --remote=wire={address} --remote=loopback={address}@{}",
        namespace.display()
    );
    let report = serde_json::from_str(&printed(run(near.command(BENCH), &options))).unwrap();
    assert_complete(&report, &[("remote", 4, 0)]);
    assert_eq!(report["tables"][0]["lines"][1]["name"], "loopback");

    server.kill();
    let refused = run(near.command(BENCH), &options);
    let log = String::from_utf8_lossy(&refused.stderr);
    assert!(!refused.status.success() && refused.stdout.is_empty());
    assert!(
        log.contains(&format!("cannot measure wire at {address}")),
        "{log}"
    );
}
