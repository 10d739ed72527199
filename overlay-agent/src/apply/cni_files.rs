//! Installs the plugin and its configuration. The configuration comes last: the kubelet takes it as
//! the sign that the node can run pods.

use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::json;

use crate::files::{self, Durability, Stored};
use crate::kernel::system::boot_id;
use crate::model::lease::PodSetup;
use crate::model::paths::{PLUGIN_NAME, Paths};
use crate::model::plan::Local;

/// flannel's name for the network. portmap names its rules after it, so keeping it lets DEL clean
/// up after pods that flannel started.
const NETWORK_NAME: &str = "cbr0";

/// Copies the plugin that stands beside the agent to where runtimes look for it.
pub fn install_plugin(paths: &Paths) -> Result<()> {
    let source = env::current_exe()?.with_file_name(PLUGIN_NAME);
    if !source.exists() && paths.plugin().exists() {
        return Ok(());
    }
    let binary = fs::read(&source).with_context(|| {
        let (source, target) = (source.display(), paths.plugin());
        format!(
            "cannot read {source}; put the plugin there or at {}",
            target.display()
        )
    })?;
    files::replace(&paths.plugin(), &binary, 0o755, Durability::Synced).map(drop)
}

/// Returns the number of files that changed.
pub fn write_configuration(paths: &Paths, local: &Local) -> Result<usize> {
    let setup = PodSetup {
        boot_id: boot_id()?,
        subnets: local.subnets.clone(),
        mtu: local.mtu,
        pin_dir: paths.pins.clone(),
    };
    let wrote_setup = setup.save(&paths.state.pod_setup())?;

    let mut plugins = vec![json!({
        "type": PLUGIN_NAME,
        "stateDir": paths.state,
        // To learn which pods the bandwidth plugin will shape.
        "capabilities": {"bandwidth": true},
    })];
    for (plugin, capability) in [("portmap", "portMappings"), ("bandwidth", "bandwidth")] {
        if paths.cni_bin_dir.join(plugin).exists() {
            plugins.push(json!({"type": plugin, "capabilities": {capability: true}}));
        }
    }
    // The newest version that every runtime and every release of those two plugins accepts.
    let list = json!({"cniVersion": "0.4.0", "name": NETWORK_NAME, "plugins": plugins});
    let text = format!("{list:#}\n");
    let wrote_list = files::replace(
        &paths.cni_conf(),
        text.as_bytes(),
        0o644,
        Durability::Synced,
    )?;
    Ok(usize::from(wrote_setup) + usize::from(wrote_list))
}
