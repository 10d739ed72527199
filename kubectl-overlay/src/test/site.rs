//! The test's namespace, with two pods and a Service for each node, and a policy.

use std::cell::Cell;
use std::fmt::Debug;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Event, Namespace, Pod, Service, ServiceAccount};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, Resource, ResourceExt};
use overlay_agent::desk::trial::PORT;
use overlay_agent::model::subnet::counted;
use overlay_agent::source::api::NAMESPACE;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};
use tokio::time::sleep;

use crate::answers::Status;
use crate::api::{self, timely};
use crate::exec::Place;
use crate::fleet::{Fleet, Member};
use crate::{interrupt, screen};

const NAME: &str = "overlay-test";
const CONTAINER: &str = "test";
const POLL: Duration = Duration::from_millis(500);
const START_TIMEOUT: Duration = Duration::from_secs(90);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(90);
/// The pods end by themselves if this program is killed.
const LIFETIME_SECONDS: u32 = 1800;

pub struct Site<'a> {
    pub fleet: &'a Fleet,
    namespace: String,
    /// A request that was cut off may still have made it.
    may_exist: Cell<bool>,
}

/// What runs on one node.
pub struct Station<'a> {
    pub member: &'a Member,
    pub agent: Status,
    /// The name of the open pod, which sends the checks and backs the Service.
    pub pod: String,
    pub open: Vec<IpAddr>,
    /// The pod under the policy.
    pub guarded: Vec<IpAddr>,
    pub cluster_ips: Vec<IpAddr>,
    /// For TCP and UDP.
    pub node_ports: [u16; 2],
}

fn parsed<'a>(texts: impl IntoIterator<Item = &'a String>) -> Vec<IpAddr> {
    texts.into_iter().filter_map(|it| it.parse().ok()).collect()
}

/// Empty until it runs.
fn addresses(pod: &Pod) -> Vec<IpAddr> {
    let running = pod
        .status
        .iter()
        .filter(|it| it.phase.as_deref() == Some("Running"));
    parsed(
        running
            .flat_map(|it| it.pod_ips.iter().flatten())
            .map(|it| &it.ip),
    )
}

fn has_failed(pod: &Pod) -> bool {
    pod.status
        .as_ref()
        .is_some_and(|it| it.phase.as_deref() == Some("Failed"))
}

impl<'a> Site<'a> {
    pub fn new(fleet: &'a Fleet) -> Self {
        let suffix = String::from_iter((0..6).map(|_| fastrand::lowercase()));
        Self {
            fleet,
            namespace: format!("{NAME}-{suffix}"),
            may_exist: Cell::new(false),
        }
    }

    fn namespaces(&self) -> Api<Namespace> {
        Api::all(self.fleet.connection.client.clone())
    }

