//! Boots Debian's kernels under QEMU. Each guest runs the `datapath` tests, and then this same
//! program, for the tests that are marked as ignored on the machine itself.

mod attachments;
mod guest;
mod ipsec;
mod ipvs;
mod paths;
mod policy;
mod site;
mod underlays;

use crate::guest::Guest;

#[test]
fn linux_6_1_carries_pods_with_clsact() {
    Guest::new("6.1", "clsact").run_tests();
}

#[test]
fn linux_6_12_carries_pods_with_tcx() {
    Guest::new("6.12", "tcx").run_tests();
}
