//! The commands of docs/bpftool.md.

use overlay_tests::{Connection, EchoServer, PodSpec, Protocol, ping};

use crate::site::{assert_mentions, checkout_file, routed_pair};

/// What each block must print, white space aside.
const EXPECTED: [&[&str]; 11] = [
    &["peers_v4", "stack_flows_v4", "-overlay_wire"],
    &["sched_cls", "nameoverlay_wire"],
    &["-overlay_pod", "-overlay_stack", "-overlay_wire", "prog"],
    &["overlay_pod", ";"],
    &["10,71,1,0", "10,71,3,0", "198,51,100,13"],
    &["\"endpoint\"", "198,51,100,13"],
    &["\"port\":8472", "198,51,100,13", "10,71,1,2", "\"ifindex\""],
    &["10,71,1,3"],
    // A nodes file has no Services and no policies.
    &["[][][]"],
    &["[][]"],
    &["\"packets\":1,", "\"bytes\":98"],
];

#[test]
fn each_command_of_the_page_shows_what_it_says() {
    let network = routed_pair();
    let [alder, cedar] = &network.members;
    ping(&alder.pod, cedar.pod.address).unwrap();
    // A translated flow, as a Service would make one.
    let backend = alder.node.try_add_pod(PodSpec::new("backend")).unwrap();
    let server = EchoServer::start(&backend, 7000);
    let to = server.address;
    (alder.node).sh(&format!(
        "iptables -t nat -A PREROUTING -d 10.96.0.10 -p udp -j DNAT --to {to}"
    ));
    let flow = Connection::open(Protocol::Udp, &alder.pod, ([10, 96, 0, 10], 53).into());
    flow.unwrap().echo(100).unwrap();

    let page = checkout_file("docs/bpftool.md");
    let blocks = page.split("```sh\n").skip(1);
    let blocks = Vec::from_iter(blocks.filter_map(|rest| rest.split("```").next()));
    assert_eq!(blocks.len(), EXPECTED.len());
    let change_directory = blocks[0].lines().next().unwrap();
    for (block, expected) in blocks.iter().zip(EXPECTED) {
        let printed = alder.node.sh(&format!("{change_directory}\n{block}"));
        assert_mentions(&String::from_iter(printed.split_whitespace()), expected);
    }
}
