//! A release's binaries as plain processes: each kind of download, and the way from one to another.

use std::fs::{self, File};
use std::time::Duration;
use std::{env, io};

use aya::maps::MapInfo;
use overlay_tests::{
    Agent, Daemon, Datapath, Fabric, Member, NODES_FILE, Namespace, Network, Node, NodeSpec,
    NumberedStream, assert_mesh, product_binary,
};

use crate::artifacts::{dist, fixture};
use crate::footprint::Footprint;
use crate::traffic::assert_fast_path;

const TIMEOUT: Duration = Duration::from_secs(60);

/// The node's versioned pin directories: that of the flow maps, then that of the tables.
pub fn layouts(node: &Node) -> Vec<String> {
    let mut names = node.list("/sys/fs/bpf/overlay").expect("overlay has pins");
    names.retain(|name| name.split_once("-v").is_some_and(|(_, n)| !n.contains('-')));
    names
}

/// It has no locked memory, and no right to raise that limit.
fn spawn_agent(node: &Node, directory: &str) -> Daemon {
    let mut command = node.command("prlimit");
    command.args(["--memlock=0:0", "setpriv", "--bounding-set=-sys_resource"]);
    command.arg(format!("{directory}/overlay-agent"));
    command.args(["--nodes-file", NODES_FILE, "--datapath=tc"]);
    Daemon::spawn(&format!("{directory}/overlay-agent"), command)
}

pub fn unpack_tarball(node: &Namespace) -> String {
    let name = format!(
        "overlay-{}-linux-{}",
        env!("CARGO_PKG_VERSION"),
        env::consts::ARCH
    );
    node.sh(&format!(
        "tar -C /opt -xf '{}'",
        dist(&format!("{name}.tar.gz"))
    ));
    format!("/opt/{name}")
}

pub fn copy_cargo_install(node: &Node) -> String {
    node.sh(&format!("cp -r '{}' /opt/cargo-bin", fixture("next/bin")));
    "/opt/cargo-bin".to_owned()
}

#[test]
fn the_tarball_and_cargo_install_carry_pod_traffic_and_uninstall_cleanly() {
    let fabric = Fabric::new();
    let specs = [NodeSpec::alder(), NodeSpec::birch()];
    let nodes = specs.each_ref().map(|spec| fabric.add_node(spec));
    let directories = [unpack_tarball(&nodes[0]), copy_cargo_install(&nodes[1])];
    let mut installed = [0, 1].map(|index| {
        let (node, directory) = (&nodes[index], &directories[index]);
        node.write_nodes_file(specs.iter().map(NodeSpec::to_json));
        node.set_net_sysctl("ipv4/ip_forward", "0");
        let before = Footprint::of(node);
        let mut agent = spawn_agent(node, directory);
        agent.wait_for("readiness", TIMEOUT, |_| {
            let status = node.try_sh(&format!("{directory}/overlayctl status --output json"))?;
            let status: serde_json::Value = serde_json::from_str(&status)?;
            anyhow::ensure!(status["ready"] == true, "{status}");
            Ok(())
        });
        (
            node,
            directory,
            before,
            agent,
            node.add_pod(["pa", "pb"][index]),
        )
    });

    let [(.., pa), (.., pb)] = &installed;
    assert_mesh(&[pa, pb]);
    assert_fast_path(&nodes[0], pa, pb);
    assert_fast_path(&nodes[1], pb, pa);

    // The pods stay, as when a node is given up.
    for (node, directory, before, agent, _) in &mut installed {
        let uninstall = format!("{directory}/overlayctl uninstall");
        let refusal = node.try_sh(&uninstall).expect_err("the agent still runs");
        assert!(format!("{refusal:#}").contains("agent"), "{refusal:#}");
        agent.terminate();
        for _ in 0..2 {
            node.sh(&uninstall);
            Footprint::of(node).assert_same_as(before);
        }
    }
}

#[test]
fn the_plugins_in_the_tarball_run_on_a_host_with_no_libraries() {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    let directory = unpack_tarball(&node);
    for plugin in [
        "overlay-cni",
        "cni-plugins/portmap",
        "cni-plugins/loopback",
        "cni-plugins/bandwidth",
    ] {
        let answer = node.json(&format!(
            r#"echo '{{"cniVersion":"0.4.0"}}' | CNI_COMMAND=VERSION chroot {directory} /{plugin}"#
        ));
        assert!(answer["supportedVersions"].is_array(), "{plugin}: {answer}");
    }
    for licence in [
        "cni-plugins/LICENSE",
        "overlay/LICENSE-APACHE",
        "overlay/LICENSE-MIT",
    ] {
        assert!(
            node.exists(format!("{directory}/licenses/{licence}")),
            "{licence}"
        );
    }
}

#[test]
fn a_runtime_that_has_opened_the_old_plugin_reads_it_whole() {
    const PLUGIN: &str = "/opt/cni/bin/overlay-cni";
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    node.write(PLUGIN, "the old release");
    let opened = node.run(|| File::open(PLUGIN)).expect("it was written");
    let _agent = Agent::start_on_nodes_file(&node, &[NodeSpec::alder()], Datapath::Kernel);

    let read = io::read_to_string(opened).expect("it is still text");
    assert_eq!(read, "the old release");
    let new = product_binary("overlay-cni");
    node.sh(&format!("cmp {PLUGIN} '{}'", new.display()));
}

