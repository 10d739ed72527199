//! The product on hosts as people have them: damaged, oddly wired, firewalled and cut off. Tests
//! of one kind of fault share a prefix, such as `u6`.

#[allow(dead_code, reason = "the packet tests use the rest")]
#[path = "../datapath/frames.rs"]
mod frames;

mod agreement;
mod checksums;
mod coexistence;
mod damage;
mod expired_watch;
mod firewalls;
mod foreign;
mod hardened;
mod host_rules;
mod many_peers;
mod marks;
mod next_hops;
mod outage;
mod path_mtu;
mod repair;
mod senders;
mod sizes;
mod soak;
mod steering;
mod storage;
mod underlays;
mod wire;

use overlay_tests::checks::live as checks;
