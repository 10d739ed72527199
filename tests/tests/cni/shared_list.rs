//! The conflist is shared with service meshes' installers, and with operators.

use overlay_tests::checks::live::wait_for_exchange;
use overlay_tests::checks::live::{problem, repairs, wait_for_problem};
use overlay_tests::checks::{PATIENCE, assert_mentions};
use overlay_tests::tools::{conda_prefix, find_cni_plugin};
use overlay_tests::{Build, Node, Pod, PodSpec, Protocol, Runtime, wait_for, wait_until};
use serde_json::{Value, json};

use crate::chaining::{BITS_PER_SECOND, assert_limited, chain};
use crate::site::{Site, assert_fails, code};

const CONFLIST: &str = "/etc/cni/net.d/05-overlay.conflist";
const ALL: [&str; 4] = ["0.3.1", "0.4.0", "1.0.0", "1.1.0"];

fn list(node: &Node) -> Value {
    let text = node.read(CONFLIST).unwrap_or_default();
    serde_json::from_str(&text).unwrap_or_default()
}

/// As an installer does: by a rename, in its own layout, and for root's eyes alone.
fn edit(node: &Node, change: impl FnOnce(&mut Value)) {
    let mut list = list(node);
    change(&mut list);
    node.write(CONFLIST, &list.to_string());
}

fn entries(list: &mut Value) -> &mut Vec<Value> {
    list["plugins"].as_array_mut().expect("plugins")
}

fn append_tuning(node: &Node) {
    node.install_cni_plugin("tuning");
    let tuning = json!({"type": "tuning", "sysctl": {"net.core.somaxconn": "777"}});
    edit(node, |list| entries(list).push(tuning));
}

#[track_caller]
fn assert_next_pod_is_tuned(node: &Node) {
    let pod = node.add_pod("tuned");
    assert_eq!(pod.sh("cat /proc/sys/net/core/somaxconn").trim(), "777");
    wait_for_exchange(node, &pod, 64);
    pod.delete().expect("DEL");
}

/// A plugin that can go first: it notes each ADD in /run/NAME, and gives an empty result.
fn install_script(node: &Node, name: &str, versions: &[&str]) {
    let answer = json!({"cniVersion": "0.4.0", "supportedVersions": versions});
    let script = format!(
        r#"#!/bin/sh
        version=$(grep -o '"cniVersion":"[^"]*"')
        case $CNI_COMMAND in
            VERSION) echo '{answer}';;
            ADD) echo ADD >>/run/{name}; echo "{{$version}}";;
        esac"#
    );
    // Copied, since another test's fork could hold what this process wrote open for writing.
    node.write("/run/script", &script);
    node.sh(&format!(
        "cd /opt/cni/bin; install /run/script .new; mv .new {name}"
    ));
}

#[track_caller]
fn wait_for_versions(node: &Node, wanted: &[&str]) {
    wait_for("the versions", PATIENCE, || {
        let list = list(node);
        let is_right = list["cniVersions"] == json!(wanted) && list["cniVersion"] == wanted[0];
        is_right.then_some(()).ok_or(list)
    });
}

#[track_caller]
fn start_under_cri_o(node: &Node, mut spec: PodSpec) -> Pod {
    spec.runtime = Runtime::CriO;
    node.try_add_pod(spec).expect("ADD and CHECK")
}

#[test]
fn f1_an_appended_plugin_serves_every_pod_and_its_file_is_left_alone() {
    let mut site = Site::with_running_agent();
    let node = &site.node;
    append_tuning(node);
    // Any write would set off an installer that watches the file.
    let stamp = || node.sh(&format!("stat -c '%i %z' {CONFLIST}"));
    let before = stamp();
    assert_next_pod_is_tuned(node);
    assert_next_pod_is_tuned(node);
    assert_eq!(repairs(&site.agent), [""; 0]);
    site.agent.restart();
    assert_next_pod_is_tuned(node);
    assert_eq!(stamp(), before);
    assert_eq!(node.overlayctl(&["doctor"]), "No problems found.\n");

    site.agent.kill();
    node.overlayctl(&["uninstall"]);
    assert!(!node.exists(CONFLIST) && node.exists("/opt/cni/bin/tuning"));
}

#[test]
fn m8_what_others_added_outlasts_an_upgrade_and_each_repair() {
    let mut site = Site::with_running_agent();
    let node = &site.node;
    site.agent.restart_as(Build::Released);
    site.agent.kill();
    install_script(node, "first", &ALL);
    append_tuning(node);
    edit(node, |list| {
        entries(list).insert(0, json!({"type": "first"}));
        list["example.com/owner"] = json!({"mesh": true});
    });
    site.agent.restart_as(Build::Current);
    let whole = list(node);
    let order = ["first", "overlay-cni", "portmap", "bandwidth", "tuning"];
    assert_eq!(chain(node), order);
    assert_eq!(whole["example.com/owner"], json!({"mesh": true}));

    let spoiled = |change: fn(&mut Value)| {
        let mut list = whole.clone();
        change(&mut list);
        format!("echo '{list}' >{CONFLIST}")
    };
    for damage in [
        spoiled(|list| list["plugins"][1]["stateDir"] = json!("/nowhere")),
        spoiled(|list| entries(list).retain(|entry| entry["type"] != "portmap")),
        spoiled(|list| entries(list).retain(|entry| entry["type"] != "overlay-cni")),
        spoiled(|list| entries(list).push(json!({"name": "untyped"}))),
        spoiled(|list| list["cniVersions"] = Value::Null),
        format!("truncate -s 100 {CONFLIST}"),
        format!("rm {CONFLIST}"),
    ] {
        node.sh(&damage);
        wait_until(&damage, PATIENCE, || list(node) == whole);
        assert_eq!(node.sh(&format!("stat -c %a {CONFLIST}")).trim(), "600");
    }
    assert_next_pod_is_tuned(node);
    assert_eq!(node.read("/run/first").expect("it ran"), "ADD\n");

    site.agent.kill();
    node.write(CONFLIST, "{");
    site.agent.restart();
    assert_eq!(chain(node), order[1..4]);
    const COPY: &str = "/var/lib/overlay/rejected.conflist";
    assert_eq!(node.read(COPY).expect("a copy"), "{");
    assert_mentions(&site.agent.log(), &[COPY, "line 1 column 1"]);
}

