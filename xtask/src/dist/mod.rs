//! `cargo xtask dist`

pub mod base;
pub mod image;
pub mod rootfs;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use self::image::Layer;
use self::rootfs::RootFs;
use crate::build::{self, PRODUCT};
use crate::setup::{self, Need};
use crate::workspace::{self, Profile};
use crate::{process, tools};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAX_IMAGE_BYTES: u64 = 30_000_000;
const BIN_DIR: &str = "usr/local/bin";
const DOC_DIR: &str = "usr/share/doc";
/// The agent gives these to a host that lacks them.
const CNI_PLUGINS: [&str; 3] = ["bandwidth", "loopback", "portmap"];

pub fn run() -> Result<()> {
    setup::ensure(&[Need::Packaging])?;
    let [image, tarball] = package(&binaries()?)?;
    let size = fs::metadata(&image)?.len();
    ensure!(
        size <= MAX_IMAGE_BYTES,
        "the image has grown to {size} bytes, over its limit of {MAX_IMAGE_BYTES}"
    );
    println!("{}\n{}", image.display(), tarball.display());
    Ok(())
}

/// The directory of the binaries to package: `OVERLAY_BIN_DIR`, else a fresh build.
pub fn binaries() -> Result<PathBuf> {
    if let Some(prebuilt) = env::var_os("OVERLAY_BIN_DIR") {
        return Ok(prebuilt.into());
    }
    setup::ensure(&[Need::EbpfToolchain])?;
    build::product_and(&[], Profile::Release)?;
    Ok(Profile::Release.directory())
}

/// Makes the image and the tarball of the binaries in `binaries`.
pub fn package(binaries: &Path) -> Result<[PathBuf; 2]> {
    let directory = workspace::dist_dir();
    let root = product_files(binaries, &directory.join("rootfs"))?;
    for plugin in CNI_PLUGINS {
        ensure_static(&root.path().join(BIN_DIR).join("cni-plugins").join(plugin))?;
    }
    // Only a prebuilt one can be dynamic, and its builder may know the hosts.
    if let Err(error) = ensure_static(&binaries.join("overlay-cni")) {
        eprintln!("dist: {error}; `cargo xtask build` makes a static one");
    }

    let image = directory.join("overlay-image.tar");
    image::write(
        &root,
        &format!("overlay:{VERSION}"),
        &["overlay-agent"],
        Layer::Gzipped,
        &image,
    )?;
    Ok([image, write_tarball(&root, &directory)?])
}

/// Everything in the image, under `directory`.
pub fn product_files(binaries: &Path, directory: &Path) -> Result<RootFs> {
    let root = RootFs::new(directory)?;
    root.add_tree(&base::fetch()?, "")?;
    for name in PRODUCT {
        root.add_stripped(&binaries.join(name), &format!("{BIN_DIR}/{name}"))?;
    }
    for name in ["overlay-agent", "overlayctl"] {
        base::ensure_starts(&root, &format!("{BIN_DIR}/{name}"))?;
    }
    for name in ["LICENSE-APACHE", "LICENSE-MIT"] {
        root.add(
            &workspace::root().join(name),
            &format!("{DOC_DIR}/overlay/{name}"),
        )?;
    }
    for name in CNI_PLUGINS {
        let plugin = setup::static_cni_plugin(name);
        root.add_stripped(&plugin, &format!("{BIN_DIR}/cni-plugins/{name}"))?;
    }
    root.add_tree(&cni_plugin_licences()?, &format!("{DOC_DIR}/cni-plugins"))?;
    Ok(root)
}

fn write_tarball(root: &RootFs, directory: &Path) -> Result<PathBuf> {
    let name = format!("overlay-{VERSION}-linux-{}", env::consts::ARCH);
    let contents = RootFs::new(&directory.join(&name))?;
    contents.add_tree(&root.path().join(BIN_DIR), "")?;
    for owner in ["cni-plugins", "overlay"] {
        let licences = root.path().join(DOC_DIR).join(owner);
        contents.add_tree(&licences, &format!("licenses/{owner}"))?;
    }
    let tarball = directory.join(format!("{name}.tar.gz"));
    process::run(image::tar(directory, &tarball).args(["--gzip", &name]))?;
    fs::remove_dir_all(contents.path())?;
    Ok(tarball)
}

/// A plugin runs on the host, whose C library may be older than ours, or absent.
fn ensure_static(program: &Path) -> Result<()> {
    let headers = process::output(Command::new("readelf").arg("-lW").arg(program))
        .with_context(|| format!("readelf cannot read {}", program.display()))?;
    ensure!(
        !headers.contains("INTERP"),
        "{} is linked dynamically, so it would not run on every host",
        program.display()
    );
    Ok(())
}

/// conda leaves a package's licences where it unpacked it, and records that place in the prefix.
fn cni_plugin_licences() -> Result<PathBuf> {
    let records = fs::read_dir(tools::conda_prefix().join("conda-meta"))?;
    records
        .flatten()
        .filter(|record| (record.file_name().to_string_lossy()).starts_with("cni-plugins-"))
        .find_map(|record| {
            let text = fs::read_to_string(record.path()).ok()?;
            let (_, rest) = text.split_once("\"extracted_package_dir\"")?;
            Some(Path::new(rest.split('"').nth(1)?).join("info/licenses"))
        })
        .filter(|directory| directory.is_dir())
        .with_context(|| {
            let cache = tools::cache_dir();
            format!(
                "cannot find the CNI plugins' licences; remove {} and try again",
                cache.display()
            )
        })
}
