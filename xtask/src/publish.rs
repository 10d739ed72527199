//! `cargo xtask publish`

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use anyhow::{Context, Result, ensure};

use crate::dist::arch::Arch;
use crate::dist::krew::{self, Platform};
use crate::dist::oci::{self, Layout};
use crate::dist::{VERSION, chart, checksums, node};
use crate::setup::{self, Need};
use crate::{process, tools, workspace};

#[derive(clap::Args)]
pub struct Options {
    /// The image becomes REGISTRY/OWNER/NAME, and the chart REGISTRY/OWNER/charts/overlay
    #[arg(long, env = "GITHUB_REPOSITORY", value_name = "OWNER/NAME")]
    repository: String,
    /// A registry that you are logged in to, as HOST or HOST:PORT
    #[arg(long, env = "OVERLAY_REGISTRY")]
    registry: String,
    /// The site whose releases hold the files, for the krew manifest
    #[arg(long, env = "GITHUB_SERVER_URL", default_value = "https://github.com")]
    server_url: String,
    /// The release's git tag, which is `v` and the version
    #[arg(long, env = "GITHUB_REF_NAME")]
    tag: String,
    /// What `cargo xtask dist` made [default: target/dist]
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
    /// An empty or new directory, for the files to attach to the release [default: target/publish]
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
    /// Publish even if a processor or a system is missing
    #[arg(long)]
    partial: bool,
    /// Reach the registry without TLS
    #[arg(long)]
    plain_http: bool,
}

#[derive(Debug, PartialEq, Eq)]
struct Places {
    image: String,
    charts: String,
    downloads: String,
}

impl Places {
    fn of(options: &Options) -> Result<Self> {
        let (registry, repository, tag) = (&options.registry, &options.repository, &options.tag);
        ensure!(
            *tag == format!("v{VERSION}"),
            "the tag is {tag:?}, but Cargo.toml has the version {VERSION}; tag it v{VERSION}"
        );
        // Without a dot or a port, a kubelet would take it for a user of Docker Hub.
        ensure!(
            is_name(registry, ".-:") && (registry.contains(['.', ':']) || registry == "localhost"),
            "the registry {registry:?} is not HOST or HOST:PORT, such as ghcr.io"
        );
        let (owner, name) = (repository.split_once('/'))
            .filter(|(owner, name)| is_name(owner, "._-") && is_name(name, "._-"))
            .with_context(|| format!("the repository {repository:?} is not OWNER/NAME"))?;
        let site = options.server_url.trim_end_matches('/');
        ensure!(
            site.starts_with("https://") || site.starts_with("http://"),
            "the server {site:?} is not a URL, such as https://github.com"
        );
        // GitHub allows capitals, and registries do not.
        Ok(Self {
            image: format!("{registry}/{owner}/{name}").to_lowercase(),
            charts: format!("oci://{registry}/{owner}/charts").to_lowercase(),
            downloads: format!("{site}/{repository}/releases/download/{tag}/"),
        })
    }
}

fn is_name(text: &str, marks: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|c| is_plain(c) || marks.contains(c))
}

pub fn run(options: &Options) -> Result<()> {
    let places = Places::of(options)?;
    let from = options.from.clone().unwrap_or_else(workspace::dist_dir);
    let files = checksums::verify(&from)?;
    ensure!(
        files.contains(&oci::file_name()),
        "{} holds another version than {VERSION}; run `cargo xtask dist`",
        from.display()
    );
    let whole = Platform::all().map(Platform::archive);
    let mut missing = Vec::from_iter(whole.chain(Arch::ALL.map(node::tarball_name)));
    missing.retain(|name| !files.contains(name));
    ensure!(
        options.partial || missing.is_empty(),
        "the release lacks {}. Run `cargo xtask dist --plugins DIR`, or pass --partial",
        missing.join(", ")
    );
    setup::ensure(&[Need::Helm, Need::Skopeo])?;

    let to = output_directory(options.to.as_deref())?;
    for name in &files {
        fs::copy(from.join(name), to.join(name))?;
    }
    let archive = to.join(oci::file_name());
    let layout = Layout::unpack(&archive, &to.join("oci"))?;
    layout.rename(&places.image)?;
    let index = layout.index()?;
    layout.into_archive(&archive)?;
    chart::point_at(&to, &places.image)?;
    if files.iter().any(|name| name == krew::MANIFEST) {
        krew::write_manifest(&to, &places.downloads)?;
    }
    checksums::write(&to, &files)?;

    // The image goes first, so that no published chart names one that is not there.
    push_image(&to, &index, &places.image, options.plain_http)?;
    let mut helm = tool("helm");
    helm.arg("push").arg(to.join(chart::file_name()));
    helm.arg(&places.charts)
        .args(options.plain_http.then_some("--plain-http"));
    process::run(helm.stdout(io::stderr())).context("cannot push the chart")?;
    println!("{}:{VERSION}", places.image);
    println!("{}/overlay:{VERSION}", places.charts);
    println!("{}", to.display());
    Ok(())
}

