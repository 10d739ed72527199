//! `cargo xtask build-ebpf`

use anyhow::{Error, Result};

use crate::setup::{self, Need};
use crate::{recipe, workspace};

pub fn run() -> Result<()> {
    setup::ensure(&[Need::EbpfToolchain])?;
    let object = recipe::build(workspace::root(), &workspace::ebpf_target_dir());
    println!("{}", object.map_err(Error::msg)?.display());
    Ok(())
}
