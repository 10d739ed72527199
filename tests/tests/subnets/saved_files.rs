//! Node lists as people save them: each gives the clean file's result, or a message with the cause.

use overlay_tests::NodeSpec;
use serde_json::{Value, json};

use crate::node_list::list;
use crate::observe::assert_mentions;
use crate::workstation::Workstation;

const YAML: &str = include_str!("nodes.yaml");

/// The bytes that editors and shells make of one text.
pub fn encodings(text: &str) -> [(&'static str, Vec<u8>); 5] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 =
        |text: &str, order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
    [
        ("UTF-8", text.into()),
        ("Notepad's BOM and CRLF", windows.clone().into()),
        ("PowerShell's UTF-16", utf16(&windows, u16::to_le_bytes)),
        ("big-endian UTF-16", utf16(&windows, u16::to_be_bytes)),
        ("UTF-16 with no BOM", utf16(text, u16::to_le_bytes)),
    ]
}

fn plan(workstation: &Workstation, bytes: impl AsRef<[u8]>) -> Result<Value, String> {
    let file = workstation.save(bytes);
    let output = workstation.try_overlayctl(&["plan", "--nodes-file", file, "--output=json"])?;
    Ok(serde_json::from_str(&output).unwrap())
}

/// The List's items, each as a document of its own.
fn separate_documents() -> String {
    let lines = YAML.lines().filter_map(|line| match line.split_at(2) {
        ("- ", rest) => Some(format!("---\n{rest}\n")),
        ("  ", rest) if !rest.ends_with("\"\"") => Some(format!("{rest}\n")),
        _ => None,
    });
    lines.collect()
}

#[test]
fn every_way_of_saving_a_node_list_gives_the_same_plan() {
    let workstation = Workstation::offline();
    let clean = plan(&workstation, YAML).unwrap();
    let node = |name, subnet| json!({ "name": name, "subnets": [subnet], "pods": 253, "if_allocated": null });
    assert_eq!(
        clean["nodes"],
        json!([node("alder", "10.71.1.0/24"), node("birch", "10.71.2.0/24")])
    );
    assert_eq!(clean["problems"], json!([]));

    let [alder, birch] = [NodeSpec::alder(), NodeSpec::birch()].map(|spec| spec.to_json());
    let both = list([alder.clone(), birch.clone()]);
    for text in [
        YAML.to_owned(),
        separate_documents(),
        format!("# Saved by Zoë\n\n---\n{YAML}...\n"),
        format!("{YAML}---\n{YAML}"),
        YAML.replace('\n', "  \n"),
        YAML.replace(".0/24", ".77/24"),
        YAML.replace("10.71.2.0/24", "\" 10.71.2.0 / 24 \""),
        format!("{both:#}\n"),
        both.to_string().replace("\"List\"", "\"NodeList\""),
        format!("{alder:#}\n{birch:#}\n"),
        format!("{:#}\n", json!([alder, birch])),
    ] {
        for (form, bytes) in encodings(&text) {
            assert_eq!(
                plan(&workstation, bytes).as_ref(),
                Ok(&clean),
                "{form} of\n{text}"
            );
        }
    }
}

#[test]
fn what_is_no_node_list_is_refused_with_the_file_the_cause_and_the_fix() {
    let workstation = Workstation::offline();
    let json = format!("{:#}", list([NodeSpec::alder().to_json()]));
    let [.., (_, utf16)] = encodings(YAML);
    let cases: [(&[u8], &str); 7] = [
        (b"", "empty"),
        (
            &YAML.as_bytes()[..YAML.rfind("- apiVersion").unwrap()],
            "cut short",
        ),
        (b"items:\n- metadata:\n\tname: alder\n", "line 3"),
        (
            b"NAME    STATUS   ROLES\nalder   Ready    <none>\n",
            "not a YAML list of Nodes",
        ),
        (&json.as_bytes()[..json.len() / 2], "line"),
        (&utf16[..utf16.len() - 1], "cut short"),
        (
            b"\x1f\x8b\x08\x00\x00\x00\x00\x00",
            "not a YAML list of Nodes",
        ),
    ];
    for (bytes, cause) in cases {
        let complaint = plan(&workstation, bytes).unwrap_err();
        assert_mentions(
            &complaint,
            &["/run/saved-nodes", cause, "kubectl get nodes -o yaml"],
        );
    }
}

#[test]
fn a_bad_value_is_named_and_the_other_nodes_are_planned() {
    let workstation = Workstation::offline();
    for (good, bad) in [
        ("10.71.2.0/24", "10.71.2.0"),
        ("10.71.2.0/24", "10.71.2.0/33"),
        ("192.0.2.12", "birch.lan"),
    ] {
        let plan = plan(&workstation, YAML.replace(good, bad)).unwrap();
        assert_eq!(plan["nodes"][0]["subnets"], json!(["10.71.1.0/24"]));
        assert_mentions(&plan["problems"].to_string(), &["birch", bad]);
    }
}

#[test]
fn five_thousand_nodes_are_read_as_yaml_too() {
    let workstation = Workstation::offline();
    // Enough images to pass the parser's default budget. Fifty would only make the test slow.
    let images =
        "    - names:\n      - registry.example/application:v1\n      sizeBytes: 9\n".repeat(8);
    let nodes = (0..5_000_u16).map(|number| {
        let [high, low] = number.to_be_bytes();
        format!(
            "- metadata:\n    name: node{number}\n  spec:\n    podCIDR: 10.{high}.{low}.0/24\n  \
             status:\n    addresses:\n    - address: 172.16.{high}.{low}\n      \
             type: InternalIP\n    images:\n{images}"
        )
    });
    let large = plan(
        &workstation,
        format!("items:\n{}", String::from_iter(nodes)),
    )
    .unwrap();
    assert_eq!(large["nodes"].as_array().unwrap().len(), 5_000);
    assert_eq!([&large["overlaps"], &large["problems"]], [&json!([]); 2]);
}

#[test]
fn five_thousand_real_nodes_are_read_and_a_file_past_the_limit_is_refused_unread() {
    let workstation = Workstation::offline();
    let mut template = NodeSpec::new("NAME", "172.16.255.254", "10.255.255.0/24").to_json();
    // A kubelet reports up to fifty images, and they are most of its Node.
    let image = json!({ "sizeBytes": 123_456_789, "names": [
        format!("registry.example/team/application@sha256:{}", "0f".repeat(32)),
        "registry.example/team/application:v1.2.3",
    ]});
    template["status"]["images"] = vec![image; 50].into();
    let template = format!("{template:#}");
    let nodes = (0..5_000_u16).map(|number| {
        let [high, low] = number.to_be_bytes();
        (template.replace("NAME", &format!("node{number}")))
            .replace("255.254", &format!("{high}.{low}"))
            .replace("255.255", &format!("{high}.{low}"))
    });
    let text = format!("{{\"items\": [{}]}}", Vec::from_iter(nodes).join(","));
    assert!(text.len() > 50 << 20);
    let large = plan(&workstation, text).unwrap();
    assert_eq!(large["nodes"].as_array().unwrap().len(), 5_000);
    assert_eq!([&large["overlaps"], &large["problems"]], [&json!([]); 2]);

    // Sparse, and far more than could ever be read.
    let file = workstation.save("");
    workstation.0.sh(&format!("truncate -s 1T {file}"));
    let complaint = workstation
        .try_overlayctl(&["plan", "--nodes-file", file])
        .unwrap_err();
    assert_mentions(&complaint, &[file, "512 MiB"]);
}
