//! What a node runs: the image's files, and the tarball for a node without containers.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::arch::Arch;
use super::cni_plugins::CniPlugins;
use super::debian::Package;
use super::krew::Platform;
use super::rootfs::RootFs;
use super::{LICENCES, VERSION, base, cross};
use crate::build::{KUBECTL_PLUGIN, PRODUCT};
use crate::{process, workspace};

const BIN_DIR: &str = "usr/local/bin";
const DOC_DIR: &str = "usr/share/doc";

pub struct Binaries {
    pub arch: Arch,
    pub directory: PathBuf,
    /// Those that are known to be linked in.
    pub libraries: Vec<Package>,
}

impl Binaries {
    pub fn build(arch: Arch) -> Result<Self> {
        let (directory, libraries) = cross::build(arch)?;
        let binaries = Self {
            arch,
            directory,
            libraries,
        };
        let dynamic = binaries.dynamic()?.join(", ");
        ensure!(dynamic.is_empty(), "{dynamic} came out dynamically linked");
        Ok(binaries)
    }

    /// They may be dynamic, since their builder may know the hosts.
    pub fn prebuilt(directory: &Path, wanted: Option<Arch>) -> Result<Self> {
        let arch = wanted.map_or_else(|| Arch::of_program(&directory.join(PRODUCT[0])), Ok)?;
        let binaries = Self {
            arch,
            directory: directory.to_owned(),
            libraries: Vec::new(),
        };
        for path in binaries.names().map(|name| directory.join(name)) {
            let found = Arch::of_program(&path)?;
            let path = path.display();
            ensure!(found == arch, "{path} is for {found}, and not for {arch}");
        }
        Ok(binaries)
    }

    /// Those that would not run on a host with an older C library, or none.
    pub fn dynamic(&self) -> Result<Vec<&'static str>> {
        let mut dynamic = Vec::new();
        for name in self.names() {
            dynamic.extend(is_dynamic(&self.directory.join(name))?.then_some(name));
        }
        Ok(dynamic)
    }

    fn names(&self) -> impl Iterator<Item = &'static str> {
        let plugin = self.kubectl_plugin().map(|_| KUBECTL_PLUGIN);
        PRODUCT.into_iter().chain(plugin)
    }

    /// A directory of prebuilt binaries may have only the node's.
    fn kubectl_plugin(&self) -> Option<PathBuf> {
        Some(self.directory.join(KUBECTL_PLUGIN)).filter(|path| path.exists())
    }
}

fn is_dynamic(program: &Path) -> Result<bool> {
    let headers = process::output(Command::new("readelf").arg("-lW").arg(program))
        .with_context(|| format!("readelf cannot read {}", program.display()))?;
    Ok(headers.contains("INTERP"))
}

/// Everything in the image, under `directory`.
pub fn image_files(binaries: &Binaries, directory: &Path) -> Result<RootFs> {
    let (root, arch) = (RootFs::new(directory)?, binaries.arch);
    root.add_tree(&base::fetch(arch)?, "")?;
    for name in PRODUCT {
        let program = format!("{BIN_DIR}/{name}");
        root.add_stripped(&binaries.directory.join(name), &program)?;
        let runs_in_image = name != "overlay-cni";
        if runs_in_image && Some(arch) == Arch::host() && is_dynamic(&directory.join(&program))? {
            base::ensure_starts(&root, arch, &program)?;
        }
    }
    for name in LICENCES {
        let licence = workspace::root().join(name);
        root.add(&licence, &format!("{DOC_DIR}/overlay/{name}"))?;
    }
    let plugins = CniPlugins::fetch(arch)?;
    for name in workspace::file_names(&plugins.programs())? {
        ensure!(
            !is_dynamic(&plugins.programs().join(&name))?,
            "{name} is linked dynamically, so it would not run on every host"
        );
    }
    root.add_tree(&plugins.programs(), &format!("{BIN_DIR}/cni-plugins"))?;
    root.add_tree(&plugins.licences(), &format!("{DOC_DIR}/cni-plugins"))?;
    Ok(root)
}

/// The directory that the tarball unpacks into.
fn tarball_stem(arch: Arch) -> String {
    format!("overlay-{VERSION}-linux-{}", arch.machine())
}

pub fn tarball_name(arch: Arch) -> String {
    format!("{}.tar.gz", tarball_stem(arch))
}

/// Writes the node's tarball from the `image`'s files, and the kubectl plugin's own. Returns the
/// latter's platform.
pub fn write_tarballs(binaries: &Binaries, image: &RootFs, to: &Path) -> Result<Option<Platform>> {
    let (image, stem) = (image.path(), tarball_stem(binaries.arch));
    let tarball = RootFs::new(&to.join("tarball"))?;
    let contents = RootFs::new(&tarball.path().join(stem))?;
    contents.add_tree(&image.join(BIN_DIR), "")?;
    for owner in ["cni-plugins", "overlay"] {
        let licences = image.join(DOC_DIR).join(owner);
        contents.add_tree(&licences, &format!("licenses/{owner}"))?;
    }
    for (source, name) in [
        ("usr/share/doc/libc6/copyright", "copyright"),
        ("usr/share/common-licenses/LGPL-2.1", "LGPL-2.1"),
    ] {
        contents.add(&image.join(source), &format!("licenses/glibc/{name}"))?;
    }
    let (plugin, platform) = (binaries.kubectl_plugin(), Platform::linux(binaries.arch));
    if let Some(plugin) = &plugin {
        contents.add_stripped(plugin, KUBECTL_PLUGIN)?;
        let [stripped, glibc] =
            [KUBECTL_PLUGIN, "licenses/glibc"].map(|it| contents.path().join(it));
        platform.pack(&stripped, Some(&glibc), to)?;
    }
    tarball.into_tarball(&to.join(tarball_name(binaries.arch)))?;
    Ok(plugin.map(|_| platform))
}
