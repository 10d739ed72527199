//! Parses a saved `kubectl get nodes`, however it was saved.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use serde::de::{IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::bounded_value::BoundedValue;
use super::node_json::NodeObject;
use super::{text_file, yaml};
use crate::model::code::Code;
use crate::model::limits::{DEPTH, NAME, NODES_FILE_ENTRIES, Size, VALUES_PER_NODE};
use crate::model::node::Node;
use crate::model::problem::Problem;
use crate::model::text::{self, clipped};

#[derive(Debug, Default, PartialEq)]
pub struct NodeList {
    pub nodes: BTreeMap<String, Node>,
    /// One for each entry that was skipped.
    pub problems: Vec<Problem>,
}

pub fn read(path: &Path) -> Result<NodeList> {
    parse(text_file::read_bytes(path)?)
}

pub fn parse(bytes: Vec<u8>) -> Result<NodeList> {
    let items = entries(&text_file::decode(bytes)?)?.into_items()?;
    let mut list = NodeList::default();
    for (number, Item(item)) in (1..).zip(items) {
        let mut skip = |name: &str, why: String| {
            let message = format!("entry {number} of the node list ({name:?}) is skipped: {why}");
            let fix = "correct it, or save the list again with `kubectl get nodes -o yaml`";
            (list.problems).push(Code::BadNode.warning(message, fix).of_peer(name));
        };
        match item {
            Err((name, why)) => skip(&name, why),
            Ok(node) => match list.nodes.entry(node.name.clone()) {
                Entry::Vacant(entry) => drop(entry.insert(node)),
                Entry::Occupied(first) if *first.get() == node => {}
                Entry::Occupied(_) => skip(&node.name, "an earlier entry has that name".into()),
            },
        }
    }
    Ok(list)
}

fn entries(text: &str) -> Result<Entries> {
    let yaml = || yaml::documents(text, "a YAML list of Nodes");
    let not_json = |error: serde_json::Error| {
        let why = text::message(&error.to_string());
        anyhow!("it is not a JSON list of Nodes: {why}")
    };
    let mut entries = Entries::default();
    match text.trim_start().chars().next() {
        Some('[') => entries.extend([Document {
            items: Some(serde_json::from_str(text).map_err(not_json)?),
            ..Document::default()
        }]),
        Some('{') => {
            for document in serde_json::Deserializer::from_str(text).into_iter() {
                match document {
                    Ok(document) => entries.extend([document]),
                    // YAML may start with a brace too.
                    Err(error) if error.is_syntax() => return yaml().map_err(|_| not_json(error)),
                    Err(error) => return Err(not_json(error)),
                }
            }
        }
        _ => return yaml(),
    }
    Ok(entries)
}

/// The items of all documents, or the first reason to refuse them. `None` before any document.
#[derive(Default)]
struct Entries(Option<Result<Vec<Item>>>);

impl Entries {
    fn into_items(self) -> Result<Vec<Item>> {
        self.0.unwrap_or_else(|| Err(anyhow!("it is empty")))
    }
}

impl Extend<Document> for Entries {
    fn extend<I: IntoIterator<Item = Document>>(&mut self, documents: I) {
        for document in documents {
            let earlier = self.0.take().unwrap_or(Ok(Vec::new()));
            self.0 = Some(earlier.and_then(|mut items| {
                match items.is_empty() {
                    true => items = document.into_items()?,
                    false => items.extend(document.into_items()?),
                }
                ensure!(
                    items.len() <= NODES_FILE_ENTRIES,
                    "it has more than the limit of {NODES_FILE_ENTRIES} entries"
                );
                Ok(items)
            }));
        }
    }
}

/// A List, or a single Node.
#[derive(Default, Deserialize)]
struct Document {
    #[serde(rename = "apiVersion")]
    api_version: Option<String>,
    kind: Option<String>,
    items: Option<Items>,
    metadata: Option<BoundedValue>,
    spec: Option<BoundedValue>,
    status: Option<BoundedValue>,
}

