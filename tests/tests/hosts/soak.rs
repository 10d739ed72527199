//! Seeded chaos: faults, and pods and nodes that come and go, under traffic whose every byte is
//! checked. The seed fixes the order of the steps; their timing is the machine's.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::{
    Host, Member, NIC, Network, Node, NodeSpec, Offloads, Pod, PodSpec, Protocol, wait_for,
    wait_until,
};

use crate::checks::{
    PATIENCE, assert_carries, join, list_nodes, set_mtu, status_json, wait_for_exchange,
};
use crate::damage::{self, DEVICES, EBPF, ROUTING, SETTINGS};
use overlay_tests::Dice;
use overlay_tests::checks::soak::{self, Flow, STALL_LIMIT};

const MOST_PASSING_PODS: usize = 12;
const MTUS: [u32; 2] = [1400, 1500];

struct Chaos {
    dice: Dice,
    /// Pods that come and go. Those of the network's members stay, and carry the traffic.
    pods: Vec<Pod>,
    /// A node that comes and goes, each time with another address and subnet.
    guest: Option<Member>,
    /// Of every NIC.
    mtu: u32,
    network: Network<3>,
}

impl Chaos {
    /// Does one thing, without waiting for the repair of the last. Returns what it did.
    fn step(&mut self) -> String {
        let index = self.dice.below(3);
        let node = self.network.members[index].node.clone();
        let what = match self.dice.below(16) {
            0..=4 => return self.damage_alder(),
            5..=7 => self.add_pod(&node),
            8..=9 => return self.remove_pod(),
            10 => return self.change_guest(),
            11 => {
                let datapath = self.dice.pick(&[Tc, Tc, Xdp, Kernel]);
                let flags = [
                    "--nodes-file",
                    overlay_tests::NODES_FILE,
                    "--datapath",
                    &datapath.to_string(),
                ];
                self.network.members[index].agent.restart_with(&flags);
                format!("kill the agent, and start it with {datapath}")
            }
            12..=13 => self.disturb_nic(&node),
            _ => {
                let script = self.dice.pick(&[
                    "ip neighbour flush all",
                    "conntrack -F",
                    "iptables -w -P FORWARD DROP",
                    "iptables -w -F",
                    "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter",
                    "ip link del flannel.1",
                ]);
                // The device may be gone already.
                let _ = node.try_sh(script);
                script.to_owned()
            }
        };
        format!("{}: {what}", node.name())
    }

    fn damage_alder(&mut self) -> String {
        let kind = self.dice.pick(&[ROUTING, DEVICES, SETTINGS, EBPF]);
        let (what, script) = self.dice.pick(kind);
        let outcome = damage::run(&self.network.members[0], script);
        format!(
            "alder: damage {what}{}",
            outcome.map_or(" (not there)", |_| "")
        )
    }

    fn disturb_nic(&mut self, node: &Node) -> String {
        let fabric = &self.network.fabric;
        match self.dice.below(4) {
            0 => {
                let default = node.sh("ip -4 route show default").replace("linkdown", "");
                node.sh(&format!(
                    "ip link set {NIC} down; ip link set {NIC} up; ip route replace {default}"
                ));
                "flap the NIC".into()
            }
            1 => {
                node.sh(&format!("ip link del {NIC}"));
                fabric.plug_in(node);
                set_mtu(fabric, node, self.mtu);
                // As a host that announces its new MAC would have it.
                fabric.forget_neighbours("all");
                "replace the NIC".into()
            }
            2 => {
                let offloads = self.dice.pick(&[Offloads::WireSized, Offloads::Off]);
                node.set_offloads(offloads);
                format!("set offloads to {offloads:?}")
            }
            _ => {
                let mtu = self.dice.pick(&MTUS);
                self.mtu = mtu;
                self.members()
                    .for_each(|member| set_mtu(fabric, &member.node, mtu));
                format!("set every MTU to {mtu}")
            }
        }
    }

