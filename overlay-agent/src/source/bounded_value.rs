//! An entry of a node list, as a tree that cannot fill the memory. Unbounded, one byte of input can
//! cost a hundred.

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::model::limits::{ANNOTATION, DEPTH, VALUES_PER_NODE};

/// Strings are cut here. What is left is still over the limit of any field that overlay reads.
const LONGEST_STRING: usize = 2 * ANNOTATION.0;

/// Most of a real Node, and of no use to overlay.
const SKIPPED_KEYS: [&str; 2] = ["images", "managedFields"];

#[derive(Default)]
pub struct BoundedValue {
    pub value: Value,
    /// Whether parts were skipped, for being too many or too deep.
    pub is_cut: bool,
}

impl<'de> Deserialize<'de> for BoundedValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (values, is_cut) = (&Cell::new(0), &Cell::new(false));
        let value = Builder {
            values,
            is_cut,
            depth: 0,
        }
        .deserialize(deserializer)?;
        Ok(Self {
            value,
            is_cut: is_cut.get(),
        })
    }
}

#[derive(Clone, Copy)]
struct Builder<'a> {
    values: &'a Cell<usize>,
    is_cut: &'a Cell<bool>,
    depth: usize,
}

impl Builder<'_> {
    fn inner(self) -> Self {
        Self {
            depth: self.depth + 1,
            ..self
        }
    }

    fn has_room(self) -> bool {
        self.values.get() <= VALUES_PER_NODE
    }
}

fn start_of(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_STRING)]
}

impl<'de> DeserializeSeed<'de> for Builder<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        self.values.update(|count| count + 1);
        if self.has_room() && self.depth <= DEPTH {
            return deserializer.deserialize_any(self);
        }
        self.is_cut.set(true);
        IgnoredAny::deserialize(deserializer).map(|_| Value::Null)
    }
}

impl<'de> Visitor<'de> for Builder<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any JSON value")
    }

    fn visit_unit<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Value, E> {
        Ok(start_of(text).into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(value) = input.next_element_seed(self.inner())? {
            list.extend(self.has_room().then_some(value));
        }
        Ok(list.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        while let Some(key) = input.next_key::<String>()? {
            if SKIPPED_KEYS.contains(&key.as_str()) {
                input.next_value::<IgnoredAny>()?;
                continue;
            }
            // Even if the value uses up the room, since its start may hold the Node's name.
            let keeps = self.has_room();
            let value = input.next_value_seed(self.inner())?;
            if keeps {
                map.insert(key, value);
            }
        }
        Ok(map.into())
    }
}
