//! What the demo shows.

use std::time::Duration;

use overlay_tests::checks::{PATIENCE, wait_for_peer};
use overlay_tests::{
    Connection, Datapath, Desk, EchoServer, NIC, Namespace, Protocol, VXLAN_DEVICE, product_binary,
    transfer, wait_until,
};

use crate::cluster::{Cluster, DB_PORT};

pub fn heading(text: &str) {
    println!("\n== {text}\n");
}

pub fn show(cluster: &Cluster, datapath: Datapath) {
    let (network, service) = (&cluster.network, cluster.service.cluster_address);
    let [alder, birch, cedar] = &network.members;
    let desk = Desk::of_admin(&network.fabric, &cluster.plane);
    let from_the_desk = |code, arguments: &str| {
        let ran = desk.run(arguments);
        assert_eq!(ran.code, Some(code), "{ran:?}");
        print!(
            "
$ kubectl overlay {arguments}
{}",
            ran.stdout
        );
    };
    for peer in [birch, cedar] {
        wait_for_peer(&alder.node, peer.node.name(), "health", "up");
    }
    from_the_desk(0, "status");
    from_the_desk(0, "subnets");

    heading("The peers, as alder's agent compiled and probed them");
    show_command(&alder.node, "overlayctl peers");

    heading("Traffic");
    let devices = || [NIC, VXLAN_DEVICE].map(|device| alder.node.device_counters(device));
    let [nic, tunnel] = devices();
    network.assert_mesh();
    let [nic_after, tunnel_after] = devices();
    println!(
        "Ping, a UDP echo and a verified 10 MB TCP transfer passed between all pods, both ways."
    );
    println!(
        "alder's NIC carried {} packets of that, and the kernel's VXLAN device {}.",
        (nic_after - nic).packets(),
        (tunnel_after - tunnel).packets()
    );

    heading("A Service, beside an unmodified kube-proxy");
    let _database = EchoServer::start(&cedar.pod, DB_PORT);
    wait_until("the Service in eBPF", PATIENCE, || {
        datapath == Datapath::Kernel
            || alder
                .node
                .try_overlayctl(&["services", "db"])
                .is_ok_and(|it| it.contains("eBPF"))
    });
    show_command(&alder.node, "overlayctl services db");
    transfer(&alder.pod, service, 10_000_000).expect("the Service answers");
    println!("\nThe pod web sent 10 MB to {service}, and got it back.");

    heading("A NetworkPolicy lets only web reach db");
    cluster.let_only_web_reach_db();
    wait_until("the policy", PATIENCE, || {
        Connection::open_with(
            Protocol::Tcp,
            &birch.pod,
            0,
            cedar.pod.at(DB_PORT),
            Duration::from_secs(1),
        )
        .is_err()
    });
    transfer(&alder.pod, service, 1000).expect("web is allowed");
    println!("The pod batch gets no answer now, and web still does.");
    from_the_desk(
        1,
        &format!("explain batch svc/default/db:{}", service.port()),
    );

    heading("What the datapath counted");
    show_command(&alder.node, "overlayctl status");

    if datapath != Datapath::Kernel {
        heading("The same table in the kernel, read by bpftool");
        let pin = alder.node.sh("find /sys/fs/bpf/overlay -name peers_v4");
        show_command(
            &alder.node,
            &format!("bpftool map dump pinned {}", pin.trim()),
        );
    }
}

fn show_command(machine: &Namespace, command: &str) {
    println!("{}# {command}", machine.name());
    print!("{}", run(machine, command));
}

fn run(machine: &Namespace, command: &str) -> String {
    machine.sh(&format!("PATH='{}':$PATH; {command}", binaries()))
}

/// The directory that holds `overlayctl`.
pub fn binaries() -> String {
    let mut path = product_binary("overlayctl");
    path.pop();
    path.display().to_string()
}
