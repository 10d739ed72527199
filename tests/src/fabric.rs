//! The physical network: three switches and the router between them, with no route out.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Deref;
use std::time::Duration;

use crate::{Family, Host, NIC, Namespace, Node, NodeSpec, wait_until};

/// One link, with a /24 and a /64. The router is host 1 of each.
struct Switch {
    name: &'static str,
    ipv4: [u8; 3],
    ipv6: [u16; 4],
}

const SWITCHES: [Switch; 3] = [
    Switch {
        name: "lan0",
        ipv4: [192, 0, 2],
        ipv6: [0x2001, 0xdb8, 0x71, 0],
    },
    Switch {
        name: "lan1",
        ipv4: [198, 51, 100],
        ipv6: [0x2001, 0xdb8, 0x72, 0],
    },
    Switch {
        name: "lan2",
        ipv4: [172, 31, 73],
        ipv6: [0x2001, 0xdb8, 0x73, 0],
    },
];

impl Switch {
    fn of(address: IpAddr) -> &'static Self {
        let holds = |switch: &&Self| match address {
            IpAddr::V4(address) => address.octets()[..3] == switch.ipv4,
            IpAddr::V6(address) => address.segments()[..4] == switch.ipv6,
        };
        (SWITCHES.iter().find(holds))
            .unwrap_or_else(|| panic!("{address} is on none of the fabric's subnets"))
    }

    fn address(&self, family: Family, host: u8) -> IpAddr {
        let ([a, b, c], [w, x, y, z]) = (self.ipv4, self.ipv6);
        family.pick(
            Ipv4Addr::new(a, b, c, host).into(),
            Ipv6Addr::new(w, x, y, z, 0, 0, 0, same_digits(host)).into(),
        )
    }
}

/// The number that reads in hexadecimal as `decimal` does in decimal.
pub(crate) fn same_digits(decimal: u8) -> u16 {
    u16::from_str_radix(&decimal.to_string(), 16).expect("three digits fit")
}

/// What a machine of the fabric is called in a family: 192.0.2.11 is also 2001:db8:71::11.
pub(crate) fn twin(address: IpAddr, family: Family) -> IpAddr {
    match address {
        IpAddr::V4(ipv4) => Switch::of(address).address(family, ipv4.octets()[3]),
        IpAddr::V6(_) => panic!("name the machine by its IPv4 address, not {address}"),
    }
}

/// The commands that give a device an address which works at once.
pub(crate) fn add_address(device: &str, address: IpAddr) -> String {
    match address {
        IpAddr::V4(_) => format!("ip address add {address}/24 dev {device}"),
        // Forwarding needs a link-local address too, and the kernel's own is tentative for a while.
        IpAddr::V6(ipv6) => format!(
            "ip address add {address}/64 dev {device} nodad
             ip address add fe80::{:x}/64 dev {device} nodad",
            ipv6.segments()[7]
        ),
    }
}

/// Switches 192.0.2.0/24, 198.51.100.0/24 and 172.31.73.0/24, which are also 2001:db8:71::/64,
/// 2001:db8:72::/64 and 2001:db8:73::/64, and routes between them. As a host it is 192.0.2.1.
/// The port that leads to a machine bears that machine's name.
pub struct Fabric(Host);

impl Fabric {
    pub fn new() -> Self {
        let namespace = Namespace::new("fabric");
        namespace.set_net_sysctl("ipv4/ip_forward", "1");
        namespace.set_net_sysctl("ipv6/conf/all/forwarding", "1");
        // br_netfilter would reassemble and vet the frames that a real switch passes as they are.
        if namespace.exists("/proc/sys/net/bridge") {
            for family in ["ip", "ip6", "arp"] {
                namespace.set_net_sysctl(&format!("bridge/bridge-nf-call-{family}tables"), "0");
            }
        }
        for (index, switch) in SWITCHES.iter().enumerate() {
            let name = switch.name;
            let [ipv4, ipv6] =
                Family::BOTH.map(|family| add_address(name, switch.address(family, 1)));
            // Without an address of its own, a bridge changes MAC as ports come and go.
            namespace.sh(&format!(
                "ip link add {name} up address 02:fa:00:00:00:0{index} type bridge
                 {ipv4}
                 {ipv6}"
            ));
        }
        let address = SWITCHES[0].address(Family::V4, 1);
        Self(Host { namespace, address })
    }

