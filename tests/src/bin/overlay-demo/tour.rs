//! What the demo shows.

use overlay_tests::{Datapath, NIC, Namespace, Network, VXLAN_DEVICE, product_binary};

pub fn heading(text: &str) {
    println!("\n== {text}\n");
}

pub fn show(network: &Network<3>, datapath: Datapath) {
    for member in &network.members {
        let (node, pod) = (&member.node, &member.pod);
        let (name, address) = (node.name(), node.address);
        println!(
            "{name}  {NIC} {address:<14} pod {} {}",
            pod.name(),
            pod.address
        );
    }
    let [alder, _, cedar] = &network.members;

    heading("The node-to-subnet table, as alder's agent compiled it");
    show_command(&alder.node, "overlayctl peers");

    heading("Traffic");
    show_command(
        &alder.pod,
        &format!("ping -n -c 3 -i 0.2 -W 2 {}", cedar.pod.address),
    );
    let devices = || [NIC, VXLAN_DEVICE].map(|device| alder.node.device_counters(device));
    let [nic, tunnel] = devices();
    network.assert_mesh();
    let [nic_after, tunnel_after] = devices();
    println!(
        "\nPing, a UDP echo and a verified 10 MB TCP transfer passed between all pods, both ways."
    );
    println!(
        "alder's NIC carried {} packets of that, and the kernel's VXLAN device {}.",
        (nic_after - nic).packets(),
        (tunnel_after - tunnel).packets()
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
    print!(
        "{}",
        machine.sh(&format!("PATH='{}':$PATH; {command}", binaries()))
    );
}

/// The directory that holds `overlayctl`.
pub fn binaries() -> String {
    let mut path = product_binary("overlayctl");
    path.pop();
    path.display().to_string()
}
