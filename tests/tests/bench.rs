//! The benchmark runs. Samples this short say nothing about speed.

use std::process::Command;

use serde_json::Value;

#[test]
fn every_workload_is_measured_against_the_flannel_shape() {
    let output = Command::new(env!("CARGO_BIN_EXE_overlay-bench"))
        .args([
            "--rows=tc,xdp,kernel,host",
            "--rounds=2",
            "--millis=20",
            "--json",
        ])
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let results = report["results"].as_array().unwrap();
    assert_eq!(results.len(), 5 * 5);
    for cell in results {
        assert_eq!(cell["samples"].as_array().unwrap().len(), 2);
        assert!(cell["per_cpu_second"]["median"].as_f64().unwrap() > 0.0);
        assert_eq!(cell["ratio"]["median"] == 1.0, cell["row"] == "flannel");
    }
}
