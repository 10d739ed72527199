//! Answers `kubectl overlay` for an agent that runs as a plain process.

use std::collections::BTreeMap;
use std::env;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use tokio::time::sleep;

use crate::kernel::child;
use crate::kernel::runtime::unblock;
use crate::model::config::Config;
use crate::model::mailbox::{self, ARGUMENTS, FAILURE, NODE, OUTPUT, QUESTION, SIGN, SIGN_PREFIX};
use crate::model::paths::Paths;
use crate::source::api::NAMESPACE;
use crate::source::tracker::jittered;

const RETRY: Duration = Duration::from_secs(10);
/// The client gives up on a connection that is silent for longer.
const WATCH_SECONDS: u32 = 60;
const ANSWER_LIMIT: Duration = Duration::from_secs(50);
/// A ConfigMap holds a MiB.
const MAX_OUTPUT: usize = 1_000_000;

pub async fn run(client: Client, config: Config) {
    let maps = Api::namespaced(client, NAMESPACE);
    loop {
        // The pod network does not depend on this, and the plugin reports an agent that is silent.
        if let Err(error) = serve(&maps, &config).await {
            tracing::debug!("cannot answer `kubectl overlay`: {error:#}");
        }
        sleep(jittered(RETRY)).await;
    }
}

async fn serve(maps: &Api<ConfigMap>, config: &Config) -> Result<()> {
    let node = &config.node_name;
    let sign = ObjectMeta {
        name: Some(format!("{SIGN_PREFIX}{node}")),
        labels: Some([(SIGN.0.into(), SIGN.1.into())].into()),
        ..ObjectMeta::default()
    };
    create(maps, sign, BTreeMap::new()).await?;
    let ours = watcher::Config::default()
        .timeout(WATCH_SECONDS)
        .labels(&format!("{QUESTION}={}", mailbox::addressee(node)));
    let mut questions = Box::pin(watcher(maps.clone(), ours).applied_objects());
    while let Some(question) = questions.try_next().await? {
        let field = |key| question.data.as_ref()?.get(key).cloned();
        if field(NODE).as_ref() != Some(node) {
            continue;
        }
        let (paths, arguments) = (config.paths.clone(), field(ARGUMENTS).unwrap_or_default());
        let entry = match unblock(move || overlayctl(&paths, &arguments)).await {
            Ok(output) => (OUTPUT.into(), output),
            Err(error) => (FAILURE.into(), format!("{error:#}")),
        };
        let answer = ObjectMeta {
            name: Some(mailbox::answer_to(&question.name_any())),
            owner_references: question.owner_ref(&()).map(|owner| vec![owner]),
            ..ObjectMeta::default()
        };
        if let Err(error) = create(maps, answer, [entry].into()).await {
            tracing::warn!("cannot answer `kubectl overlay`: {error:#}");
        }
    }
    Ok(())
}

async fn create(
    maps: &Api<ConfigMap>,
    metadata: ObjectMeta,
    data: BTreeMap<String, String>,
) -> Result<()> {
    let map = ConfigMap {
        metadata,
        data: Some(data),
        ..ConfigMap::default()
    };
    match maps.create(&PostParams::default(), &map).await {
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
        created => Ok(created.map(drop)?),
    }
}

fn overlayctl(paths: &Paths, arguments: &str) -> Result<String> {
    let arguments = (serde_json::from_str::<Vec<String>>(arguments).ok())
        .filter(|words| mailbox::is_allowed(words))
        .context("an agent with no pod runs only views that read; use overlayctl on its node")?;
    let program = env::current_exe()?.with_file_name("overlayctl");
    let mut command = Command::new(&program);
    command.arg("--output=json").args(arguments).envs([
        ("OVERLAY_CNI_CONF_DIR", &paths.cni_conf_dir),
        ("OVERLAY_CNI_BIN_DIR", &paths.cni_bin_dir),
        ("OVERLAY_SYSCTL_DIR", &paths.sysctl_dir),
        ("OVERLAY_PIN_DIR", &paths.pins.0),
        ("OVERLAY_STATE_DIR", &paths.state.0),
    ]);
    let ran = child::run(command, &[], ANSWER_LIMIT)
        .with_context(|| format!("cannot run {}; keep it beside the agent", program.display()))?;
    // The doctor answers and exits 1.
    let complaint = String::from_utf8_lossy(&ran.stderr);
    let complaint = complaint.trim().trim_start_matches("overlayctl: ");
    ensure!(!ran.stdout.is_empty(), "{complaint}");
    let output = serde_json::from_slice::<serde_json::Value>(&ran.stdout)?.to_string();
    ensure!(
        output.len() <= MAX_OUTPUT,
        "the answer is too large for a ConfigMap; use overlayctl on its node"
    );
    Ok(output)
}
