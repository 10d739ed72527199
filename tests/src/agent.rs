//! Runs `overlay-agent` on a node, and asks `overlayctl` about it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::brief::Brief;
use crate::{Daemon, NODES_FILE, Node, NodeSpec, http};

const HEALTH_ADDRESS: &str = "127.0.0.1:9473";
const READY_TIMEOUT: Duration = Duration::from_secs(60);

/// A version of the product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Build {
    /// From `OVERLAY_BIN_DIR`, else the workspace's debug build.
    Current,
    /// The last release, from `OVERLAY_RELEASED_DIR`.
    Released,
}

impl Build {
    pub fn binary(self, name: &str) -> PathBuf {
        let directory = match self {
            Self::Current => env::var_os("OVERLAY_BIN_DIR").map_or_else(
                || Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/debug"),
                PathBuf::from,
            ),
            Self::Released => env::var_os("OVERLAY_RELEASED_DIR")
                .expect("OVERLAY_RELEASED_DIR is not set; run this through `cargo xtask`")
                .into(),
        };
        let path = directory.join(name);
        path.canonicalize()
            .unwrap_or_else(|error| panic!("{path:?}: {error}; `cargo xtask test` makes it"))
    }
}

/// One of this checkout's binaries.
pub fn product_binary(name: &str) -> PathBuf {
    Build::Current.binary(name)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Datapath {
    Tc,
    Xdp,
    Kernel,
}

impl fmt::Display for Datapath {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(match self {
            Self::Tc => "tc",
            Self::Xdp => "xdp",
            Self::Kernel => "kernel",
        })
    }
}

/// The part of `overlayctl status` that the lab relies on.
#[derive(Clone, Debug, Deserialize)]
pub struct Status {
    pub ready: bool,
    pub datapath: Option<Datapath>,
    #[serde(default)]
    pub counters: BTreeMap<String, Counter>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Counter {
    pub packets: u64,
    pub bytes: u64,
    pub action: String,
}

impl Status {
    /// Zero for a counter that is not listed, as on a node that runs no eBPF.
    pub fn packets(&self, counter: &str) -> u64 {
        self.counters.get(counter).map_or(0, |count| count.packets)
    }

    /// The packets that the fast path has carried, in any direction.
    pub fn fast_packets(&self) -> u64 {
        let counters = self.counters.values();
        let fast = counters.filter(|count| count.action == "fast");
        fast.map(|count| count.packets).sum()
    }
}

impl Node {
    pub fn try_overlayctl(&self, arguments: &[&str]) -> Result<String> {
        let command = Brief::new(self, product_binary("overlayctl"));
        (command.args(arguments).stdout(""))
            .with_context(|| format!("on {}: overlayctl {}", self.name(), arguments.join(" ")))
    }

    pub fn overlayctl(&self, arguments: &[&str]) -> String {
        self.try_overlayctl(arguments)
            .unwrap_or_else(|error| panic!("{error:#}"))
    }

    pub fn overlayctl_json<T: DeserializeOwned>(&self, view: &str) -> T {
        let output = self.overlayctl(&[view, "--output", "json"]);
        serde_json::from_str(&output)
            .unwrap_or_else(|error| panic!("overlayctl {view}: {error} in {output}"))
    }

    pub fn status(&self) -> Status {
        self.overlayctl_json("status")
    }

    pub fn peers(&self) -> Vec<Value> {
        self.overlayctl_json("peers")
    }
}

/// The agent of one node. Dropping it kills the process, and leaves what that set up.
pub struct Agent {
    build: Build,
    node: Node,
    flags: Vec<String>,
    /// The current or last run: its log, signals and exit status.
    pub process: Daemon,
}

impl Agent {
    /// Starts the agent with `--node-name` and `flags`, without waiting for it.
    pub fn spawn(node: &Node, flags: &[&str]) -> Self {
        Self::spawn_as(Build::Current, node, flags)
    }

    pub fn spawn_as(build: Build, node: &Node, flags: &[&str]) -> Self {
        Self::launched(build, node, flags, |_| ())
    }

    /// As [`Self::spawn`], with a change to the command that no restart repeats.
    pub fn spawn_with(node: &Node, flags: &[&str], adjust: impl FnOnce(&mut Command)) -> Self {
        Self::launched(Build::Current, node, flags, adjust)
    }