#[test]
fn m8_the_versions_follow_the_added_plugins_and_nobody_is_blamed() {
    let site = Site::with_running_agent();
    let node = &site.node;
    let usual = list(node)["cniVersions"].take();
    let usual = Vec::from_iter(usual.as_array().unwrap().iter().flat_map(Value::as_str));
    assert!(usual.contains(&"1.0.0"), "{usual:?}");

    let mesh = json!({"type": "mesh"});
    edit(node, |list| entries(list).insert(0, mesh));
    let (message, fix) = wait_for_problem(node, "ChainedPluginMissing");
    assert_mentions(&message, &["/opt/cni/bin/mesh"]);
    assert_mentions(&fix, &[CONFLIST]);
    wait_for_versions(node, &["0.4.0"]);

    install_script(node, "mesh", &["0.3.0", "0.3.1"]);
    wait_for_versions(node, &["0.3.1"]);
    wait_for_exchange(node, &start_under_cri_o(node, PodSpec::new("meshed")), 64);
    install_script(node, "mesh", &ALL);
    wait_for_versions(node, &usual);

    install_script(node, "dropped-in", &ALL[..2]);
    let network = list(node)["name"].take();
    let drop_in = format!("/etc/cni/net.d/{}/10-more.conf", network.as_str().unwrap());
    node.write(drop_in, r#"{"type": "dropped-in"}"#);
    wait_for_versions(node, &["0.4.0"]);

    edit(node, |list| drop(entries(list).remove(0)));
    node.sh("rm /opt/cni/bin/mesh /etc/cni/net.d/*/10-more.conf");
    wait_for_versions(node, &usual);
    assert_eq!(chain(node), ["overlay-cni", "portmap", "bandwidth"]);
    wait_until("the warning to go", PATIENCE, || {
        problem(node, "ChainedPluginMissing").is_none()
    });
    assert_eq!(repairs(&site.agent), [""; 0]);
}

#[test]
fn f1_a_limit_in_the_conflist_holds_for_every_new_pod() {
    let site = Site::with_running_agent();
    let node = &site.node;
    let client = node.add_pod("client");
    edit(node, |list| {
        list["plugins"][2]["ingressRate"] = json!(BITS_PER_SECOND);
        list["plugins"][2]["ingressBurst"] = json!(BITS_PER_SECOND / 10);
    });
    let is_noted = || list(node)["plugins"][0]["bandwidthLimited"] == true;
    wait_until("the agent to see the limit", PATIENCE, is_noted);
    assert_limited(node, &node.add_pod("plain"), &client);

    edit(node, |list| drop(entries(list).remove(2)));
    wait_until("the agent to see it go", PATIENCE, || !is_noted());
}

#[test]
fn m2_cri_o_starts_pods_with_the_hosts_plugins_and_with_the_images() {
    let mut site = Site::with_running_agent();
    let node = &site.node;
    let hosts = find_cni_plugin("bandwidth").expect("the host's plugins");
    for bandwidth in [hosts, conda_prefix().join("lib/cni/bandwidth")] {
        site.agent.kill();
        let directory = bandwidth.parent().expect("a directory").display();
        node.sh(&format!(
            "for plugin in portmap bandwidth; do
                 test -x '{directory}'/$plugin
                 ln -sf '{directory}'/$plugin /opt/cni/bin
             done"
        ));
        site.agent.restart();
        for spec in [
            PodSpec::new("plain"),
            PodSpec::new("limited").bandwidth(80_000_000),
            PodSpec::new("published").host_port(Protocol::Tcp, 8080, 80),
        ] {
            let pod = start_under_cri_o(node, spec);
            wait_for_exchange(node, &pod, 64);
            pod.delete().expect("DEL");
        }
    }
}

#[test]
fn m2_an_operator_can_turn_check_on() {
    let mut site = Site::with_running_agent();
    let node = &site.node;
    edit(node, |list| list["disableCheck"] = json!(false));
    node.sh("rm /opt/cni/bin/bandwidth");
    site.agent.restart();
    let pod = start_under_cri_o(node, PodSpec::new("checked"));
    pod.sh("ip address flush dev eth0");
    assert_fails(pod.check(), code::CHECK_FAILED, "its address");
}
