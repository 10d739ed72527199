//! Gathers an image's files in a directory, from the programs of this machine.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::{process, setup, tools};

pub struct RootFs {
    directory: PathBuf,
    /// The files that were copied, by their path on this machine.
    sources: RefCell<BTreeSet<PathBuf>>,
}

impl RootFs {
    /// Empties `directory`.
    pub fn new(directory: &Path) -> Result<Self> {
        if directory.exists() {
            fs::remove_dir_all(directory)
                .with_context(|| format!("cannot remove {}", directory.display()))?;
        }
        fs::create_dir_all(directory)?;
        Ok(Self {
            directory: directory.to_owned(),
            sources: RefCell::default(),
        })
    }

    pub fn path(&self) -> &Path {
        &self.directory
    }

    /// Copies a program from `PATH` into `directory`.
    pub fn add_tool(&self, name: &str, directory: &str) -> Result<()> {
        let source = setup::find_program(name).with_context(|| format!("{name} is not on PATH"))?;
        self.add(&source, &Path::new(directory).join(name))
    }

    /// Copies a program without its symbols.
    pub fn add_stripped(&self, source: &Path, target: &str) -> Result<()> {
        self.add(source, Path::new(target))?;
        process::run(Command::new("strip").arg(self.directory.join(target)))
    }

    /// Copies a file to the path that it has on this machine.
    pub fn add_in_place(&self, source: &Path) -> Result<()> {
        self.add(source, source.strip_prefix("/")?)
    }

    pub fn add_tree(&self, source: &Path, target: &str) -> Result<()> {
        let target = self.directory.join(target);
        fs::create_dir_all(&target)?;
        process::run(
            Command::new("cp")
                .arg("-R")
                .arg(source.join("."))
                .arg(target),
        )
    }

    pub fn link(&self, path: &str, destination: &str) -> Result<()> {
        symlink(destination, self.directory.join(path))
            .with_context(|| format!("cannot make the link {path}"))
    }

    /// Adds the libraries that the files so far need, then the copyright notices of the Debian
    /// packages that any of them came from.
    pub fn add_libraries_and_licences(&self) -> Result<()> {
        let listing = self.describe_sources(&mut Command::new("ldd"))?;
        // Indented lines name libraries; the others repeat our files.
        let libraries: BTreeSet<&str> = (listing.lines())
            .filter(|line| line.starts_with('\t'))
            .filter_map(|line| line.split_whitespace().find(|word| word.starts_with('/')))
            .collect();
        for library in libraries {
            self.add_in_place(Path::new(library))?;
        }
        if tools::find_program("dpkg-query").is_none() {
            eprintln!(
                "dist: without dpkg, the image lacks the notices of this machine's libraries"
            );
            return Ok(());
        }
        let owners = self.describe_sources(Command::new("dpkg-query").arg("--search"))?;
        let packages: BTreeSet<&str> = (owners.lines())
            .filter_map(|line| line.split(':').next())
            .collect();
        for package in packages {
            let notice = Path::new("/usr/share/doc").join(package).join("copyright");
            if notice.exists() {
                self.add_in_place(&notice)?;
            }
        }
        // The notices refer to these for the licences' text.
        self.add_tree(
            Path::new("/usr/share/common-licenses"),
            "usr/share/common-licenses",
        )
    }

    /// Ignores the exit status, which is a failure if the command knows nothing of any one file.
    fn describe_sources(&self, command: &mut Command) -> Result<String> {
        let sources = self.sources.borrow();
        // dpkg knows a file under /lib or under /usr/lib, though one is a link to the other.
        let resolved = sources.iter().flat_map(|path| path.canonicalize());
        let output = command.args(sources.iter()).args(resolved).output();
        let output = output.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn add(&self, source: &Path, target: &Path) -> Result<()> {
        let target = self.directory.join(target);
        fs::create_dir_all(target.parent().unwrap_or(&self.directory))?;
        fs::copy(source, &target).with_context(|| format!("cannot copy {}", source.display()))?;
        self.sources.borrow_mut().insert(source.to_owned());
        Ok(())
    }
}
