//! Finds what has changed in a listing.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::cluster::Listing;

/// An object that has changed: its key, and what it was and is.
pub type Change<T> = (String, Option<Arc<T>>, Option<Arc<T>>);

/// Makes `held` equal to the listing. An object that has not changed costs a comparison of pointers.
pub fn follow<T>(held: &mut BTreeMap<String, Arc<T>>, listing: &Listing<Arc<T>>) -> Vec<Change<T>> {
    let gone = |(key, old): (&String, &Arc<T>)| (key.clone(), Some(old.clone()), None);
    let (mut changes, mut earlier) = (Vec::new(), held.iter().peekable());
    for (key, new) in listing.iter() {
        if earlier.next_if(|(_, old)| Arc::ptr_eq(old, new)).is_some() {
            continue;
        }
        changes.extend(std::iter::from_fn(|| earlier.next_if(|(other, _)| *other < key)).map(gone));
        let old = earlier
            .next_if(|(other, _)| *other == key)
            .map(|(_, old)| old);
        if old.is_none_or(|old| !Arc::ptr_eq(old, new)) {
            changes.push((key.clone(), old.cloned(), Some(new.clone())));
        }
    }
    changes.extend(earlier.map(gone));
    for (key, _, new) in &changes {
        match new {
            Some(new) => held.insert(key.clone(), new.clone()),
            None => held.remove(key),
        };
    }
    changes
}
