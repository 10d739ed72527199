//! A release's files, and their way into a registry.

use std::collections::BTreeSet;
use std::time::Duration;

use overlay_tests::checks::assert_mentions;
use overlay_tests::{Daemon, Namespace, product_binary, tools};

use crate::artifacts::{deploy, dist};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const REGISTRY: &str = "127.0.0.1:5000";
/// The user `ci` with the password `secret`, as the registry and as `docker login` keep them.
const HTPASSWD: &str = "ci:$2b$04$1vXY1KbdR55tpZm0RDcyFuo45WyEzP9qeEQN2mHrOfPXmnLKDs1oq";
const LOGIN: &str = "Y2k6c2VjcmV0";

fn start_registry(machine: &Namespace) -> Daemon {
    machine.write("/run/htpasswd", HTPASSWD);
    let settings = format!(
        "version: 0.1
storage: {{filesystem: {{rootdirectory: /run/registry}}}}
auth: {{htpasswd: {{realm: test, path: /run/htpasswd}}}}
http: {{addr: '{REGISTRY}'}}"
    );
    machine.write("/run/registry.yaml", &settings);
    let mut command = machine.command("docker-registry");
    command.args(["serve", "/run/registry.yaml"]);
    let mut registry = Daemon::spawn("docker-registry", command);
    registry.wait_for_log("listening on", Duration::from_secs(60));
    registry
}

/// With the variables that the workflow has.
fn publish(machine: &Namespace, options: &str) -> Result<String, String> {
    let command = format!(
        "OVERLAY_CACHE_DIR='{}' OVERLAY_REGISTRY={REGISTRY} GITHUB_REPOSITORY=Some-One/Net \
         GITHUB_SERVER_URL=https://git.test GITHUB_REF_NAME=v{VERSION} \
         '{}' publish --plain-http {options}",
        tools::cache_dir().display(),
        product_binary("xtask").display()
    );
    (machine.try_sh(&command)).map_err(|error| format!("{error:#}"))
}

fn images(yaml: &str) -> BTreeSet<&str> {
    (yaml.lines())
        .filter_map(|line| line.trim().strip_prefix("image: "))
        .collect()
}

#[test]
fn what_is_published_names_the_published_image() {
    let machine = Namespace::new("runner");
    let _registry = start_registry(&machine);
    let login = format!(r#"{{"auths": {{"{REGISTRY}": {{"auth": "{LOGIN}"}}}}}}"#);
    machine.write("/run/.docker/config.json", &login);
    let from = format!("--from '{}'", dist(""));

    let refusal = publish(&machine, &format!("{from} --to /run/out")).unwrap_err();
    assert_mentions(&refusal, &["windows-x86_64.tar.gz", "--partial"]);
    publish(&machine, &format!("{from} --to /run/out --partial")).unwrap();

    let image = format!("{REGISTRY}/some-one/net:{VERSION}");
    let pulled = machine.json(&format!(
        "skopeo inspect --tls-verify=false --config docker://{image}"
    ));
    let saved = dist("overlay-image.tar");
    let built = machine.json(&format!("tar -xOf '{saved}' config.json"));
    assert_eq!(pulled["rootfs"], built["rootfs"]);
    let offline = machine.sh(&format!(
        "tar -xOf /run/out/overlay-{VERSION}-oci.tar index.json"
    ));
    let digest = machine.sh(&format!(
        "skopeo inspect --tls-verify=false --raw docker://{image} | sha256sum"
    ));
    assert_mentions(&offline, &[&image, &digest[..64]]);

    let chart = format!("oci://{REGISTRY}/some-one/charts/overlay --version {VERSION}");
    for command in [
        &format!("helm template overlay --plain-http {chart}"),
        "cat /run/out/overlay.yaml",
        "cat /run/out/uninstall.yaml",
    ] {
        assert_eq!(images(&machine.sh(command)), [&*image].into(), "{command}");
    }

    let checked = machine.sh("cd /run/out; sha256sum --check --strict SHA256SUMS");
    let attached = machine.list("/run/out").unwrap();
    assert_eq!(checked.lines().count() + 1, attached.len(), "{attached:?}");
    let plugin = format!(
        "kubectl-overlay-{VERSION}-linux-{}.tar.gz",
        std::env::consts::ARCH
    );
    let link = format!("https://git.test/Some-One/Net/releases/download/v{VERSION}/{plugin}");
    let digest = machine.sh(&format!("sha256sum < /run/out/{plugin}"));
    assert_mentions(
        &machine.sh("cat /run/out/krew-overlay.yaml"),
        &[&link, &digest[..64]],
    );

    // A failed workflow may run again, but a version is never replaced.
    publish(&machine, &format!("{from} --to /run/rerun --partial")).unwrap();
    // Without `--all`, this puts one processor's manifest in the place of the index.
    machine.sh(&format!(
        "skopeo --insecure-policy copy --src-tls-verify=false --dest-tls-verify=false \
         docker://{image} docker://{image}"
    ));
    let refusal = publish(&machine, &format!("{from} --to /run/again --partial")).unwrap_err();
    assert_mentions(&refusal, &[&image, "other contents"]);

    machine.sh("echo >> /run/out/overlay.yaml");
    let refusal = publish(&machine, "--from /run/out --to /run/changed --partial").unwrap_err();
    assert_mentions(&refusal, &["overlay.yaml has changed"]);
}

#[test]
fn the_sbom_lists_what_is_shipped_and_nothing_that_only_builds_or_tests() {
    let sbom = std::fs::read_to_string(dist(&format!("overlay-{VERSION}.cdx.json"))).unwrap();
    let shipped = [
        "pkg:cargo/aya-ebpf@",
        "pkg:cargo/kube@",
        "pkg:deb/debian/iptables@",
        "pkg:deb/debian/libc6@",
        "pkg:golang/github.com/containernetworking/plugins@",
    ];
    assert_mentions(&sbom, &shipped);
    for unshipped in ["cargo/proptest@", "cargo/serde_derive@", "cargo/xtask@"] {
        assert!(!sbom.contains(unshipped), "{unshipped}");
    }
}

#[test]
fn the_workflow_passes_actionlint() {
    let workflow = deploy("../.github/workflows/ci.yaml");
    Namespace::new("lint").sh(&format!("actionlint '{workflow}' >&2"));
}
