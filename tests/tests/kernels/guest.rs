//! Runs the tests in a guest.

use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs};

use overlay_tests::Guest;

/// Tells the guest's tests how its kernel must attach programs.
pub const ATTACHMENT_VARIABLE: &str = "OVERLAY_EXPECTED_ATTACHMENT";
const PROPERTY_CASES: u32 = 100;
const PASSED: &str = "The guest's tests passed.";

/// `skipped` are the modules that only the other guest runs.
pub fn run_tests(series: &'static str, attachment: &str, skipped: &[&str]) {
    let start = Instant::now();
    let console = Guest::new(series).run(&job(attachment, skipped));
    println!("{console}\nThe guest took {:.0?}.", start.elapsed());
    assert!(console.contains(&format!("Linux {series}.")));
    assert!(console.contains(PASSED), "the guest's console is above");
    assert!(console.matches("ok. 0 passed").count() < 2, "no test ran");
}

fn job(attachment: &str, skipped: &[&str]) -> String {
    let own = env::current_exe().expect("this program's path");
    let datapath = datapath_tests(&own);
    let (own, datapath) = (own.display(), datapath.display());
    let filter = env::var("OVERLAY_GUEST_TEST").unwrap_or_default();
    let skipped = String::from_iter(skipped.iter().map(|name| format!("--skip {name}:: ")));
    // The inspection tests spend a minute in bpftool, and tell little about a kernel.
    // Linux 6.1 lacks the flag that `nic_sums` needs.
    // The taint flags 128 and 512 tell of an oops and of a warning.
    format!(
        r#"export PROPTEST_CASES={PROPERTY_CASES} {ATTACHMENT_VARIABLE}={attachment}
        uname -sr
        '{datapath}' --skip inspection:: --skip nic_sums:: {filter} || failed=yes
        '{own}' --ignored --nocapture {skipped} {filter} || failed=yes
        echo Modules: $(cut -d ' ' -f 1 /proc/modules | sort)
        [ $(($(cat /proc/sys/kernel/tainted) & 640)) = 0 ] || {{ dmesg; failed=yes; }}
        [ "$failed" ] || echo "{PASSED}"
        "#
    )
}

/// Cargo builds test programs into one directory, and names each with a hash.
fn datapath_tests(own: &Path) -> PathBuf {
    let siblings = fs::read_dir(own.with_file_name("")).expect("this program's directory");
    let programs = siblings.flatten().filter(|entry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        name.starts_with("datapath-") && !name.contains('.')
    });
    let newest = programs.max_by_key(|entry| entry.metadata().and_then(|m| m.modified()).ok());
    (newest.expect("`cargo xtask test` builds the datapath tests")).path()
}
