//! The chart, the manifests and the image agree.

use std::fs;

use overlay_tests::Namespace;
use overlay_tests::checks::assert_mentions;

use crate::artifacts::{checkout, deploy, dist};

fn render(options: &str) -> String {
    Namespace::new("helm").sh(&format!(
        "helm template overlay '{}' {options}",
        deploy("chart")
    ))
}

fn content(yaml: &str) -> Vec<&str> {
    (yaml.lines())
        .filter(|line| !line.trim().is_empty() && !line.starts_with('#'))
        .collect()
}

#[test]
fn the_manifests_are_what_the_chart_renders() {
    for (file, options) in [
        ("overlay.yaml", ""),
        ("uninstall.yaml", "--set uninstall=true"),
    ] {
        let manifest = fs::read_to_string(deploy(file)).expect("the manifest is readable");
        assert!(
            content(&manifest) == content(&render(options)),
            "deploy/{file} differs from the chart; change the chart and run `cargo xtask manifests`"
        );
    }
}

/// Tests package debug builds, whose size says nothing. `cargo xtask dist` limits the whole image.
#[test]
fn the_image_adds_little_to_our_binaries_and_has_the_licences() {
    const MOST_UNPACKED_BYTES: u64 = 20_000_000;
    let listing = Namespace::new("tar").sh(&format!(
        "tar -xOf '{}' layer.tar.gz | tar -tvz",
        dist("overlay-image.tar")
    ));
    let size = |line: &str| line.split_whitespace().nth(2)?.parse::<u64>().ok();
    let others = (listing.lines()).filter(|line| !line.contains("./usr/local/bin/overlay"));
    let total: u64 = others.map(|line| size(line).expect(line)).sum();
    assert!(total <= MOST_UNPACKED_BYTES, "{total} bytes in\n{listing}");
    let licences = [
        "overlay/LICENSE-APACHE",
        "overlay/LICENSE-MIT",
        "iptables/copyright",
        "common-licenses/GPL-2",
    ];
    assert_mentions(&listing, &licences);
    for private in ["etc/hostname", "etc/resolv.conf", "etc/apt"] {
        assert!(
            !listing.contains(private),
            "the building machine's {private}"
        );
    }
}

#[test]
fn the_image_has_the_name_that_the_manifests_use() {
    let image = dist("overlay-image.tar");
    let index = Namespace::new("tar").json(&format!("tar -xOf '{image}' manifest.json"));
    let tag = index[0]["RepoTags"][0]
        .as_str()
        .expect("the image has a tag");
    for file in ["overlay.yaml", "uninstall.yaml"] {
        let manifest = fs::read_to_string(deploy(file)).expect("the manifest is readable");
        let named: Vec<_> = (manifest.lines())
            .filter_map(|line| line.trim().strip_prefix("image: "))
            .collect();
        assert_eq!(named, [tag, tag], "in {file}");
    }
}

#[test]
fn the_charts_values_reach_the_daemonset() {
    let rendered = render(
        "--namespace overlay-system --set image.repository=mine/overlay,image.tag=7 \
         --set 'podNetwork={10.1.0.0/16,10.2.0.0/16},extraArgs={--mtu=9000}' \
         --set subnetSource=allocate,iface=bond0,port=4789,mtu=1400,directRouting=true,markMask=0x300,multicast=true,nonMasqueradeCidrs=192.0.2.0/24 --set-json vni=16000000 \
         --set encryption=wireguard,wireguardPort=40000,presharedKeySecret=psk \
         --set services=off,networkPolicy=audit,cniBinDir=/data/cni,stateDir=/data/overlay/,http.host=::,http.port=9000",
    );
    for line in [
        "image: mine/overlay:7",
        r#"value: "10.1.0.0/16,10.2.0.0/16""#,
        "- --encryption=wireguard",
        "- --mtu=9000",
        "- name: OVERLAY_WIREGUARD_PORT",
        "- name: OVERLAY_PRESHARED_KEY_FILE",
        r#"secretName: "psk""#,
        "- name: OVERLAY_SUBNET_SOURCE",
        "- name: OVERLAY_DIRECT_ROUTING",
        r#"value: "true""#,
        "- name: OVERLAY_MARK_MASK",
        "- name: OVERLAY_MULTICAST",
        "- name: OVERLAY_SERVICES",
        r#"value: "off""#,
        "- name: OVERLAY_NETWORK_POLICY",
        r#"value: "audit""#,
        "- name: OVERLAY_NON_MASQUERADE_CIDRS",
        r#"value: "0x300""#,
        r#"value: "bond0""#,
        r#"value: "4789""#,
        r#"value: "16000000""#,
        "path: /data/cni",
        "mountPath: /data/cni",
        "mountPath: /data/overlay",
        r#"value: "[::]:9000""#,
        r#"host: """#,
        "- name: OVERLAY_MTU",
        "containerPort: 9000",
        "kubectl.kubernetes.io/default-container: agent",
    ] {
        assert!(
            rendered.lines().any(|found| found.trim() == line),
            "no {line} in {rendered}"
        );
    }
    assert!(
        !rendered.contains("kind: Namespace"),
        "Helm made the namespace itself"
    );
}

