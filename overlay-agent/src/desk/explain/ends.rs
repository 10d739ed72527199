//! Turns what was typed into the two ends of a connection.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::Client;

use crate::compile::policy::explain::End;
use crate::model::family::Family;
use crate::model::policy::Holder;
use crate::model::services::Protocol;
use crate::model::subnet::listed;
use crate::source::policy::objects::Object;
use crate::source::policy::snapshot::Snapshot;

pub enum Name {
    Address(IpAddr),
    Pod(String, String),
    Service(String, String),
}

/// A destination's port, by number or name.
pub enum Port {
    Number(u16),
    Named(String),
}

impl Name {
    pub fn parse(text: &str, namespace: &str) -> Result<Self> {
        if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        // They go into a field selector.
        let is_name = |word: &&str| {
            !word.is_empty()
                && word
                    .chars()
                    .all(|it| it.is_ascii_alphanumeric() || "-.".contains(it))
        };
        let words = Vec::from_iter(text.split('/'));
        Ok(match words[..] {
            _ if !words.iter().all(is_name) => {
                bail!("{text:?} is no NAMESPACE/POD, svc/NAMESPACE/NAME or IP address")
            }
            [name] => Self::Pod(namespace.into(), name.into()),
            [namespace, name] => Self::Pod(namespace.into(), name.into()),
            ["svc", namespace, name] => Self::Service(namespace.into(), name.into()),
            _ => bail!("{text:?} is no NAMESPACE/POD, svc/NAMESPACE/NAME or IP address"),
        })
    }

    /// Adds the objects that it may stand for.
    pub(super) async fn fetch(&self, snapshot: &mut Snapshot, client: &Client) -> Result<()> {
        let named =
            |namespace, name| format!("metadata.namespace={namespace},metadata.name={name}");
        match self {
            Self::Pod(namespace, name) => {
                snapshot
                    .add_pods(client, Some(&named(namespace, name)))
                    .await
            }
            Self::Service(namespace, name) => {
                snapshot
                    .add_services(client, &named(namespace, name))
                    .await?;
                snapshot
                    .add_pods(client, Some(&format!("metadata.namespace={namespace}")))
                    .await
            }
            // The API server can select by a pod's first address alone.
            Self::Address(address) => {
                snapshot
                    .add_pods(client, Some(&format!("status.podIP={address}")))
                    .await?;
                match holder_of(*address, snapshot) {
                    Some(_) => Ok(()),
                    None => snapshot.add_pods(client, None).await,
                }
            }
        }
    }
}

impl Port {
    /// Splits `TO:PORT`.
    pub fn split(text: &str) -> Result<(&str, Self)> {
        let parts = text
            .rsplit_once(':')
            .filter(|(to, port)| !port.is_empty() && (!to.contains(':') || to.ends_with(']')));
        let (to, port) = parts.with_context(|| {
            format!("{text:?} has no port; write it like shop/db:5432, or [2001:db8::1]:443")
        })?;
        if !port.bytes().all(|it| it.is_ascii_digit()) {
            return Ok((to, Self::Named(port.into())));
        }
        let number = port.parse().ok().filter(|&it| it != 0);
        Ok((
            to,
            Self::Number(number.with_context(|| format!("{port} is not a port from 1 to 65535"))?),
        ))
    }

    /// `key` is the Service's name.
    pub fn of_service<'a>(
        &self,
        key: &str,
        spec: &'a ServiceSpec,
        protocol: Protocol,
    ) -> Result<&'a ServicePort> {
        let ports = spec.ports.iter().flatten();
        let own = ports.clone().find(|it| {
            Protocol::named(it.protocol.as_deref()) == Some(protocol)
                && match self {
                    Port::Number(number) => it.port == i32::from(*number),
                    Port::Named(name) => it.name.as_ref() == Some(name),
                }
        });
        own.with_context(|| {
            let all =
                ports.map(|it| format!("{}/{}", it.port, it.protocol.as_deref().unwrap_or("TCP")));
            format!(
                "the Service {key} has no such {protocol} port; it has {}",
                listed(all)
            )
        })
    }

    fn at(&self, place: &Place, protocol: Protocol) -> Result<u16> {
        let named = place.holder.iter().flat_map(|holder| &holder.named_ports);
        match self {
            Self::Number(number) => Ok(*number),
            Self::Named(name) => (named
                .into_iter()
                .find(|it| *it.name == **name && it.protocol == protocol))
            .map(|it| it.number)
            .with_context(|| {
                format!(
                    "{} has no {protocol} port named {name:?}; give its number",
                    place.name
                )
            }),
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Named(name) => name.fmt(f),
        }
    }
}

/// What a name stands for, in either family.
#[derive(Clone)]
pub struct Place {
    pub name: String,
    addresses: Vec<IpAddr>,
    holder: Option<Arc<Holder>>,
    /// Empty if it is unknown, or if it is outside the cluster.
    pub node: String,
    /// A node, or a pod on the host network.
    pub is_host: bool,
}

