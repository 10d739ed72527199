//! `cargo xtask dist`

pub mod arch;
pub mod base;
pub mod chart;
mod check;
pub mod checksums;
mod cni_plugins;
mod cross;
mod debian;
pub mod image;
pub mod krew;
pub mod node;
pub mod oci;
pub mod rootfs;
mod sbom;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use self::arch::Arch;
use self::image::{Image, Layer};
use self::krew::Platform;
use self::node::Binaries;
use self::oci::Layout;
use self::sbom::Sbom;
use crate::build::KUBECTL_PLUGIN;
use crate::setup::{self, Need};
use crate::workspace;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];
const MAX_IMAGE_BYTES: u64 = 30_000_000;
/// The image for one processor, which older tools import too. Its files are in `rootfs`.
const SAVED_IMAGE: &str = "overlay-image.tar";

#[derive(clap::Args)]
pub struct Options {
    /// Build for this processor only
    #[arg(long, value_enum)]
    arch: Option<Arch>,
    /// Also package the kubectl plugin for macOS and Windows, from DIR/TARGET/kubectl-overlay[.exe]
    #[arg(long, value_name = "DIR")]
    plugins: Option<PathBuf>,
    /// Then have each build carry pod traffic, in a virtual machine with its processor
    #[arg(long)]
    check: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let foreign = options.plugins.as_deref().map(foreign_plugins);
    let foreign = foreign.transpose()?.unwrap_or_default();
    setup::ensure(&[Need::Packaging, Need::Helm])?;
    let builds = match prebuilt() {
        Some(directory) => {
            let binaries = Binaries::prebuilt(&directory, options.arch)?;
            for name in binaries.dynamic()? {
                eprintln!("dist: {name} is linked dynamically, so it will not run on every host");
            }
            vec![binaries]
        }
        None => {
            setup::ensure(&[Need::EbpfToolchain])?;
            let wanted = options.arch.map_or(Arch::ALL.to_vec(), |arch| vec![arch]);
            let builds = wanted.into_iter().map(Binaries::build);
            builds.collect::<Result<_>>()?
        }
    };
    let Release { files, images } = package(&builds, &foreign)?;
    for image in &images {
        let (arch, size) = (image.arch, fs::metadata(image.layer())?.len());
        eprintln!("dist: the {arch} image has {:.1} MB", size as f64 / 1e6);
        ensure!(
            size <= MAX_IMAGE_BYTES,
            "the {arch} image has grown to {size} bytes, over its limit of {MAX_IMAGE_BYTES}"
        );
    }
    if options.check {
        images.iter().try_for_each(check::run)?;
    }
    for file in files {
        println!("{}", workspace::dist_dir().join(file).display());
    }
    Ok(())
}

/// The directory of binaries that the user has built.
pub fn prebuilt() -> Option<PathBuf> {
    env::var_os("OVERLAY_BIN_DIR").map(PathBuf::from)
}

fn foreign_plugins(directory: &Path) -> Result<Vec<(Platform, PathBuf)>> {
    let find = |platform: Platform| {
        let program = directory.join(platform.triple()).join(platform.program());
        ensure!(program.is_file(), "--plugins lacks {}", program.display());
        Ok((platform, program))
    };
    krew::FOREIGN.into_iter().map(find).collect()
}

pub struct Release {
    files: Vec<String>,
    images: Vec<Image>,
}

/// Fills the directory of a release, in place of the last one.
pub fn package(builds: &[Binaries], foreign: &[(Platform, PathBuf)]) -> Result<Release> {
    let directory = workspace::dist_dir();
    let inputs = builds.iter().map(|build| &build.directory);
    for input in inputs.chain(foreign.iter().map(|(_, program)| program)) {
        ensure!(
            !std::path::absolute(input)?.starts_with(&directory),
            "move {} out of {}, which is emptied first",
            input.display(),
            directory.display()
        );
    }
    workspace::empty_directory(&directory)?;
    let own = (builds.iter()).find(|build| Some(build.arch) == Arch::host());
    let saved = own.or(builds.first()).context("nothing to package")?.arch;

    let (mut files, mut images, mut sbom) = (Vec::new(), Vec::new(), Sbom::default());
    let mut plugins = Vec::new();
    for build in builds {
        let arch = build.arch;
        let root = match arch == saved {
            true => directory.join("rootfs"),
            false => directory.join(format!("rootfs-{arch}")),
        };
        let root = node::image_files(build, &root)?;
        let image = Image::pack(&root, arch, &["overlay-agent"], Layer::Gzipped)?;
        if arch == saved {
            image.save(&format!("overlay:{VERSION}"), &directory.join(SAVED_IMAGE))?;
        }
        images.push(image);
        plugins.extend(node::write_tarballs(build, &root, &directory)?);
        files.push(node::tarball_name(arch));

        sbom.add_crates("overlay-agent", &arch.triple())?;
        sbom.add_debian(&debian::packages(root.path())?);
        sbom.add_debian(&build.libraries);
        sbom.add_cni_plugins(arch)?;
    }
    sbom.add_crates("overlay-ebpf", "bpfel-unknown-none")?;
    Layout::of(&images, &directory.join("oci"))?.into_archive(&directory.join(oci::file_name()))?;

    for (platform, program) in foreign {
        platform.pack(program, None, &directory)?;
        plugins.push(*platform);
    }
    for platform in &plugins {
        sbom.add_crates(KUBECTL_PLUGIN, &platform.triple())?;
        files.push(platform.archive());
    }
    if !plugins.is_empty() {
        krew::write_manifest(&directory, "")?;
        files.push(krew::MANIFEST.to_owned());
    }

    sbom.write(&directory)?;
    files.extend(chart::package(&directory)?);
    files.extend([oci::file_name(), sbom::file_name()]);
    files.sort();
    checksums::write(&directory, &files)?;
    files.insert(0, SAVED_IMAGE.to_owned());
    files.push(checksums::FILE.to_owned());
    Ok(Release { files, images })
}