fn refusal(options: &str) -> String {
    let chart = deploy("chart");
    Namespace::new("helm").sh(&format!("! helm template overlay '{chart}' {options} 2>&1"))
}

#[test]
fn o8_a_misspelt_or_impossible_value_is_refused_by_name() {
    let said = refusal(
        "--set podNetwrok=a,image.tga=1,http.prot=1,resources.limit.cpu=1,podMonitor.enable=true \
         --set datapath=tcx,encryption=true,port=70000,vni=one,extraArgs=--mtu=9000",
    );
    let names =
        "'podNetwrok' 'tga' 'prot' 'limit' 'enable' /datapath /encryption /port /vni /extraArgs";
    assert_mentions(&said, &Vec::from_iter(names.split(' ')));
}

#[test]
fn o8_the_schema_takes_every_form_that_worked_without_it() {
    for options in [
        "--set podNetwork=10.1.0.0/16,iface=eth0,image.tag=1,maxUnavailable=10%,global.a=b",
        "--set-string vni=7,port=4789,http.port=9000,directRouting=true,image.tag=1",
        "--set subnetSource=auto,datapath=,extraArgs=,priorityClassName=,directRouting=1",
        "--set resources=null,tolerations=null,nodeSelector=null,vni=null,image.pullSecrets=null",
        "--set 'image.pullSecrets[0].name=a,resources.limits.cpu=1,iface={a,10.0.0.0/8}'",
    ] {
        assert_mentions(&render(options), &["kind: DaemonSet"]);
    }
    let helm = Namespace::new("helm");
    let values =
        "{services: off, networkPolicy: off, encryption: off, vni: 16000000, markMask: 0x300}";
    let chart = deploy("chart");
    let unquoted = helm.sh(&format!("echo '{values}' | helm template '{chart}' -f -"));
    assert_eq!(unquoted.matches(r#"value: "off""#).count(), 2);
    assert!(!unquoted.contains("--encryption"));

    // `--reuse-values` renders today's templates with the earlier release's defaults.
    let reused = helm.sh(&format!(
        "cp -r '{chart}' /run/chart
         git -c safe.directory='*' -C '{}' show a7079cb:deploy/chart/values.yaml > /run/chart/values.yaml
         helm template /run/chart",
        checkout().display()
    ));
    assert_mentions(&reused, &["memory: 64Mi", "pods/exec"]);
}

#[test]
fn o8_the_pod_monitor_names_the_agents_port_and_needs_it_exposed() {
    let enabled = "--set podMonitor.enabled=true,podMonitor.labels.release=mine";
    assert_mentions(&refusal(enabled), &["http.host=0.0.0.0"]);
    assert_mentions(
        &render(&format!("{enabled},http.host=0.0.0.0")),
        &[
            "kind: PodMonitor",
            r#""release": "mine""#,
            "- port: metrics",
            "- name: metrics",
        ],
    );
    assert!(!render("--set http.host=0.0.0.0").contains("PodMonitor"));
}
