//! WireGuard beside the shape of flannel's wireguard backend.

use std::env;

use anyhow::{Result, ensure};
use overlay_tests::checks::live::wait_for_exchange;
use overlay_tests::{Guest, Namespace};

use crate::options::Options;
use crate::report::Report;
use crate::row::{Route, Row};
use crate::testbed::Testbed;
use crate::{scale, throughput};

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    if Namespace::new("trial")
        .try_sh("ip link add trial type wireguard")
        .is_err()
    {
        report.note("This kernel lacks WireGuard, so that section is left out. --guest runs it.");
        return Ok(());
    }
    report.note(match Guest::is_this_machine() {
        true => {
            "The timing is emulated: a second stands for 10^9 instructions of the guest's one core."
        }
        false => "WireGuard works on every core, so its figures are per second that passed.",
    });
    let build = |row| Testbed::build(row, Route::Encrypted, None, &options.scale);
    let testbeds = [build(Row::FlannelWireguard)?, build(Row::Wireguard)?];
    for Testbed { ends, .. } in &testbeds {
        wait_for_exchange(&ends.client, &ends.server, 64);
    }
    throughput::measure(Route::Encrypted, &testbeds, options, report)?;
    drop(testbeds);
    scale::wireguard::measure(options, report)
}

pub fn run_in_a_guest() -> Result<()> {
    const DONE: &str = "The guest's benchmark is done.";
    let own = env::current_exe()?.display().to_string();
    let words = [own]
        .into_iter()
        .chain(env::args().skip(1).filter(|word| word != "--guest"));
    let command =
        String::from_iter(words.map(|word| format!("'{}' ", word.replace('\'', r"'\''"))));
    let mut guest = Guest::new("6.12");
    // With the vector instructions that a real processor would encrypt with.
    guest.cpu = "max";
    eprintln!("measuring in a guest, which takes some minutes");
    let console = guest.run(&format!("{command} --sections=encryption; echo \"{DONE}\""));
    print!("{console}");
    ensure!(console.contains(DONE), "the benchmark failed in the guest");
    Ok(())
}
