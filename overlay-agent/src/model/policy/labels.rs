//! Labels, and the selectors that match them.

use std::fmt;

use crate::model::subnet::listed;

/// The API server keeps this label equal to a namespace's name. Any other label may change.
pub const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// Each key and value, with a NUL after it. One allocation, since every pod's may be held.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels(Box<str>);

impl<K: AsRef<str>, V: AsRef<str>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let mut text = String::new();
        for (key, value) in pairs {
            for word in [key.as_ref(), value.as_ref()] {
                text.extend(word.split('\0').chain(["\0"]));
            }
        }
        Self(text.into())
    }
}

impl Labels {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut words = self.0.split('\0');
        std::iter::from_fn(move || words.next().zip(words.next()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter()
            .find_map(|(held, value)| (held == key).then_some(value))
    }

    /// Those of a namespace that has these of its own.
    pub fn of_namespace<'a>(
        name: &'a str,
        own: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Self {
        let others = own.into_iter().filter(|(key, _)| *key != NAME_LABEL);
        others.chain([(NAME_LABEL, name)]).collect()
    }
}

impl fmt::Display for Labels {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0.is_empty() {
            true => f.write_str("no labels"),
            false => listed(self.iter().map(|(key, value)| format!("{key}={value}"))).fmt(f),
        }
    }
}

/// It matches if all of its terms do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector(pub Vec<Term>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Term {
    pub key: String,
    /// `None` stands for any value.
    pub values: Option<Vec<String>>,
    pub is_negated: bool,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|term| {
            let is_wanted = |value| {
                term.values
                    .as_ref()
                    .is_none_or(|all| all.iter().any(|it| it == value))
            };
            labels.get(&term.key).is_some_and(is_wanted) != term.is_negated
        })
    }

    pub fn describe(&self, things: &str, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0.is_empty() {
            true => write!(f, "all {things}"),
            false => write!(f, "{things} with {}", listed(&self.0)),
        }
    }
}

/// As `kubectl --selector` takes it.
impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let key = &self.key;
        match (self.values.as_deref(), self.is_negated) {
            (None, false) => write!(f, "{key}"),
            (None, true) => write!(f, "!{key}"),
            (Some([value]), false) => write!(f, "{key}={value}"),
            (Some([value]), true) => write!(f, "{key}!={value}"),
            (Some(values), false) => write!(f, "{key} in ({})", values.join(",")),
            (Some(values), true) => write!(f, "{key} notin ({})", values.join(",")),
        }
    }
}
