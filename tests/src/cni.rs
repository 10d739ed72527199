//! Calls CNI plugins the way a container runtime does.

use std::collections::BTreeMap;
use std::fmt;
use std::process::Output;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::namespace::output_of;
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
             K8S_POD_INFRA_CONTAINER_ID={id};K8S_POD_UID={id}",
            sandbox.spec.kubernetes_namespace, sandbox.spec.name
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
        let mut command = self.node.command(format!("{PLUGIN_DIR}/{}", self.plugin));
        output_of(command.envs(&self.env), input).unwrap_or_else(|error| panic!("{error:#}"))
    }
}

impl Node {
    /// Each plugin's config, from the list that a runtime would load: the first by name.
    pub fn cni_configs(&self) -> Vec<Value> {
        let names = self.list(CONFIG_DIR).unwrap_or_default();
        let name = names
            .iter()
            .find(|name| name.ends_with(".conflist"))
            .unwrap_or_else(|| panic!("{} has no conflist in {CONFIG_DIR}", self.name()));
        let text = self.read(format!("{CONFIG_DIR}/{name}"));
        let list: Value = serde_json::from_str(&text.expect("the conflist is readable"))
            .unwrap_or_else(|error| panic!("{name} is no JSON: {error}"));
        let mut configs = list["plugins"].as_array().expect("plugins").clone();
        for config in &mut configs {
            config["name"] = list["name"].clone();
            config["cniVersion"] = list["cniVersion"].clone();
        }
        configs
    }
}

/// Runs every plugin: ADD passes each result on, while CHECK and DEL all get the final one.
pub(crate) fn run_chain(
    sandbox: &Sandbox,
    verb: Verb,
    mut result: Value,
) -> Result<Value, CniError> {
    let mut configs = sandbox.node.cni_configs();
    if verb == Verb::Del {
        configs.reverse();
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
