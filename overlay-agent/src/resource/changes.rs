//! What a pass changed in the kernel.

use std::collections::BTreeMap;
use std::fmt;

use crate::model::subnet::listed;

#[derive(Default)]
pub struct Changes(BTreeMap<&'static str, usize>);

impl Changes {
    pub fn note(&mut self, what: &'static str, count: usize) {
        if count > 0 {
            *self.0.entry(what).or_default() += count;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&listed(
            self.0
                .iter()
                .map(|(what, count)| format!("{what} ({count})")),
        ))
    }
}
