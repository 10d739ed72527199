//! Reads and writes the conflist beside others who do the same, with no lock in common.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;

use super::conflist::{CHAINED, Conflist, Own, plugin_type};
use super::versions::Answers;
use crate::input;
use crate::kernel::files::{self, Durability, Stamp};
use crate::model::code::Code;
use crate::model::lease::{Delegate, NETWORK_NAME};
use crate::model::limits;
use crate::model::paths::{PLUGIN_NAME, Paths};
use crate::model::problem::Problem;
use crate::model::text;

/// A file that is being written in place, or moved from another disk, looks damaged for a moment.
const SETTLE: Duration = Duration::from_millis(250);
const NEW_FILE_MODE: u32 = 0o644;

#[derive(Default)]
pub struct SharedFile {
    /// Held while plugins run, so only blocking code takes it.
    memory: Mutex<Memory>,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Memory {
    /// The last usable list and its file's mode. A damaged file gets others' entries back from it.
    last_good: Option<(Conflist, u32)>,
    answers: Answers,
}

/// By the last survey.
#[derive(Default)]
struct Seen {
    /// Of all that the survey depended on, each taken before it was read.
    stamps: BTreeMap<PathBuf, Option<Stamp>>,
    problems: Vec<Problem>,
}

pub struct Survey {
    pub has_chain: bool,
    pub is_up_to_date: bool,
    wanted: Conflist,
    mode: u32,
    stamp: Option<Stamp>,
    may_be_half_written: bool,
}

impl SharedFile {
    /// Whether another survey could find anything new. It is cheap.
    pub fn has_changed(&self) -> bool {
        let stamps = &self.seen.lock().stamps;
        stamps.iter().any(|(path, &stamp)| Stamp::of(path) != stamp)
    }

    pub fn problems(&self) -> Vec<Problem> {
        self.seen.lock().problems.clone()
    }

    /// True if it wrote. It does not if the file is right, or if someone else writes it meanwhile.
    pub fn update(&self, paths: &Paths, delegate: Option<&Delegate>) -> Result<bool> {
        let survey = self.survey(paths, delegate);
        if survey.has_chain && survey.is_up_to_date {
            return Ok(false);
        }
        if survey.may_be_half_written {
            sleep(SETTLE);
            keep_rejected(paths);
        }
        let (path, text) = (paths.cni_conf(), survey.wanted.text());
        let is_untouched = || Stamp::of(&path) == survey.stamp;
        let (content, durability) = (text.as_bytes(), Durability::Synced);
        files::replace_if(&path, content, survey.mode, durability, is_untouched)
    }

    /// Compares by meaning, since each installer lays JSON out in its own way.
    pub fn survey(&self, paths: &Paths, delegate: Option<&Delegate>) -> Survey {
        let mut memory = self.memory.lock();
        let mut seen = Seen::default();
        let path = paths.cni_conf();
        let stamp = seen.watch(&path);
        let found = load(&path);
        let held = found.as_ref().map(|(list, _)| list.clone());
        let may_be_half_written = held.is_none() && (stamp.is_some() || memory.last_good.is_some());
        memory.last_good = found.or(memory.last_good.take());
        let fresh = (Conflist::default(), NEW_FILE_MODE);
        let (base, mode) = memory.last_good.clone().unwrap_or(fresh);

        let binary = |plugin: &str| paths.cni_bin_dir.join(plugin);
        let network = delegate.and_then(|delegate| delegate.config["name"].as_str());
        let own = Own {
            network: network.unwrap_or(NETWORK_NAME),
            state_dir: &paths.state.0,
            installed: CHAINED.map(|(plugin, _)| seen.watch(&binary(plugin)).is_some()),
        };
        let mut mended = base.mended(&own);
        // With room for the versions, what is written must be readable again.
        if mended.text().len() > limits::CONFIG.0 - 1024 {
            mended = Conflist::default().mended(&own);
        }

        let inline = mended.plugin_types();
        let mut others = Vec::from_iter(inline.map(|plugin| (plugin.to_owned(), path.clone())));
        if mended.takes_drop_ins() {
            others.extend(seen.drop_ins(&paths.cni_conf_dir.join(mended.name())));
        }
        let mut binaries = BTreeMap::new();
        for (plugin, listed_in) in others.iter().filter(|(plugin, _)| plugin != PLUGIN_NAME) {
            let binary = binary(plugin);
            let stamp = seen.watch(&binary);
            if binaries.insert(binary.clone(), stamp).is_none() && stamp.is_none() {
                seen.problems.push(missing(plugin, listed_in, &binary));
            }
        }
        let versions = memory.answers.shared_by(&binaries);
        let wanted = mended.clone().offering(&versions).noting_limits();
        // One is enough to act on, and a file can name thousands.
        seen.problems.truncate(1);
        *self.seen.lock() = seen;
        Survey {
            has_chain: held.as_ref() == Some(&mended),
            is_up_to_date: wanted == mended,
            wanted,
            mode,
            stamp,
            may_be_half_written,
        }
    }
}

impl Seen {
    fn watch(&mut self, path: &Path) -> Option<Stamp> {
        let first = self.stamps.entry(path.into());
        *first.or_insert_with(|| Stamp::of(path))
    }

