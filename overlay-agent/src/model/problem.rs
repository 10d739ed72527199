//! Something an operator should know, with its fix.

use std::fmt;

use serde::{Deserialize, Serialize};

pub use super::text::steers_terminal;
use super::text::{self, printable};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// This node cannot serve pods.
    Error,
    /// This node works, but a peer or a feature does not.
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Problem {
    pub severity: Severity,
    /// Stable, in CamelCase; also the reason of the Node event.
    pub code: String,
    /// The other node that it is about. `None` means this one.
    pub peer: Option<String>,
    pub message: String,
    pub fix: String,
}

impl Problem {
    pub fn error(code: &str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            severity: Severity::Error,
            code: code.to_owned(),
            peer: None,
            // They quote the cluster, and end up in events, logs and terminals.
            message: text::message(&message.into()),
            fix: text::message(&fix.into()),
        }
    }

    pub fn warning(code: &str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            severity: Severity::Warning,
            ..Self::error(code, message, fix)
        }
    }

    /// What makes it a new problem. A peer's message may name whichever node it clashes with now.
    pub fn identity(&self) -> (&str, &str) {
        (&self.code, self.peer.as_deref().unwrap_or(&self.message))
    }

    /// The same problem as other nodes see it: it never stops them.
    pub fn of_peer(self, name: &str) -> Self {
        Self {
            severity: Severity::Warning,
            peer: Some(name.to_owned()),
            ..self
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{}. Fix: {}",
            printable(&self.message),
            printable(&self.fix)
        )
    }
}

impl std::error::Error for Problem {}
