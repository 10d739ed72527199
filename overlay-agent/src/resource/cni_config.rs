//! The CNI configuration. It comes last: the kubelet takes it as the sign that the node can run pods.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    Context, Failures, Kind, Reaction, Resource, RowDiff, Rows, cni_plugins, pod_setup, pods,
};
use crate::kernel::child;
use crate::kernel::events::HostChange;
use crate::kernel::files::{self, Durability};
use crate::kernel::runtime::unblock;
use crate::model::lease::{Delegate, NETWORK_NAME};
use crate::model::paths::{PLUGIN_NAME, Paths};

/// The plugins that follow ours where they are installed, each with its capability.
const CHAINED: [(&str, &str); 2] = [("portmap", "portMappings"), ("bandwidth", "bandwidth")];
/// Every runtime and every release of the chained plugins accepts the first. A runtime that knows
/// `cniVersions` takes the newest, and from 1.1.0 calls STATUS and GC.
const VERSIONS: [&str; 3] = ["0.4.0", "1.0.0", "1.1.0"];
const VERSION_DEADLINE: Duration = Duration::from_secs(5);

pub static KIND: Kind = Kind {
    needs: &[&pod_setup::KIND, &cni_plugins::KIND],
    ..Kind::named("CNI files")
};

#[derive(Default)]
pub struct CniConfig {
    /// Asking costs a process for each plugin, so the answer is kept until one changes.
    versions: Mutex<Option<(Stamps, Vec<&'static str>)>>,
}

/// The inode and change time of each chained plugin.
type Stamps = [Option<(u64, i64, i64)>; CHAINED.len()];

fn stamps(paths: &Paths) -> Stamps {
    CHAINED.map(|(plugin, _)| {
        let file = fs::metadata(paths.cni_bin_dir.join(plugin)).ok()?;
        Some((file.ino(), file.ctime(), file.ctime_nsec()))
    })
}

impl CniConfig {
    fn known_versions(&self, paths: &Paths) -> Option<Vec<&'static str>> {
        let (asked, versions) = self.versions.lock().clone()?;
        (asked == stamps(paths)).then_some(versions)
    }
}

impl Resource for CniConfig {
    type Key = ();
    type Value = String;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        if cx.desired.local.is_none() {
            return Ok(None);
        }
        let paths = cx.config.paths.clone();
        let versions = match self.known_versions(&paths) {
            Some(versions) => versions,
            None => {
                let (stamps, versions) =
                    unblock(move || (stamps(&paths), shared_versions(&paths))).await;
                *self.versions.lock() = Some((stamps, versions.clone()));
                versions
            }
        };
        Ok(Some(
            [(
                (),
                text(&cx.config.paths, cx.desired.delegate.as_ref(), &versions),
            )]
            .into(),
        ))
    }

    async fn read(&self, cx: &Context, wanted: &Rows<Self>) -> Result<Rows<Self>> {
        let mut held = wanted.clone();
        held.retain(|(), text| {
            files::holds(&cx.config.paths.cni_conf(), text.as_bytes()).unwrap_or(false)
        });
        Ok(held)
    }

    async fn write(
        &self,
        cx: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        for ((), text) in diff.write.clone() {
            let paths = cx.config.paths.clone();
            unblock(move || save(&paths, &text)).await?;
        }
        Ok(Vec::new())
    }

    async fn may_have_drifted(&self, cx: &Context) -> bool {
        let paths = &cx.config.paths;
        !files::has_content(&paths.cni_conf()) || self.known_versions(paths).is_none()
    }

    fn react(&self, change: &HostChange, _: &Rows<Self>) -> Reaction {
        pods::react(change)
    }
}

/// Those that every chained plugin says it speaks. A runtime does not ask, and every ADD would fail.
pub fn shared_versions(paths: &Paths) -> Vec<&'static str> {
    let plugins = CHAINED.map(|(plugin, _)| paths.cni_bin_dir.join(plugin));
    let answers = Vec::from_iter(
        plugins
            .iter()
            .filter(|path| path.exists())
            .map(|path| versions_of(path)),
    );
    let is_shared = |version: &&str| {
        answers
            .iter()
            .all(|spoken| spoken.iter().any(|v| v == version))
    };
    [VERSIONS[0]]
        .into_iter()
        .chain(VERSIONS[1..].iter().copied().filter(is_shared))
        .collect()
}

fn versions_of(plugin: &Path) -> Vec<Value> {
    let mut command = Command::new(plugin);
    command.env("CNI_COMMAND", "VERSION");
    let input = json!({"cniVersion": VERSIONS[0]}).to_string();
    let output =
        child::run(command, input.as_bytes(), VERSION_DEADLINE).map(|output| output.stdout);
    let answer: Value = serde_json::from_slice(&output.unwrap_or_default()).unwrap_or_default();
    answer["supportedVersions"]
        .as_array()
        .cloned()
        .unwrap_or_default()
}

pub fn text(paths: &Paths, delegate: Option<&Delegate>, versions: &[&str]) -> String {
    let mut plugins = vec![json!({
        "type": PLUGIN_NAME,
        "stateDir": paths.state,
        // To learn which pods the bandwidth plugin will shape.
        "capabilities": {"bandwidth": true},
    })];
    for (plugin, capability) in CHAINED {
        if paths.cni_bin_dir.join(plugin).exists() {
            plugins.push(json!({"type": plugin, "capabilities": {capability: true}}));
        }
    }
    let name = delegate
        .and_then(|delegate| delegate.config["name"].as_str())
        .unwrap_or(NETWORK_NAME);
    let list = json!({"cniVersion": VERSIONS[0], "cniVersions": versions, "name": name, "plugins": plugins});
    format!("{list:#}\n")
}

/// True if the file changed.
pub fn save(paths: &Paths, text: &str) -> Result<bool> {
    files::replace(
        &paths.cni_conf(),
        text.as_bytes(),
        0o644,
        Durability::Synced,
    )
}
