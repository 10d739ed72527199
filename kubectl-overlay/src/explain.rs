//! `kubectl overlay explain`: policy's verdict from the API, and the way from the agents at both ends.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail};
use clap::Args;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use overlay_agent::desk::Protocol;
use overlay_agent::desk::explain::{Connection, Explanation, Name, Port, Request};
use overlay_agent::desk::render::{View, printable, table};
use overlay_agent::model::subnet::{counted, listed};
use serde::Serialize;

use crate::answers::{Path, Peer, Route, Status};
use crate::api::{self, timely};
use crate::fleet::{Fleet, spread};
use crate::screen::Judged;

/// Of a Service with no selector. Each is looked up by its address.
const MOST_ENDPOINTS: usize = 3;
const DENIED: &str = "policy denies it";

#[derive(Args)]
pub struct Options {
    /// NAMESPACE/POD, or an IP address
    from: String,
    /// The same or svc/NAMESPACE/NAME, and then :PORT, by number or name
    #[arg(value_name = "TO:PORT")]
    to: String,
    #[arg(long, value_enum, ignore_case = true, default_value = "tcp")]
    protocol: Protocol,
}

#[derive(Serialize)]
pub struct Journey {
    /// False also where an agent could not be asked.
    arrives: bool,
    service: Option<Frontend>,
    policy: Explanation,
    /// The slowest of any step.
    path: Option<Path>,
    /// `vxlan`, `direct`, `ipip` or `wireguard`, between two nodes.
    wire: Option<String>,
    mtu: Option<usize>,
    legs: Vec<Leg>,
    /// Why it does not arrive.
    obstacles: Vec<String>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Frontend {
    name: String,
    /// None for a headless Service.
    addresses: Vec<SocketAddr>,
    ready_backends: Vec<SocketAddr>,
    #[serde(skip)]
    has_selector: bool,
}

#[derive(Serialize)]
struct Leg {
    node: String,
    to: SocketAddr,
    #[serde(flatten)]
    route: Route,
}

pub async fn follow(fleet: &Fleet, options: &Options) -> Result<Journey> {
    let connection = &fleet.connection;
    let (to, port) = Port::split(&options.to)?;
    let service = frontend(
        fleet,
        &Name::parse(to, &connection.namespace)?,
        &port,
        options.protocol,
    )
    .await?;
    let destinations = match &service {
        Some(it) if it.has_selector => vec![format!("svc/{}:{port}", it.name)],
        Some(it) => Vec::from_iter(
            spread(&it.ready_backends, MOST_ENDPOINTS)
                .iter()
                .map(ToString::to_string),
        ),
        None => vec![options.to.clone()],
    };
    let lacks_backends = service.as_ref().filter(|it| it.ready_backends.is_empty());
    let destinations = if lacks_backends.is_some() {
        &[][..]
    } else {
        &destinations
    };
    let request = Request::parse(
        &options.from,
        destinations,
        options.protocol,
        &connection.namespace,
    )?;
    let mut journey = Journey {
        arrives: false,
        policy: request.ask(&connection.client).await?,
        obstacles: Vec::from_iter(lacks_backends.map(|it| {
            format!(
                "the Service {} has no ready backend; check its selector, and its pods' readiness",
                it.name
            )
        })),
        service,
        path: None,
        wire: None,
        mtu: None,
        legs: Vec::new(),
        notes: Vec::new(),
    };
    if let Some(ends) = journey.ends()
        && let Err(error) = journey.ask_agents(fleet, ends).await
    {
        if api::is_refusal(&error) {
            return Err(error);
        }
        journey.obstacles.push(api::describe(&error));
    }
    journey.path = journey.legs.iter().map(|leg| leg.route.path).max();
    journey.arrives = journey.obstacles.is_empty();
    Ok(journey)
}

/// The Service that has this name or ClusterIP.
async fn frontend(
    fleet: &Fleet,
    to: &Name,
    port: &Port,
    protocol: Protocol,
) -> Result<Option<Frontend>> {
    let addresses = |service: &Service| {
        let texts = service
            .spec
            .iter()
            .flat_map(|spec| spec.cluster_ips.iter().flatten());
        Vec::<IpAddr>::from_iter(texts.filter_map(|text| text.parse().ok()))
    };
    let service = match to {
        Name::Pod(..) => return Ok(None),
        Name::Service(namespace, name) => Some(
            (timely(fleet.connection.within::<Service>(namespace).get_opt(name)).await?)
                .with_context(|| format!("there is no Service {namespace}/{name}; `kubectl get services -A` lists them"))?,
        ),
        Name::Address(address) => {
            let all = api::list(&Api::<Service>::all(fleet.connection.client.clone()), "").await?;
            all.into_iter().find(|it| addresses(it).contains(address))
        }
    };
    let Some((service, spec)) = service
        .as_ref()
        .and_then(|it| Some((it, it.spec.as_ref()?)))
    else {
        return Ok(None);
    };
    let (namespace, name) = (service.namespace().unwrap_or_default(), service.name_any());
    let own = port.of_service(&format!("{namespace}/{name}"), spec, protocol)?;
    let selection = ListParams::default().labels(&format!("kubernetes.io/service-name={name}"));
    let mut ready_backends = Vec::new();
    for slice in timely(
        fleet
            .connection
            .within::<EndpointSlice>(&namespace)
            .list(&selection),
    )
    .await?
    {
        let same_name = |name: &Option<String>| {
            name.as_deref().unwrap_or_default() == own.name.as_deref().unwrap_or_default()
        };
        let target = (slice.ports.iter().flatten())
            .find(|it| same_name(&it.name))
            .and_then(|it| u16::try_from(it.port?).ok());
        let ready = slice
            .endpoints
            .iter()
            .filter(|it| it.conditions.as_ref().and_then(|it| it.ready) != Some(false));
        ready_backends.extend(ready.filter_map(|it| {
            Some(SocketAddr::new(
                it.addresses.first()?.parse().ok()?,
                target?,
            ))
        }));
    }
    ready_backends.sort();
    Ok(Some(Frontend {
        name: format!("{namespace}/{name}"),
        addresses: addresses(service)
            .into_iter()
            .map(|it| SocketAddr::new(it, own.port as u16))
            .collect(),
        ready_backends,
        has_selector: spec.selector.as_ref().is_some_and(|it| !it.is_empty()),
    }))
}

struct Ends {
    source: IpAddr,
    destination: SocketAddr,
    /// Of the source and of the destination.
    nodes: [Option<String>; 2],
    /// The nodes whose policy denies it.
    denying: Vec<String>,
}

impl Journey {
    /// The connection to follow: to a ready backend, and a denied one if there is any.
    fn ends(&mut self) -> Option<Ends> {
        let is_ready = |it: &&Connection| {
            self.service.as_ref().is_none_or(|service| {
                service
                    .ready_backends
                    .iter()
                    .any(|backend| Some(backend.ip()) == it.to.address)
            })
        };
        let connections = &self.policy.connections;
        let chosen = connections.iter().find(is_ready).or(connections.first())?;
        let Some((source, destination)) = chosen.from.address.zip(chosen.to.address) else {
            self.obstacles.push(
                "one of the pods has no address yet; `kubectl describe pod` shows why".into(),
            );
            return None;
        };
        Some(Ends {
            source,
            destination: SocketAddr::new(destination, chosen.port),
            nodes: [chosen.from.node.clone(), chosen.to.node.clone()],
            denying: chosen.denying_nodes().cloned().collect(),
        })
    }