    fn launched(
        build: Build,
        node: &Node,
        flags: &[&str],
        adjust: impl FnOnce(&mut Command),
    ) -> Self {
        let flags: Vec<_> = flags.iter().map(|&flag| flag.to_owned()).collect();
        Self {
            process: launch(build, node, &flags, adjust),
            build,
            node: node.clone(),
            flags,
        }
    }

    /// Starts the agent and waits until it is ready.
    pub fn start(node: &Node, flags: &[&str]) -> Self {
        let mut agent = Self::spawn(node, flags);
        agent.wait_ready();
        agent
    }

    /// Starts the agent on a nodes file that lists `cluster`, and waits until it is ready.
    pub fn start_on_nodes_file(node: &Node, cluster: &[NodeSpec], datapath: Datapath) -> Self {
        Self::start_on_nodes_file_with(node, cluster, datapath, &[])
    }

    pub fn start_on_nodes_file_with(
        node: &Node,
        cluster: &[NodeSpec],
        datapath: Datapath,
        flags: &[&str],
    ) -> Self {
        node.write_nodes_file(cluster.iter().map(NodeSpec::to_json));
        let datapath = datapath.to_string();
        let usual = ["--nodes-file", NODES_FILE, "--datapath", &datapath];
        Self::start(node, &[&usual, flags].concat())
    }

    pub fn wait_ready(&mut self) {
        self.process.wait_for("readiness", READY_TIMEOUT, |_| {
            http::expect_ok(&self.node, HEALTH_ADDRESS, "/readyz")
        });
    }

    pub fn is_ready(&self) -> bool {
        http::expect_ok(&self.node, HEALTH_ADDRESS, "/readyz").is_ok()
    }

    /// The status code and body that the agent's HTTP server answers with.
    pub fn get(&self, path: &str) -> Result<(u16, String)> {
        http::get(&self.node, HEALTH_ADDRESS, path)
    }

    /// The log of the current or last run.
    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Sends SIGKILL and waits for the exit.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Kills the agent if it runs, starts it with the same flags, and waits until it is ready.
    pub fn restart(&mut self) {
        self.kill();
        self.process = launch(self.build, &self.node, &self.flags, |_| ());
        self.wait_ready();
    }

    /// As [`Self::restart`], with another version of the product.
    pub fn restart_as(&mut self, build: Build) {
        self.build = build;
        self.restart();
    }

    /// As [`Self::restart`], with other flags.
    pub fn restart_with(&mut self, flags: &[&str]) {
        self.kill();
        *self = Self::spawn_as(self.build, &self.node, flags);
        self.wait_ready();
    }

    /// Gives a flag this value from the next restart on.
    pub fn set_flag(&mut self, name: &str, value: &str) {
        match self.flags.iter().position(|flag| flag == name) {
            Some(at) => self.flags[at + 1] = value.to_owned(),
            None => self.flags.extend([name, value].map(String::from)),
        }
    }

    /// Leaves this word out from the next restart on.
    pub fn remove_flag(&mut self, word: &str) {
        self.flags.retain(|flag| flag != word);
    }

    /// As [`Self::restart`], with another `--datapath`.
    pub fn switch_to(&mut self, datapath: Datapath) {
        self.set_flag("--datapath", &datapath.to_string());
        self.restart();
        assert_eq!(self.node.status().datapath, Some(datapath));
    }
}

fn launch(
    build: Build,
    node: &Node,
    flags: &[String],
    adjust: impl FnOnce(&mut Command),
) -> Daemon {
    let mut command = node.command(build.binary("overlay-agent"));
    command.args(["--node-name", node.name()]).args(flags);
    // Probes would blur the counts of the tunnel device. `--peer-probes=true` turns them on.
    command.env("OVERLAY_PEER_PROBES", "false");
    // The image has no certificates.
    command.envs([
        ("SSL_CERT_FILE", "/dev/null"),
        ("SSL_CERT_DIR", "/dev/null"),
    ]);
    adjust(&mut command);
    Daemon::spawn(&format!("overlay-agent on {}", node.name()), command)
}