impl Document {
    fn into_items(self) -> Result<Vec<Item>> {
        let Self {
            kind,
            metadata,
            spec,
            status,
            ..
        } = self;
        match (self.items, kind.as_deref()) {
            // kubectl prints the keys in alphabetical order, and half a YAML list is a shorter one.
            (Some(_), None) if self.api_version.is_some() => {
                bail!("it seems cut short: `kind: List` is missing after its items")
            }
            (Some(Items(items)), _) => Ok(items),
            (None, Some("List" | "NodeList")) => Ok(Vec::new()),
            (None, None) if metadata.is_none() => bail!("it has neither `items` nor `kind: Node`"),
            (None, _) => {
                let parts = [("metadata", metadata), ("spec", spec), ("status", status)];
                let mut object = Map::from_iter([("kind".into(), kind.into())]);
                let mut is_cut = false;
                for (key, part) in parts {
                    let part = part.unwrap_or_default();
                    is_cut |= part.is_cut;
                    object.insert(key.into(), part.value);
                }
                let value = Value::Object(object);
                Ok(vec![Item::from(BoundedValue { value, is_cut })])
            }
        }
    }
}

/// A list's entries, up to the first one over the limit.
struct Items(Vec<Item>);

impl<'de> Deserialize<'de> for Items {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Items {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of Nodes")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut input: A) -> Result<Self, A::Error> {
        while let Some(object) = input.next_element::<BoundedValue>()? {
            self.0.push(object.into());
            if self.0.len() > NODES_FILE_ENTRIES {
                IgnoredAny.visit_seq(input)?;
                break;
            }
        }
        Ok(self)
    }
}

fn is_node_kind(kind: &str) -> bool {
    kind.trim().eq_ignore_ascii_case("Node")
}

/// A Node, or its name and what is wrong with it.
struct Item(Result<Node, (String, String)>);

