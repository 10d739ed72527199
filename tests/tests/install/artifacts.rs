//! Where the files under test are.

use std::env;
use std::path::{Path, PathBuf};

pub const NAMESPACE: &str = "overlay-system";

/// A file of `deploy/`.
pub fn deploy(name: &str) -> String {
    existing(&checkout().join("deploy").join(name))
}

/// A file that `cargo xtask dist` makes.
pub fn dist(name: &str) -> String {
    existing(&built("OVERLAY_DIST_DIR", "dist").join(name))
}

/// A file that xtask makes for these tests alone.
pub fn fixture(name: &str) -> String {
    existing(&built("OVERLAY_FIXTURES_DIR", "fixtures").join(name))
}

fn built(variable: &str, usual_name: &str) -> PathBuf {
    env::var_os(variable).map_or_else(|| checkout().join("target").join(usual_name), PathBuf::from)
}

pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn existing(path: &Path) -> String {
    let found = path.canonicalize().unwrap_or_else(|error| {
        panic!("{path:?}: {error}; run these tests with `cargo xtask test --test install`")
    });
    found.display().to_string()
}
