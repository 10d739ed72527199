//! The benchmark's section on encryption runs. It fails by itself if traffic takes another path.

use std::process::Command;

use serde_json::Value;

#[test]
#[ignore = "runs in a guest"]
fn the_wireguard_rows_and_many_peers_are_measured() {
    let options = "--json --sections=encryption --workloads=udp --rounds=1 --millis=10 --nodes=20";
    let mut bench = Command::new(env!("CARGO_BIN_EXE_overlay-bench"));
    let output = bench.args(options.split(' ')).output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let targets = report["targets"].as_array().unwrap();
    assert_eq!(targets.len(), 2, "{report}");
    assert!(targets[0]["measured"].as_f64().unwrap() > 0.0);
    assert_eq!(targets[1]["measured"], 1.0, "{report}");
}
