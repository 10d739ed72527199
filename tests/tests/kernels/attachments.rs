//! How programs get on and off devices, which differs between kernels.

use std::env;
use std::time::Instant;

use overlay_tests::Datapath::{Tc, Xdp};
use overlay_tests::{NIC, Node, NumberedStream, PodSpec, wait_until};
use serde_json::Value;

use crate::guest::ATTACHMENT_VARIABLE;
use crate::site::{Carried, PATIENCE, assert_exchange, on_shared_network};

fn expected_attachment() -> String {
    env::var(ATTACHMENT_VARIABLE).expect("a guest's job sets it")
}

fn uses_clsact() -> bool {
    expected_attachment() == "clsact"
}

fn repairs(node: &Node) -> u64 {
    let status: Value = node.overlayctl_json("status");
    status["repairs"].as_u64().unwrap()
}

#[test]
#[ignore = "runs in the guests"]
fn status_names_the_attachment_that_the_kernel_has() {
    on_shared_network(|alder, birch| {
        for (node, datapath) in [(&alder.node, Tc), (&birch.node, Xdp)] {
            let status: Value = node.overlayctl_json("status");
            assert_eq!(status["attachment"], expected_attachment(), "{status}");
            assert_eq!(status["datapath"], datapath.to_string(), "{status}");
        }
        let filters = alder.node.sh(&format!("tc filter show dev {NIC} ingress"));
        assert_eq!(filters.contains("overlay_wire"), uses_clsact(), "{filters}");
        let gives_the_reason = alder.agent.log().contains("this kernel has no tcx");
        assert_eq!(gives_the_reason, uses_clsact());
    });
}

#[test]
#[ignore = "runs in the guests"]
fn restarting_an_agent_loses_no_packet() {
    on_shared_network(|alder, birch| {
        assert_exchange(&alder.pod, &birch.pod);
        let [carried] = Carried::during([&alder.node], || {
            let streams = [(&alder.pod, &birch.pod), (&birch.pod, &alder.pod)]
                .map(|(from, to)| NumberedStream::start(from, to));
            alder.agent.restart();
            for stream in streams {
                stream.finish().assert_lossless();
            }
        });
        assert_eq!(carried.kernel_packets, 0, "{}", carried.summary());
        let filters = alder.node.sh(&format!("tc filter show dev {NIC} ingress"));
        let programs = filters.lines().filter(|line| line.contains("overlay_wire"));
        assert_eq!(programs.count(), usize::from(uses_clsact()), "{filters}");
    });
}

#[test]
#[ignore = "runs in the guests"]
fn a_removed_attachment_is_put_back() {
    on_shared_network(|alder, birch| {
        let damages = if uses_clsact() {
            vec![
                format!("tc filter del dev {NIC} ingress"),
                format!("tc qdisc del dev {} clsact", alder.pod.host_device()),
            ]
        } else {
            vec!["rm /sys/fs/bpf/overlay/links/*-overlay_wire".to_owned()]
        };
        for damage in damages {
            let before = repairs(&alder.node);
            alder.node.sh(&damage);
            let start = Instant::now();
            wait_until("the repair", PATIENCE, || repairs(&alder.node) > before);
            println!("`{damage}` was repaired in {:.1?}", start.elapsed());
        }
        let [carried] = Carried::during([&alder.node], || assert_exchange(&alder.pod, &birch.pod));
        carried.assert_fast("decap");
    });
}

/// The bandwidth plugin needs the veth's ingress qdisc, whose place clsact would take.
#[test]
#[ignore = "runs in the guests"]
fn a_bandwidth_limit_holds_both_ways() {
    const BYTES_PER_SECOND: u64 = 250_000;
    on_shared_network(|alder, birch| {
        let spec = PodSpec::new("limited").bandwidth(8 * BYTES_PER_SECOND);
        let limited = alder.node.try_add_pod(spec).unwrap();
        let [carried] = Carried::during([&alder.node], || assert_exchange(&limited, &birch.pod));
        assert_eq!(carried.packets("encap") + carried.packets("decap"), 0);
        // Time would prove little on a processor this slow, so ask the shapers what they passed.
        let qdiscs = alder.node.json("tc -s -j qdisc");
        let shapers = (qdiscs.as_array().unwrap().iter()).filter(|qdisc| qdisc["kind"] == "tbf");
        let busy = shapers.filter(|qdisc| qdisc["bytes"].as_u64() > Some(BYTES_PER_SECOND));
        assert_eq!(busy.count(), 2, "{qdiscs}");
        limited.delete().unwrap();
    });
}
