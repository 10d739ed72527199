//! Calls CNI plugins the way a container runtime does.

use std::collections::BTreeMap;
use std::fmt;
use std::process::Output;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::brief::Brief;
use crate::{Node, Sandbox};

pub(crate) const PLUGIN_DIR: &str = "/opt/cni/bin";
pub(crate) const CONFIG_DIR: &str = "/etc/cni/net.d";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Add,
    Del,
    Check,
    Gc,
    Status,
    Version,
}

/// What a plugin prints when it fails.
#[derive(Clone, Debug, Deserialize)]
pub struct CniError {
    pub code: u32,
    pub msg: String,
    #[serde(default)]
    pub details: Option<String>,
}

impl fmt::Display for CniError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let details = self.details.as_deref().unwrap_or_default();
        write!(formatter, "CNI error {}: {} {details}", self.code, self.msg)
    }
}

impl std::error::Error for CniError {}

/// One run of one plugin. The fields are open, so that a test can spoil any of them.
#[derive(Clone)]
pub struct PluginCall {
    node: Node,
    pub plugin: String,
    pub env: BTreeMap<&'static str, String>,
    pub config: Value,
}

impl PluginCall {
    /// A call to the plugin that `config` names as its `type`.
    pub fn new(node: &Node, verb: Verb, config: Value) -> Self {
        let plugin = config["type"].as_str().expect("the config has a type");
        Self {
            node: node.clone(),
            plugin: plugin.to_owned(),
            env: BTreeMap::from([
                ("CNI_COMMAND", format!("{verb:?}").to_uppercase()),
                ("CNI_PATH", PLUGIN_DIR.to_owned()),
            ]),
            config,
        }
    }

    /// Adds the variables that name a sandbox and its `eth0`.
    pub fn on(mut self, sandbox: &Sandbox) -> Self {
        let id = &sandbox.container_id;
        let arguments = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={};\
             K8S_POD_INFRA_CONTAINER_ID={id};K8S_POD_UID={}",
            sandbox.spec.kubernetes_namespace, sandbox.spec.name, sandbox.spec.uid
        );
        self.env.extend([
            ("CNI_CONTAINERID", id.clone()),
            ("CNI_NETNS", sandbox.netns_path.clone()),
            ("CNI_IFNAME", "eth0".to_owned()),
            ("CNI_ARGS", arguments),
        ]);
        self
    }

    /// The plugin's result, which is null if it printed none. Panics if it breaks the protocol.
    pub fn run(&self) -> Result<Value, CniError> {
        let output = self.run_with_input(&self.config.to_string());
        let parsed = match (output.status.success(), output.stdout.trim_ascii()) {
            (true, []) => Ok(Ok(Value::Null)),
            (true, result) => serde_json::from_slice(result).map(Ok),
            (false, error) => serde_json::from_slice(error).map(Err),
        };
        parsed.unwrap_or_else(|error| panic!("{} broke CNI: {error}: {output:?}", self.plugin))
    }

    /// Sends `input` in place of the config, and leaves the answer unparsed.
    pub fn run_with_input(&self, input: &str) -> Output {
        let command = Brief::new(&self.node, format!("{PLUGIN_DIR}/{}", self.plugin));
        (command.envs(&self.env).output(input)).unwrap_or_else(|error| panic!("{error:#}"))
    }
}

impl Node {
    /// Each plugin's config, from the list that containerd would load.
    pub fn cni_configs(&self) -> Vec<Value> {
        Chain::load(self, Runtime::Containerd).configs
    }
}

/// Whose use of libcni the lab follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    /// With a libcni that does not know `cniVersions`. It loads the list anew for each call.
    Containerd,
    /// Takes the newest of `cniVersions`, asks each plugin whether it speaks that, runs CHECK after
    /// ADD, and keeps ADD's list for the pod's later calls.
    CriO,
}

/// A conflist, run as libcni runs it.
#[derive(Clone)]
pub(crate) struct Chain {
    configs: Vec<Value>,
    version: String,
    disables_check: bool,
}

impl Chain {
    /// The first list by name.
    pub fn load(node: &Node, runtime: Runtime) -> Self {
        let names = node.list(CONFIG_DIR).unwrap_or_default();
        let name = names
            .iter()
            .find(|name| name.ends_with(".conflist"))
            .unwrap_or_else(|| panic!("{} has no conflist in {CONFIG_DIR}", node.name()));
        let text = node.read(format!("{CONFIG_DIR}/{name}"));
        let list: Value = serde_json::from_str(&text.expect("the conflist is readable"))
            .unwrap_or_else(|error| panic!("{name} is no JSON: {error}"));
        let offered = list["cniVersions"].as_array();
        let offered = offered.filter(|_| runtime == Runtime::CriO).into_iter();
        // Each part of a CNI version is one digit, so they sort as text.
        let versions = offered.flatten().chain([&list["cniVersion"]]);
        let version = versions.filter_map(Value::as_str).max().expect("a version");
        let mut configs = list["plugins"].as_array().expect("plugins").clone();
        for config in &mut configs {
            config["name"] = list["name"].clone();
            config["cniVersion"] = version.into();
        }
        Self {
            configs,
            version: version.to_owned(),
            disables_check: list["disableCheck"] == true,
        }
    }

    /// Panics unless each plugin speaks the list's version: CRI-O would pass over the list.
    pub fn validate(&self, node: &Node) {
        for config in &self.configs {
            let answer = PluginCall::new(node, Verb::Version, config.clone()).run();
            let spoken = answer.expect("VERSION")["supportedVersions"].take();
            let speaks = |all: &Vec<Value>| all.contains(&config["cniVersion"]);
            assert!(spoken.as_array().is_some_and(speaks), "{config}: {spoken}");
        }
    }

    /// Runs every plugin: ADD passes each result on, while CHECK and DEL all get the final one.
    pub fn run(&self, sandbox: &Sandbox, verb: Verb, mut result: Value) -> Result<Value, CniError> {
        let is_checked = !self.disables_check && self.version.as_str() >= "0.4.0";
        let mut configs = self.configs.clone();
        match verb {
            Verb::Check if !is_checked => configs.clear(),
            Verb::Del => configs.reverse(),
            _ => {}
        }
        for mut config in configs {
            let granted: Map<_, _> = (sandbox.spec.capabilities.clone().into_iter())
                .filter(|(name, _)| config["capabilities"][name] == true)
                .collect();
            if !granted.is_empty() {
                config["runtimeConfig"] = json!(granted);
            }
            if !result.is_null() {
                config["prevResult"] = result.clone();
            }
            let answer = PluginCall::new(&sandbox.node, verb, config)
                .on(sandbox)
                .run()?;
            if verb == Verb::Add {
                result = answer;
            }
        }
        Ok(result)
    }
}