/// Only our own directory is ever emptied.
fn output_directory(chosen: Option<&Path>) -> Result<PathBuf> {
    let own = workspace::target_dir().join("publish");
    let Some(chosen) = chosen else {
        return workspace::empty_directory(&own).map(|()| own);
    };
    let name = chosen.display();
    fs::create_dir_all(chosen).with_context(|| format!("cannot make {name}"))?;
    ensure!(
        workspace::file_names(chosen)?.is_empty(),
        "{name} is not empty; give --to another directory"
    );
    Ok(std::path::absolute(chosen)?)
}

fn push_image(directory: &Path, index: &[u8], repository: &str, plain_http: bool) -> Result<()> {
    let image = format!("{repository}:{VERSION}");
    let mut inspect = tool("skopeo");
    inspect.args(["inspect", "--raw", &format!("docker://{image}")]);
    // If the registry cannot be asked, the push fails and says why.
    let published = process::output(inspect.args(plain_http.then_some("--tls-verify=false")));
    ensure!(
        published.is_none_or(|published| published.as_bytes() == index),
        "{image} is published with other contents, and nodes that have it would not pull it \
         again. Raise the version"
    );
    let mut copy = tool("skopeo");
    // The policy is about signatures on the source, which is our own file. A colon in the
    // directory's name would end the path.
    copy.args(["--insecure-policy", "copy", "--all", "--preserve-digests"])
        .args(plain_http.then_some("--dest-tls-verify=false"))
        .current_dir(directory)
        .arg(format!("oci-archive:{}", oci::file_name()))
        .arg(format!("docker://{image}"));
    process::run(copy.stdout(io::stderr()))
        .with_context(|| format!("cannot push {image}; are you logged in, by `docker login`?"))
}

fn tool(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env("PATH", tools::search_path());
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(registry: &str, repository: &str, server_url: &str, tag: &str) -> Result<Places> {
        Places::of(&Options {
            repository: repository.to_owned(),
            registry: registry.to_owned(),
            server_url: server_url.to_owned(),
            tag: tag.to_owned(),
            from: None,
            to: None,
            partial: false,
            plain_http: false,
        })
    }

    #[test]
    fn only_the_registrys_names_are_lowered() {
        let tag = format!("v{VERSION}");
        assert_eq!(
            places("r.test:5000", "Some-One/Net", "https://git.test/", &tag).unwrap(),
            Places {
                image: "r.test:5000/some-one/net".into(),
                charts: "oci://r.test:5000/some-one/charts".into(),
                downloads: format!("https://git.test/Some-One/Net/releases/download/{tag}/"),
            }
        );
    }

    #[test]
    fn a_bad_value_is_named() {
        let good = ["r.test", "a/b", "https://git.test", &format!("v{VERSION}")];
        for (place, bad) in [
            (0, ""),
            (0, "registry"),
            (0, "https://r.test"),
            (0, "r.test/a"),
            (1, "a"),
            (1, "a/b/c"),
            (1, "a/b\n  tag: x"),
            (1, "-a/b"),
            (2, "git.test"),
            (3, VERSION),
            (3, "main"),
        ] {
            let mut values = good;
            values[place] = bad;
            let error = places(values[0], values[1], values[2], values[3]).unwrap_err();
            assert!(error.to_string().contains(&format!("{bad:?}")), "{error}");
        }
    }
}
