//! The C and Go compilers of a release. Each is of one version and builds for both processors, so
//! that nothing comes from the building machine's own.

use std::path::PathBuf;

use anyhow::Result;

use super::packages;
use crate::tools;

pub const GO_VERSION: &str = "1.26.3";
const LLVM_MAJOR: &str = "21";
const LLVM_VERSION: &str = "21.1.8";

fn prefix() -> PathBuf {
    tools::cache_dir().join(format!("llvm-{LLVM_VERSION}-go-{GO_VERSION}"))
}

/// A program such as `clang` or `llvm-ar`.
pub fn llvm(name: &str) -> PathBuf {
    prefix().join(format!("bin/{name}-{LLVM_MAJOR}"))
}

pub fn linker() -> PathBuf {
    prefix().join("bin/ld.lld")
}

pub fn go_root() -> PathBuf {
    prefix().join("go")
}

pub fn ensure() -> Result<()> {
    let parts = [llvm("clang"), llvm("llvm-ar"), linker(), go_root()];
    if parts.iter().all(|part| part.exists()) {
        return Ok(());
    }
    let wanted: [&str; 4] = [
        &format!("clang-{LLVM_MAJOR}={LLVM_VERSION}"),
        &format!("llvm-tools-{LLVM_MAJOR}={LLVM_VERSION}"),
        &format!("lld={LLVM_VERSION}"),
        &format!("go-nocgo={GO_VERSION}"),
    ];
    packages::conda_install(&prefix(), &wanted, &[])
}
