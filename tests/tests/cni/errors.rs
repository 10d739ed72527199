//! A call that fails says why with the right code, and leaves nothing behind.

use std::os::unix::fs::symlink;

use overlay_tests::{
    CniError, Fabric, NodeSpec, PluginCall, PodSpec, Sandbox, Verb, ping, product_binary,
};
use serde_json::json;

use crate::site::{GATEWAY, SMALL_CAPACITY, Site, assert_fails, code, tables_pin};

#[test]
fn a_bad_environment_is_refused_by_the_name_of_the_variable() {
    let site = Site::new();
    let (sandbox, before) = (site.sandbox(), site.traces());
    for (verb, variable, value, subject) in [
        (Verb::Add, "CNI_COMMAND", Some("FROB"), "CNI_COMMAND"),
        (Verb::Add, "CNI_CONTAINERID", None, "CNI_CONTAINERID"),
        (Verb::Add, "CNI_CONTAINERID", Some("../up"), "containerID"),
        (Verb::Add, "CNI_IFNAME", None, "CNI_IFNAME"),
        (
            Verb::Add,
            "CNI_IFNAME",
            Some("sixteen-letters!"),
            "interface name",
        ),
        (Verb::Add, "CNI_IFNAME", Some("a/b"), "interface name"),
        (Verb::Add, "CNI_NETNS", None, "CNI_NETNS"),
        (
            Verb::Add,
            "CNI_NETNS",
            Some("/run/netns/absent"),
            "CNI_NETNS",
        ),
        (Verb::Add, "CNI_NETNS", Some("/dev/null"), "CNI_NETNS"),
        (
            Verb::Add,
            "CNI_NETNS",
            Some("/proc/self/ns/uts"),
            "CNI_NETNS",
        ),
        // The plugin runs in the lab's node, so this names that node's network.
        (
            Verb::Add,
            "CNI_NETNS",
            Some("/proc/self/ns/net"),
            "host's own",
        ),
        (Verb::Del, "CNI_CONTAINERID", None, "CNI_CONTAINERID"),
        (Verb::Del, "CNI_IFNAME", None, "CNI_IFNAME"),
        (Verb::Check, "CNI_NETNS", None, "CNI_NETNS"),
    ] {
        println!("{verb:?} with {variable}={value:?}");
        let mut call = site.call(verb).on(&sandbox);
        match value {
            Some(value) => call.env.insert(variable, value.to_owned()),
            None => call.env.remove(variable),
        };
        assert_fails(call.run(), code::INVALID_ENVIRONMENT, subject);
        assert_eq!(site.traces(), before);
    }
}

#[test]
fn a_bad_configuration_is_refused() {
    let site = Site::new();
    let (sandbox, before) = (site.sandbox(), site.traces());
    let add = site.call(Verb::Add).on(&sandbox);
    let whole = add.config.to_string();
    for input in ["", "no JSON", &whole[..whole.len() - 1], "7"] {
        let output = add.run_with_input(input);
        assert!(!output.status.success(), "{input:?} was accepted");
        let error: CniError = serde_json::from_slice(&output.stdout).expect("a CNI error");
        assert_eq!(error.code, code::UNDECODABLE, "{input:?}: {error}");
    }
    for (verb, version) in [
        (Verb::Add, "0.2.0"),
        (Verb::Add, "9.0.0"),
        (Verb::Del, "9.0.0"),
        (Verb::Check, "0.3.1"),
        (Verb::Gc, "1.0.0"),
        (Verb::Status, "1.0.0"),
    ] {
        println!("{verb:?} in {version}");
        let mut call = site.call(verb).on(&sandbox);
        call.config["cniVersion"] = json!(version);
        assert_fails(call.run(), code::INCOMPATIBLE_VERSION, "ersion");
    }
    for directory in [json!("relative"), json!(7)] {
        let mut call = add.clone();
        call.config["stateDir"] = directory;
        assert_fails(call.run(), code::INVALID_CONFIG, "stateDir");
    }
    assert_eq!(site.traces(), before);
}

