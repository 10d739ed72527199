//! A command that runs to its end inside a namespace. [`Namespace::command`] forks the whole test
//! program, which is slow for thousands of short commands.

use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::path::PathBuf;
use std::process::{Command, Output};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};

use crate::namespace::cannot_start;
use crate::{Namespace, tools};

/// Only with a full path does the standard library spawn without forking.
static SETPRIV: LazyLock<PathBuf> =
    LazyLock::new(|| tools::find_program("setpriv").expect("util-linux has setpriv"));

/// The command stays private, since by itself it would run on the machine.
pub struct Brief<'a> {
    namespace: &'a Namespace,
    command: Command,
}

impl<'a> Brief<'a> {
    pub fn new(namespace: &'a Namespace, program: impl AsRef<OsStr>) -> Self {
        let mut command = Command::new(&*SETPRIV);
        command.args(["--pdeathsig", "KILL", "--"]).arg(program);
        command
            .env_clear()
            .env("PATH", tools::search_path())
            .env("HOME", "/run");
        Self { namespace, command }
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn envs(
        mut self,
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Self {
        self.command.envs(variables);
        self
    }

    pub fn output(mut self, input: &str) -> Result<Output> {
        // Unlike a pipe, a file takes any amount of input before the command starts to read.
        let mut stdin = tempfile::tempfile()?;
        stdin.write_all(input.as_bytes())?;
        stdin.rewind()?;
        let output = self.namespace.run(|| self.command.stdin(stdin).output());
        output.with_context(|| cannot_start(&self.command))
    }

    /// For a command that is meant to succeed.
    pub fn stdout(self, input: &str) -> Result<String> {
        let output = self.output(input)?;
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{}\n{stdout}{stderr}",
            output.status
        );
        Ok(stdout)
    }
}
