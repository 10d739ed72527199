//! Who gets the tunnel and the running pods when overlay leaves a host.

use std::path::Path;

use crate::input;
use crate::kernel::files;
use crate::model::footprint::Footprint;
use crate::model::host::Device;
use crate::model::paths::{Paths, StateDir};
use crate::model::status::Status;
use crate::model::{calico, limits};
use crate::state::Stored;

/// A word in the name of a network's CNI file, and how the name of its tunnel device starts.
const SHARING_OUR_TUNNEL: [(&str, &str); 3] = [
    ("flannel", "flannel"),
    ("canal", "flannel"),
    ("calico", calico::DEVICE),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Successor {
    /// flannel or Calico, which uses the tunnel as it is.
    Network,
    Nobody,
    /// No record is left, as after an earlier run. Another network may be using them by now.
    Unknown,
}

impl Successor {
    pub fn find(state: &StateDir, others: &OtherNetworks, devices: &[Device]) -> Self {
        match took_over(state) {
            None => Self::Unknown,
            Some(false) if !others.share_a_tunnel(devices) => Self::Nobody,
            Some(_) => Self::Network,
        }
    }
}

/// An agent that had nothing to record leaves only its status.
fn took_over(state: &StateDir) -> Option<bool> {
    let in_footprint = || Some(Footprint::load(&state.footprint()).ok()??.predecessor);
    let in_status = || Some(Status::load(&state.status()).ok()??.local?.predecessor);
    let predecessor = in_footprint().or_else(in_status)?;
    Some(predecessor.is_some())
}

/// The name and text of each CNI configuration but ours. A network writes its own before it starts.
pub struct OtherNetworks(Vec<(String, String)>);

impl OtherNetworks {
    pub fn read(paths: &Paths) -> anyhow::Result<Self> {
        let is_loaded = |path: &Path| {
            let extension = path.extension().unwrap_or_default();
            ["conf", "conflist", "json"].iter().any(|e| extension == *e)
        };
        let text = |path: &Path| input::read_text(path, limits::STATE_FILE).unwrap_or_default();
        let configs = (files::list(&paths.cni_conf_dir)?.into_iter())
            .filter(|(_, path)| is_loaded(path) && *path != paths.cni_conf())
            .map(|(name, path)| (name, text(&path)));
        Ok(Self(configs.collect()))
    }

    pub fn exist(&self) -> bool {
        !self.0.is_empty()
    }

    /// containerd calls `loopback` for every network.
    pub fn call(&self, plugin: &str) -> bool {
        let quoted = format!("\"{plugin}\"");
        (self.0.iter()).any(|(_, text)| plugin == "loopback" || text.contains(&quoted))
    }

    /// Our alias does not tell: flanneld adopts a device and leaves the alias on it.
    fn share_a_tunnel(&self, devices: &[Device]) -> bool {
        let is_tunnel = |device: &Device| device.vxlan.is_some() || !device.is_ethernet;
        SHARING_OUR_TUNNEL.iter().any(|(word, start)| {
            self.0.iter().any(|(name, _)| name.contains(word))
                && (devices.iter()).any(|d| is_tunnel(d) && d.name.starts_with(start))
        })
    }
}
