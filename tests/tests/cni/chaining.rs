//! The plugin in a chain with the reference portmap and bandwidth plugins.

use std::time::{Duration, Instant};

use overlay_tests::{
    Agent, Datapath, EchoServer, Fabric, Host, Network, Node, NodeSpec, Pod, PodSpec, Protocol,
    assert_reaches, seen_as, transfer, wait_until,
};

use crate::site::{PATIENCE, Traces, lease_path};

pub const BITS_PER_SECOND: u64 = 8_000_000;
/// A second's worth at that rate.
const TRANSFER_BYTES: usize = 1_000_000;
/// That second, less the burst and some slack. Load can only make a transfer slower.
const SHORTEST_LIMITED_TRANSFER: Duration = Duration::from_millis(800);

pub fn chain(node: &Node) -> Vec<String> {
    let configs = node.cni_configs().into_iter();
    configs
        .map(|config| config["type"].as_str().expect("a type").to_owned())
        .collect()
}

#[test]
fn the_chain_holds_only_the_plugins_that_are_installed() {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    node.sh("rm /opt/cni/bin/portmap /opt/cni/bin/bandwidth");
    let _agent = Agent::start_on_nodes_file(&node, &[NodeSpec::alder()], Datapath::Tc);
    assert_eq!(chain(&node), ["overlay-cni"]);
    assert_reaches(&node.add_pod("pa"), &node.add_pod("pb"));

    node.install_cni_plugin("portmap");
    node.install_cni_plugin("bandwidth");
    wait_until("the chain to grow", PATIENCE, || {
        chain(&node) == ["overlay-cni", "portmap", "bandwidth"]
    });
}

#[test]
fn a_host_port_leads_to_the_pod_until_del() {
    const HOST_PORT: u16 = 8080;
    let network = Network::start([Datapath::Tc]);
    let (node, visitor) = (&network.members[0].node, network.fabric.add_visitor());
    let before = Traces::on(node);
    let spec = Protocol::BOTH
        .into_iter()
        .fold(PodSpec::new("web"), |spec, protocol| {
            spec.host_port(protocol, HOST_PORT, 80)
        });
    let pod = node.try_add_pod(spec).expect("ADD");
    let _server = EchoServer::start(&pod, 80);
    for protocol in Protocol::BOTH {
        let seen = seen_as(protocol, &visitor, node.at(HOST_PORT));
        assert_eq!(seen.expect("an echo"), visitor.address, "{protocol:?}");
    }
    pod.delete().expect("DEL");
    let error = seen_as(Protocol::Tcp, &visitor, node.at(HOST_PORT)).expect_err("the port is shut");
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionRefused);
    assert_eq!(Traces::on(node), before);
}

/// An echo crosses both directions, so a pod with one limit shows that one alone.
fn add_limited(node: &Node, direction: &str) -> Pod {
    let mut spec = PodSpec::new(direction).bandwidth(BITS_PER_SECOND);
    let limits = spec.capabilities["bandwidth"]
        .as_object_mut()
        .expect("the limits");
    limits.retain(|name, _| name.starts_with(direction));
    node.try_add_pod(spec).expect("ADD")
}

#[track_caller]
pub fn assert_limited(node: &Node, pod: &Pod, client: &Host) {
    let server = EchoServer::start(pod, 0);
    let (before, began) = (node.status(), Instant::now());
    transfer(client, server.address, TRANSFER_BYTES).expect("the transfer");
    let (took, after) = (began.elapsed(), node.status());
    println!("{} to the {} limit: {took:?}", client.name(), pod.name());
    assert!(took >= SHORTEST_LIMITED_TRANSFER, "not limited: {took:?}");
    assert!(after.packets("kernel_path_pod") > before.packets("kernel_path_pod"));
    for fast in ["encap", "decap", "local"] {
        assert_eq!(after.packets(fast), before.packets(fast), "{fast}");
    }
}

#[test]
fn a_bandwidth_limit_holds_each_way_on_the_kernel_path() {
    let network = Network::start([Datapath::Tc; 2]);
    let [alder, birch] = &network.members;
    let before = Traces::on(&alder.node);
    for direction in ["ingress", "egress"] {
        let pod = add_limited(&alder.node, direction);
        for client in [&alder.pod, &birch.pod] {
            assert_limited(&alder.node, &pod, client);
        }
        pod.delete().expect("DEL");
    }
    assert_eq!(Traces::on(&alder.node), before);
    assert_reaches(&alder.pod, &birch.pod);
    assert!(
        alder.node.status().packets("encap") > 0,
        "other pods stay fast"
    );
}

#[test]
fn a_bandwidth_limit_outlives_the_agent_and_the_lease() {
    let mut network = Network::start([Datapath::Tc]);
    let [alder] = &mut network.members;
    let pod = add_limited(&alder.node, "ingress");
    alder.agent.restart();
    assert_limited(&alder.node, &pod, &alder.pod);
    alder.node.write(lease_path(pod.address), "");
    alder.agent.restart();
    assert_limited(&alder.node, &pod, &alder.pod);
}
