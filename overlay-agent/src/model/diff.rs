//! The one definition of drift between what is wanted and what the kernel holds.

use std::collections::BTreeMap;

/// Write before removing, so that nothing is unreachable in between.
#[derive(Debug, PartialEq, Eq)]
pub struct Diff<K, V> {
    pub write: Vec<(K, V)>,
    pub remove: Vec<(K, V)>,
}

impl<K: Ord + Clone, V: PartialEq + Clone> Diff<K, V> {
    pub fn between(held: &BTreeMap<K, V>, wanted: &BTreeMap<K, V>) -> Self {
        let (mut write, mut remove) = (Vec::new(), Vec::new());
        let owned = |(key, value): (&K, &V)| (key.clone(), value.clone());
        // Both are sorted, so one walk does without lookups.
        let mut held = held.iter().peekable();
        for row in wanted {
            remove.extend(std::iter::from_fn(|| held.next_if(|old| old.0 < row.0)).map(owned));
            if held.next_if(|old| old.0 == row.0) != Some(row) {
                write.push(owned(row));
            }
        }
        remove.extend(held.map(owned));
        Self { write, remove }
    }

    pub fn changes(&self) -> usize {
        self.write.len() + self.remove.len()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_diff_converges_and_touches_only_what_differs(
            mut held in prop::collection::btree_map(0..20u8, 0..3u8, 0..20),
            wanted in prop::collection::btree_map(0..20u8, 0..3u8, 0..20),
        ) {
            let diff = Diff::between(&held, &wanted);
            for (key, value) in diff.write {
                prop_assert_ne!(held.insert(key, value), Some(value));
            }
            for (key, _) in diff.remove {
                prop_assert!(held.remove(&key).is_some());
            }
            prop_assert_eq!(held, wanted);
        }
    }
}