#[test]
fn before_the_agent_has_ever_run_add_says_to_try_later() {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    let plugin = product_binary("overlay-cni");
    node.run(|| symlink(plugin, "/opt/cni/bin/overlay-cni"))
        .expect("the plugin is installed");
    let sandbox = Sandbox::new(&node, PodSpec::new("early"));
    let config = json!({ "cniVersion": "1.1.0", "name": "cbr0", "type": "overlay-cni" });
    let call = |verb| {
        PluginCall::new(&node, verb, config.clone())
            .on(&sandbox)
            .run()
    };

    assert_fails(call(Verb::Add), code::TRY_AGAIN_LATER, "overlay-agent");
    assert!(sandbox.namespace.try_sh("ip link show dev eth0").is_err());
    let status = call(Verb::Status).expect_err("STATUS fails");
    assert!(
        [code::NOT_AVAILABLE, code::LIMITED_CONNECTIVITY].contains(&status.code),
        "{status}"
    );
    call(Verb::Del).expect("DEL has nothing to do");
}

#[test]
fn add_leaves_an_existing_interface_alone() {
    let site = Site::new();
    let (pod, occupied) = (site.add(), site.sandbox());
    occupied
        .namespace
        .sh("ip link add eth0 type veth peer name eth0-peer");
    let before = site.traces();
    for sandbox in [&pod.sandbox, &occupied] {
        assert_fails(
            site.call(Verb::Add).on(sandbox).run(),
            code::INTERFACE_EXISTS,
            "eth0",
        );
        assert_eq!(site.traces(), before);
    }
    site.check(&pod).expect("the first ADD still holds");
    site.delete(&occupied);
    occupied.namespace.sh("ip link show dev eth0");
}

#[test]
fn a_full_subnet_refuses_pods_until_one_leaves() {
    let site = Site::small();
    let pods: Vec<_> = (0..SMALL_CAPACITY).map(|_| site.add()).collect();
    let before = site.traces();
    assert_fails(
        site.try_add(site.sandbox()),
        code::SUBNET_FULL,
        "10.71.1.0/28",
    );
    assert_eq!(site.traces(), before);
    site.delete(&pods[4].sandbox);
    let successor = site.add();
    assert_eq!(successor.address, pods[4].address);
    ping(&successor.sandbox.namespace, GATEWAY).expect("the address works again");
}

#[test]
fn an_add_that_fails_midway_leaves_nothing_behind() {
    let site = Site::new();
    let before = site.traces();
    let spoil = |name| {
        let pin = tables_pin(name);
        (
            format!("mv {pin} {pin}-hidden; ln -s counters {pin}"),
            format!("mv {pin}-hidden {pin}"),
        )
    };
    let remount = |options| format!("mount -o remount,{options} /var/lib");
    let fill_disk = format!("{}; ! cat /dev/zero > /var/lib/filler", remount("size=1m"));
    // In the order of ADD's steps: the lease, the map entry, the first hook, the second.
    for ((damage, repair), subject) in [
        ((remount("ro"), remount("rw")), "/var/lib/overlay"),
        ((fill_disk, "rm /var/lib/filler".to_owned()), "space"),
        (spoil("pods_v4"), "pods_v4"),
        (spoil("overlay_stack"), "overlay_stack"),
        (spoil("overlay_pod"), "overlay_pod"),
    ] {
        println!("{damage}");
        let sandbox = site.sandbox();
        site.node.sh(&damage);
        let answer = site.call(Verb::Add).on(&sandbox).run();
        site.node.sh(&repair);
        assert_fails(answer, code::IO_FAILURE, subject);
        assert_eq!(site.traces(), before);
        let retried = site.try_add(sandbox).expect("ADD in the same sandbox");
        site.delete(&retried.sandbox);
    }
}

/// The agent loads programs without the plugin's lock, so ADD can meet half a set of pins.
#[test]
fn a_pod_starts_on_the_kernel_path_while_a_pin_is_missing() {
    let site = Site::new();
    let pin = tables_pin("overlay_pod");
    let links = || site.node.list("/sys/fs/bpf/overlay/links").unwrap();
    let before = links();
    site.node.sh(&format!("mv {pin} {pin}-hidden"));
    let pod = site.try_add(site.sandbox()).expect("ADD needs no programs");
    assert_eq!(links(), before);
    overlay_tests::ping(&site.node, pod.address).unwrap();
}
