//! Other processes, as far as this PID namespace shows them.

use std::fs;
use std::path::{Path, PathBuf};

use super::files;

/// The ids of those by that name which share our network namespace.
pub fn named(wanted: &str) -> Vec<u32> {
    let network = |process: &Path| fs::read_link(process.join("ns/net")).ok();
    let own = network(Path::new("/proc/thread-self"));
    let if_wanted = |(id, path): (String, PathBuf)| {
        let id = id.parse().ok()?;
        let name = fs::read_to_string(path.join("comm")).ok()?;
        (name.trim_end() == wanted && Some(network(&path)?) == own).then_some(id)
    };
    let all = files::list(Path::new("/proc")).unwrap_or_default();
    let mut ids = Vec::from_iter(all.into_iter().filter_map(if_wanted));
    ids.sort_unstable();
    ids
}