    pub fn pod<'s>(&self, station: &'s Station) -> Place<'s> {
        Place {
            pods: self.fleet.connection.within(&self.namespace),
            pod: &station.pod,
            container: CONTAINER,
        }
    }

    async fn create<K>(&self, name: &str, mut object: Value) -> Result<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
            + Clone
            + Debug
            + Serialize
            + DeserializeOwned,
    {
        object["metadata"]["name"] = name.into();
        let api = self.fleet.connection.within(&self.namespace);
        timely(api.create(&PostParams::default(), &from_value(object)?)).await
    }

    /// Returns the stations that came up, and why the others did not.
    pub async fn build(
        &self,
        agents: Vec<(&'a Member, Status)>,
    ) -> Result<(Vec<Station<'a>>, Vec<String>)> {
        screen::note(&format!(
            "Starting {} in the namespace {}.",
            counted(2 * agents.len() as u128, "pod"),
            self.namespace
        ));
        // A service mesh's proxy would answer in the pods' place.
        let labels = json!({ "app.kubernetes.io/name": NAME, "istio-injection": "disabled" });
        let namespace =
            from_value(json!({ "metadata": { "name": self.namespace, "labels": labels } }))?;
        self.may_exist.set(true);
        (timely(self.namespaces().create(&PostParams::default(), &namespace)).await)
            .inspect_err(|error| self.may_exist.set(!api::is_refusal(error)))?;
        self.create::<ServiceAccount>(NAME, json!({ "automountServiceAccountToken": false }))
            .await?;
        let ports = ["TCP", "UDP"]
            .map(|it| json!({ "name": it.to_lowercase(), "protocol": it, "port": PORT }));
        let rule = json!({ "from": [{ "podSelector": {} }], "ports": ports });
        let policy =
            json!({ "podSelector": { "matchLabels": { "role": "guarded" } }, "ingress": [rule] });
        self.create::<NetworkPolicy>(NAME, json!({ "spec": policy }))
            .await?;

        let mut services = Vec::new();
        for (number, (member, _)) in agents.iter().enumerate() {
            let image = self.image_on(member).await?;
            for role in ["open", "guarded"] {
                self.create::<Pod>(
                    &format!("{role}-{number}"),
                    pod(role, number, &member.name, &image),
                )
                .await?;
            }
            let selector = json!({ "role": "open", "station": number.to_string() });
            let spec = json!({ "type": "NodePort", "ipFamilyPolicy": "PreferDualStack", "selector": selector, "ports": ports });
            let service: Service = self
                .create(&format!("open-{number}"), json!({ "spec": spec }))
                .await?;
            services.push(service.spec.unwrap_or_default());
        }

        let pods = self.wait_for_pods().await?;
        let (mut stations, mut errors) = (Vec::new(), Vec::new());
        for (number, ((member, agent), service)) in agents.into_iter().zip(services).enumerate() {
            let names = ["open", "guarded"].map(|role| format!("{role}-{number}"));
            let [open, guarded] = names.each_ref().map(|name| {
                Vec::from_iter(
                    pods.iter()
                        .filter(|it| it.name_any() == *name)
                        .flat_map(addresses),
                )
            });
            if open.is_empty() || guarded.is_empty() {
                let why = self
                    .why_not_running(&names[usize::from(!open.is_empty())])
                    .await;
                errors.push(format!("a pod did not start on {}: {why}", member.name));
                continue;
            }
            let node_port =
                |at: usize| u16::try_from(service.ports.as_ref()?.get(at)?.node_port?).ok();
            let node_ports = node_port(0)
                .zip(node_port(1))
                .context("the Service got no NodePort")?
                .into();
            let ([pod, _], cluster_ips) = (names, parsed(service.cluster_ips.iter().flatten()));
            stations.push(Station {
                member,
                agent,
                pod,
                open,
                guarded,
                cluster_ips,
                node_ports,
            });
        }
        Ok((stations, errors))
    }

    /// The one that its agent runs, which the node therefore has.
    async fn image_on(&self, member: &Member) -> Result<String> {
        let pod = timely(
            self.fleet
                .connection
                .within::<Pod>(NAMESPACE)
                .get(self.fleet.agent(member)?.pod),
        )
        .await?;
        let mut containers = pod.spec.into_iter().flat_map(|it| it.containers);
        containers
            .find(|it| it.name == api::CONTAINER)
            .and_then(|it| it.image)
            .context("the agent's pod has no image")
    }

    async fn wait_for_pods(&self) -> Result<Vec<Pod>> {
        let (api, began) = (
            self.fleet.connection.within::<Pod>(&self.namespace),
            Instant::now(),
        );
        loop {
            let pods = api::list(&api, "").await?;
            let settled = pods
                .iter()
                .filter(|it| has_failed(it) || !addresses(it).is_empty())
                .count();
            screen::progress("Pods started", settled, pods.len());
            if settled == pods.len() || began.elapsed() > START_TIMEOUT {
                return Ok(pods);
            }
            sleep(POLL).await;
        }
    }

    async fn why_not_running(&self, pod: &str) -> String {
        let events = self.fleet.connection.within::<Event>(&self.namespace);
        let warnings = api::list(&events, &format!("involvedObject.name={pod},type=Warning")).await;
        let last = warnings
            .into_iter()
            .flatten()
            .max_by_key(|it| it.last_timestamp.clone());
        (last.and_then(|it| it.message)).unwrap_or(
            "its kubelet gave no reason; if the agents are older than this plugin, upgrade them"
                .into(),
        )
    }

    /// A name that the cluster's DNS must know, with its address. `None` if it has no DNS.
    pub async fn name_to_resolve(&self) -> Result<Option<(String, IpAddr)>> {
        let connection = &self.fleet.connection;
        let selection = ListParams::default().labels("k8s-app in (kube-dns, coredns)");
        if timely(connection.within::<Service>("kube-system").list(&selection))
            .await?
            .items
            .is_empty()
        {
            return Ok(None);
        }
        let service = timely(connection.within::<Service>("default").get("kubernetes")).await?;
        let address = parsed(service.spec.iter().flat_map(|it| &it.cluster_ip)).pop();
        Ok(address.map(|it| ("kubernetes.default.svc".into(), it)))
    }

    /// Another Ctrl-C ends the wait, and the API server goes on with the removal.
    pub async fn remove(&self) -> Result<()> {
        if !self.may_exist.get() {
            return Ok(());
        }
        let (name, namespaces, began) = (&self.namespace, self.namespaces(), Instant::now());
        screen::note(&format!("Removing the namespace {name}."));
        let left = || {
            format!(
                "the namespace {name} is left; remove it with `kubectl delete namespace {name}`"
            )
        };
        let interrupted = interrupt::listen()?;
        let deleted = timely(namespaces.delete(name, &DeleteParams::default())).await;
        let gone = async {
            while timely(namespaces.get_opt(name)).await?.is_some() {
                if deleted.is_err() || began.elapsed() > REMOVAL_TIMEOUT {
                    deleted?;
                    bail!(
                        "it was still terminating after {} s",
                        REMOVAL_TIMEOUT.as_secs()
                    );
                }
                sleep(POLL).await;
            }
            Ok(())
        };
        tokio::select! {
            gone = gone => gone.with_context(left),
            () = interrupted => Ok(()),
        }
    }
}

/// It passes the `restricted` Pod Security Standard.
fn pod(role: &str, station: usize, node: &str, image: &str) -> Value {
    json!({
        "metadata": { "labels": { "role": role, "station": station.to_string() } },
        "spec": {
            "nodeName": node,
            "tolerations": [{ "operator": "Exists" }],
            "serviceAccountName": NAME,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": LIFETIME_SECONDS,
            "terminationGracePeriodSeconds": 1,
            "enableServiceLinks": false,
            "securityContext": { "runAsNonRoot": true, "runAsUser": 65534, "seccompProfile": { "type": "RuntimeDefault" } },
            "containers": [{
                "name": CONTAINER,
                "image": image,
                "imagePullPolicy": "Never",
                "command": ["overlayctl", "test-pod", "serve"],
                "securityContext": { "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": { "drop": ["ALL"] } },
            }],
        },
    })
}
