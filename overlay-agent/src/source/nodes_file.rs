//! Follows `--nodes-file`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use tokio::sync::watch;

use super::node_list;
use crate::input;
use crate::model::cluster::Cluster;
use crate::model::code::Code;
use crate::model::limits;

/// Polling follows renames, symlink swaps and network file systems alike.
const POLL: Duration = Duration::from_millis(100);

/// Publishes the file's nodes now and after every change. Blocks for as long as anyone listens.
pub fn follow(path: &Path, cluster: &watch::Sender<Cluster>) {
    let mut published = fingerprint(path);
    publish(path, cluster);
    let mut previous = published;
    while !cluster.is_closed() {
        sleep(POLL);
        let current = fingerprint(path);
        // Half of a YAML list is a shorter list, so wait until the writer is done.
        if current != published && current == previous {
            publish(path, cluster);
            published = current;
        }
        previous = current;
    }
}

fn fingerprint(path: &Path) -> Option<[i64; 4]> {
    let file = fs::metadata(path).ok()?;
    Some([
        file.ino() as i64,
        file.size() as i64,
        file.ctime(),
        file.ctime_nsec(),
    ])
}

fn publish(path: &Path, cluster: &watch::Sender<Cluster>) {
    // Not a pipe, which could not be read again and might never end.
    let bytes = input::read(path, limits::NODES_FILE).map_err(anyhow::Error::from);
    let list = bytes.and_then(node_list::parse);
    cluster.send_modify(|cluster| match list {
        Ok(list) => {
            cluster.nodes.items = Some(list.nodes);
            cluster.problems = list.problems;
        }
        Err(error) => {
            let message = format!("cannot use the nodes file {}: {error:#}", path.display());
            let fix = "save it again with `kubectl get nodes -o yaml`";
            cluster.problems = vec![match cluster.nodes.items {
                None => Code::BadNodesFile.error(message, fix),
                Some(_) => Code::BadNodesFile
                    .warning(message + "; the agent keeps using the last valid list", fix),
            }];
        }
    });
}
