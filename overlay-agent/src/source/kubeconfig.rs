//! Loads a kubeconfig within [`limits::KUBECONFIG`]. kube by itself reads files of any size.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kube::config::Kubeconfig;

use super::text_file;
use crate::input;
use crate::model::limits;
use crate::model::subnet::listed;

pub fn read(path: &Path) -> Result<Kubeconfig> {
    let text = text_file::read_argument(path, limits::KUBECONFIG)?;
    // Only from a path does kube resolve relative names, and a pipe cannot be read twice.
    Ok(match path.is_file() {
        true => Kubeconfig::read_from(path)?,
        false => Kubeconfig::from_yaml(&text)?,
    })
}

/// As kubectl finds it: the files in `KUBECONFIG`, else `~/.kube/config`.
pub async fn resolve_default() -> Result<kube::Config> {
    resolve(read_default()?).await
}

/// As kubectl takes `--kubeconfig` and `--context`.
pub async fn as_kubectl(path: Option<&Path>, context: Option<&str>) -> Result<kube::Config> {
    let read = match path {
        Some(path) => {
            read(path).with_context(|| format!("cannot use {} as --kubeconfig", path.display()))
        }
        None => read_default().context("no cluster is configured; pass --kubeconfig"),
    };
    let mut file = match read {
        Err(error) if path.is_none() => return kube::Config::incluster().map_err(|_| error),
        read => read?,
    };
    let names = Vec::from_iter(file.contexts.iter().map(|it| it.name.as_str()));
    let wanted = context
        .or(file.current_context.as_deref())
        .unwrap_or_default();
    ensure!(
        !names.is_empty(),
        "the kubeconfig has no contexts; pass --kubeconfig with the file that kubectl uses"
    );
    ensure!(
        names.contains(&wanted),
        "the kubeconfig has no context {wanted:?}; pass --context with one of {}",
        listed(&names)
    );
    file.current_context = Some(wanted.into());
    resolve(file).await.context("cannot use the kubeconfig")
}

fn read_default() -> Result<Kubeconfig> {
    let listed = env::var_os("KUBECONFIG").unwrap_or_default();
    let mut paths: Vec<PathBuf> = env::split_paths(&listed).collect();
    paths.retain(|path| !path.as_os_str().is_empty());
    // kubectl skips those that are missing.
    if paths.iter().any(|path| path.exists()) {
        paths.retain(|path| path.exists());
    }
    if paths.is_empty() {
        paths.extend(env::home_dir().map(|home| home.join(".kube/config")));
    }
    let mut all = Kubeconfig::default();
    for path in paths {
        all = all.merge(read(&path).with_context(|| format!("cannot use {}", path.display()))?)?;
    }
    Ok(all)
}

/// The client's settings for the current context.
pub async fn resolve(config: Kubeconfig) -> Result<kube::Config> {
    for path in named_files(&config).into_iter().flatten().map(Path::new) {
        // kube says what is missing, and needs no file where the data is inline.
        if path.exists() {
            input::read(path, limits::KUBECONFIG)
                .with_context(|| format!("cannot read {}, which it names", path.display()))?;
        }
    }
    Ok(kube::Config::from_custom_kubeconfig(config, &Default::default()).await?)
}

fn named_files(config: &Kubeconfig) -> [Option<&String>; 4] {
    let mut contexts = config.contexts.iter();
    let current = contexts.find(|named| Some(&named.name) == config.current_context.as_ref());
    let Some(context) = current.and_then(|named| named.context.as_ref()) else {
        return [None; 4];
    };
    let cluster = (config.clusters.iter()).find(|named| named.name == context.cluster);
    let user = (config.auth_infos.iter()).find(|named| Some(&named.name) == context.user.as_ref());
    let user = user.and_then(|named| named.auth_info.as_ref());
    [
        cluster.and_then(|named| named.cluster.as_ref()?.certificate_authority.as_ref()),
        user.and_then(|user| user.client_certificate.as_ref()),
        user.and_then(|user| user.client_key.as_ref()),
        user.and_then(|user| user.token_file.as_ref()),
    ]
}
