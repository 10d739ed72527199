//! Other versions of nft, and taps with the manifest's rights.

use std::io::ErrorKind;
use std::mem::MaybeUninit;

use overlay_agent::apply::firewall::Firewall;
use overlay_agent::compile::ruleset::Ruleset;
use overlay_agent::model::status::Status;
use overlay_tests::checks::PATIENCE;
use overlay_tests::checks::guards::{assert_dropped, send};
use overlay_tests::checks::live::wait_for_exchange;
use overlay_tests::{
    Daemon, Datapath, Family, Namespace, Network, Node, Stack, intercept, product_binary, tools,
    wait_until,
};
use socket2::{Domain, Socket, Type};

use crate::site::{OVERLAY, Site};

/// Adds a table with a set as nft 1.1.3 writes it: with a note that its key is of the kind "value".
fn add_set_as_newer_nft_does(node: &Node) {
    let attribute = |kind: u16, value: &[u8]| {
        let mut bytes = [
            &(4 + value.len() as u16).to_ne_bytes(),
            &kind.to_ne_bytes(),
            value,
        ]
        .concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    };
    let message = |kind: i32, header: [u8; 4], body: &[u8]| {
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_CREATE) as u16;
        let length = (20 + body.len() as u32).to_ne_bytes();
        [
            &length[..],
            &(kind as u16).to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 8],
            &header,
            body,
        ]
        .concat()
    };
    let notes = [&[3, 8, 0, 4][..], &4_u32.to_ne_bytes(), &[1, 0]].concat();
    let set = [
        attribute(1, b"newer\0"),
        attribute(2, b"addresses\0"),
        attribute(4, &7_u32.to_be_bytes()),
        attribute(5, &4_u32.to_be_bytes()),
        attribute(10, &1_u32.to_be_bytes()),
        attribute(13, &notes),
    ];
    let (nftables, inet) = (
        libc::NFNL_SUBSYS_NFTABLES,
        [libc::NFPROTO_INET as u8, 0, 0, 0],
    );
    let batch = [
        message(libc::NFNL_MSG_BATCH_BEGIN, [0, 0, 0, nftables as u8], &[]),
        message(
            nftables << 8 | libc::NFT_MSG_NEWTABLE,
            inet,
            &attribute(1, b"newer\0"),
        ),
        message(nftables << 8 | libc::NFT_MSG_NEWSET, inet, &set.concat()),
        message(libc::NFNL_MSG_BATCH_END, [0, 0, 0, nftables as u8], &[]),
    ];
    let (domain, protocol) = (
        Domain::from(libc::AF_NETLINK),
        libc::NETLINK_NETFILTER.into(),
    );
    let socket = node.run(|| Socket::new(domain, Type::RAW, Some(protocol)));
    let socket = socket.unwrap();
    socket.send(&batch.concat()).unwrap();
    let refusal = socket.recv_with_flags(&mut [MaybeUninit::uninit(); 64], libc::MSG_DONTWAIT);
    assert_eq!(
        refusal.map_err(|error| error.kind()),
        Err(ErrorKind::WouldBlock)
    );
}

#[test]
fn m6_the_agent_needs_no_nft_program_and_starts_beside_a_newer_ones_sets() {
    let nft = tools::find_program("nft").expect("nft is installed");
    let mut site = Site::start_after(OVERLAY[1], &[], |node| {
        add_set_as_newer_nft_does(node);
        // The node has its own mounts.
        node.sh(&format!("mount --bind /bin/false {}", nft.display()));
    });
    let [pod, far] = site.nodes.each_ref().map(|node| node.add_pod("pod"));
    site.agents[0].restart();
    wait_for_exchange(&pod, &far, 64);
    // Only masquerade brings the answer back.
    wait_for_exchange(&pod, &site.fabric.add_visitor(), 64);
    crate::site::assert_finds(&site.nodes[0], &[]);
    site.agents[0].kill();
    site.nodes[0].overlayctl(&["uninstall"]);
}

const LIST: &str = "nft --stateless list table inet overlay";

#[test]
fn m12_a_saved_ruleset_loads_again_and_still_checks_senders() {
    let flags = [
        "--multicast",
        "--non-masquerade-cidrs",
        "192.0.2.98/32,::/0",
    ];
    let mut site = Site::start(OVERLAY[1], &flags);
    let [alder, birch] = &site.nodes;
    let [pod, _near, far] = [
        alder.add_pod("pod"),
        alder.add_pod("near"),
        birch.add_pod("far"),
    ];
    wait_until("both tables", PATIENCE, || {
        alder.sh("nft list tables").contains("netdev overlay")
    });
    site.agents[0].kill();
    let before = alder.sh("nft --stateless list ruleset");
    alder.sh("nft list ruleset >/run/saved; nft flush ruleset; nft -f /run/saved");
    assert_eq!(alder.sh("nft --stateless list ruleset"), before);
    for family in Family::BOTH {
        wait_for_exchange(&pod.using(family), &far.using(family), 64);
    }
    assert_dropped(alder, "spoofed_source", &[()], |()| {
        send(&pod, far.address, far.at(9), b"forged")
    });
}

/// nft is the judge of what the agent writes over netlink.
#[test]
fn the_table_is_what_nft_makes_of_the_librarys_text() {
    for (stack, flags) in [
        (
            Stack::IPV4,
            &["--pod-network", overlay_tests::POD_NETWORK][..],
        ),
        (
            Stack::DUAL,
            &["--direct-routing", "--ip-masq-fully-random-disable"],
        ),
        (
            Stack::DUAL.over(&[Family::V6]),
            &["--ip-masq=false", "--port=40000"],
        ),
    ] {
        let network = Network::start_with([stack; 2], [Datapath::Kernel; 2], flags);
        let node = &network.members[0].node;
        let status = node.read("/var/lib/overlay/status.json").unwrap();
        let status: Status = serde_json::from_str(&status).unwrap();
        let ruleset = Ruleset::of(&status.local.unwrap(), &status.peers);
        let other = Namespace::new("other");
        other.run(|| Firewall::default().apply(ruleset)).unwrap();
        assert_eq!(node.sh(LIST), other.sh(LIST));
    }
}

#[test]
fn m11_trace_and_capture_need_no_locked_memory_and_no_perf_events() {
    let site = Site::start(OVERLAY[0], &[]);
    let [pod, far] = site.nodes.each_ref().map(|node| node.add_pod("pod"));
    for (tap, other) in [
        ("trace", &*site.nodes[0]),
        ("capture --write /run/packets", &*far),
    ] {
        let mut command = site.nodes[0].command("prlimit");
        command.args(["--memlock=65536", "setpriv", "--inh-caps=-all"]);
        command.arg("--bounding-set=-all,+net_admin,+net_raw,+bpf,+perfmon,+dac_override");
        command
            .arg(product_binary("overlayctl"))
            .args(tap.split(' '))
            .args(["--count", "2"]);
        // What Debian's perf_event_paranoid=3 does without SYS_ADMIN.
        let (calls, refuse) = (&[libc::SYS_perf_event_open], |_| Some(libc::EACCES));
        let mut reader = intercept(calls, &[], refuse, || Daemon::spawn(tap, command));
        reader.wait_for_log("Listening", PATIENCE);
        wait_until("two packets", PATIENCE, || {
            wait_for_exchange(&pod, other, 1000);
            reader.exit_status().is_some()
        });
        assert!(reader.log().contains("2 packets shown"), "{}", reader.log());
    }
}
