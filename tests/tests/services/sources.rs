//! Every way into a Service or hostPort works, and shows the backend the source that flannel does.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::{Connection, Host, Node, Offloads, Protocol, ProxyMode};

use crate::site::{ECHO_PORT, SHARED, Site};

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

fn routes(site: &mut Site) -> Vec<Route> {
    let [remote, same_node] = site.expose_backends(ECHO_PORT);
    let local_policy = site.expose_remote_locally();
    let (near, far) = (&site.near, &site.far);
    let (pod, itself): (&Host, &Host) = (&site.client, &site.neighbour.pod);
    let (node, outside): (&Host, &Host) = (near, &SHARED.visitor);
    let via = |node: &Node| Source::GatewayOf(node.clone());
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
        ("ClusterIP, remote backend", node, remote.cluster_address, via(near)),
        ("ClusterIP, same-node backend", node, same_node.cluster_address, via(near)),

        ("NodePort of another node than the backend's", outside, near.at(cluster), via(near)),
        ("NodePort of the backend's node", outside, far.at(cluster), via(far)),
        ("NodePort of its own node", pod, near.at(cluster), via(near)),
        ("NodePort of the backend's node", pod, far.at(cluster), via(far)),
        ("NodePort that leads back to its node", pod, far.at(same_node.node_port), via(far)),
        ("NodePort, hairpin", itself, near.at(same_node.node_port), via(near)),
        ("its own NodePort", node, near.at(cluster), via(near)),
        ("NodePort of the backend's node", node, far.at(cluster), via(far)),

        ("Local NodePort of the backend's node", outside, far.at(local), Source::Kept),
        ("Local NodePort of the backend's node", pod, far.at(local), near_nic()),
        ("Local NodePort of its own node", pod, near.at(local), Source::Kept),
        ("Local NodePort of the backend's node", node, far.at(local), Source::Kept),
        ("its own Local NodePort", node, near.at(local), via(near)),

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
            Source::GatewayOf(node) => node.spec.pod_cidrs[0].iter().take(2).collect(),
        }
    }

    fn check(&self, protocol: Protocol) -> Result<()> {
        let connection = Connection::open(protocol, &self.from, self.to).context("connecting")?;
        let seen = connection.seen_as().context("the first request")?.ip();
        let allowed = self.allowed_sources();
        ensure!(allowed.contains(&seen), "seen as {seen}, not {allowed:?}");
        match protocol {
            Protocol::Tcp => {
                connection.echo(200_000).context("a transfer")?;
                connection.close().context("closing")
            }
            Protocol::Udp => {
                connection.echo(9000).context("a fragmented datagram")?;
                connection.echo(100).context("a datagram after fragments")?;
                let fresh = Connection::open(protocol, &self.from, self.to)?;
                fresh
                    .echo(9000)
                    .context("a flow that starts with fragments")
            }
        }
    }
}

fn faults(routes: &[Route], layout: &str) -> Vec<String> {
    let mut faults = Vec::new();
    for route in routes {
        for protocol in Protocol::BOTH {
            if let Err(error) = route.check(protocol) {
                let (from, name) = (route.from.name(), route.name);
                faults.push(format!(
                    "{layout}: {protocol:?}, {from} to {name}: {error:#}"
                ));
            }
        }
    }
    faults
}

fn check_every_datapath(mode: ProxyMode) {
    let mut site = Site::start(Tc, mode);
    let routes = routes(&mut site);
    let mut found = Vec::new();
    for (datapaths, offloads) in [
        ([Tc, Tc], Offloads::On),
        ([Tc, Tc], Offloads::Off),
        ([Xdp, Xdp], Offloads::Off),
        ([Kernel, Xdp], Offloads::Off),
        ([Kernel, Kernel], Offloads::On),
        ([Tc, Kernel], Offloads::On),
    ] {
        site.near.set_offloads(offloads);
        site.far.set_offloads(offloads);
        site.switch_to(datapaths);
        found.extend(faults(&routes, &format!("{datapaths:?} {offloads:?}")));
    }
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn services_and_host_ports_work_on_every_datapath_with_iptables() {
    check_every_datapath(ProxyMode::Iptables);
}

#[test]
fn services_and_host_ports_work_on_every_datapath_with_nftables() {
    check_every_datapath(ProxyMode::Nftables);
}

#[test]
fn the_expected_sources_are_those_of_a_flannel_node() {
    for mode in [ProxyMode::Iptables, ProxyMode::Nftables] {
        let mut site = Site::on_flannel(mode);
        let found = faults(&routes(&mut site), &format!("flannel with {mode:?}"));
        assert!(found.is_empty(), "{found:#?}");
    }
}
