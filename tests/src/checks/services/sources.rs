//! Every way into a Service or hostPort works, and shows the backend the source that flannel does.

use std::io;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};

use super::{ECHO_PORT, Site, TIMEOUT};
use crate::{Connection, Datapath, Host, NIC, Node, Offloads, Protocol};

/// Whom a backend sees.
enum Source {
    /// The sender itself.
    Kept,
    /// This node's NIC.
    NicOf(Node),
    /// One of the addresses that this node keeps for itself at the start of its pod range.
    GatewayOf(Node),
}

struct Route {
    name: &'static str,
    from: Host,
    to: SocketAddr,
    source: Source,
}

/// Every way in, in each family of a site.
pub struct Routes(Vec<Route>);

impl Routes {
    pub fn of(site: &mut Site) -> Self {
        let families = site.layout.stack.pods;
        let in_family = |&family| {
            site.use_family(family);
            routes(site)
        };
        Self(families.iter().flat_map(in_family).collect())
    }

    /// Each leads to its backend, which sees the expected source.
    #[track_caller]
    pub fn assert_sources(&self, setting: &str) {
        let faults = self.faults(|route, protocol| route.open(protocol).map(drop));
        assert!(faults.is_empty(), "with {setting}: {faults:#?}");
    }

    fn faults(&self, check: fn(&Route, Protocol) -> Result<()>) -> Vec<String> {
        let mut faults = Vec::new();
        for route in &self.0 {
            for protocol in Protocol::BOTH {
                if let Err(error) = check(route, protocol) {
                    let (from, name, to) = (route.from.name(), route.name, route.to);
                    faults.push(format!("{protocol:?}, {from} to {name} at {to}: {error:#}"));
                }
            }
        }
        faults
    }

    /// With each of these datapaths on `near` and `far`, one after the other.
    #[track_caller]
    pub fn assert_work_on(&self, site: &mut Site, settings: &[([Datapath; 2], Offloads)]) {
        for &(datapaths, offloads) in settings {
            site.near.set_offloads(offloads);
            site.far.set_offloads(offloads);
            site.switch_to(datapaths);
            let faults = self.faults(Route::carry_traffic);
            assert!(
                faults.is_empty(),
                "with {datapaths:?} and offloads {offloads:?}: {faults:#?}\n{}",
                [&site.near, &site.far].map(losses).concat()
            );
        }
    }
}

/// What a node dropped, and the flows that it saw no reply to.
fn losses(node: &Node) -> String {
    let flows = node.sh("conntrack --dump --family ipv4; conntrack --dump --family ipv6");
    let unreplied = flows.lines().filter(|flow| flow.contains("UNREPLIED"));
    let (drops, unreplied) = (node.overlayctl(&["drops"]), Vec::from_iter(unreplied));
    format!("on {}:\n{drops}{unreplied:#?}\n", node.name())
}

