//! The annotations of a Node that overlay reads. Thousands of Nodes share the text of the keys.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::family::Family;
use super::text::{clipped, is_clipped};
use super::{calico, flannel, limits, node, wireguard};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Annotations(Box<[(&'static str, Box<str>)]>);

fn known_keys() -> impl Iterator<Item = &'static str> {
    let of_family = |keys: flannel::Keys| {
        [
            keys.backend_data,
            keys.public_ip,
            keys.node_public_ip,
            keys.overwrite,
        ]
    };
    let others = [
        flannel::MANAGED,
        flannel::BACKEND_TYPE,
        calico::ADDRESS,
        calico::TUNNEL_ADDRESS,
        calico::TUNNEL_MAC,
        calico::IPIP_TUNNEL_ADDRESS,
        node::DATAPATH,
        node::PORT,
        node::MTU,
        node::DIRECT_ROUTING,
        wireguard::OFFER,
        wireguard::MODE,
    ];
    others.into_iter().chain(
        Family::ALL
            .map(flannel::keys)
            .into_iter()
            .flat_map(of_family),
    )
}

impl Annotations {
    /// `value_of` gives a Node's annotation by its key.
    pub fn select<'a>(value_of: impl Fn(&str) -> Option<&'a String>) -> Self {
        let kept = |value: &String| clipped(value.trim(), limits::ANNOTATION).into();
        let pairs = known_keys().filter_map(|key| Some((key, kept(value_of(key)?))));
        Self(pairs.collect())
    }

    /// The keys whose values were too long to keep.
    pub(crate) fn oversized(&self) -> impl Iterator<Item = &'static str> {
        let pairs = self.0.iter();
        pairs.filter_map(|(key, value)| is_clipped(value).then_some(*key))
    }

    pub fn get(&self, wanted: &str) -> Option<&str> {
        self.0
            .iter()
            .find_map(|(key, value)| (*key == wanted).then_some(&**value))
    }
}

impl Serialize for Annotations {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl<'de> Deserialize<'de> for Annotations {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let all = BTreeMap::<String, String>::deserialize(deserializer)?;
        Ok(Self::select(|key| all.get(key)))
    }
}
