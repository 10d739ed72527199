//! Calls another CNI IPAM plugin.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::kernel::child;
use crate::model::lease::{Attachment, Delegate};
use crate::model::subnet::listed;

/// It may ask an API server several times.
const DEADLINE: Duration = Duration::from_secs(30);

pub struct Call<'a> {
    pub delegate: &'a Delegate,
    /// CNI_PATH.
    pub directories: &'a [PathBuf],
    pub attachment: &'a Attachment,
    pub netns: &'a Path,
    /// CNI_ARGS.
    pub arguments: &'a str,
}

impl Call<'_> {
    pub fn add(&self) -> Result<IpAddr> {
        let result = self.run("ADD")?;
        let address = |ip: &Value| ip["address"].as_str()?.split('/').next()?.parse().ok();
        let mut addresses = result["ips"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(address);
        let plugin = &self.delegate.plugin;
        let found = addresses.find(IpAddr::is_ipv4);
        found.with_context(|| format!("{plugin} gave no IPv4 address, but {result}"))
    }

    /// Leaves the attachment with one address if `keep` takes it, and else with none. calico-ipam
    /// allocates at every ADD, so what an interrupted call left is released first.
    pub(crate) fn add_afresh(&self, keep: impl FnOnce(IpAddr) -> Result<()>) -> Result<()> {
        self.del()?;
        self.add().and_then(keep).inspect_err(|_| {
            // If this fails too, the next try begins with it.
            let _ = self.del();
        })
    }

    pub fn del(&self) -> Result<()> {
        self.run("DEL").map(drop)
    }

    fn run(&self, verb: &str) -> Result<Value> {
        let plugin = &self.delegate.plugin;
        let mut command = Command::new(locate(plugin, self.directories)?);
        command
            .env("CNI_COMMAND", verb)
            .env("CNI_CONTAINERID", &self.attachment.container_id)
            .env("CNI_IFNAME", &self.attachment.ifname)
            .env("CNI_NETNS", self.netns)
            // Or the CNI library fails a call for the host's own namespace, after the work is done.
            .env("CNI_NETNS_OVERRIDE", "1")
            .env("CNI_ARGS", self.arguments)
            .env("CNI_PATH", std::env::join_paths(self.directories)?);
        let input = self.delegate.config.to_string();
        let output = child::run(command, input.as_bytes(), DEADLINE)
            .with_context(|| format!("cannot run {plugin}"))?;
        // An error may follow a result.
        let documents = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
        let answer: Value = documents.map_while(Result::ok).last().unwrap_or_default();
        if !output.status.success() {
            let reasons = [&answer["msg"], &answer["details"]].map(Value::as_str);
            let reasons = listed(reasons.into_iter().flatten());
            bail!("{plugin} failed {verb} ({}): {reasons}", output.status);
        }
        Ok(answer)
    }
}

pub fn locate(plugin: &str, directories: &[PathBuf]) -> Result<PathBuf> {
    let mut paths = directories.iter().map(|directory| directory.join(plugin));
    paths.find(|path| path.exists()).with_context(|| {
        let searched = listed(directories.iter().map(|directory| directory.display()));
        format!("the IPAM plugin {plugin} is not in {searched}")
    })
}
