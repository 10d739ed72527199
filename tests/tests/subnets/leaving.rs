//! The uninstaller's own commands, run again and again, and killed at each step.

use std::fs;
use std::sync::mpsc;

use overlay_tests::{
    Daemon, Fabric, Flannel, Node, NodeSpec, NumberedStream, VXLAN_DEVICE, Vtep, intercept,
    product_binary, wait_until,
};

use crate::footprint::Footprint;
use crate::migration::{HOST_LOCAL, assert_open, connect, flannel_pair, is_leased};
use crate::node_list::{NO_EBPF, start_on_file};
use crate::observe::{PATIENCE, assert_fast, assert_mentions, wait_for_contact};

/// What the chart renders with `uninstall=true`.
const MANIFEST: &str = include_str!("../../../deploy/uninstall.yaml");
const CONFLIST: &str = "/etc/cni/net.d/05-overlay.conflist";
const STATE_DIR: &str = "/var/lib/overlay";

/// The system calls by which a program changes a host.
const STEPS: &[libc::c_long] = &[
    libc::SYS_sendto,
    libc::SYS_write,
    libc::SYS_unlinkat,
    libc::SYS_renameat2,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_unlink,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rmdir,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
];

/// Each container's, in the kubelet's order.
fn commands() -> [Vec<&'static str>; 2] {
    let words = |line: &'static str| {
        let list = line.trim().strip_prefix("command: [")?.strip_suffix(']')?;
        Some(Vec::from_iter(list.split(", ")))
    };
    let commands = Vec::from_iter(MANIFEST.lines().filter_map(words));
    commands.try_into().expect("two containers")
}

fn spawn(node: &Node, words: &[&str]) -> Daemon {
    let mut command = node.command(product_binary(words[0]));
    command.args(&words[1..]);
    Daemon::spawn("the uninstaller", command)
}

/// Returns what the containers printed.
fn run_uninstaller(node: &Node) -> String {
    let run = |words: Vec<&str>| {
        let mut container = spawn(node, &words);
        wait_until("the uninstaller's last line", PATIENCE, || {
            container.exit_status().is_some() || container.log().contains("is removed")
        });
        assert_mentions(&container.log(), &["overlay is removed"]);
        container.log()
    };
    commands().map(run).concat()
}

/// Kills the init container just before that step. False if it has fewer.
fn kill_at(node: &Node, step: usize) -> bool {
    let [words, _] = commands();
    let program = product_binary(words[0]);
    let ((reached, has_reached), (killed, is_killed)) = (mpsc::channel(), mpsc::channel::<()>());
    let mut steps = 0;
    let verdict = move |thread| {
        let caller = fs::read_link(format!("/proc/{thread}/exe"));
        steps += usize::from(caller.is_ok_and(|caller| caller == program));
        (steps >= step).then(|| {
            let _ = (reached.send(()), is_killed.recv());
            libc::EIO
        })
    };
    let mut container = intercept(STEPS, &[], verdict, || spawn(node, &words));
    let mut is_cut_off = false;
    wait_until("that step, or the end", PATIENCE, || {
        is_cut_off = has_reached.try_recv().is_ok();
        is_cut_off || container.exit_status().is_some()
    });
    let has_failed = container.exit_status().is_some_and(|end| !end.success());
    assert!(!has_failed, "before step {step}: {}", container.log());
    container.kill();
    drop(killed);
    is_cut_off
}

/// Lets each run get one step further than the last, until `is_enough` or a whole run.
fn kill_at_each_step(node: &Node, mut is_enough: impl FnMut() -> bool) -> usize {
    let last = (1..2000).find(|&step| !kill_at(node, step) || is_enough());
    last.expect("the uninstaller ends")
}

fn assert_overlay_is_gone(node: &Node) {
    let left = Footprint::of(node);
    assert!(!left.mentions("overlay") && !node.exists(STATE_DIR));
}

#[test]
fn f8_pods_of_both_networks_talk_throughout_the_move_back_and_forth_by_the_manifest() {
    let fabric = Fabric::new();
    let ([alder, birch], objects) = flannel_pair(&fabric);
    let (old, remote) = (alder.add_pod("old"), birch.add_pod("remote"));
    let mut agent = start_on_file(&alder, &objects, &[]);
    let new = alder.add_pod("new");
    assert_fast(&alder, &[&new], &remote);
    let pairs = [
        (&new, &remote),
        (&remote, &new),
        (&old, &new),
        (&remote, &old),
    ];
    let connections = pairs.map(|(from, to)| connect(from, to));
    let streams = pairs.map(|(from, to)| NumberedStream::start(from, to));

    agent.process.terminate();
    run_uninstaller(&alder);
    assert_open(&connections, "as the uninstaller ran");
    let latest = alder.add_pod("latest");
    run_uninstaller(&alder);
    assert_overlay_is_gone(&alder);
    wait_for_contact(&[&old, &new, &latest, &remote]);

    agent.restart();
    assert_open(&connections, "as overlay came back");
    agent.process.terminate();
    let kills = kill_at_each_step(&alder, || false);
    assert!(kills > 30, "only {kills} steps were seen");
    run_uninstaller(&alder);
    assert_overlay_is_gone(&alder);
    assert_open(&connections, "as the uninstaller was killed");
    for stream in streams {
        stream.finish().assert_lossless();
    }
}