    fn add_pod(&mut self, node: &Node) -> String {
        if self.pods.len() == MOST_PASSING_PODS {
            return self.remove_pod();
        }
        let pod = as_a_runtime("ADD", node, || {
            Ok(node.try_add_pod(PodSpec::new("passing"))?)
        });
        let running = self
            .pods
            .iter()
            .chain(self.members().map(|member| &member.pod));
        assert!(
            running
                .map(|other| other.address)
                .all(|other| other != pod.address),
            "{} twice",
            pod.address
        );
        self.pods.push(pod);
        "add a pod".into()
    }

    fn remove_pod(&mut self) -> String {
        if self.pods.is_empty() {
            return "no pod to remove".into();
        }
        let pod = self.pods.swap_remove(self.dice.below(self.pods.len()));
        if self.dice.below(3) == 0 {
            return "a pod vanishes without a DEL".into();
        }
        as_a_runtime("DEL", &pod.sandbox.node, || Ok(pod.delete()?));
        "delete a pod".into()
    }

    fn change_guest(&mut self) -> String {
        let mut cluster: Vec<_> = self
            .network
            .members
            .iter()
            .map(|m| m.node.spec.clone())
            .collect();
        let what = match self.guest.take() {
            Some(guest) => {
                guest.node.sh(&format!("ip link del {NIC}"));
                "a node leaves"
            }
            None => {
                let number = 100 + self.dice.below(8);
                let spec = NodeSpec::new(
                    "dogwood",
                    &format!("192.0.2.{number}"),
                    &format!("10.71.{number}.0/24"),
                );
                let node = self.network.fabric.add_node(&spec);
                set_mtu(&self.network.fabric, &node, self.mtu);
                cluster.push(spec);
                self.guest = Some(join(node, &cluster, &[]));
                "a node joins"
            }
        };
        list_nodes(&self.network.members, &cluster);
        what.into()
    }

    fn members(&self) -> impl Iterator<Item = &Member> {
        self.network.members.iter().chain(&self.guest)
    }

    /// The leases, devices, routes and map rows of a node are those of what runs now, and no more.
    fn check_for_leaks(&self, member: &Member) -> Result<()> {
        let node = &member.node;
        let passing = self
            .pods
            .iter()
            .filter(|pod| pod.sandbox.node.name() == node.name());
        let pods: BTreeSet<_> = passing
            .chain([&member.pod])
            .map(|pod| pod.address)
            .collect();
        let leases = node.list("/var/lib/overlay/leases")?;
        let leases: BTreeSet<IpAddr> = leases.iter().filter_map(|name| name.parse().ok()).collect();
        ensure!(leases == pods, "leases {leases:?} for the pods {pods:?}");
        let nodes: BTreeSet<_> = self.members().map(|member| member.node.address).collect();
        for (listing, wanted) in [
            ("ip -o link show type veth", pods.len() + 1),
            ("ip -4 route show dev flannel.1", nodes.len() - 1),
            (
                "ip -4 neighbour show dev flannel.1 nud permanent",
                nodes.len() - 1,
            ),
            ("bridge fdb show dev flannel.1", nodes.len() - 1),
        ] {
            let rows = node.try_sh(listing)?;
            ensure!(
                rows.lines().count() == wanted,
                "`{listing}` should have {wanted} rows:\n{rows}"
            );
        }
        let status = status_json(node);
        ensure!(
            status["ready"] == true && status["problems"][0].is_null(),
            "{}",
            status["problems"]
        );
        let links = node.list("/sys/fs/bpf/overlay/links").unwrap_or_default();
        if status["datapath"] == "kernel" {
            ensure!(links.is_empty(), "links on the kernel path: {links:?}");
            return Ok(());
        }
        let wanted = 2 * pods.len() + 2 + usize::from(status["datapath"] == "xdp");
        ensure!(
            links.len() == wanted,
            "links {links:?} for the pods {pods:?}"
        );
        for (map, wanted) in [("pods_v4", &pods), ("nodes_v4", &nodes)] {
            let held = addresses_in(node, map)?;
            ensure!(held == *wanted, "{map} has {held:?}, not {wanted:?}");
        }
        let subnets = addresses_in(node, "peers_v4")?;
        let wanted = self
            .members()
            .map(|member| member.node.spec.pod_cidrs[0].ip());
        ensure!(subnets == wanted.collect(), "peers_v4 has {subnets:?}");
        Ok(())
    }
}

