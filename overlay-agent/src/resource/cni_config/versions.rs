//! The CNI versions that a whole chain speaks. With any other in the list, every ADD would fail.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use crate::kernel::child;
use crate::kernel::files::Stamp;

/// Every runtime and every release of portmap and bandwidth accepts the first. A runtime that knows
/// `cniVersions` takes the newest, and from 1.1.0 calls STATUS and GC.
const VERSIONS: [&str; 3] = ["0.4.0", "1.0.0", "1.1.0"];
/// flannel's, so a plugin that was chained to flannel may speak no later one.
const OLDEST: &str = "0.3.1";
const DEADLINE: Duration = Duration::from_secs(5);

/// Asking costs a process for each plugin, so an answer is kept until the binary changes.
#[derive(Default)]
pub struct Answers(BTreeMap<PathBuf, (Stamp, Vec<String>)>);

impl Answers {
    /// Oldest first. A binary with no stamp is missing.
    pub fn shared_by(&mut self, binaries: &BTreeMap<PathBuf, Option<Stamp>>) -> Vec<&'static str> {
        self.0
            .retain(|path, (asked, _)| binaries.get(path) == Some(&Some(*asked)));
        // Side by side, so that hung plugins cost one deadline in all.
        thread::scope(|scope| {
            let mut asking = Vec::new();
            for (path, &stamp) in binaries {
                if let Some(stamp) = stamp.filter(|_| !self.0.contains_key(path)) {
                    asking.push(scope.spawn(move || (path.clone(), (stamp, ask(path)))));
                }
            }
            self.0
                .extend(asking.into_iter().flat_map(|thread| thread.join()));
        });
        let spoken = |path| self.0.get(path).map_or(&[][..], |(_, spoken)| spoken);
        shared(&Vec::from_iter(binaries.keys().map(spoken)))
    }
}

/// A plugin that gave no answer is taken to speak only the first of [`VERSIONS`].
fn shared(answers: &[&[String]]) -> Vec<&'static str> {
    let speaks = |answer: &[String], version: &str| answer.iter().any(|spoken| spoken == version);
    let is_shared = |version: &&str| {
        let is_assumed = |answer: &[String]| answer.is_empty() && *version == VERSIONS[0];
        (answers.iter()).all(|answer| speaks(answer, version) || is_assumed(answer))
    };
    let versions = Vec::from_iter(VERSIONS.into_iter().filter(is_shared));
    if !versions.is_empty() {
        return versions;
    }
    match (answers.iter()).all(|answer| answer.is_empty() || speaks(answer, OLDEST)) {
        true => vec![OLDEST],
        false => vec![VERSIONS[0]],
    }
}

fn ask(plugin: &Path) -> Vec<String> {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Answer {
        supported_versions: Vec<String>,
    }
    let mut command = Command::new(plugin);
    command.env("CNI_COMMAND", "VERSION");
    let input = json!({"cniVersion": VERSIONS[0]}).to_string();
    let output = child::run(command, input.as_bytes(), DEADLINE).map(|output| output.stdout);
    let answer: Answer = serde_json::from_slice(&output.unwrap_or_default()).unwrap_or_default();
    answer.supported_versions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn m8_the_chain_is_offered_in_the_versions_that_all_its_plugins_speak() {
        const ALL: &str = "0.3.1 0.4.0 1.0.0 1.1.0";
        for (plugins, wanted) in [
            ([ALL, ALL], "0.4.0 1.0.0 1.1.0"),
            ([ALL, "0.4.0 1.0.0 9.0.0"], "0.4.0 1.0.0"),
            ([ALL, ""], "0.4.0"),
            ([ALL, "1.0.0 1.1.0"], "1.0.0 1.1.0"),
            ([ALL, "0.3.0 0.3.1"], "0.3.1"),
            (["", "0.3.1"], "0.3.1"),
            (["1.1.0", "0.3.1"], "0.4.0"),
        ] {
            let answers =
                plugins.map(|text| Vec::from_iter(text.split_whitespace().map(String::from)));
            let offered = shared(&answers.each_ref().map(Vec::as_slice));
            assert_eq!(offered.join(" "), wanted, "{plugins:?}");
        }
    }
}
