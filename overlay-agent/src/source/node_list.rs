//! Parses a saved `kubectl get nodes`, however it was saved.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::node_json::NodeObject;
use super::text_file;
use crate::model::node::Node;
use crate::model::problem::Problem;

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
    let documents = documents(&text_file::decode(bytes)?)?;
    ensure!(!documents.is_empty(), "it is empty");
    let mut list = NodeList::default();
    let mut items = Vec::new();
    for document in documents {
        items.extend(document.into_items()?);
    }
    for (number, Item(item)) in (1..).zip(items) {
        let mut skip = |name: &str, why: String| {
            let message = format!("entry {number} of the node list ({name:?}) is skipped: {why}");
            let fix = "correct it, or save the list again with `kubectl get nodes -o yaml`";
            (list.problems).push(Problem::warning("BadNode", message, fix).of_peer(name));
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

fn documents(text: &str) -> Result<Vec<Document>> {
    let yaml = || {
        // The size limit bounds the work; the limits on aliases stay on.
        let options = serde_saphyr::options! { budget: None, with_snippet: false };
        serde_saphyr::from_str_multiple_with_options::<_, Vec<Document>>(text, options)
    };
    if text.trim_start().starts_with('[') {
        let items = serde_json::from_str(text)
            .map_err(|error| anyhow!("it is not a JSON list of Nodes: {error}"))?;
        return Ok(vec![Document {
            items: Some(items),
            ..Document::default()
        }]);
    }
    if !text.trim_start().starts_with('{') {
        return yaml().map_err(|error| anyhow!("it is not a YAML list of Nodes: {error}"));
    }
    let stream = serde_json::Deserializer::from_str(text).into_iter();
    let json = stream.collect::<Result<Vec<Document>, _>>();
    json.or_else(|error| yaml().map_err(|_| anyhow!("it is not a JSON list of Nodes: {error}")))
}

/// A List, or a single Node.
#[derive(Default, Deserialize)]
struct Document {
    #[serde(rename = "apiVersion")]
    api_version: Option<String>,
    kind: Option<String>,
    items: Option<Vec<Item>>,
    metadata: Option<Value>,
    spec: Option<Value>,
    status: Option<Value>,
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
            (Some(items), _) => Ok(items),
            (None, Some("List" | "NodeList")) => Ok(Vec::new()),
            (None, None) if metadata.is_none() => bail!("it has neither `items` nor `kind: Node`"),
            (None, _) => {
                let object =
                    json!({"kind": kind, "metadata": metadata, "spec": spec, "status": status});
                Ok(vec![Item::from(object)])
            }
        }
    }
}

/// A Node, or its name and what is wrong with it.
struct Item(Result<Node, (String, String)>);

impl From<Value> for Item {
    fn from(object: Value) -> Self {
        let name = object["metadata"]["name"]
            .as_str()
            .unwrap_or_default()
            .to_owned();
        let node = match object["kind"].as_str() {
            None | Some("Node") => NodeObject::deserialize(object).map_err(|e| e.to_string()),
            Some(kind) => Err(format!("it is a {kind}, not a Node")),
        };
        let named = node.and_then(|NodeObject { node, .. }| match node.name.is_empty() {
            true => Err("it has no metadata.name".to_owned()),
            false => Ok(node),
        });
        Self(named.map_err(|why| (name, why)))
    }
}

impl<'de> Deserialize<'de> for Item {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Value::deserialize(deserializer).map(Self::from)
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