/// The id of the program on each of overlay's hooks.
fn attached_programs(node: &Node) -> Vec<serde_json::Value> {
    let links = node
        .list("/sys/fs/bpf/overlay/links")
        .expect("overlay has links");
    let program = |link| {
        let mut shown = node.json(&format!(
            "bpftool --json link show pinned /sys/fs/bpf/overlay/links/{link}"
        ));
        assert!(shown["prog_id"].is_u64(), "{shown}");
        shown["prog_id"].take()
    };
    links.iter().map(program).collect()
}

/// The agent with every `exit` instruction of its programs made invalid.
fn agent_that_the_verifier_refuses() -> Vec<u8> {
    const EXIT: [u8; 8] = [0x95, 0, 0, 0, 0, 0, 0, 0];
    const EM_BPF: usize = 247;
    const SHF_EXECINSTR: usize = 4;
    let mut agent = fs::read(fixture("next/bin/overlay-agent")).expect("the agent is readable");
    let number = |bytes: &[u8], at: usize, width: usize| {
        (bytes[at..at + width].iter().rev()).fold(0, |sum, &byte| sum << 8 | usize::from(byte))
    };
    let is_object =
        |header: &[u8]| header.starts_with(b"\x7fELF") && number(header, 18, 2) == EM_BPF;
    let start = agent
        .windows(20)
        .position(is_object)
        .expect("the agent embeds its programs");
    let object = &mut agent[start..];
    let (table, entry_size, entries) = (
        number(object, 40, 8),
        number(object, 58, 2),
        number(object, 60, 2),
    );
    for section in (0..entries).map(|index| table + index * entry_size) {
        let [flags, offset, size] = [8, 24, 32].map(|field| number(object, section + field, 8));
        if flags & SHF_EXECINSTR != 0 {
            let instructions = object[offset..offset + size].chunks_mut(8);
            instructions
                .filter(|bytes| *bytes == EXIT)
                .for_each(|exit| exit[0] = 0xff);
        }
    }
    agent
}

#[test]
fn a_release_whose_programs_do_not_load_leaves_the_old_one_forwarding() {
    let mut network = Network::start([Datapath::Tc; 2]);
    let [Member { node, agent, pod }, far] = &mut network.members;
    let directory = copy_cargo_install(node);
    let broken = agent_that_the_verifier_refuses();
    node.run(|| fs::write(format!("{directory}/overlay-agent"), broken))
        .expect("/opt is writable");
    let (programs, old_layouts) = (attached_programs(node), layouts(node));
    let streams = [
        NumberedStream::start(pod, &far.pod),
        NumberedStream::start(&far.pod, pod),
    ];

    agent.process.terminate();
    let mut upgrade = spawn_agent(node, &directory);
    upgrade.wait_for_log("the kernel refused", TIMEOUT);
    assert!(
        !agent.is_ready(),
        "a ready agent would let the rollout go on to the next node"
    );
    assert_eq!(attached_programs(node), programs);
    assert_fast_path(node, pod, &far.pod);
    let newcomer = node.add_pod("newcomer");
    assert_mesh(&[&newcomer, pod, &far.pod]);

    upgrade.terminate();
    agent.restart();
    assert_eq!(layouts(node), old_layouts);
    assert_fast_path(node, &newcomer, &far.pod);
    for stream in streams {
        stream.finish().assert_lossless();
    }
}

#[test]
fn a_change_of_the_tables_alone_keeps_the_flow_maps() {
    let mut network = Network::start([Datapath::Tc; 2]);
    let [Member { node, agent, pod }, far] = &mut network.members;
    let names = layouts(node);
    let map_ids = || {
        [(&names[0], "stack_flows_v4"), (&names[1], "peers_v4")].map(|(directory, map)| {
            let path = format!("/sys/fs/bpf/overlay/{directory}/{map}");
            node.run(|| MapInfo::from_pin(&path)).expect(map).id()
        })
    };
    let ([flows, tables], programs) = (map_ids(), attached_programs(node));
    let streams = [
        NumberedStream::start(pod, &far.pod),
        NumberedStream::start(&far.pod, pod),
    ];

    // What a release with an earlier version of the tables would have left.
    agent.process.terminate();
    node.sh(&format!(
        "cd /sys/fs/bpf/overlay; mv {} tables-v0",
        names[1]
    ));
    agent.restart();

    let [flows_now, tables_now] = map_ids();
    assert_eq!(flows_now, flows);
    assert_ne!(tables_now, tables);
    assert_eq!(layouts(node), names);
    assert!(
        attached_programs(node)
            .iter()
            .all(|id| !programs.contains(id))
    );
    assert_fast_path(node, pod, &far.pod);
    for stream in streams {
        stream.finish().assert_lossless();
    }
}
