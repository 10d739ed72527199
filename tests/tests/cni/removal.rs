//! DEL and GC remove all of a pod, and nothing of another.

use overlay_tests::{Verb, ping};
use serde_json::{Value, json};

use crate::site::{Added, GATEWAY, Site, lease_path};

#[test]
fn del_may_be_repeated_and_needs_no_namespace() {
    let site = Site::new();
    let bystander = site.add();
    let before = site.traces();

    site.delete(&site.sandbox());
    assert_eq!(site.traces(), before, "a pod that was never added");

    let pod = site.add();
    for _ in 0..3 {
        site.delete(&pod.sandbox);
        assert_eq!(site.traces(), before, "repeated");
    }
    assert!(
        pod.sandbox
            .namespace
            .try_sh("ip link show dev eth0")
            .is_err()
    );

    let pod = site.add();
    let mut del = site.call(Verb::Del).on(&pod.sandbox);
    del.env.remove("CNI_NETNS");
    del.run().expect("DEL without CNI_NETNS");
    assert_eq!(site.traces(), before, "without CNI_NETNS");

    let pod = site.add();
    let del = site.call(Verb::Del).on(&pod.sandbox);
    drop(pod);
    site.wait_for_veths(1);
    del.run().expect("DEL after the namespace");
    assert_eq!(site.traces(), before, "after the namespace has gone");

    let mut del = site.call(Verb::Del).on(&bystander.sandbox);
    del.env.insert("CNI_IFNAME", "eth1".to_owned());
    del.run().expect("DEL of another interface");
    site.check(&bystander).expect("the bystander is whole");
}

#[test]
fn del_finds_a_pod_whose_lease_is_lost_or_torn() {
    let site = Site::new();
    let before = site.traces();
    for damage in ["rm", "truncate -s 0", "truncate -s 20", "echo '[]' >"] {
        let pod = site.add();
        site.node
            .sh(&format!("{damage} {}", lease_path(pod.address)));
        site.delete(&pod.sandbox);
        assert_eq!(site.traces(), before, "after `{damage}`");
    }
    let pod = site.add();
    site.node.sh("rm -r /var/lib/overlay");
    site.delete(&pod.sandbox);
    assert_eq!(site.traces(), before, "with no state at all");
}

fn collect_garbage(site: &Site, valid: Option<&[&Added]>) {
    let mut gc = site.call(Verb::Gc);
    if let Some(valid) = valid {
        let name =
            |pod: &&Added| json!({ "containerID": pod.sandbox.container_id, "ifname": "eth0" });
        gc.config["cni.dev/valid-attachments"] = valid.iter().map(name).collect();
    }
    assert_eq!(gc.run().expect("GC"), Value::Null);
}

#[test]
fn gc_keeps_exactly_the_pods_that_the_runtime_lists() {
    let site = Site::new();
    let empty = site.traces();
    let (kept, torn) = (site.add(), site.add());
    let only_listed = site.traces();
    let _unlisted = site.add();
    let only_running = site.traces();
    drop(site.add());
    site.wait_for_veths(3);
    site.node.write(lease_path(torn.address), "{");

    collect_garbage(&site, None);
    assert_eq!(
        site.traces(),
        only_running,
        "with no list, running pods stay"
    );
    collect_garbage(&site, Some(&[&kept, &torn]));
    assert_eq!(site.traces(), only_listed);
    for pod in [&kept, &torn] {
        ping(&pod.sandbox.namespace, GATEWAY).expect("a listed pod still works");
    }
    collect_garbage(&site, Some(&[]));
    assert_eq!(site.traces(), empty, "an empty list keeps none");
}
