//! A test of which module may import which. Data flows one way, and imports run against it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

/// Each top-level module, and those that it may name besides `input`, which is for all that do I/O.
/// None may name `compat`, or its `apply`, `files` and `http`, but to keep a released path by `pub use`.
const LAYERS: [(&str, &str); 19] = [
    ("model", ""),
    ("input", "model"),
    ("kernel", "model"),
    ("state", "model kernel"),
    ("ipam", "model kernel state"),
    ("source", "model kernel state"),
    ("compile", "model"),
    ("desk", "model source compile"),
    ("resource", "model kernel state ipam"),
    ("probe", "model kernel state compile"),
    ("metrics", "model kernel state ipam resource"),
    (
        "reconcile",
        "model kernel state ipam source compile resource metrics",
    ),
    (
        "tasks",
        "model kernel state ipam source compile resource metrics probe",
    ),
    (
        "agent",
        "model kernel state source resource metrics probe reconcile tasks",
    ),
    ("cni", "model kernel state ipam resource"),
    (
        "doctor",
        "model kernel state ipam source compile resource probe",
    ),
    (
        "ctl",
        "model kernel state ipam source compile resource probe doctor desk",
    ),
    ("flags", "model kernel source logging"),
    ("logging", "model"),
];
/// These may name anything.
const OUTERMOST: [&str; 4] = ["bin", "compat", "layers", "lib"];

/// The top-level modules that the code of a file, at that depth below the crate's root, names.
fn imports(text: &str, depth: usize) -> BTreeSet<String> {
    let code = text
        .split("#[cfg(test)]\nmod tests {")
        .next()
        .unwrap_or_default();
    let code = Regex::new(r"//.*|pub use crate::compat::[^;]*;")
        .unwrap()
        .replace_all(code, "");
    let path = Regex::new(&format!(
        r"\b(?:crate::|(?:super::){{{depth}}})(\w+|\{{[^;]*;)"
    ))
    .unwrap();
    let first_words = Regex::new(r"(?:^\{?|,)\s*(\w+)").unwrap();
    let inner_group = Regex::new(r"::\{[^{}]*\}").unwrap();
    let mut found = BTreeSet::new();
    for named in path.captures_iter(&code) {
        let named = inner_group.replace_all(&named[1], "");
        found.extend(
            first_words
                .captures_iter(&named)
                .map(|word| word[1].to_owned()),
        );
    }
    found
}

fn sources(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    entries
        .flat_map(|path| {
            if path.is_dir() {
                sources(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

#[test]
fn each_module_imports_only_from_the_layers_below_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut offences = Vec::new();
    for file in sources(&root) {
        let path = file.strip_prefix(&root).unwrap().with_extension("");
        let parts = Vec::from_iter(
            path.iter()
                .map(|part| part.to_str().unwrap())
                .filter(|part| *part != "mod"),
        );
        if OUTERMOST.contains(&parts[0]) || parts.contains(&"tests") {
            continue;
        }
        let layer = LAYERS.iter().find(|(name, _)| *name == parts[0]);
        let (own, allowed) = layer.unwrap_or_else(|| panic!("give {} a row in LAYERS", parts[0]));
        let mut named = imports(&fs::read_to_string(&file).unwrap(), parts.len());
        named.retain(|name| name != "input" || ["model", "compile"].contains(own));
        named.retain(|name| name != own && !allowed.split(' ').any(|other| other == name));
        offences.extend(
            named
                .iter()
                .map(|name| format!("{}.rs imports {name}", path.display())),
        );
    }
    assert!(
        offences.is_empty(),
        "move what they share down a layer: {offences:#?}"
    );
}

#[test]
fn every_way_to_write_an_import_is_seen() {
    let text = "use crate::{agent, ctl::{a, b}};\nuse super::super::tasks::x; // crate::cni\n\
                use super::sibling;\nfn f() { crate::files::g() }\npub use crate::compat::old;";
    assert_eq!(
        Vec::from_iter(imports(text, 2)),
        ["agent", "ctl", "files", "tasks"]
    );
}
