//! Pods that start, finish and take over each other's addresses.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::checks::live::wait_for_problem;
use overlay_tests::checks::policy::{pod_object, pods_with};
use overlay_tests::checks::{Layout, PATIENCE};
use overlay_tests::{Host, Node, Pod, Sandbox, wait_until};
use serde_json::json;

use crate::site::{Site, denied_packets, spec_of};

/// Starts a pod whose namespace tries to send to each target from before ADD, and until some packets
/// have left it.
fn start_sending(node: &Node, name: &str, targets: &[&Host]) -> Pod {
    let sandbox = Sandbox::new(node, spec_of(name));
    let socket = sandbox
        .namespace
        .run(|| UdpSocket::bind("0.0.0.0:0"))
        .unwrap();
    let is_added = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            loop {
                let is_last = is_added.load(Relaxed);
                for target in targets {
                    let sent = socket.send_to(b"early", target.at(7000));
                    assert!(sent.is_ok() || !is_last, "{sent:?}");
                }
                if is_last {
                    return;
                }
                thread::sleep(std::time::Duration::from_micros(200));
            }
        });
        let pod = sandbox.add();
        is_added.store(true, Relaxed);
        pod.unwrap()
    })
}

#[test]
fn a_pod_that_sends_from_its_first_instant_gets_nothing_out_in_200_starts() {
    let mut site = Site::start(Layout::IPV4, &[Tc, Tc]);
    let [near, far] =
        [(0, "bank/near"), (1, "bank/far")].map(|(node, name)| site.add_pod(node, name));
    let (alder, visitor) = (site.nodes[0].clone(), site.fabric.add_visitor());
    let targets: [&Host; 4] = [&near, &far, &alder, &visitor];
    let sinks = targets.map(|host| host.run(|| UdpSocket::bind(host.at(7000))).unwrap());
    start_sending(&alder, "mail/free", &targets);
    for sink in &sinks {
        sink.set_read_timeout(Some(PATIENCE)).unwrap();
        sink.recv(&mut [0; 8])
            .expect("a pod under no policy is heard");
        sink.set_nonblocking(true).unwrap();
    }
    let first = site.add_pod(0, "shop/first");
    site.deny_all("shop");
    site.wait_for("the policy", &[(&first, &near, 80, false)]);
    sinks
        .iter()
        .for_each(|sink| while sink.recv(&mut [0; 8]).is_ok() {});

    for start in 0..200 {
        let name = format!("shop/eager-{start}");
        site.api
            .apply(&pod_object(&name, alder.name(), json!({}), &[]));
        match start {
            140 | 180 => site.agents[0].kill(),
            160 => site.agents[0].switch_to(Kernel),
            _ => {}
        }
        let pod = start_sending(&alder, &name, &targets);
        if start % 20 == 0 {
            let before = denied_packets(&alder);
            site.assert("a new pod", &[(&pod, &far, 80, false)]);
            assert_ne!(denied_packets(&alder), before);
        }
        // Many stay, so that starts meet both short and long writes.
        if start % 10 == 0 {
            pod.delete().unwrap();
        }
    }
    for (sink, target) in sinks.iter().zip(targets) {
        assert!(
            sink.recv(&mut [0; 8]).is_err(),
            "{} heard a pod",
            target.name()
        );
    }
}

