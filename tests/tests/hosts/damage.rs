//! Ways in which other software undoes the agent's work on alder, whose peer is birch.

use anyhow::Result;
use overlay_tests::Member;

/// What is damaged, and the script that does it. `$POD` is the host's end of the pod's veth.
pub type Damage = (&'static str, &'static str);

pub const ROUTING: &[Damage] = &[
    ("a peer's route", "ip route del 10.71.2.0/24"),
    (
        "a diverted route",
        "ip route replace 10.71.2.0/24 via 192.0.2.1",
    ),
    ("a pod's route", "ip route flush dev $POD"),
    (
        "the route for unused addresses",
        "ip route flush type unreachable",
    ),
    (
        "neighbours",
        "ip neighbour flush dev flannel.1 nud permanent",
    ),
    (
        "a changed neighbour",
        "ip neighbour replace 10.71.2.0 dev flannel.1 lladdr 02:00:00:00:00:09",
    ),
    (
        "a forwarding entry",
        "bridge fdb del $(bridge fdb show dev flannel.1 | cut -d' ' -f1) dev flannel.1",
    ),
];

pub const DEVICES: &[Damage] = &[
    (
        "the tunnel's MAC",
        "ip link set flannel.1 address 02:00:00:00:00:07",
    ),
    ("the tunnel's MTU", "ip link set flannel.1 mtu 1000"),
    ("the tunnel's address", "ip -4 address flush dev flannel.1"),
    ("a tunnel that is down", "ip link set flannel.1 down"),
    ("a deleted tunnel", "ip link del flannel.1"),
    (
        "the tunnel's MAC, just after its creation",
        "ip link set flannel.1 address 02:00:00:00:00:07",
    ),
    ("a renamed tunnel", "ip link set flannel.1 down name vx0"),
    ("a veth's MAC", "ip link set $POD address 02:00:00:00:00:08"),
    ("a veth that is down", "ip link set $POD down"),
    ("a veth's address", "ip -4 address flush dev $POD"),
    ("a veth's MTU", "ip link set $POD mtu 1000"),
];

pub const SETTINGS: &[Damage] = &[
    ("the nftables ruleset", "nft flush ruleset"),
    (
        "an nftables chain",
        "nft flush chain inet overlay check_sender_v4",
    ),
    ("an nftables set", "nft flush set inet overlay nodes_v4"),
    ("forwarding", "echo 0 >/proc/sys/net/ipv4/ip_forward"),
    (
        "forwarding on the tunnel",
        "echo 0 >/proc/sys/net/ipv4/conf/flannel.1/forwarding",
    ),
    (
        "forwarding on a veth",
        "echo 0 >/proc/sys/net/ipv4/conf/$POD/forwarding",
    ),
    (
        "a conntrack setting",
        "echo 0 >/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal",
    ),
    ("the CNI configuration", "rm /etc/cni/net.d/*"),
    (
        "an emptied CNI configuration",
        ": >/etc/cni/net.d/05-overlay.conflist",
    ),
    ("the CNI plugin", "rm /opt/cni/bin/overlay-cni"),
    (
        "the plugin's settings",
        "rm /var/lib/overlay/pod-setup.json",
    ),
];

/// For a dual-stack node.
pub const IPV6: &[Damage] = &[
    ("a peer's IPv6 route", "ip -6 route del fd71:0:0:2::/64"),
    (
        "a pod's IPv6 routes",
        "ip -6 route flush dev $POD root fd71::/48",
    ),
    (
        "IPv6 neighbours",
        "ip -6 neighbour flush dev flannel-v6.1 nud permanent",
    ),
    (
        "the IPv6 tunnel's address",
        "ip -6 address flush dev flannel-v6.1 scope global",
    ),
    ("a deleted IPv6 tunnel", "ip link del flannel-v6.1"),
    (
        "a flapped dual-stack veth",
        "ip link set $POD down; ip link set $POD up",
    ),
    (
        "IPv6 forwarding",
        "echo 0 >/proc/sys/net/ipv6/conf/all/forwarding",
    ),
];

pub const EBPF: &[Damage] = &[
    ("the links' pins", "rm /sys/fs/bpf/overlay/links/*"),
    (
        "detached links",
        "for link in /sys/fs/bpf/overlay/links/*; do bpftool link detach pinned $link; done",
    ),
    (
        "a link that is pinned under another device's index",
        "cd /sys/fs/bpf/overlay/links; mv *-overlay_wire 9999-overlay_wire",
    ),
    ("a map's pin", "rm /sys/fs/bpf/overlay/tables-v*/pods_v4"),
    (
        "a program's pin",
        "rm /sys/fs/bpf/overlay/tables-v*/overlay_pod",
    ),
    ("the flow maps", "rm -r /sys/fs/bpf/overlay/flows-v*"),
    (
        "every pin",
        "mv /sys/fs/bpf/overlay /sys/fs/bpf/old; rm -r /sys/fs/bpf/old",
    ),
];

/// All that the agent sets up, without what may differ once it is made again.
pub const SETUP: &str = r"
    ip -4 route | sort
    ip -6 route show root fd71::/48 | sort
    ip neighbour show nud permanent | sort
    bridge fdb show dev flannel.1
    ip -br -4 address | sort
    ip -br -6 address show scope global | sort
    for device in flannel.1 $POD; do
        cat /sys/class/net/$device/address /sys/class/net/$device/mtu
        cat /proc/sys/net/ipv4/conf/$device/forwarding
    done
    nft -s list ruleset
    cat /proc/sys/net/ipv4/ip_forward /proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal
    cat /proc/sys/net/ipv6/conf/all/forwarding
    cat /etc/cni/net.d/* /var/lib/overlay/pod-setup.json
    ls /opt/cni/bin
    find /sys/fs/bpf -path '*/overlay/*' -type f | tr -d 0-9 | sort";

/// Runs one of these scripts on the member's node.
pub fn run(member: &Member, script: &str) -> Result<String> {
    let device = member.pod.host_device();
    member.node.try_sh(&format!("POD={device}\n{script}"))
}
