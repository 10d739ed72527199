//! Calls another CNI IPAM plugin.

use std::io::Write;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::model::lease::{Attachment, Delegate};
use crate::model::subnet::listed;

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

    pub fn del(&self) -> Result<()> {
        self.run("DEL").map(drop)
    }

    fn run(&self, verb: &str) -> Result<Value> {
        let plugin = &self.delegate.plugin;
        let mut child = Command::new(locate(plugin, self.directories)?)
            .env("CNI_COMMAND", verb)
            .env("CNI_CONTAINERID", &self.attachment.container_id)
            .env("CNI_IFNAME", &self.attachment.ifname)
            .env("CNI_NETNS", self.netns)
            .env("CNI_ARGS", self.arguments)
            .env("CNI_PATH", std::env::join_paths(self.directories)?)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .with_context(|| format!("cannot run {plugin}"))?;
        // A plugin that exits without reading says why by its status.
        let input = self.delegate.config.to_string();
        let _ = child
            .stdin
            .take()
            .map(|mut stdin| stdin.write_all(input.as_bytes()));
        let output = child.wait_with_output()?;
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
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
