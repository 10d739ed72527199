//! The conflist offers runtimes the CNI versions that every plugin of the chain speaks.

use overlay_tests::{Agent, Datapath, NodeSpec};
use serde_json::{Value, json};

use crate::one_node::boot;

/// A script that answers VERSION.
fn speaking(versions: &[&str]) -> Option<String> {
    let answer = json!({ "cniVersion": "0.4.0", "supportedVersions": versions });
    Some(format!("echo '{answer}'"))
}

#[test]
fn the_conflist_offers_only_versions_that_all_chained_plugins_report() {
    const ALL: [&str; 3] = ["0.4.0", "1.0.0", "1.1.0"];
    let (_fabric, node) = boot();
    // portmap, bandwidth, and the versions from 0.4.0 up that a runtime may then choose from.
    for (portmap, bandwidth, wanted) in [
        (None, None, &ALL[..]),
        (speaking(&ALL), speaking(&["0.4.0", "1.0.0"]), &ALL[..2]),
        (speaking(&ALL), speaking(&ALL), &ALL[..]),
        (speaking(&["0.4.0", "9.0.0", "next"]), None, &ALL[..1]),
        (speaking(&ALL), Some("exit 1".into()), &ALL[..1]),
    ] {
        let case = format!("{portmap:?} and {bandwidth:?}");
        for (name, script) in [("portmap", portmap), ("bandwidth", bandwidth)] {
            let path = format!("/opt/cni/bin/{name}");
            node.sh(&format!("rm -f {path}"));
            if let Some(script) = script {
                node.write(&path, &format!("#!/bin/sh\n{script}\n"));
                node.sh(&format!("chmod +x {path}"));
            }
        }
        let _agent = Agent::start_on_nodes_file(&node, &[NodeSpec::alder()], Datapath::Kernel);
        let list = node.json("cat /etc/cni/net.d/05-overlay.conflist");
        assert_eq!(list["cniVersion"], "0.4.0", "for older runtimes");
        // libcni refuses the whole list over a null.
        let listed = list.get("cniVersions").map(|v| v.as_array().expect(&case));
        let offered = listed.into_iter().flatten().chain([&list["cniVersion"]]);
        let mut offered: Vec<_> = offered.filter_map(Value::as_str).collect();
        offered.retain(|version| !version.starts_with("0.3."));
        offered.sort_unstable();
        offered.dedup();
        assert_eq!(offered, wanted, "with {case}");
    }
}
