//! Logs an error once for as long as it lasts.

use anyhow::Result;

#[derive(Default)]
pub struct Failing(bool);

impl Failing {
    pub fn note<T>(&mut self, what: &str, outcome: Result<T>) -> Option<T> {
        if let (Err(error), false) = (&outcome, std::mem::replace(&mut self.0, outcome.is_err())) {
            tracing::warn!("cannot {what}: {error:#}; retrying");
        }
        outcome.ok()
    }
}
