//! Where the programs that the lab runs are found. `cargo xtask setup` includes this file, so that
//! it installs exactly what the lab would miss.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

/// Holds downloaded tools, outside the checkout.
pub fn cache_dir() -> PathBuf {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    variable("OVERLAY_CACHE_DIR").unwrap_or_else(|| {
        variable("XDG_CACHE_HOME")
            .or_else(|| env::home_dir().map(|home| home.join(".cache")))
            .unwrap_or_else(env::temp_dir)
            .join("overlay")
    })
}

/// The prefix that conda-forge's packages are installed under.
pub fn conda_prefix() -> PathBuf {
    cache_dir().join("conda")
}

/// `PATH`, then the administrator's directories, which a user's `PATH` often lacks, then the cache.
pub fn search_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin:");
    path.push(conda_prefix().join("bin"));
    path
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&search_path())
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
}

/// One of the reference CNI plugins. `/opt/cni/bin` is not searched: each node has its own.
pub fn find_cni_plugin(name: &str) -> Option<PathBuf> {
    let conda = conda_prefix().join("lib/cni");
    ["/usr/lib/cni".into(), "/usr/libexec/cni".into(), conda]
        .into_iter()
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
}
