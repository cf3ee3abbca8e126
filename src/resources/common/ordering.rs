//! Keeps the order of lists in outputs stable.

use crate::plugin::{List, Value};
use std::collections::BTreeMap;

/// Terraform compares lists by position, so elements keep the order that they have in `prior`, and new ones go last.
pub fn in_prior_order<T>(mut items: Vec<T>, prior: &List<T>, key: fn(&T) -> &Value<String>) -> List<T> {
    let positions: BTreeMap<_, _> =
        prior.items().enumerate().map(|(position, item)| (key(item).as_str(), position)).collect();
    items.sort_by_cached_key(|item| positions.get(&key(item).as_str()).copied().unwrap_or(usize::MAX));
    items.into_iter().collect()
}
