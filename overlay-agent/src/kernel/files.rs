//! Files that other processes read while we write them.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Whether a write must survive a power cut.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// For what describes running pods and programs, which a power cut ends too.
    ThisBoot,
    Synced,
}

/// Changes whenever a file is written or replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    inode: u64,
    size: u64,
    mode: u32,
    changed_at: (i64, i64),
}

impl Stamp {
    /// `None` for a file that is missing.
    pub fn of(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().map(|file| Self {
            inode: file.ino(),
            size: file.size(),
            mode: file.mode(),
            changed_at: (file.ctime(), file.ctime_nsec()),
        })
    }
}

/// Replaces `path` in one step, unless it already holds `content`. True if it wrote.
pub fn replace(path: &Path, content: &[u8], mode: u32, durability: Durability) -> Result<bool> {
    replace_if(path, content, mode, durability, || true)
}

/// As [`replace`], for a file that others write too. `may_replace` is asked at the last moment.
pub fn replace_if(
    path: &Path,
    content: &[u8],
    mode: u32,
    durability: Durability,
    may_replace: impl FnOnce() -> bool,
) -> Result<bool> {
    if holds(path, content).unwrap_or(false) {
        return Ok(false);
    }
    write_anew(path, content, mode, durability, may_replace)
}

/// As [`replace`], for content that is too large to hold in memory.
pub(crate) fn replace_with_copy(path: &Path, mut source: &File, mode: u32) -> Result<bool> {
    if has_bytes(path, source, source.metadata()?.len()).unwrap_or(false) {
        return Ok(false);
    }
    source.rewind()?;
    write_anew(path, source, mode, Durability::Synced, || true)
}

fn write_anew(
    path: &Path,
    mut content: impl Read,
    mode: u32,
    durability: Durability,
    may_replace: impl FnOnce() -> bool,
) -> Result<bool> {
    let draft = draft_of(path);
    let write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let mut options = File::options();
        let options = options.write(true).create(true).truncate(true).mode(mode);
        // A FIFO by that name must fail, not wait for a reader.
        let mut file = options.custom_flags(libc::O_NONBLOCK).open(&draft)?;
        file.set_permissions(fs::Permissions::from_mode(mode))?;
        io::copy(&mut content, &mut file)?;
        if durability == Durability::Synced {
            file.sync_all()?;
        }
        match may_replace() {
            true => fs::rename(&draft, path).map(|()| true),
            false => fs::remove_file(&draft).map(|()| false),
        }
    };
    write().map_err(|error: io::Error| {
        let _ = fs::remove_file(&draft);
        let fix = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "free some space on that disk",
            _ => "check that root can write to that directory",
        };
        anyhow::anyhow!("cannot write {}: {error}; {fix}", path.display())
    })
}

/// Hidden, and with an extension that no container runtime loads.
pub(crate) fn draft_of(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.with_file_name(format!(".{name}.draft"))
}

pub fn holds(path: &Path, content: &[u8]) -> io::Result<bool> {
    has_bytes(path, content, content.len() as u64)
}

fn has_bytes(path: &Path, mut content: impl Read, length: u64) -> io::Result<bool> {
    let mut file = crate::input::open(path)?;
    if file.metadata()?.len() != length {
        return Ok(false);
    }
    let (mut wanted, mut held) = ([0; 1 << 15], [0; 1 << 15]);
    loop {
        let count = content.read(&mut wanted)?;
        file.read_exact(&mut held[..count])?;
        if count == 0 || held[..count] != wanted[..count] {
            return Ok(count == 0);
        }
    }
}

/// False for a file that is missing, or that a crash or a full disk left empty.
pub fn has_content(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.len() > 0)
}

/// Removing what is not there succeeds.
pub fn remove(path: &Path) -> Result<()> {
    let result = match fs::symlink_metadata(path) {
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    };
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// The names and paths in a directory; none if it does not exist.
pub fn list(directory: &Path) -> Result<Vec<(String, PathBuf)>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.and_then(Iterator::collect::<io::Result<Vec<_>>>),
    };
    let entries = entries.with_context(|| format!("cannot list {}", directory.display()))?;
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into(), entry.path());
    Ok(entries.into_iter().map(named).collect())
}
