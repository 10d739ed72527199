//! A direct and a Service connection from one source port to one backend look alike on the wire,
//! unless one of them is given another port.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};

use super::{ECHO_PORT, FlowMaps, Site, TIMEOUT};
use crate::{Connection, Datapath, EchoServer, Host, Node, Protocol, Service};

/// Two connections from one port.
struct Clash {
    name: String,
    protocol: Protocol,
    port: u16,
    targets: [SocketAddr; 2],
    /// Each open connection, with the address that the backend first saw it come from.
    open: Vec<(Connection, SocketAddr)>,
}

impl Clash {
    fn open_next(&mut self, site: &Site) -> Result<()> {
        let to = self.targets[self.open.len()];
        let connection = Connection::open_with(self.protocol, &site.client, self.port, to, TIMEOUT)
            .with_context(|| format!("connecting to {to}"))?;
        let seen = (connection.seen_as()).with_context(|| connection.to_string())?;
        ensure!(seen.ip() == site.client.address, "seen as {seen}");
        self.open.push((connection, seen));
        Ok(())
    }

    /// A reply that went to the other socket would be missing on this one.
    fn check(&mut self) -> Result<()> {
        for (connection, first_seen) in self.open.iter().chain(self.open.first()) {
            let seen = (connection.seen_as()).with_context(|| connection.to_string())?;
            ensure!(seen == *first_seen, "{connection} moved to {seen}");
        }
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        while let Some((connection, _)) = self.open.pop() {
            if self.protocol == Protocol::Tcp {
                connection.close()?;
            }
            self.check()?;
        }
        Ok(())
    }
}

/// Every kind of clash, taken through the same steps. One that fails drops out, and is reported
/// at the end with the others.
struct Clashes {
    running: Vec<Clash>,
    faults: Vec<String>,
}

impl Clashes {
    /// Those that start with a direct connection come first, before any Service spills the pod.
    fn new(site: &Site, services: &[Service; 2], first_port: u16) -> Self {
        let mut running = Vec::new();
        for (first, direct_at) in [("direct", 0), ("Service", 1)] {
            for (service, backend) in services.iter().zip(site.backends()) {
                for protocol in Protocol::BOTH {
                    let mut targets = [service.cluster_address; 2];
                    targets[direct_at] = backend.at(ECHO_PORT);
                    running.push(Clash {
                        name: format!("{protocol:?} to {}, {first} first", backend.name()),
                        protocol,
                        port: first_port + running.len() as u16,
                        targets,
                        open: Vec::new(),
                    });
                }
            }
        }
        let faults = Vec::new();
        Self { running, faults }
    }

    fn step(&mut self, step: &str, mut act: impl FnMut(&mut Clash) -> Result<()>) {
        self.running.retain_mut(|clash| {
            let outcome = act(clash).and_then(|()| clash.check());
            let report = |error| format!("{}: {step}: {error:#}", clash.name);
            let fault = outcome.err().map(report);
            let survives = fault.is_none();
            self.faults.extend(fault);
            survives
        });
    }

    fn finish(mut self) {
        self.step("closing", Clash::close);
        assert!(self.faults.is_empty(), "{:#?}", self.faults);
    }
}

/// The `services` lead to the site's echo servers. A direct connection that came first stays fast.
pub fn in_either_order(site: &Site, services: &[Service; 2]) {
    let mut maps = FlowMaps::open(&site.near);
    // Within and outside the range that netfilter remaps into.
    for first_port in [40_000, 5000] {
        let mut clashes = Clashes::new(site, services, first_port);
        clashes.step("the first", |clash| clash.open_next(site));
        clashes.step("the second", |clash| clash.open_next(site));
        maps.sweep();
        clashes.step("after a sweep", Clash::check);
        for clash in &clashes.running {
            if clash.targets[0].port() == ECHO_PORT {
                assert!(site.is_fast(&clash.open[0].0), "{} is slow", clash.name);
            }
        }
        clashes.finish();
    }
}

/// Fills both nodes' maps once each clash has `open_before` connections.
pub fn with_a_full_map(site: &Site, services: &[Service; 2], open_before: usize) {
    let mut maps = FlowMaps::of(site);
    let mut clashes = Clashes::new(site, services, 41_000);
    for (open, step) in ["the first", "the second"].into_iter().enumerate() {
        if open >= open_before {
            maps.iter_mut().for_each(FlowMaps::fill);
        }
        clashes.step(step, |clash| clash.open_next(site));
    }
    assert!(site.near.status().packets("flow_map_full") > 0);
    maps[0].sweep();
    clashes.step("after a sweep of the full map", Clash::check);
    maps.iter_mut().for_each(FlowMaps::make_room);
    maps.iter_mut().for_each(FlowMaps::sweep);
    clashes.step("with room again", Clash::check);
    clashes.finish();
}

pub fn across_a_switch_of_datapath(site: &mut Site, services: &[Service; 2]) {
    let mut clashes = Clashes::new(site, services, 42_000);
    clashes.step("the first", |clash| clash.open_next(site));
    clashes.step("the second", |clash| clash.open_next(site));
    for datapath in [Datapath::Kernel, Datapath::Tc] {
        site.switch_to([datapath; 2]);
        clashes.step(&format!("after the switch to {datapath}"), Clash::check);
    }
    clashes.finish();
}

/// Opens the first of each clash before `change`, and the second after it.
pub fn around(
    site: &mut Site,
    services: &[Service; 2],
    first_port: u16,
    change: impl FnOnce(&mut Site),
) {
    let mut clashes = Clashes::new(site, services, first_port);
    clashes.step("the first", |clash| clash.open_next(site));
    change(site);
    clashes.step("the second", |clash| clash.open_next(site));
    clashes.finish();
}

/// One UDP port of `client` talks to `backend`, and then to a Service of it, with no kube-proxy.
/// The second flow is seen from the pod's address, and from another port.
#[track_caller]
pub fn assert_second_flow_moves(node: &Node, client: &Host, backend: &Host, port: u16) {
    let server = EchoServer::start(backend, 0);
    let (direct, service) = (server.address, SocketAddr::from(([10, 96, 0, 10], port)));
    node.sh(&format!(
        "nft 'table ip services {{ chain expose {{
             type nat hook prerouting priority dstnat; ip daddr 10.96.0.10 udp dport {port} dnat to {direct};
         }}; }}'"
    ));
    let open = |to| Connection::open_with(Protocol::Udp, client, port, to, TIMEOUT).unwrap();
    let first = open(direct);
    assert_eq!(first.seen_as().unwrap(), client.at(port));
    let seen = open(service).seen_as().expect("the Service's answer");
    assert!(
        seen.ip() == client.address && seen.port() != port,
        "seen as {seen}"
    );
    assert_eq!(first.seen_as().unwrap(), client.at(port));
}