    async fn ask_agents(
        &mut self,
        fleet: &Fleet,
        Ends {
            source,
            destination,
            nodes,
            denying,
        }: Ends,
    ) -> Result<()> {
        for node in denying {
            // The verdict stands even if the agent cannot say how it is set.
            let status = fleet.ask::<Status>(fleet.member(&node)?, &["status"]).await;
            match status.ok().filter(|it| !it.enforces()) {
                Some(status) => self.notes.push(format!(
                    "node {node} does not drop what policy denies, because its mode is {}",
                    status.network_policy.as_deref().unwrap_or("undecided")
                )),
                None => self.obstacles.push(format!("{DENIED} on node {node}")),
            }
        }
        let frontends = self.service.iter().flat_map(|it| &it.addresses);
        let frontend = frontends
            .copied()
            .find(|it| it.is_ipv4() == source.is_ipv4());
        let [near, far] = &nodes;
        let far = far.as_ref().filter(|&far| Some(far) != near.as_ref());
        if near.is_none() && far.is_none() {
            bail!("neither end is in the cluster, so overlay does not carry this");
        }
        let legs = [
            (near.as_ref(), frontend),
            (near.as_ref(), Some(destination)),
            (far, Some(destination)),
        ];
        for (node, to) in legs.into_iter().filter_map(|(node, to)| node.zip(to)) {
            let route: Route = fleet
                .ask(
                    fleet.member(node)?,
                    &["route", &source.to_string(), &to.to_string()],
                )
                .await?;
            self.obstacles.extend(
                route
                    .steps
                    .last()
                    .filter(|_| route.path == Path::None)
                    .cloned(),
            );
            self.legs.push(Leg {
                node: node.clone(),
                to,
                route,
            });
        }
        if let Some(member) = near.as_ref().map(|name| fleet.member(name)).transpose()? {
            self.mtu = fleet.ask::<Status>(member, &["status"]).await?.mtu;
            // A node's own address is reached without the pod network.
            if let Some(far) = far.filter(|&far| {
                fleet
                    .member(far)
                    .is_ok_and(|it| it.address != Some(destination.ip()))
            }) {
                let peers: Vec<Peer> = fleet.ask(member, &["peers"]).await?;
                if let Some(peer) = peers.into_iter().find(|it| it.name == *far) {
                    (self.wire, self.mtu) = (peer.transport, peer.mtu);
                }
            }
        }
        self.obstacles.dedup();
        Ok(())
    }
}

impl View for Journey {
    fn text(&self) -> String {
        let verdict = match self.arrives {
            true => "The pod network lets the connection through.".into(),
            false => Vec::from_iter(
                self.obstacles
                    .iter()
                    .map(|it| format!("Error: {}", printable(it))),
            )
            .join("\n"),
        };
        let service = self.service.iter().map(|it| {
            let at = if it.addresses.is_empty() {
                ", headless".into()
            } else {
                format!(" at {}", listed(&it.addresses))
            };
            (
                "Service",
                format!(
                    "{}{at}, with {}",
                    it.name,
                    counted(it.ready_backends.len() as u128, "ready backend")
                ),
            )
        });
        let path = self.path.map(|path| match path {
            Path::Fast => "fast path, in eBPF",
            Path::Kernel => "kernel path; the steps below say why",
            Path::None => "none",
        });
        let wire = self.wire.as_deref().map(|wire| match wire {
            "vxlan" => "VXLAN",
            "direct" => "no tunnel",
            "ipip" => "IPIP",
            "wireguard" => "WireGuard",
            other => other,
        });
        let facts = Vec::from_iter(
            (service.chain(path.map(|it| ("Path", it.into()))))
                .chain(wire.map(|it| ("Wire", it.into())))
                .chain(self.mtu.map(|it| ("MTU", it.to_string())))
                .map(|(name, value)| [name.to_owned(), value]),
        );
        let mut sections = vec![verdict];
        sections.extend((!facts.is_empty()).then(|| table(&[], facts)));
        sections.push(self.policy.text());
        sections.extend(self.notes.iter().map(|it| format!("Warning: {it}.")));
        let is_denied = self.obstacles.iter().any(|it| it.starts_with(DENIED));
        sections.extend(is_denied.then(|| "If policy allowed it, it would go this way.".into()));
        sections.extend(self.legs.iter().map(|Leg { node, to, route }| {
            let steps = (1..)
                .zip(&route.steps)
                .map(|(number, step)| format!("\n  {number}. {}", printable(step)));
            format!("On {node}, to {to}:{}", String::from_iter(steps))
        }));
        sections.retain(|it| !it.is_empty());
        sections.join("\n\n")
    }
}

impl Judged for Journey {
    fn is_well(&self) -> bool {
        self.arrives
    }
}
