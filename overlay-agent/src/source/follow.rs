//! Keeps one [`Listing`] equal to one kind of API object.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::model::cluster::{Cluster, Failure, Listing};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const SLOWEST_RETRY: Duration = Duration::from_secs(5);
/// For a kind that the cluster does not have or does not show us, which is often for good.
const SLOWEST_RETRY_IF_REFUSED: Duration = Duration::from_secs(60);

pub struct Follower<K, T> {
    /// Tried in turn, for a kind that has moved between API groups.
    pub apis: Vec<Api<K>>,
    pub field_selector: Option<String>,
    /// `None` leaves the object out.
    pub read: fn(K) -> Option<T>,
    pub listing: fn(&mut Cluster) -> &mut Listing<T>,
}

impl<K, T> Follower<K, T>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    T: PartialEq,
{
    /// Publishes every change that `read` lets through; a status heartbeat is none.
    pub async fn run(self, cluster: watch::Sender<Cluster>) {
        let mut retry = FIRST_RETRY;
        loop {
            let mut failure = Failure::NotInstalled;
            for api in &self.apis {
                failure = self.watch(api, &cluster, &mut retry).await;
                if failure != Failure::NotInstalled {
                    break;
                }
            }
            tracing::debug!(
                "watching {} failed: {failure:?}",
                self.apis[0].resource_url()
            );
            let slowest = match failure {
                Failure::Unavailable(_) => SLOWEST_RETRY,
                _ => SLOWEST_RETRY_IF_REFUSED,
            };
            cluster.send_if_modified(|cluster| {
                let listing = (self.listing)(cluster);
                if failure == Failure::NotInstalled {
                    listing.items = None;
                }
                // The first error of a kind says the most, and one report is enough.
                let held = listing.failure.as_ref().map(std::mem::discriminant);
                // An outage does not undo the answer that a kind is absent or forbidden.
                let keeps_refusal = listing.items.is_none()
                    && listing.has_answered()
                    && matches!(failure, Failure::Unavailable(_));
                let is_new = held != Some(std::mem::discriminant(&failure)) && !keeps_refusal;
                if is_new {
                    listing.failure = Some(failure);
                }
                is_new
            });
            sleep(retry).await;
            retry = slowest.min(retry * 2);
        }
    }

    /// Lists, then watches until something fails. A resumed watch would be silent until an object
    /// changes, so only a new listing can show that the API is back.
    async fn watch(
        &self,
        api: &Api<K>,
        cluster: &watch::Sender<Cluster>,
        retry: &mut Duration,
    ) -> Failure {
        let config = watcher::Config {
            field_selector: self.field_selector.clone(),
            // Bounds the memory that a page of Nodes takes.
            page_size: Some(250),
            timeout: Some(60),
            ..Default::default()
        };
        let mut events = watcher::watcher(api.clone(), config).boxed();
        let mut listed = BTreeMap::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => {
                    let key = key(&object);
                    listed.extend((self.read)(object).map(|item| (key, item)));
                }
                Ok(Event::InitDone) => {
                    *retry = FIRST_RETRY;
                    let fresh = Listing::of(std::mem::take(&mut listed));
                    cluster.send_if_modified(|cluster| {
                        let listing = (self.listing)(cluster);
                        std::mem::replace(listing, fresh) != *listing
                    });
                }
                Ok(Event::Apply(object)) => self.set(cluster, key(&object), (self.read)(object)),
                Ok(Event::Delete(object)) => self.set(cluster, key(&object), None),
                // The API has forgotten where the watch was. The watcher lists again by itself.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                Err(error) => return failure(&error),
            }
        }
        Failure::Unavailable("the watch ended".into())
    }

    fn set(&self, cluster: &watch::Sender<Cluster>, key: String, item: Option<T>) {
        cluster.send_if_modified(|cluster| {
            let items = (self.listing)(cluster).items.get_or_insert_default();
            let changed = items.get(&key) != item.as_ref();
            match item {
                Some(item) => items.insert(key, item),
                None => items.remove(&key),
            };
            changed
        });
    }
}

fn key(object: &impl Resource) -> String {
    match object.namespace() {
        Some(namespace) => format!("{namespace}/{}", object.name_any()),
        None => object.name_any(),
    }
}

fn failure(error: &watcher::Error) -> Failure {
    use watcher::Error::{InitialListFailed, WatchError, WatchStartFailed};
    let status = match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchError(status) => status,
        other => return Failure::Unavailable(other.to_string()),
    };
    match status.code {
        404 => Failure::NotInstalled,
        403 => Failure::Forbidden(status.message.clone()),
        _ => Failure::Unavailable(status.message.clone()),
    }
}
