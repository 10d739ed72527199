//! The processors that a release runs on.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::{env, fmt};

use anyhow::{Context, Result, bail};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Arch {
    #[value(alias = "x86_64")]
    Amd64,
    #[value(alias = "aarch64")]
    Arm64,
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];

    pub fn host() -> Option<Self> {
        (Self::ALL.into_iter()).find(|arch| arch.machine() == env::consts::ARCH)
    }

    /// From the ELF header.
    pub fn of_program(path: &Path) -> Result<Self> {
        let mut header = [0; 20];
        (File::open(path).and_then(|mut file| file.read_exact(&mut header)))
            .with_context(|| format!("cannot read the program {}", path.display()))?;
        match header {
            [0x7f, b'E', b'L', b'F', .., 62, 0] => Ok(Self::Amd64),
            [0x7f, b'E', b'L', b'F', .., 183, 0] => Ok(Self::Arm64),
            _ => bail!("{} is no Linux program for amd64 or arm64", path.display()),
        }
    }

    /// As Debian, Go and OCI call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As `uname -m`, Rust and QEMU call it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn triple(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine())
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workspace;

    #[test]
    fn a_program_tells_its_processor_and_another_file_is_named() {
        let own = Arch::of_program(&env::current_exe().unwrap());
        assert_eq!(own.ok(), Arch::host());
        for file in ["Cargo.toml", "absent"] {
            let error = Arch::of_program(&workspace::root().join(file)).unwrap_err();
            assert!(error.to_string().contains(file), "{error}");
        }
    }
}
