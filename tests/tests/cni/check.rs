//! CHECK finds each kind of damage, and changes nothing.

use overlay_tests::Verb;
use serde_json::{Value, json};

use crate::site::{Added, LINK_PINS, Site, assert_fails, code, lease_path, tables_pin};

#[test]
fn check_passes_a_healthy_pod_in_each_version_that_has_it() {
    let site = Site::new();
    for version in ["0.4.0", "1.0.0", "1.1.0"] {
        let sandbox = site.sandbox();
        let [add, mut check] = [Verb::Add, Verb::Check].map(|verb| {
            let mut call = site.call(verb).on(&sandbox);
            call.config["cniVersion"] = json!(version);
            call
        });
        check.config["prevResult"] = add.run().expect("ADD");
        assert_eq!(check.run().expect(version), Value::Null);
    }
}

enum Place {
    Pod,
    Node,
}

/// Each kind of damage: where it is done, the script that does it, and what CHECK must name.
fn damages(pod: &Added) -> [(Place, String, &'static str); 10] {
    let (device, address) = (pod.host_device(), pod.address);
    let key = address.to_string().replace('.', " ");
    let unpin =
        |program| format!("rm {LINK_PINS}/$(cat /sys/class/net/{device}/ifindex)-{program}");
    let pods = tables_pin("pods_v4");
    [
        (Place::Pod, "ip link set eth0 down".into(), "veth"),
        (Place::Pod, "ip link delete eth0".into(), "veth"),
        (
            Place::Pod,
            "ip address flush dev eth0".into(),
            "its address",
        ),
        (
            Place::Pod,
            "ip route delete default".into(),
            "default route",
        ),
        (
            Place::Pod,
            "ip link set eth0 down; ip link set eth0 name other up".into(),
            "veth",
        ),
        (Place::Node, format!("ip link set {device} down"), "veth"),
        (
            Place::Node,
            format!("ip route delete {address}"),
            "route from the host",
        ),
        (
            Place::Node,
            format!("bpftool map delete pinned {pods} key {key}"),
            "fast path",
        ),
        (Place::Node, unpin("overlay_pod"), "fast path"),
        (Place::Node, unpin("overlay_stack"), "fast path"),
    ]
}

#[test]
fn check_names_each_kind_of_damage_and_del_still_cleans_up() {
    let site = Site::new();
    let healthy = site.add();
    let before = site.traces();
    for index in 0..damages(&healthy).len() {
        let pod = site.add();
        site.check(&pod).expect("CHECK before the damage");
        let (place, script, subject) = &damages(&pod)[index];
        println!("{script}");
        match place {
            Place::Pod => pod.sandbox.namespace.sh(script),
            Place::Node => site.node.sh(script),
        };
        assert_fails(site.check(&pod), code::CHECK_FAILED, subject);
        assert_fails(site.check(&pod), code::CHECK_FAILED, subject);
        site.delete(&pod.sandbox);
        assert_eq!(site.traces(), before);
    }
    site.check(&healthy).expect("CHECK of the bystander");
}

#[test]
fn check_compares_the_pod_with_what_the_runtime_believes() {
    let site = Site::new();
    let (mut pod, other) = (site.add(), site.add());
    // A runtime would destroy a working pod if CHECK failed over this.
    site.node.write(lease_path(pod.address), "");
    site.check(&pod).expect("CHECK with a torn lease");

    let without_result = site.call(Verb::Check).on(&pod.sandbox).run();
    assert_fails(without_result, code::INVALID_CONFIG, "prevResult");
    pod.result = other.result.clone();
    assert_fails(site.check(&pod), code::CHECK_FAILED, "prevResult");
    site.delete(&other.sandbox);
    assert_fails(
        site.check(&other),
        code::UNKNOWN_CONTAINER,
        &other.sandbox.container_id,
    );
}