#[test]
fn f8_flannel_may_start_pods_as_soon_as_a_killed_uninstaller_lets_it() {
    let fabric = Fabric::new();
    let ([alder, birch], objects) = flannel_pair(&fabric);
    let mut agent = start_on_file(&alder, &objects, &[NO_EBPF]);
    let (routed, remote) = (alder.add_pod("routed"), birch.add_pod("remote"));
    agent.kill();
    // As when the agent is killed while it writes.
    alder.write(format!("{STATE_DIR}/.status.json.draft"), "{");

    kill_at_each_step(&alder, || !alder.exists(CONFLIST));
    let bridged = alder.add_pod("bridged");
    assert_ne!(bridged.address, routed.address);
    let connections = [connect(&bridged, &routed), connect(&remote, &routed)];
    kill_at_each_step(&alder, || false);
    run_uninstaller(&alder);
    assert_overlay_is_gone(&alder);
    assert_open(&connections, "as the uninstaller was killed");
    assert!(is_leased(&routed) && is_leased(&bridged));
    wait_for_contact(&[&routed, &alder.add_pod("latest"), &remote]);
}

#[test]
fn f8_an_uninstaller_that_goes_on_after_a_reboot_spares_flannel() {
    let fabric = Fabric::new();
    let ([alder, birch], objects) = flannel_pair(&fabric);
    let mut agent = start_on_file(&alder, &objects, &[NO_EBPF]);
    let (lost, mac) = (alder.add_pod("lost"), Vtep::of(&alder).mac);
    agent.kill();
    kill_at_each_step(&alder, || !alder.exists(CONFLIST));

    // The reboot, and the runtime's late DEL.
    alder.sh(&format!(
        r#"for device in {} {VXLAN_DEVICE}; do ip link delete $device; done
           ip link delete cni0 || true
           nft flush ruleset; ip route flush type unreachable
           rm -rf {HOST_LOCAL} /opt/cni/bin/bridge /opt/cni/bin/host-local
           sed -i 's/"boot_id":"/&earlier-/' {STATE_DIR}/*.json"#,
        lost.host_device()
    ));
    let flannel = Flannel::install(&alder);
    alder.sh(&format!("ip link set {VXLAN_DEVICE} address {mac}"));
    flannel.add_peer(&Vtep::of(&birch));
    let (heir, remote) = (alder.add_pod("heir"), birch.add_pod("remote"));
    assert_eq!(heir.address, lost.address);

    run_uninstaller(&alder);
    assert_overlay_is_gone(&alder);
    let lease = alder.read(format!("{HOST_LOCAL}/{}", heir.address));
    assert_mentions(&lease.unwrap(), &[&heir.sandbox.container_id]);
    wait_for_contact(&[&heir, &remote]);
}

#[test]
fn f8_where_overlay_came_first_it_removes_only_what_no_other_network_may_use() {
    let fabric = Fabric::new();
    let specs = [NodeSpec::alder(), NodeSpec::birch(), NodeSpec::cedar()];
    let objects = specs.each_ref().map(NodeSpec::to_json);
    let nodes = specs.map(|spec| fabric.add_node(&spec));
    let [alone, followed, wiped] = &nodes;
    followed.set_net_sysctl("ipv4/ip_forward", "0");
    let before = Footprint::of(alone);
    let agents = (nodes.each_ref()).map(|node| start_on_file(node, &objects, &[NO_EBPF]));
    let [_doomed, kept, forgotten] = nodes.each_ref().map(|node| node.add_pod("pod"));
    let connections = [connect(&kept, &forgotten)];
    drop(agents);

    kill_at_each_step(alone, || false);
    run_uninstaller(alone);
    Footprint::of(alone).assert_same_as(&before);

    // flannel's pod installs this before flanneld adopts the tunnel.
    followed.write("/etc/cni/net.d/10-flannel.conflist", "{}");
    assert_mentions(&run_uninstaller(followed), &["1 running pod stay"]);
    wiped.sh(&format!("rm -r {STATE_DIR}"));
    assert_mentions(&run_uninstaller(wiped), &["ip link delete flannel.1"]);
    assert_open(&connections, "after uninstalling");
}
