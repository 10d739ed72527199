//! Records where the measuring core's time goes, for `perf report` and `perf diff`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::meter::allowed_cores;
use crate::row::{Route, Row};
use crate::workload::Workload;

/// Repeats `work` for two seconds. The calling thread must be pinned.
pub fn record(
    directory: &Path,
    (route, workload, row): (Route, Workload, Row),
    mut work: impl FnMut() -> Result<f64>,
) -> Result<()> {
    fs::create_dir_all(directory)
        .with_context(|| format!("cannot make {}", directory.display()))?;
    let name = serde_json::json!([route, workload, row]);
    let [route, workload, row] = [0, 1, 2].map(|at| name[at].as_str().unwrap_or_default());
    let mut perf = Command::new("perf")
        .args(["record", "--quiet", "--no-buildid", "--freq=9999"])
        .arg(format!("--cpu={}", allowed_cores()?[0]))
        .arg("--output")
        .arg(directory.join(format!("{route}.{workload}.{row}.data")))
        .args(["--", "sleep", "2"])
        .spawn()
        .context("cannot start perf; install Debian's linux-perf, or drop --profile")?;
    let mut worked = Ok(0.0);
    while worked.is_ok() && matches!(perf.try_wait(), Ok(None)) {
        worked = work();
    }
    ensure!(perf.wait()?.success(), "perf failed; its message is above");
    worked.map(drop)
}