    /// The plugins that newer runtimes append from that directory, each with its file.
    fn drop_ins(&mut self, directory: &Path) -> Vec<(String, PathBuf)> {
        self.watch(directory);
        let mut entries = files::list(directory).unwrap_or_default();
        entries.retain(|(name, _)| name.ends_with(".conf"));
        entries.sort();
        let plugin_in = |(_, path): (String, PathBuf)| {
            self.watch(&path);
            let entry = serde_json::from_slice(&input::read(&path, limits::CONFIG).ok()?).ok()?;
            Some((plugin_type(&entry)?.to_owned(), path))
        };
        entries.into_iter().filter_map(plugin_in).collect()
    }
}

/// With the file's mode: an installer may have put a token in it.
fn load(path: &Path) -> Option<(Conflist, u32)> {
    let list = Conflist::parse(&input::read(path, limits::CONFIG).ok()?)?;
    Some((list, fs::metadata(path).ok()?.permissions().mode() & 0o777))
}

/// A typing mistake must not cost the operator the edit.
fn keep_rejected(paths: &Paths) {
    let (path, copy) = (paths.cni_conf(), paths.state.rejected_conflist());
    let text = input::read(&path, limits::CONFIG).unwrap_or_default();
    if text.is_empty() || Conflist::parse(&text).is_some() {
        return;
    }
    let why = match serde_json::from_slice::<Conflist>(&text) {
        Ok(_) => format!("it does not list {PLUGIN_NAME}"),
        Err(error) => error.to_string(),
    };
    let fix = match files::replace(&copy, &text, 0o600, Durability::ThisBoot) {
        Ok(_) => format!("correct the copy in {}, and move it back", copy.display()),
        Err(_) => "make the change again".into(),
    };
    let message = format!(
        "replacing {}, which is unusable: {why}. Fix: {fix}",
        path.display()
    );
    tracing::warn!("{}", text::message(&message));
}

/// The entry stays: without it, pods would start outside their mesh.
fn missing(plugin: &str, listed_in: &Path, binary: &Path) -> Problem {
    let (listed_in, binary) = (listed_in.display(), binary.display());
    Code::ChainedPluginMissing.warning(
        format!("new pods may not start: {listed_in} chains the CNI plugin {plugin}, but {binary} does not exist"),
        format!("install that plugin, or remove its entry from {listed_in}"),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::paths::{PinDir, StateDir};

    fn paths_in(directory: &Path) -> Paths {
        Paths {
            cni_conf_dir: directory.into(),
            cni_bin_dir: directory.into(),
            sysctl_dir: directory.into(),
            pins: PinDir(directory.into()),
            state: StateDir(directory.into()),
        }
    }

    #[test]
    fn m8_an_installers_write_in_the_middle_of_an_update_is_not_lost() {
        let directory = tempfile::tempdir().unwrap();
        let (paths, file) = (paths_in(directory.path()), SharedFile::default());
        let path = paths.cni_conf();
        // The update runs this between its reading and its writing.
        let theirs = json!({"plugins": [{"type": PLUGIN_NAME}, {"type": "mesh"}]});
        let script = format!("#!/bin/sh\necho '{theirs}' >{}\n", path.display());
        let portmap = directory.path().join("portmap");
        // Another test's fork could hold a script that this process wrote open for writing.
        let mut install = std::process::Command::new("install");
        install.arg("/dev/stdin").arg(&portmap);
        crate::kernel::child::run(install, script.as_bytes(), Duration::from_secs(60)).unwrap();

        assert!(!file.update(&paths, None).unwrap());
        assert!(file.has_changed());
        assert!(file.update(&paths, None).unwrap());
        let (list, _) = load(&path).unwrap();
        assert!(list.plugin_types().eq([PLUGIN_NAME, "portmap", "mesh"]));
        assert!(!file.update(&paths, None).unwrap());
        assert!(!file.has_changed());
    }

    #[test]
    fn m8_a_list_that_would_outgrow_the_limit_is_replaced_once() {
        let directory = tempfile::tempdir().unwrap();
        let (paths, file) = (paths_in(directory.path()), SharedFile::default());
        let padding = Value::from(vec![0; limits::CONFIG.0 / 3]);
        let list = json!({"plugins": [{"type": PLUGIN_NAME}], "padding": padding});
        fs::write(paths.cni_conf(), list.to_string()).unwrap();
        assert!(file.update(&paths, None).unwrap());
        assert!(!file.update(&paths, None).unwrap());
    }
}
