//! Runs `overlayctl` in a pod, by way of the API server and that node's kubelet.

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{AttachParams, AttachedProcess};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::api::timely;

/// The largest answer, a list of 10,000 Services, is a tenth of this.
const MAX_ANSWER: u64 = 128 << 20;
const BUFFER: usize = 64 << 10;

pub struct Place<'a> {
    pub pods: Api<Pod>,
    pub pod: &'a str,
    pub container: &'static str,
}

impl Place<'_> {
    /// With `stdin`, the command learns when this program has gone.
    pub async fn start(
        &self,
        arguments: &[impl AsRef<str>],
        stdin: bool,
    ) -> Result<AttachedProcess> {
        // The admission policy of the role `overlay-viewer` expects these two words.
        let command = ["overlayctl", "--output=json"]
            .into_iter()
            .chain(arguments.iter().map(AsRef::as_ref));
        let params = AttachParams::default()
            .container(self.container)
            .stdin(stdin)
            .max_stdout_buf_size(BUFFER);
        timely(self.pods.exec(self.pod, Vec::from_iter(command), &params)).await
    }

    /// The exit code does not matter, since the doctor answers and exits 1.
    pub async fn ask<T: DeserializeOwned>(&self, arguments: &[impl AsRef<str>]) -> Result<T> {
        let mut process = self.start(arguments, false).await?;
        let (answer, complaint) =
            tokio::try_join!(read_all(process.stdout()), read_all(process.stderr()))?;
        if answer.is_empty() {
            ending(&mut process, &String::from_utf8_lossy(&complaint)).await?;
        }
        parse(&answer)
    }
}

pub fn parse<T: DeserializeOwned>(answer: &[u8]) -> Result<T> {
    serde_json::from_slice(answer)
        .context("cannot read the answer; use the kubectl-overlay of the agents' release")
}

async fn read_all(stream: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>> {
    let (mut stream, mut bytes) = (stream.context("no stream")?.take(MAX_ANSWER), Vec::new());
    stream.read_to_end(&mut bytes).await?;
    if stream.limit() == 0 {
        bail!("the answer is over the limit of {} MiB", MAX_ANSWER >> 20);
    }
    Ok(bytes)
}

/// Why the command failed, if it did. `complaint` is what it wrote to standard error.
pub async fn ending(process: &mut AttachedProcess, complaint: &str) -> Result<()> {
    let status = process.take_status().context("no status")?.await;
    let status = status.context("the connection to its kubelet broke")?;
    if status.status.as_deref() == Some("Success") {
        return Ok(());
    }
    let said = |prefix| complaint.lines().find_map(|line| line.strip_prefix(prefix));
    Err(match (said("overlayctl: "), said("error: ")) {
        (Some(why), _) => anyhow!("{why}"),
        (_, Some(usage)) => anyhow!("{usage}; upgrade the agents to this plugin's release"),
        _ => anyhow!("{}", status.message.unwrap_or_else(|| complaint.into())),
    })
}