    /// Boots a node on the switch that its addresses belong to.
    pub fn add_node(&self, spec: &NodeSpec) -> Node {
        let node = Node::boot(spec, Some(self.namespace.clone()));
        self.plug_in_with(&node, &spec.addresses());
        node
    }

    /// Adds a machine that is no node.
    pub fn add_host(&self, name: &str, address: IpAddr) -> Host {
        let namespace = Namespace::new(name);
        let host = Host { namespace, address };
        self.plug_in(&host);
        host
    }

    /// The machine at 192.0.2.99, which stands for everything outside the cluster.
    pub fn add_visitor(&self) -> Host {
        self.add_host("visitor", [192, 0, 2, 99].into())
    }

    /// The visitor with an IPv6 address too. [`Host::twin`] names that.
    pub fn add_dual_stack_visitor(&self) -> Host {
        let visitor = self.add_visitor();
        self.add_address(&visitor, visitor.twin(Family::V6).address);
        visitor
    }

    /// Leaves it with no machines and no NAT.
    pub fn unplug_all(&self) {
        // The last test's machines may still be going away by themselves.
        self.sh(
            "for port in $(ip -o link show type veth | awk -F '[ @]' '{ print $2 }'); do
                 ip link delete $port || true
             done
             nft flush ruleset",
        );
        self.forget_neighbours("all");
    }

    /// Gives a host its NIC, address and default route. Call it again to replace a deleted NIC.
    pub fn plug_in(&self, host: &Host) {
        self.plug_in_with(host, &[host.address]);
    }

    fn plug_in_with(&self, machine: &Namespace, addresses: &[IpAddr]) {
        let (port, switch) = (machine.name(), Switch::of(addresses[0]).name);
        self.connect(port, machine, NIC);
        self.sh(&format!("ip link set {port} master {switch}"));
        for &address in addresses {
            self.add_address(machine, address);
        }
        // The kernel reports carrier from a work queue, and until then the port drops frames.
        wait_until("the port to forward", Duration::from_secs(30), || {
            self.json(&format!("bridge -j link show dev {port}"))[0]["state"] == "forwarding"
        });
    }

    /// Gives a machine's NIC its address of one family, and that family's default route.
    pub fn add_address(&self, machine: &Namespace, address: IpAddr) {
        let router = Switch::of(address).address(Family::of(address), 1);
        let add_address = add_address(NIC, address);
        machine.sh(&format!("{add_address}\nip route add default via {router}"));
    }

    /// Puts a host behind 1:1 NAT: across the router it is `public`, and nothing else. Calling it
    /// again moves the host to another public address.
    pub fn translate(&self, host: &Host, public: IpAddr) {
        let (ip, private) = (Family::of(public).netfilter_name(), host.address);
        let table = format!("table {ip} nat-{}", host.name());
        self.sh(&format!(
            "nft 'add {table}; delete {table}
             {table} {{
                 chain inward {{
                     type nat hook prerouting priority dstnat; {ip} daddr {public} dnat to {private}
                 }}
                 chain outward {{
                     type nat hook postrouting priority srcnat; {ip} saddr {private} snat to {public}
                 }}
                 chain hide {{
                     type filter hook forward priority filter; ct original {ip} daddr {private} drop
                 }}
             }}'
             conntrack --flush"
        ));
    }
}

impl Host {
    /// The same machine of the fabric, by the address that matches its IPv4 one in `family`.
    pub fn twin(&self, family: Family) -> Self {
        self.with_address(twin(self.address, family))
    }
}

impl Default for Fabric {
    fn default() -> Self {
        Self::new()
    }
}

impl Deref for Fabric {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.0
    }
}