fn routes(site: &mut Site) -> Vec<Route> {
    let [remote, same_node] = site.expose_backends(ECHO_PORT);
    let local_policy = site.expose_remote_locally();
    let (near, far) = (&site.near, &site.far);
    let (pod, itself): (&Host, &Host) = (&site.client, &site.neighbour.pod);
    let (node, outside): (&Host, &Host) = (near, &site.visitor());
    let via = |node: &Node| Source::GatewayOf(node.clone());
    // Masquerade takes an address of the device that leads to the backend.
    let leaving = |node: &Node| match site.layout.direct_routing {
        true => Source::NicOf(node.clone()),
        false => via(node),
    };
    let near_nic = || Source::NicOf(near.clone());
    let (cluster, local) = (remote.node_port, local_policy.node_port);
    let [near_host_port, far_host_port] = [
        near.at(site.neighbour.host_port),
        far.at(site.remote.host_port),
    ];
    #[rustfmt::skip]
    let table = [
        ("ClusterIP, remote backend", pod, remote.cluster_address, Source::Kept),
        ("ClusterIP, same-node backend", pod, same_node.cluster_address, Source::Kept),
        ("ClusterIP, hairpin", itself, same_node.cluster_address, via(near)),
        ("ClusterIP, remote backend", node, remote.cluster_address, leaving(near)),
        ("ClusterIP, same-node backend", node, same_node.cluster_address, via(near)),

        ("NodePort of another node than the backend's", outside, near.at(cluster), leaving(near)),
        ("NodePort of the backend's node", outside, far.at(cluster), via(far)),
        ("NodePort of its own node", pod, near.at(cluster), leaving(near)),
        ("NodePort of the backend's node", pod, far.at(cluster), via(far)),
        ("NodePort that leads back to its node", pod, far.at(same_node.node_port), leaving(far)),
        ("NodePort, hairpin", itself, near.at(same_node.node_port), via(near)),
        ("its own NodePort", node, near.at(cluster), leaving(near)),
        ("NodePort of the backend's node", node, far.at(cluster), via(far)),

        ("Local NodePort of the backend's node", outside, far.at(local), Source::Kept),
        ("Local NodePort of the backend's node", pod, far.at(local), near_nic()),
        ("Local NodePort of its own node", pod, near.at(local), Source::Kept),
        ("Local NodePort of the backend's node", node, far.at(local), Source::Kept),
        ("its own Local NodePort", node, near.at(local), leaving(near)),

        ("hostPort", outside, far_host_port, Source::Kept),
        ("hostPort of another node", pod, far_host_port, near_nic()),
        ("hostPort of its own node", pod, near_host_port, via(near)),
        ("hostPort, hairpin", itself, near_host_port, via(near)),
        ("hostPort of another node", node, far_host_port, Source::Kept),
        ("its own hostPort", node, near_host_port, Source::Kept),
    ];
    let route = |(name, from, to, source): (_, &Host, _, _)| Route {
        name,
        from: from.clone(),
        to,
        source,
    };
    table.map(route).into()
}

impl Route {
    fn allowed_sources(&self) -> Vec<IpAddr> {
        match &self.source {
            Source::Kept => vec![self.from.address],
            Source::NicOf(node) => vec![node.address],
            Source::GatewayOf(node) => {
                let range = node.spec.pod_cidr_in(node.family());
                range
                    .iter()
                    .flat_map(|range| range.iter().take(2))
                    .collect()
            }
        }
    }

    fn dial(&self, protocol: Protocol) -> io::Result<Connection> {
        Connection::open_with(protocol, &self.from, 0, self.to, TIMEOUT)
    }

    fn open(&self, protocol: Protocol) -> Result<Connection> {
        let connection = self.dial(protocol).context("connecting")?;
        let seen = connection.seen_as().context("the first request")?.ip();
        let allowed = self.allowed_sources();
        ensure!(allowed.contains(&seen), "seen as {seen}, not {allowed:?}");
        Ok(connection)
    }

    /// No IPv6 router cuts fragments smaller, so a sender with a larger MTU than the pods' is told
    /// to do that itself.
    fn echo_fragments(&self, flow: &Connection) -> io::Result<()> {
        let may_be_told = self.to.is_ipv6() && self.from.exists(format!("/sys/class/net/{NIC}"));
        match flow.echo(9000) {
            Err(error) if may_be_told && error.raw_os_error() == Some(libc::EMSGSIZE) => {
                flow.echo(9000)
            }
            outcome => outcome,
        }
    }

    fn carry_traffic(&self, protocol: Protocol) -> Result<()> {
        let connection = self.open(protocol)?;
        match protocol {
            Protocol::Tcp => {
                connection.echo(200_000).context("a transfer")?;
                connection.close().context("closing")
            }
            Protocol::Udp => {
                self.echo_fragments(&connection)
                    .context("a fragmented datagram")?;
                connection.echo(100).context("a datagram after fragments")?;
                let fresh = self.dial(protocol)?;
                self.echo_fragments(&fresh)
                    .context("a flow that starts with fragments")
            }
        }
    }
}
