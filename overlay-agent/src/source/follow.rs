//! Keeps one [`Listing`] equal to one kind of API object.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::mem::take;
use std::time::Duration;

use futures::StreamExt;
use kube::client::Body;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tower::BoxError;

use super::node_json::NodeObject;
use super::tracker::{Fault, Tracker};
use crate::model::cluster::{Cluster, Listing};

/// How long the API server may take to begin its answer.
const WATCH_TIMEOUT: Duration = Duration::from_secs(10);
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// A watch works once it has been open this long: the server sends missed events and errors first.
const CATCH_UP: Duration = Duration::from_secs(1);

type Apis<K> = Box<dyn Fn(&Client) -> Vec<Api<K>> + Send + Sync>;
type Place<S, T> = Box<dyn Fn(&mut S) -> &mut Listing<T> + Send + Sync>;
/// Returns whether it changed the listing.
type Amend<T> = Box<dyn Fn(&mut Listing<T>) -> bool + Send + Sync>;

/// The listing is a part of an `S`.
pub struct Follower<K, T, S = Cluster> {
    /// Tried in turn, for a kind that has moved between API groups.
    pub apis: Apis<K>,
    pub field_selector: Option<String>,
    pub label_selector: Option<&'static str>,
    /// `None` leaves the object out.
    pub read: Box<dyn Fn(K) -> Option<T> + Send + Sync>,
    pub listing: Place<S, T>,
    pub when_stale: WhenStale,
}

/// What becomes of the last list when the watch keeps failing.
#[derive(PartialEq)]
pub enum WhenStale {
    Keep,
    /// It becomes unknown, unless the whole API is down. A request for this Node tells.
    FailClosed {
        probe_node: String,
    },
}

/// A [`Follower`] at work.
struct Running<K, T, S> {
    follower: Follower<K, T, S>,
    client: Client,
    state: watch::Sender<S>,
    amend: Amend<T>,
    tracker: Tracker<T>,
    /// Changes whenever the server accepts a watch request.
    accepted: watch::Receiver<()>,
}

impl<K, T, S> Follower<K, T, S>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    T: PartialEq,
{
    /// One that follows every object, and keeps its last list when the watch fails.
    pub fn keeping(
        apis: impl Fn(&Client) -> Vec<Api<K>> + Send + Sync + 'static,
        read: impl Fn(K) -> Option<T> + Send + Sync + 'static,
        listing: impl Fn(&mut S) -> &mut Listing<T> + Send + Sync + 'static,
    ) -> Self {
        Self {
            apis: Box::new(apis),
            field_selector: None,
            label_selector: None,
            read: Box::new(read),
            listing: Box::new(listing),
            when_stale: WhenStale::Keep,
        }
    }

    /// Publishes every change that `read` lets through; a status heartbeat is none.
    pub async fn run(self, client: Client, state: watch::Sender<S>) {
        self.run_amended(client, state, Box::new(|_| false)).await;
    }

    /// Nobody sees a change before `amend` has added what else belongs in the listing.
    pub async fn run_amended(self, client: Client, state: watch::Sender<S>, amend: Amend<T>) {
        let (on_accepted, accepted) = watch::channel(());
        let apis = (self.apis)(&observed(client.clone(), on_accepted));
        let mut running = Running {
            tracker: Tracker::new(self.when_stale != WhenStale::Keep),
            follower: self,
            client,
            state,
            amend,
            accepted,
        };
        loop {
            let mut fault = Some(Fault::NotInstalled);
            for api in &apis {
                fault = running.list_and_watch(api.clone()).await;
                if fault != Some(Fault::NotInstalled) {
                    break;
                }
            }
            running.back_off(fault).await;
        }
    }
}

