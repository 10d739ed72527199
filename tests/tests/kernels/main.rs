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

use guest::Selection;

#[test]
fn linux_6_1_carries_pods_with_clsact() {
    let selection = Selection {
        has_packet_tests: true,
        always: &[
            "attachments::a_removed",
            "attachments::status",
            "paths::the_mesh",
            "policy::",
        ],
        elsewhere: &[
            "ipvs",
            "wires::bench",
            "wires::carrying",
            "wires::leaks",
            "wires::switch",
        ],
    };
    guest::run_tests("6.1", "clsact", &selection);
}

#[test]
fn linux_6_12_carries_pods_with_tcx() {
    let selection = Selection {
        has_packet_tests: false,
        always: &["attachments::status", "wires::carrying", "wires::leaks"],
        elsewhere: &[
            "ipsec",
            "underlays",
            "wires::calico",
            "wires::faults",
            "wires::flannel",
        ],
    };
    guest::run_tests("6.12", "tcx", &selection);
}
