//! What an operator sees of the programs, in `bpftool` and in the agent's log.

use std::path::Path;
use std::time::Duration;

use overlay_common::outcome::Outcome;

use crate::flows::stack_to_tunnel;
use crate::maps::{flows_directory, tables_directory};
use crate::program::Hook;
use crate::rig::{ALIKE, Rig};
use crate::{address, decap, direct, encap, table};

const TC_PROGRAMS: [&str; 3] = ["overlay_pod", "overlay_wire", "overlay_stack"];

/// Some fields of each map that holds structures, in both families. The others hold plain numbers.
const FIELDS: &[(&str, &[&str])] = &[
    (
        "settings",
        &["endpoint", "vni", "port", "vtep_mac", "endpoint_v6"],
    ),
    ("peers", &["endpoint", "vtep_mac", "mtu"]),
    ("nodes", &["octets"]),
    ("pods", &["ifindex", "mac", "host_mac"]),
    ("routes", &["remote_pod", "next_hop_mac"]),
    ("counters", &["packets", "bytes"]),
    ("stack_flows", &["one_port", "other_port", "protocol"]),
    ("dials", &["pod_port", "remote_port"]),
];

/// It is empty while nobody traces.
const TAP_RINGS: &str = "tap_rings";

#[test]
fn bpftool_shows_the_fields_of_every_pinned_map() {
    Rig::shared(|rig| {
        for lane in rig.lanes(ALIKE) {
            rig.run(&stack_to_tunnel(
                &lane,
                &lane.pa.to(lane.birch.pod(2)).udp(),
            ));
        }
        let mut unseen: Vec<_> = FIELDS.iter().map(|(name, _)| *name).collect();
        for directory in [tables_directory(), flows_directory()] {
            let pins = rig.node.list(&directory).expect("the pins");
            let maps = pins.iter().filter(|name| !name.starts_with("overlay_"));
            for name in maps.filter(|name| *name != TAP_RINGS) {
                let dump = start_of_dump(rig, &directory.join(name));
                let stem = name.trim_end_matches("_v4").trim_end_matches("_v6");
                let fields = FIELDS.iter().filter(|(map, _)| *map == stem);
                // Without BTF, bpftool prints `key:` and bytes, and no quoted name.
                for field in fields
                    .flat_map(|(_, fields)| *fields)
                    .chain(&["key", "value"])
                {
                    assert!(
                        dump.contains(&format!("\"{field}\":")),
                        "no {field} in {name}: {dump}"
                    );
                }
                unseen.retain(|map| *map != stem);
            }
        }
        assert!(unseen.is_empty(), "not pinned: {unseen:?}");
    });
}

fn start_of_dump(rig: &Rig, map: &Path) -> String {
    rig.node.sh(&format!(
        "bpftool map dump pinned {} | head -n 300",
        map.display()
    ))
}

fn logs(rig: &Rig, program: &str) -> bool {
    let pin = tables_directory().join(program);
    let listing = rig.node.sh(&format!(
        "bpftool prog dump xlated pinned {}",
        pin.display()
    ));
    assert!(
        listing.contains("exit"),
        "no listing of {program}: {listing}"
    );
    let shown = rig
        .node
        .json(&format!("bpftool -j prog show pinned {}", pin.display()));
    let maps = shown["map_ids"].as_array().expect("the program has maps");
    // The verifier removes dead code, but keeps the maps that it named.
    let is_log = |id| rig.node.json(&format!("bpftool -j map show id {id}"))["type"] == "ringbuf";
    (maps.iter()).any(|id| listing.contains(&format!("map[id:{id}]")) && is_log(id))
}

#[test]
fn logging_is_compiled_out_at_the_default_level() {
    Rig::shared(|rig| {
        for program in TC_PROGRAMS
            .into_iter()
            .chain(["overlay_direct", "overlay_xdp"])
        {
            assert!(!logs(rig, program), "{program} can log");
        }
    });
}

/// One agent serves all three purposes, since each start is slow on an emulated kernel.
#[test]
fn at_debug_level_and_without_xdp_or_direct_routing_the_programs_log_and_forward_the_same() {
    let (rig, mut agent) = Rig::start(&["--datapath", "tc", "--log-level", "debug"]);
    for program in TC_PROGRAMS {
        assert!(logs(&rig, program), "{program} cannot log");
    }
    let lane = rig.lane(ALIKE[0]);
    let input = lane
        .pa
        .sends(&lane.pa.to(address::service(lane.pods)).udp_of(1234));
    rig.node.run(|| rig.run(&input));
    let line = format!(
        "outcome {} for {} bytes",
        Outcome::NotToPod as u32,
        input.frame.len()
    );
    agent.process.wait_for_log(&line, Duration::from_secs(30));

    agent.kill();
    rig.node.run(|| {
        table::check(&rig, ALIKE, encap::to_other_nodes);
        table::check(&rig, ALIKE, decap::without_xdp);
        table::check(&rig, ALIKE, direct::unavailable);
        for rows in [decap::deliveries, decap::senders, decap::foreign] {
            table::check(&rig, ALIKE, |lane| rows(lane, Hook::Wire));
        }
    });
}