impl From<BoundedValue> for Item {
    fn from(BoundedValue { value, is_cut }: BoundedValue) -> Self {
        /// Any entry may be bad, and a reason may quote its value.
        const LONGEST_REASON: Size = Size(256);
        let name = clipped(value["metadata"]["name"].as_str().unwrap_or_default(), NAME);
        let node = match value["kind"].as_str().filter(|kind| !is_node_kind(kind)) {
            _ if is_cut => Err(format!(
                "it is over the limit of {VALUES_PER_NODE} values or {DEPTH} levels of nesting"
            )),
            None => NodeObject::deserialize(value).map_err(|e| e.to_string()),
            Some(kind) => Err(format!("its kind is {kind:?}, not \"Node\"")),
        };
        let named = node.and_then(|NodeObject { node, .. }| match node.name.as_str() {
            "" => Err("it has no metadata.name".to_owned()),
            name if text::is_clipped(name) => Err("its name is too long".to_owned()),
            _ => Ok(node),
        });
        Self(named.map_err(|why| (name, text::printable_within(&why, LONGEST_REASON))))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const YAML: &str = "\
apiVersion: v1
items:
- kind: Node
  metadata: {name: alder}
  spec: {podCIDR: 10.71.1.0/24}
  status:
    addresses:
    - {type: Hostname, address: alder}
    - {type: InternalIP, address: 192.0.2.11}
- metadata: {name: birch}
kind: List
";

    fn parsed(text: &str) -> NodeList {
        parse(text.into()).unwrap()
    }

    #[test]
    fn every_way_of_saving_gives_the_same_nodes() {
        let expected = parsed(YAML);
        assert_eq!(expected.nodes["alder"].pod_cidrs, ["10.71.1.0/24"]);
        assert_eq!(expected.nodes["alder"].internal_ips, ["192.0.2.11"]);
        assert_eq!(expected.nodes.len(), 2);

        let list: Value = serde_saphyr::from_str(YAML).unwrap();
        let [alder, birch] = [&list["items"][0], &list["items"][1]];
        let texts = [
            YAML.to_owned(),
            YAML.replace('\n', "\r\n"),
            YAML.replace("kind: Node", "kind: ' node '"),
            format!("{list:#}"),
            format!("{alder}\n{birch}"),
            format!("---\n{alder}\n---\n{birch}\n---\n"),
        ];
        for text in texts
            .iter()
            .flat_map(|t| [t.clone(), format!("\u{feff}{t}")])
        {
            let utf16 = |order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
            for bytes in [
                text.clone().into(),
                utf16(u16::to_le_bytes),
                utf16(u16::to_be_bytes),
            ] {
                assert_eq!(parse(bytes).unwrap(), expected, "{text}");
            }
        }
    }

    #[test]
    fn a_bad_entry_is_named_and_the_others_are_kept() {
        let bad = "- {metadata: {name: cedar}, spec: 7}\n- {kind: Pod, metadata: {name: web}}\n\
                   - {metadata: {name: birch}, spec: {podCIDR: 10.71.2.0/24}}\nkind: List";
        let list = parsed(&YAML.replace("kind: List", bad));
        assert_eq!(list.nodes, parsed(YAML).nodes);
        let skipped: Vec<_> = list.problems.iter().map(|p| p.peer.as_deref()).collect();
        assert_eq!(skipped, [Some("cedar"), Some("web"), Some("birch")]);
    }

    #[test]
    fn an_entry_over_a_limit_is_skipped_by_itself() {
        let entry = |name: &str, extra: &str| {
            format!(r#"{{"metadata": {{"name": "{name}"}}, "status": {{"other": {extra}}}}}"#)
        };
        let zeros = |count| format!("[{}0]", "0,".repeat(count));
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        let entries = [
            entry("wide", &zeros(VALUES_PER_NODE)),
            entry("deep", &nested(10_000)),
            entry(&"n".repeat(100_000), "0"),
            entry("alder", &zeros(VALUES_PER_NODE - 10)),
            entry("birch", &nested(DEPTH - 2)),
        ];
        for text in [format!("[{}]", entries.join(",")), entries.join("\n")] {
            let list = parsed(&text);
            assert_eq!(Vec::from_iter(list.nodes.keys()), ["alder", "birch"]);
            let limits = ["100000 values", "32 levels", "253 bytes"];
            assert_eq!(list.problems.len(), limits.len());
            for (Problem { message, .. }, limit) in list.problems.iter().zip(limits) {
                assert!(message.contains(limit) && message.len() < 200, "{message}");
            }
            assert_eq!(list.problems[0].peer.as_deref(), Some("wide"));
        }
    }

    #[test]
    fn oversized_fields_are_not_kept() {
        let long = "7".repeat(100_000);
        let address = serde_json::json!({"type": "InternalIP", "address": "192.0.2.11"});
        let object = serde_json::json!({
            "metadata": {
                "name": "alder", "uid": long, "creationTimestamp": long,
                "annotations": {"overlay.internal/mtu": long, "other": long},
            },
            "spec": {"podCIDR": long},
            "status": {"addresses": vec![address; 5000]},
        });
        let from_api = NodeObject::deserialize(&object).unwrap().node;
        assert_eq!(parsed(&object.to_string()).nodes["alder"], from_api);
        assert_eq!(from_api.internal_ips.len(), 1001);
        assert!(!format!("{from_api:?}").contains(&long[..33]));
        let oversized = Vec::from_iter(from_api.annotations.oversized());
        assert_eq!(oversized, ["overlay.internal/mtu"]);
    }

    #[test]
    fn what_is_no_node_list_is_refused_with_the_cause() {
        for (text, cause) in [
            ("", "empty"),
            ("NAME STATUS\nalder Ready\n", "not a YAML list"),
            ("{\"items\": [", "not a JSON list"),
            ("colour: green", "neither"),
        ] {
            let error = parse(text.into()).unwrap_err().to_string();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn damage_gives_an_error_or_named_nodes(at in 0..YAML.len(), byte: u8, cut in 0..YAML.len()) {
            let mut bytes = Vec::from(YAML);
            bytes[at] = byte;
            bytes.truncate(cut.max(at + 1));
            match parse(bytes) {
                Ok(list) => prop_assert!(list.nodes.iter().all(|(name, n)| *name == n.name && !name.is_empty())),
                Err(error) => prop_assert!(error.to_string().starts_with("it ")),
            }
        }
    }
}
