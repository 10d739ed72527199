//! ADD, VERSION and STATUS when all is well.

use std::collections::BTreeSet;
use std::net::UdpSocket;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use overlay_tests::{
    Datapath, EchoServer, Family, Host, Network, Protocol, Verb, assert_reaches, ping, seen_as,
};
use serde_json::{Value, json};

use crate::site::{GATEWAY, PATIENCE, Site, Traces};

pub const VERSIONS: [&str; 4] = ["0.3.1", "0.4.0", "1.0.0", "1.1.0"];

#[test]
fn add_describes_the_pod_in_each_version_of_the_specification() {
    let site = Site::new();
    let before = site.traces();
    for (version, host) in VERSIONS.into_iter().zip(2..) {
        let sandbox = site.sandbox();
        let call = |verb| {
            let mut call = site.call(verb).on(&sandbox);
            call.config["cniVersion"] = json!(version);
            call.env.insert("CNI_IFNAME", "net7".to_owned());
            call.run()
                .unwrap_or_else(|error| panic!("{verb:?} in {version}: {error}"))
        };
        let result = call(Verb::Add);
        assert_eq!(result["cniVersion"], version);

        let mut ip =
            json!({ "address": format!("10.71.1.{host}/24"), "gateway": GATEWAY, "interface": 1 });
        if version.starts_with("0.") {
            ip["version"] = json!("4");
        }
        assert_eq!(result["ips"], json!([ip]), "in {version}");
        assert_eq!(
            result["routes"],
            json!([{ "dst": "0.0.0.0/0", "gw": GATEWAY }, { "dst": "10.71.1.0/24", "gw": GATEWAY }])
        );

        let [outside, inside] = [0, 1].map(|index| &result["interfaces"][index]);
        let name = outside["name"].as_str().expect("a name");
        let host_end = &site.node.json(&format!("ip -j link show dev {name}"))[0];
        let pod_end = &sandbox.namespace.json("ip -j -4 address show dev net7")[0];
        let pod_link = &sandbox.namespace.json("ip -j link show dev net7")[0];
        assert_eq!(
            (&outside["mac"], &outside["sandbox"]),
            (&host_end["address"], &Value::Null)
        );
        assert_eq!(
            (&inside["name"], &inside["mac"]),
            (&json!("net7"), &pod_link["address"])
        );
        assert_eq!(inside["sandbox"], sandbox.netns_path);
        assert_eq!(pod_link["link_index"], host_end["ifindex"]);
        assert_eq!(pod_end["addr_info"][0]["local"], format!("10.71.1.{host}"));
        assert_eq!(
            (&pod_link["mtu"], &host_end["mtu"]),
            (&json!(1450), &json!(1450))
        );
        if version == "1.1.0" {
            assert_eq!(inside["mtu"], 1450);
        }
        ping(&sandbox.namespace, GATEWAY).expect("the gateway answers");

        call(Verb::Del);
        assert_eq!(site.traces(), before, "after DEL in {version}");
    }
}

#[test]
fn add_keeps_what_an_earlier_plugin_reported() {
    let site = Site::new();
    let sandbox = site.sandbox();
    let mut call = site.call(Verb::Add).on(&sandbox);
    let loopback = json!({ "address": "127.0.0.1/8", "interface": 0 });
    call.config["prevResult"] = json!({
        "cniVersion": "1.1.0",
        "interfaces": [{ "name": "lo", "mac": "00:00:00:00:00:00", "sandbox": sandbox.netns_path }],
        "ips": [loopback],
    });
    let result = call.run().expect("ADD");
    assert_eq!(result["ips"][0], loopback);
    let index = result["ips"][1]["interface"].as_u64().expect("an index");
    assert_eq!(result["interfaces"][0]["name"], "lo");
    assert_eq!(result["interfaces"][index as usize]["name"], "eth0");
}

