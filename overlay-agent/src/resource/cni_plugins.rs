//! The plugin's binary, and other projects' plugins for hosts that lack them.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs};

use anyhow::{Context as _, Result};

use super::{Context, Failures, Kind, Resource, RowDiff, Rows, hooks, programs, state_dir};
use crate::kernel::files;
use crate::kernel::runtime::unblock;
use crate::model::footprint::Footprint;
use crate::model::paths::{PLUGIN_NAME, Paths};

/// Beside the agent: other projects' plugins, for hosts that lack them.
const BUNDLED_PLUGINS: &str = "cni-plugins";

pub static KIND: Kind = Kind {
    // After a failed upgrade, only the old plugin knows the running maps.
    needs: &[&programs::KIND],
    after: &[&state_dir::KIND, &hooks::KIND],
    ..Kind::named("CNI files")
};

#[derive(Default)]
pub struct CniPlugins {
    has_installed: AtomicBool,
}

impl Resource for CniPlugins {
    type Key = ();
    /// Whether the installed plugin is this agent's.
    type Value = bool;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        Ok(cx.desired.local.as_ref().map(|_| [((), true)].into()))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let is_ours = self.has_installed.load(Ordering::Relaxed)
            && files::has_content(&cx.config.paths.plugin());
        Ok([((), is_ours)].into())
    }

    async fn write(
        &self,
        cx: &Context,
        _: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let paths = cx.config.paths.clone();
        unblock(move || install_plugins(&paths)).await?;
        self.has_installed.store(true, Ordering::Relaxed);
        Ok(Vec::new())
    }

    async fn may_have_drifted(&self, _: &Context) -> bool {
        true
    }
}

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
    let binary = fs::File::open(source).with_context(|| {
        let (source, target) = (source.display(), target.display());
        format!("cannot read {source}; put the plugin there or at {target}")
    })?;
    files::replace_with_copy(target, &binary, 0o755).map(usize::from)
}
