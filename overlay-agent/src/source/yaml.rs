//! Parses YAML within [`crate::model::limits`]. Aliases can make a small text stand for gigabytes.

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde_saphyr::Error;
use serde_saphyr::budget::BudgetBreach;

use crate::model::limits::{ALIAS_TEXT, ALIAS_VALUES, DEPTH, YAML_VALUES};
use crate::model::text;

/// Collects each document of a text. `expected` names what it should be, for a syntax error.
pub fn documents<T, C>(text: &str, expected: &str) -> Result<C>
where
    T: DeserializeOwned,
    C: Default + Extend<T>,
{
    // The parser counts what aliases expand to. Without them, a text holds no more values than
    // bytes, nor more text than itself.
    let values = YAML_VALUES.min(text.len() + ALIAS_VALUES);
    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: DEPTH,
            max_nodes: values,
            max_events: usize::MAX,
            max_documents: usize::MAX,
            max_total_scalar_bytes: text.len() + ALIAS_TEXT.0,
            max_aliases: ALIAS_VALUES,
            max_anchors: ALIAS_VALUES,
            max_merge_keys: ALIAS_VALUES,
            max_recorded_anchor_events: ALIAS_VALUES,
            max_recorded_anchor_bytes: ALIAS_TEXT.0,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: ALIAS_VALUES },
    };
    serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| match broken_limit(
        &error,
    ) {
        Some(why) => anyhow!(why),
        None => anyhow!(
            "it is not {expected}: {}",
            text::message(&error.to_string())
        ),
    })
}

fn broken_limit(error: &Error) -> Option<String> {
    let too_deep = || format!("it nests deeper than the limit of {DEPTH} levels");
    Some(match error {
        Error::AliasError { error, .. } => return broken_limit(error),
        Error::Budget {
            breach: BudgetBreach::Depth { .. },
            ..
        } => too_deep(),
        // The scanner looks ahead in `[[[`, and meets its own higher limit first.
        Error::ExternalMessage { .. } if error.to_string().contains("recursion limit") => {
            too_deep()
        }
        Error::Budget {
            breach: BudgetBreach::Nodes { nodes },
            ..
        } if *nodes > YAML_VALUES => {
            format!("it has more than the limit of {YAML_VALUES} YAML values")
        }
        Error::Budget { .. }
        | Error::AliasReplayLimitExceeded { .. }
        | Error::AliasReplayStackDepthExceeded { .. } => format!(
            "its YAML aliases expand past the limit of {ALIAS_VALUES} values or {ALIAS_TEXT}"
        ),
        _ => return None,
    })
}
