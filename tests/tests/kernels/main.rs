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
mod wires;

// These are slow, and need a guest for its modules and not for its version, so one runs each.
const ONLY_ON_6_1: [&str; 5] = [
    "ipsec",
    "underlays",
    "wires::calico",
    "wires::faults",
    "wires::flannel",
];
const ONLY_ON_6_12: [&str; 5] = [
    "ipvs",
    "wires::bench",
    "wires::carrying",
    "wires::leaks",
    "wires::switch",
];

#[test]
fn linux_6_1_carries_pods_with_clsact() {
    guest::run_tests("6.1", "clsact", &ONLY_ON_6_12);
}

#[test]
fn linux_6_12_carries_pods_with_tcx() {
    guest::run_tests("6.12", "tcx", &ONLY_ON_6_1);
}
