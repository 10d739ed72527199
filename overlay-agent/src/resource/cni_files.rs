//! Installs the plugin and its configuration. The configuration comes last: the kubelet takes it as
//! the sign that the node can run pods.

use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::json;

use crate::kernel::files::{self, Durability};
use crate::kernel::system::boot_id;
use crate::model::config::{Config, SubnetSource};
use crate::model::footprint::Footprint;
use crate::model::lease::{NETWORK_NAME, PodSetup};
use crate::model::paths::{PLUGIN_NAME, Paths};
use crate::model::plan::Local;
use crate::source::calico;
use crate::state::Stored;

/// Beside the agent: other projects' plugins, for hosts that lack them.
const BUNDLED_PLUGINS: &str = "cni-plugins";

/// Copies the plugins that stand beside the agent to where runtimes look for them.
pub fn install_plugins(paths: &Paths) -> Result<usize> {
    let directories = [&paths.cni_bin_dir, &paths.cni_conf_dir].map(|path| path.ancestors());
    for missing in directories
        .into_iter()
        .flat_map(|up| up.take_while(|path| !path.exists()))
    {
        Footprint::record(&paths.state, |f| {
            f.created_directories.extend([missing.into()])
        })?;
    }
    let agent = env::current_exe()?;
    let mut changes = 0;
    for (name, source) in files::list(&agent.with_file_name(BUNDLED_PLUGINS))? {
        let target = paths.cni_bin_dir.join(&name);
        if !target.exists() && source.is_file() {
            Footprint::record(&paths.state, |f| f.installed_plugins.extend([name]))?;
            changes += copy(&source, &target)?;
        }
    }
    let source = agent.with_file_name(PLUGIN_NAME);
    if source.exists() || !files::has_content(&paths.plugin()) {
        changes += copy(&source, &paths.plugin())?;
    }
    Ok(changes)
}

fn copy(source: &Path, target: &Path) -> Result<usize> {
    let binary = fs::read(source).with_context(|| {
        let (source, target) = (source.display(), target.display());
        format!("cannot read {source}; put the plugin there or at {target}")
    })?;
    files::replace(target, &binary, 0o755, Durability::Synced).map(usize::from)
}

/// Returns the number of files that changed.
pub fn write_configuration(config: &Config, local: &Local) -> Result<usize> {
    let paths = &config.paths;
    let setup = PodSetup {
        boot_id: boot_id()?,
        subnets: local.subnets.clone(),
        mtu: local.mtu,
        pin_dir: paths.pins.clone(),
        opt_outs: local.opt_outs.clone(),
        can_grow: local.subnet_source == SubnetSource::Allocate,
        delegate: (local.subnet_source == SubnetSource::Calico).then(|| calico::delegate(config)),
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
    let delegate = setup.delegate.as_ref();
    let name = delegate
        .and_then(|d| d.config["name"].as_str())
        .unwrap_or(NETWORK_NAME);
    // The newest version that every runtime and every release of those two plugins accepts.
    let list = json!({"cniVersion": "0.4.0", "name": name, "plugins": plugins});
    let text = format!("{list:#}\n");
    let wrote_list = files::replace(
        &paths.cni_conf(),
        text.as_bytes(),
        0o644,
        Durability::Synced,
    )?;
    Ok(usize::from(wrote_setup) + usize::from(wrote_list))
}
