//! Reports a pod on this node that runs flanneld. The agent's own pod cannot see its process.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use kube::api::DynamicObject;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Client, ResourceExt};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::kernel::files;
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::config::Config;
use crate::model::flannel::{DAEMON, still_runs};
use crate::model::problem::Problem;
use crate::source::api::dynamic;

const POLL: Duration = Duration::from_secs(2);

pub async fn run(client: Client, config: Config, cluster: watch::Sender<Cluster>) {
    // flanneld's pod installs a CNI configuration first. Nodes with none spare the server a watch.
    while !has_other_network(&config) {
        sleep(POLL).await;
    }
    let selector = format!("spec.nodeName={}", config.node_name);
    let options = watcher::Config::default().fields(&selector).timeout(60);
    let events = watcher::watcher(dynamic(&client, "v1", "pods"), options);
    let mut events = events.default_backoff().boxed();
    let mut found = BTreeMap::new();
    while let Some(event) = events.next().await {
        let key = |pod: &DynamicObject| (pod.namespace(), pod.name_any());
        let is_listing = matches!(event, Ok(Event::Init | Event::InitApply(_)));
        match event {
            Ok(Event::Init) => found.clear(),
            Ok(Event::InitApply(pod) | Event::Apply(pod)) => match problem(&pod, &config.node_name)
            {
                Some(problem) => _ = found.insert(key(&pod), problem),
                None => _ = found.remove(&key(&pod)),
            },
            Ok(Event::Delete(pod)) => _ = found.remove(&key(&pod)),
            Ok(Event::InitDone) => {}
            // The other watch of this node's pods fails alike, and reports why.
            Err(_) => continue,
        }
        if !is_listing {
            let first = found.values().next().cloned();
            cluster.send_if_modified(|cluster| cluster.replace_problems(is_about_it, first));
        }
    }
}

pub fn is_about_it(problem: &Problem) -> bool {
    problem.code == Code::FlanneldRunning.name()
}

fn has_other_network(config: &Config) -> bool {
    let entries = files::list(&config.paths.cni_conf_dir).unwrap_or_default();
    (entries.iter()).any(|(name, path)| !name.starts_with('.') && *path != config.paths.cni_conf())
}

fn problem(pod: &DynamicObject, node: &str) -> Option<Problem> {
    let spec = &pod.data["spec"];
    let is_live = spec["hostNetwork"] == true && pod.data["status"]["phase"] == "Running";
    (is_live && spec["containers"].as_array()?.iter().any(runs_flanneld)).then_some(())?;
    let namespace = pod.namespace().unwrap_or_default();
    let mut owners = pod.owner_references().iter();
    let remedy = match owners.find(|owner| owner.kind == "DaemonSet") {
        Some(owner) => format!(
            "delete the DaemonSet {namespace}/{}, or give it a nodeSelector that leaves out {node}",
            owner.name
        ),
        None => "delete that pod, and whatever starts it".to_owned(),
    };
    Some(still_runs(
        &format!("pod {namespace}/{}", pod.name_any()),
        remedy + "; then restart overlay's pod on this node",
    ))
}

/// With no command it is the image's entry point, and every stock manifest gives that name.
fn runs_flanneld(container: &Value) -> bool {
    let words = ["command", "args"].map(|key| container[key].as_array());
    let mut words = (words.into_iter().flatten().flatten())
        .filter_map(Value::as_str)
        .flat_map(str::split_whitespace);
    words.any(|word| word.rsplit('/').next() == Some(DAEMON))
        || container["command"].is_null() && container["name"] == "kube-flannel"
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_container_is_known_by_what_it_runs() {
        for (container, expected) in [
            (
                json!({"name": "a", "command": ["/opt/bin/flanneld", "--ip-masq"]}),
                true,
            ),
            (
                json!({"name": "a", "command": ["sh", "-c"], "args": ["exec flanneld -v 1"]}),
                true,
            ),
            (json!({"name": "kube-flannel", "args": ["--ip-masq"]}), true),
            (
                json!({"name": "kube-flannel", "command": ["sleep", "infinity"]}),
                false,
            ),
            (
                json!({"name": "a", "command": ["tail", "/var/log/flanneld.log"]}),
                false,
            ),
        ] {
            assert_eq!(runs_flanneld(&container), expected, "{container}");
        }
    }
}
