//! The chart, the manifests and the image agree.

use std::fs;

use overlay_tests::Namespace;
use overlay_tests::checks::assert_mentions;

use crate::artifacts::{deploy, dist};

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
         --set subnetSource=allocate,iface=bond0,port=4789,directRouting=true,markMask=0x300,multicast=true,nonMasqueradeCidrs=192.0.2.0/24 --set-json vni=16000000 \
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
