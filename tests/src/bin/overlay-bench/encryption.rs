//! WireGuard beside the shape of flannel's wireguard backend.

use anyhow::Result;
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
        true => crate::guest::EMULATED,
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
