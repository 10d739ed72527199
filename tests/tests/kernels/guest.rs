//! Runs the tests in a guest.

use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs};

use overlay_tests::Guest;

/// Tells the guest's tests how its kernel must attach programs.
pub const ATTACHMENT_VARIABLE: &str = "OVERLAY_EXPECTED_ATTACHMENT";
const PROPERTY_CASES: u32 = 100;
const PASSED: &str = "The guest's tests passed.";

/// All the guests' tests take twenty minutes of a core, so most wait for `cargo xtask test --full`.
pub struct Selection {
    /// Even without that, as are the tests whose names have one of `always`.
    pub has_packet_tests: bool,
    pub always: &'static [&'static str],
    /// Modules that need a guest for its kernel modules and not for its version, and run in the other.
    pub elsewhere: &'static [&'static str],
}

pub fn run_tests(series: &'static str, attachment: &str, selection: &Selection) {
    let start = Instant::now();
    let console = Guest::new(series).run(&job(attachment, selection));
    println!("{console}\nThe guest took {:.0?}.", start.elapsed());
    assert!(console.contains(&format!("Linux {series}.")));
    assert!(console.contains(PASSED), "the guest's console is above");
    assert!(console.matches("ok. 0 passed").count() < 2, "no test ran");
}

fn job(attachment: &str, selection: &Selection) -> String {
    let own = env::current_exe().expect("this program's path");
    let datapath = datapath_tests(&own);
    let (own, datapath) = (own.display(), datapath.display());
    let (of_packets, filter) = match env::var("OVERLAY_GUEST_TEST") {
        Ok(filter) => (filter.clone(), filter),
        Err(_) if selection.has_packet_tests => (String::new(), selection.always.join(" ")),
        Err(_) => ("--exact none".into(), selection.always.join(" ")),
    };
    let skipped = String::from_iter(
        selection
            .elsewhere
            .iter()
            .map(|name| format!("--skip {name}:: ")),
    );
    // The inspection tests spend a minute in bpftool, and tell little about a kernel.
    // Linux 6.1 lacks the flag that `nic_sums` needs.
    // The taint flags 128 and 512 tell of an oops and of a warning.
    format!(
        r#"export PROPTEST_CASES={PROPERTY_CASES} {ATTACHMENT_VARIABLE}={attachment}
        uname -sr
        '{datapath}' --skip inspection:: --skip nic_sums:: {of_packets} || failed=yes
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
