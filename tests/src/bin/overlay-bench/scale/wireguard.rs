//! One agent among thousands of WireGuard peers, which a stand-in for the API server lists.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use overlay_tests::{Agent, Fabric, MockApi, NodeSpec, POD_NETWORK};
use serde_json::{Value, json};

use super::{peak_rss_mebibytes, poll};
use crate::made_up;
use crate::options::{Options, Section};
use crate::report::{Bound, Figure, Report, Table};
use crate::statistics::Distribution;

const PAUSE: Duration = Duration::from_millis(50);
/// The agent's periodic audit may fall into one.
const CHANGES: u32 = 3;

fn key(seed: u32) -> String {
    BASE64_STANDARD.encode((seed + 2).wrapping_mul(0x9e37_79b9).to_be_bytes().repeat(8))
}

fn announcement(index: u32, key: &str) -> Value {
    json!({ "annotations": {
        made_up::PUBLIC_IP: made_up::address(index),
        "flannel.alpha.coreos.com/kube-subnet-manager": "true",
        "flannel.alpha.coreos.com/backend-type": "wireguard",
        "flannel.alpha.coreos.com/backend-data": json!({ "PublicKey": key }).to_string(),
    }})
}

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let (peers, fabric) = (options.scale.nodes, Fabric::new());
    eprintln!("measuring an agent among {peers} WireGuard peers");
    made_up::house(&fabric);
    let node = fabric.add_node(&NodeSpec::alder());
    let others = (0..peers).map(|index| {
        let mut object = made_up::node(index).to_json();
        object["metadata"]["annotations"] = announcement(index, &key(index))["annotations"].take();
        object
    });
    let api = MockApi::start_live(&fabric, others.chain([node.spec.to_json()]));
    let networks = format!("--pod-network={POD_NETWORK},{}", made_up::POD_NETWORK);
    let flags = [
        "--kubeconfig",
        api.install_kubeconfig(&node),
        "--encryption=wireguard",
        "--datapath=kernel",
        &networks,
    ];
    let (start, agent) = (Instant::now(), Agent::spawn(&node, &flags));
    let start_seconds = poll(start, PAUSE, || agent.is_ready()).with_context(|| agent.log())?;
    let endpoints = || node.sh("wg show flannel-wg endpoints");
    let configured = endpoints().lines().count();
    ensure!(
        configured == peers as usize,
        "it was ready with {configured} of {peers} peers"
    );
    poll(start, PAUSE, || {
        api.node(node.name()).to_string().contains("PublicKey")
    })
    .context("no announcement")?;
    std::thread::sleep(Duration::from_secs(1));

    let (mut touched, mut seconds) = (Vec::new(), Vec::new());
    for index in 0..CHANGES {
        // Whoever writes a peer writes its endpoint too, and so takes this port away.
        node.sh("wg show flannel-wg endpoints | sed 's/\\(.*\\)\t\\(.*\\):.*/[Peer]\\nPublicKey=\\1\\nEndpoint=\\2:9/' > /run/ports
                 wg addconf flannel-wg /run/ports");
        let (new, began) = (key(peers + index), Instant::now());
        api.patch_node(
            &made_up::node(index).name,
            &json!({ "metadata": announcement(index, &new) }),
        );
        seconds.push(
            poll(began, PAUSE, || endpoints().contains(&new)).context("the new key never came")?,
        );
        touched.push(
            endpoints()
                .lines()
                .filter(|line| !line.ends_with(":9"))
                .count() as f64,
        );
    }

    let mut table = Table::new(
        Section::Encryption,
        format!("{peers} WireGuard peers"),
        ["measured"],
    );
    let (what, touched) = (
        "peers that a new key touches",
        Distribution::of(touched).median(),
    );
    for (name, value) in [
        ("start until all peers are configured (s)", start_seconds),
        ("peak RSS (MiB)", peak_rss_mebibytes(&agent.process)?),
        (
            "a new key until `wg` lists it (s)",
            Distribution::of(seconds).median(),
        ),
        (what, touched),
    ] {
        table.line(name, [Figure::Number(value)]);
    }
    report.tables.push(table);
    report.target(
        Section::Encryption,
        format!("{peers} WireGuard peers: {what}"),
        touched,
        Bound::AtMost(1.0),
    );
    Ok(())
}