#[test]
fn version_and_status_answer_without_a_pod_or_an_agent() {
    let site = Site::new();
    let mut version = site.call(Verb::Version);
    version.config = json!({ "cniVersion": "1.1.0" });
    let answer = version.run().expect("VERSION");
    assert_eq!(answer["cniVersion"], "1.1.0");
    let supported = answer["supportedVersions"].as_array().expect("a list");
    assert!(
        VERSIONS
            .iter()
            .all(|version| supported.contains(&json!(version))),
        "{answer}"
    );
    assert_eq!(site.call(Verb::Status).run().expect("STATUS"), Value::Null);
}

#[test]
fn a_hundred_adds_at_once_give_distinct_working_addresses() {
    const PODS: usize = 100;
    let site = Site::with_running_agent();
    let first = site.add();
    let before = site.traces();
    let sandboxes: Vec<_> = (0..PODS).map(|_| site.sandbox()).collect();
    let (pods, took) = all_at_once(sandboxes, |sandbox| site.try_add(sandbox).expect("ADD"));
    println!("{PODS} parallel ADDs took {took:?}");

    let addresses: BTreeSet<_> = pods.iter().chain([&first]).map(|pod| pod.address).collect();
    assert_eq!(addresses.len(), PODS + 1);
    let traces = site.traces();
    assert_eq!(
        (&traces.leases, &traces.map_entries),
        (&addresses, &addresses)
    );
    let server = EchoServer::start(&first.using(Family::V4), 0);
    for pod in &pods {
        let seen = seen_as(Protocol::Udp, &pod.sandbox.namespace, server.address);
        assert_eq!(seen.expect("an echo"), pod.address);
    }
    assert_eq!(
        site.node.status().packets("local"),
        2 * PODS as u64,
        "all on the fast path"
    );

    let (_, took) = all_at_once(pods.iter().collect(), |pod| site.delete(&pod.sandbox));
    println!("{PODS} parallel DELs took {took:?}");
    assert_eq!(site.traces(), before);
}

pub fn all_at_once<I: Send, O: Send>(
    inputs: Vec<I>,
    work: impl Fn(I) -> O + Sync,
) -> (Vec<O>, Duration) {
    let (barrier, work) = (&Barrier::new(inputs.len() + 1), &work);
    thread::scope(|scope| {
        let spawn = |input| {
            scope.spawn(move || {
                barrier.wait();
                work(input)
            })
        };
        let threads: Vec<_> = inputs.into_iter().map(spawn).collect();
        let began = Instant::now();
        barrier.wait();
        let outputs = threads
            .into_iter()
            .map(|thread| thread.join().expect("a call failed"));
        (outputs.collect(), began.elapsed())
    })
}

#[test]
fn pods_start_on_the_fast_path_and_stop_whether_or_not_the_agent_runs() {
    let mut network = Network::start([Datapath::Tc; 2]);
    let [alder, birch] = &mut network.members;
    let bind = |host: &Host| {
        let socket = host.run(|| UdpSocket::bind(host.at(0))).expect("a socket");
        socket.set_read_timeout(Some(PATIENCE)).expect("a timeout");
        socket
    };
    let server = bind(&birch.pod);
    let before = Traces::on(&alder.node);
    for agent_runs in [true, false] {
        if !agent_runs {
            alder.agent.kill();
        }
        let counts = || ["encap", "decap"].map(|name| alder.node.status().packets(name));
        let [sent, received] = counts();
        let pod = alder.node.add_pod("newcomer");
        let client = bind(&pod);
        client
            .send_to(b"?", server.local_addr().expect("bound"))
            .expect("sent");
        let (_, from) = server.recv_from(&mut [0]).expect("the pod's first packet");
        server.send_to(b"!", from).expect("sent");
        client.recv(&mut [0]).expect("the first packet to the pod");
        assert_eq!(
            counts(),
            [sent + 1, received + 1],
            "agent runs: {agent_runs}"
        );

        assert_reaches(&pod, &birch.pod);
        pod.delete().expect("DEL");
        assert_eq!(Traces::on(&alder.node), before, "agent runs: {agent_runs}");
    }
}