#[test]
fn a_new_pod_has_its_rules_when_add_returns_and_is_closed_while_they_are_unknown() {
    let mut site = Site::start(Layout::DUAL, &[Tc, Tc]);
    let server = site.add_pod(1, "bank/server");
    let alder = site.nodes[0].clone();
    let to_bank = json!({ "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": "bank" } } });
    let ports = json!([{ "port": 80 }, { "port": 80, "protocol": "UDP" }]);
    site.policy(
        "shop/out",
        json!({ "egress": [{ "to": [to_bank], "ports": ports }] }),
    );
    wait_until("the rules", PATIENCE, || {
        crate::site::has_policy_rules(&alder)
    });
    let first = site.add_pod(0, "shop/first");
    site.wait_for(
        "the policy",
        &[(&first, &server, 80, true), (&first, &server, 81, false)],
    );
    let second = site.add_pod(0, "shop/second");
    site.assert(
        "the first packets",
        &[(&second, &server, 80, true), (&second, &server, 81, false)],
    );

    site.agents[0].kill();
    let [closed, free] = ["shop/closed", "mail/free"].map(|name| site.add_pod(0, name));
    let while_down = [
        (&closed, &server, false),
        (&free, &server, true),
        (&first, &server, true),
        (&free, &closed, false),
    ];
    site.assert(
        "with no agent",
        &while_down.map(|(from, to, is)| (&***from, &***to, 80, is)),
    );
    site.assert(
        "the kubelet's probes",
        &[(&alder, &closed, 80, true), (&alder, &first, 80, true)],
    );
    site.agents[0].restart();
    site.wait_for(
        "the agent's return",
        &[(&closed, &server, 80, true), (&closed, &server, 81, false)],
    );

    let unlisted = alder.try_add_pod(spec_of("shop/unlisted")).unwrap();
    site.assert(
        "a pod that the API lacks",
        &[(&unlisted, &server, 80, false)],
    );
    assert!(
        wait_for_problem(&alder, "PodsClosed")
            .0
            .contains("shop/unlisted")
    );
    site.api
        .apply(&pod_object("shop/unlisted", alder.name(), json!({}), &[]));
    site.wait_for("its object", &[(&unlisted, &server, 80, true)]);

    let mut object = pod_object("shop/reborn", alder.name(), json!({}), &[]);
    site.api.apply(&object);
    let mut spec = spec_of("shop/reborn");
    spec.uid = "of-a-static-pod".into();
    let reborn = alder.try_add_pod(spec).unwrap();
    site.assert("another pod's object", &[(&reborn, &server, 80, false)]);
    site.api.delete(&object);
    object["metadata"]["annotations"] = json!({ "kubernetes.io/config.mirror": "of-a-static-pod" });
    site.api.apply(&object);
    site.wait_for("its mirror", &[(&reborn, &server, 80, true)]);
}

#[test]
fn an_address_has_the_rights_of_its_newest_running_holder() {
    let mut site = Site::start(Layout::IPV4, &[Tc, Tc]);
    let (server, client) = (
        site.add_pod(0, "shop/server"),
        site.add_pod(1, "shop/client"),
    );
    let local = site.add_pod(0, "shop/local");
    let mut spec = pods_with("app", "server");
    spec["ingress"] = json!([{ "from": [pods_with("app", "client")] }]);
    site.policy("shop/in", spec);
    let expect =
        |what: &str, is_allowed| site.wait_for(what, &[(&client, &server, 80, is_allowed)]);
    let with = |change: &dyn Fn(&mut serde_json::Value)| {
        let mut object = client.object.clone();
        change(&mut object);
        site.api.apply(&object);
        object
    };
    with(&|it| it["status"] = json!({ "phase": "Pending" }));
    expect("no address yet", false);
    with(&|_| {});
    expect("the late address, with no denial remembered", true);

    let successor = pod_object(
        "shop/successor",
        "birch",
        json!({ "app": "other" }),
        &client.addresses(),
    );
    // Creation times have whole seconds.
    thread::sleep(std::time::Duration::from_millis(1100));
    site.api.apply(&successor);
    expect("a newer holder", false);
    site.api.delete(&successor);
    expect("the older holder again", true);

    // A local pod's address is known from its lease, whatever an object says.
    site.api.apply(&pod_object(
        "shop/stale",
        "birch",
        json!({ "app": "client" }),
        &local.addresses(),
    ));
    site.api
        .request(
            "DELETE /api/v1/namespaces/shop/pods/client?gracePeriodSeconds=600",
            "json",
            "",
        )
        .unwrap();
    with(&|it| it["metadata"]["labels"]["app"] = "other".into());
    expect("another label", false);
    site.assert("a stale object", &[(&local, &server, 80, false)]);
    with(&|_| {});
    expect("a terminating pod", true);
    with(&|it| it["status"]["phase"] = "Succeeded".into());
    expect("a finished pod", false);
}
