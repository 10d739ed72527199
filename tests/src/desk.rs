//! An operator's machine, which has kubectl, the plugin and a kubeconfig.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::{ControlPlane, Daemon, Namespace, product_binary, tools};

pub struct Desk {
    pub machine: Namespace,
    pub kubeconfig: String,
    /// The directory that has `kubectl-overlay`.
    pub programs: PathBuf,
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Desk {
    pub fn of_admin(machine: &Namespace, plane: &ControlPlane) -> Self {
        Self::new(machine, plane.install_admin_kubeconfig(machine))
    }

    pub fn new(machine: &Namespace, kubeconfig: &str) -> Self {
        Self {
            kubeconfig: kubeconfig.into(),
            machine: machine.clone(),
            programs: product_binary("kubectl-overlay").with_file_name(""),
        }
    }

    fn command(&self, line: &str) -> Command {
        let mut path = self.programs.clone().into_os_string();
        path.extend([":".into(), tools::search_path()]);
        let mut command = self.machine.command("sh");
        command
            .args(["-c", line])
            .env("PATH", path)
            .env("KUBECONFIG", &self.kubeconfig);
        command
    }

    /// `arguments` are for a shell, after `kubectl overlay`.
    pub fn run(&self, arguments: &str) -> Ran {
        let output = self
            .command(&format!("kubectl overlay {arguments}"))
            .output()
            .expect("sh starts");
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        Ran {
            code: output.status.code(),
            stdout,
            stderr,
        }
    }

    /// All that it prints, which must fit 100 columns.
    #[track_caller]
    pub fn text(&self, code: i32, arguments: &str) -> String {
        let ran = self.run(arguments);
        let text = ran.stderr + &ran.stdout;
        eprintln!("$ kubectl overlay {arguments}\n{text}");
        assert_eq!(ran.code, Some(code), "{text}");
        assert!(
            text.lines().all(|line| line.chars().count() <= 100) && !text.contains('\x1b'),
            "{text}"
        );
        text
    }

    #[track_caller]
    pub fn json(&self, code: i32, arguments: &str) -> Value {
        let ran = self.run(&format!("--output json {arguments}"));
        assert_eq!(ran.code, Some(code), "{}{}", ran.stderr, ran.stdout);
        ran.stdout.parse().expect("JSON")
    }

    /// kubectl becomes the plugin, so a signal reaches that.
    pub fn spawn(&self, arguments: &str) -> Daemon {
        let line = format!("kubectl overlay {arguments}");
        Daemon::spawn(&line, self.command(&format!("exec {line}")))
    }
}
