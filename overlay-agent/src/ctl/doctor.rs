//! The text of `overlayctl doctor`.

use super::render::{View, printable, problem_text};
use crate::doctor::Report;

impl View for Report {
    fn text(&self) -> String {
        let findings = self.findings.iter().map(|finding| {
            let evidence = format!("\n  Evidence: {}\n  Fix:", printable(&finding.evidence));
            problem_text(&finding.problem).replacen("\n  Fix:", &evidence, 1)
        });
        let mut sections: Vec<String> = findings.collect();
        if sections.is_empty() {
            sections.push("No problems found.".into());
        }
        sections.extend(
            self.not_checked
                .iter()
                .map(|what| format!("Not checked: {what}.")),
        );
        sections.join("\n\n")
    }
}