/// A runtime waits for the node's CNI files, and repeats a call that fails.
fn as_a_runtime<T>(verb: &str, node: &Node, mut call: impl FnMut() -> Result<T>) -> T {
    wait_for(verb, PATIENCE, || {
        node.try_sh(
            "test -s /etc/cni/net.d/05-overlay.conflist; test -x /opt/cni/bin/overlay-cni",
        )?;
        call()
    })
}

/// The address that each key of a map ends with.
fn addresses_in(node: &Node, map: &str) -> Result<BTreeSet<IpAddr>> {
    let dump = node.try_sh(&format!(
        "bpftool -j map dump pinned /sys/fs/bpf/overlay/tables-v*/{map}"
    ))?;
    #[derive(serde::Deserialize)]
    struct Row {
        key: Vec<String>,
    }
    let address = |row: &Row| {
        let octet =
            |at: usize| u8::from_str_radix(&row.key[row.key.len() - 4 + at][2..], 16).unwrap();
        IpAddr::from(Ipv4Addr::from(std::array::from_fn(octet)))
    };
    Ok(serde_json::from_str::<Vec<Row>>(&dump)?
        .iter()
        .map(address)
        .collect())
}

#[test]
fn chaos_leaves_no_corrupt_byte_no_leak_and_no_reset() {
    let (seed, seconds) = soak::seed_and_seconds();
    let network = Network::start([Tc, Xdp, Kernel]);
    let visitor = network.fabric.add_visitor();
    // A switch drops in silence what is too long for a port.
    visitor.sh(&format!("ip link set {NIC} mtu {}", MTUS[0]));
    let mut dice = Dice(seed);
    let mut flows = Vec::new();
    for (index, member) in network.members.iter().enumerate() {
        let next: &Host = &network.members[(index + 1) % 3].pod;
        flows.extend(
            Protocol::BOTH.map(|protocol| Flow::start(protocol, &member.pod, next, dice.roll())),
        );
        flows.push(Flow::start(
            Protocol::Tcp,
            &visitor,
            &member.node,
            dice.roll(),
        ));
    }
    let mut chaos = Chaos {
        dice,
        pods: Vec::new(),
        guest: None,
        mtu: MTUS[1],
        network,
    };

    let (start, mut steps) = (Instant::now(), 0);
    while start.elapsed().as_secs() < seconds {
        steps += 1;
        let began = start.elapsed().as_secs_f32();
        println!("{began:7.1} s  {}", chaos.step());
        flows.iter_mut().for_each(|flow| _ = flow.verified_bytes());
        thread::sleep(Duration::from_millis(chaos.dice.below(400) as u64));
    }

    for member in chaos.members() {
        let what = format!("{} to hold nothing stale", member.node.name());
        wait_for(&what, PATIENCE, || chaos.check_for_leaks(member));
    }
    let [alder, ..] = &chaos.network.members;
    for member in chaos.members().skip(1) {
        assert_carries(member, alder, member.node.status().datapath.unwrap());
    }
    assert_carries(
        alder,
        &chaos.network.members[1],
        alder.node.status().datapath.unwrap(),
    );
    for pod in &chaos.pods {
        wait_for_exchange(pod, &alder.pod, 3000);
    }
    for flow in &mut flows {
        let (name, before) = (flow.name.clone(), flow.verified_bytes());
        wait_until(&name, STALL_LIMIT, || flow.verified_bytes() > before);
        println!("{name}: {before} bytes verified");
    }
    println!("{steps} steps");
}