impl Place {
    fn of(name: &str, object: &Object, snapshot: &Snapshot) -> Self {
        let is_host = object.holder.as_ref().is_none_or(Holder::is_node);
        let node = if object.holder.is_some() && is_host {
            name
        } else {
            &object.node
        };
        let of_node = || snapshot.nodes.get(node)?.holder.clone();
        let holder = object.holder.clone().or_else(of_node).map(Arc::new);
        Self {
            name: name.into(),
            addresses: holder.iter().flat_map(|it| it.addresses.to_vec()).collect(),
            holder,
            node: node.into(),
            is_host,
        }
    }

    /// A pod that has not started gets a reserved address, so only blocks such as 0.0.0.0/0 match it.
    pub fn end(&self, family: Family, made_up: u8) -> End {
        let own = self.addresses.iter().copied().find(|&it| family.has(it));
        let reserved = family.pick(
            Ipv4Addr::new(240, 0, 0, made_up).into(),
            Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, made_up.into()).into(),
        );
        End {
            name: self.name.clone(),
            address: own.unwrap_or(reserved),
            holder: self.holder.clone(),
        }
    }

    pub fn has_address(&self) -> bool {
        !self.addresses.is_empty()
    }

    /// IPv4 where both have it.
    pub fn family_with(&self, other: &Self) -> Result<Family> {
        let has = |place: &Self, family: Family| {
            !place.has_address() || place.addresses.iter().any(|&it| family.has(it))
        };
        (Family::ALL
            .into_iter()
            .find(|&family| has(self, family) && has(other, family)))
        .with_context(|| {
            format!(
                "{} and {} have no IP family in common",
                self.name, other.name
            )
        })
    }
}

fn holder_of(address: IpAddr, snapshot: &Snapshot) -> Option<(&String, &Object)> {
    let all = snapshot.pods.iter().chain(&snapshot.nodes);
    let holding = all.filter(|(_, it)| {
        it.holder
            .as_ref()
            .is_some_and(|it| it.addresses.contains(&address))
    });
    holding.max_by_key(|(_, it)| it.holder.as_ref().map(|it| it.precedence))
}

pub fn place(name: &Name, snapshot: &Snapshot) -> Result<Place> {
    match name {
        Name::Address(address) => Ok(Place {
            addresses: vec![*address],
            ..match holder_of(*address, snapshot) {
                Some((name, object)) => Place::of(name, object, snapshot),
                None => Place {
                    name: address.to_string(),
                    addresses: Vec::new(),
                    holder: None,
                    node: String::new(),
                    is_host: false,
                },
            }
        }),
        Name::Pod(namespace, name) => {
            let key = format!("{namespace}/{name}");
            let Some(object) = snapshot.pods.get(&key) else {
                let alike = Vec::from_iter(
                    snapshot
                        .pods
                        .keys()
                        .filter(|it| it.contains(name.as_str()))
                        .take(5),
                );
                match alike.is_empty() {
                    true => {
                        bail!("there is no pod {key}; give one as NAMESPACE/POD, or an address")
                    }
                    false => bail!("there is no pod {key}; did you mean {}?", listed(alike)),
                }
            };
            ensure!(
                !object.is_finished,
                "the pod {key} has finished, and has no address; give a running one"
            );
            Ok(Place::of(&key, object, snapshot))
        }
        Name::Service(namespace, name) => {
            bail!("svc/{namespace}/{name} opens no connections; give one of its pods")
        }
    }
}

/// Each pod that a connection may reach, with its port there. Policy applies after a Service's translation.
pub fn destinations(
    name: &Name,
    port: &Port,
    protocol: Protocol,
    snapshot: &Snapshot,
) -> Result<Vec<(Place, u16)>> {
    let Name::Service(namespace, name) = name else {
        let place = place(name, snapshot)?;
        let port = port.at(&place, protocol)?;
        return Ok(vec![(place, port)]);
    };
    let key = format!("{namespace}/{name}");
    let spec =
        (snapshot.services.get(&key).and_then(|it| it.spec.as_ref())).with_context(|| {
            format!("there is no Service {key}; `kubectl get services -A` lists them")
        })?;
    let own = port.of_service(&key, spec, protocol)?;
    let target = match own
        .target_port
        .clone()
        .unwrap_or(IntOrString::Int(own.port))
    {
        IntOrString::Int(number) => {
            Port::Number(number.try_into().context("its targetPort is not a port")?)
        }
        IntOrString::String(name) => Port::Named(name),
    };
    let selector = spec.selector.as_ref().filter(|it| !it.is_empty());
    let selector = selector
        .with_context(|| format!("the Service {key} has no selector; give a backend's address"))?;
    let backends = snapshot.pods.iter().filter(|(_, object)| {
        object.holder.as_ref().is_some_and(|pod| {
            *pod.namespace == **namespace
                && selector
                    .iter()
                    .all(|(key, value)| pod.labels.get(key) == Some(value))
        })
    });
    let found = Vec::from_iter(backends.filter_map(|(name, object)| {
        let place = Place::of(name, object, snapshot);
        target.at(&place, protocol).ok().map(|port| (place, port))
    }));
    ensure!(
        !found.is_empty(),
        "the Service {key} selects no pod that has its target port; give a pod or an address"
    );
    Ok(found)
}