impl<K, T, S> Running<K, T, S>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    T: PartialEq,
{
    /// Returns when the watch cannot be resumed; with no fault if it has only expired.
    async fn list_and_watch(&mut self, api: Api<K>) -> Option<Fault> {
        let config = watcher::Config {
            field_selector: self.follower.field_selector.clone(),
            label_selector: self.follower.label_selector.map(Into::into),
            // Bounds the memory that a page of Nodes takes.
            page_size: Some(250),
            // The server checks permissions only when a watch starts.
            timeout: Some(60),
            ..Default::default()
        };
        let url = api.resource_url().to_owned();
        let mut events = watcher::watcher(api, config).boxed();
        let mut listed = BTreeMap::new();
        let mut caught_up_at = None;
        loop {
            let event = tokio::select! {
                event = events.next() => event?,
                Ok(()) = self.accepted.changed() => {
                    caught_up_at = Some(Instant::now() + CATCH_UP);
                    continue;
                }
                Some(()) = async { sleep_until(caught_up_at?).await; Some(()) } => {
                    caught_up_at = None;
                    self.update(Tracker::watching);
                    continue;
                }
            };
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => {
                    let key = key(&object);
                    listed.extend((self.follower.read)(object).map(|item| (key, item)));
                }
                Ok(Event::InitDone) => {
                    self.update(|tracker, listing| tracker.listed(listing, take(&mut listed)));
                }
                Ok(Event::Apply(object)) => {
                    let (key, item) = (key(&object), (self.follower.read)(object));
                    self.update(|tracker, listing| tracker.set(listing, key, item));
                }
                Ok(Event::Delete(object)) => {
                    self.update(|tracker, listing| tracker.set(listing, key(&object), None));
                }
                Err(error) => {
                    tracing::debug!("watching {url} failed: {error}");
                    self.accepted.mark_unchanged();
                    caught_up_at = None;
                    if !can_resume(&error) {
                        return fault(&error);
                    }
                    self.back_off(fault(&error)).await;
                }
            }
        }
    }

    fn update(&mut self, change: impl FnOnce(&mut Tracker<T>, &mut Listing<T>) -> bool) {
        self.state.send_if_modified(|state| {
            let listing = (self.follower.listing)(state);
            change(&mut self.tracker, listing) | (self.amend)(listing)
        });
    }

    /// Reports the fault, and waits until the next attempt is due.
    async fn back_off(&mut self, fault: Option<Fault>) {
        let fault = match (fault, &self.follower.when_stale) {
            (Some(fault), WhenStale::FailClosed { probe_node }) => {
                Some(unless_api_is_up(fault, &self.client, probe_node).await)
            }
            (fault, _) => fault,
        };
        let (now, mut delay) = (Instant::now().into_std(), Duration::ZERO);
        self.update(|tracker, listing| {
            let changed = fault.is_some_and(|fault| tracker.failed(listing, fault, now));
            delay = tracker.next_retry(listing);
            changed
        });
        sleep(delay).await;
    }
}

/// Adds what kube's watcher hides: that a resumed watch is open, though silent until an object
/// changes, and that a request hangs or is being retried.
fn observed(client: Client, on_accepted: watch::Sender<()>) -> Client {
    let namespace = client.default_namespace().to_owned();
    let send = move |request: hyper::Request<Body>| {
        let (client, on_accepted) = (client.clone(), on_accepted.clone());
        let mut query = request.uri().query().unwrap_or_default().split('&');
        let is_watch = query.any(|pair| pair == "watch=true");
        let limit = if is_watch {
            WATCH_TIMEOUT
        } else {
            LIST_TIMEOUT
        };
        async move {
            let response = timeout(limit, client.send(request)).await;
            let response =
                response.map_err(|_| format!("no answer in {} s", limit.as_secs()))??;
            if is_watch && response.status().is_success() {
                on_accepted.send_replace(());
            }
            Ok::<_, BoxError>(response)
        }
    };
    Client::new(tower::service_fn(send), namespace)
}

/// A server that answers other requests is not unreachable, but failing.
pub async fn unless_api_is_up(fault: Fault, client: &Client, probe_node: &str) -> Fault {
    match fault {
        Fault::Unreachable(why) if is_api_up(client, probe_node).await => Fault::Failing(why),
        fault => fault,
    }
}

/// A refusal is an answer too. The Nodes' own watch can take a minute to notice a dead server.
async fn is_api_up(client: &Client, node: &str) -> bool {
    let nodes = Api::<NodeObject>::all(client.clone());
    match timeout(PROBE_TIMEOUT, nodes.get(node)).await {
        Ok(Err(kube::Error::Api(status))) => matches!(status.code, 401 | 403 | 404),
        answer => matches!(answer, Ok(Ok(_))),
    }
}

fn key(object: &impl Resource) -> String {
    match object.namespace() {
        Some(namespace) => format!("{namespace}/{}", object.name_any()),
        None => object.name_any(),
    }
}

/// Whether no event was lost, and the server may still know where the watch was.
fn can_resume(error: &watcher::Error) -> bool {
    use watcher::Error::{WatchFailed, WatchStartFailed};
    match error {
        WatchStartFailed(kube::Error::Api(status)) => !matches!(status.code, 404 | 410),
        WatchStartFailed(_) | WatchFailed(kube::Error::ReadEvents(_)) => true,
        _ => false,
    }
}

/// `None` for a watch that has expired, which is routine.
pub fn fault(error: &watcher::Error) -> Option<Fault> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    let status = match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchFailed(kube::Error::Api(status))
        | WatchError(status) => status,
        other => {
            // The outer errors only name the layers of the client.
            let cause = anyhow::Chain::new(other).last().unwrap_or(other);
            return Some(Fault::Unreachable(cause.to_string()));
        }
    };
    Some(match status.code {
        410 => return None,
        404 => Fault::NotInstalled,
        403 => Fault::Forbidden(status.message.clone()),
        401 => Fault::Failing("the API server rejects the token or certificate (401)".into()),
        code => Fault::Unreachable(format!("{} ({code})", status.message.trim())),
    })
}
