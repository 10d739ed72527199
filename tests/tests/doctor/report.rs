//! Runs `overlayctl doctor` by way of `kubectl overlay doctor`, and holds every report to the same promises.

use anyhow::ensure;
use overlay_tests::{Node, Ran};
use serde::Deserialize;

use crate::desk;
use crate::site::{assert_mentions, checkout_file, eventually};

#[derive(Debug, Deserialize)]
pub struct Report {
    pub healthy: bool,
    pub findings: Vec<Finding>,
    pub not_checked: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct Finding {
    pub severity: String,
    pub code: String,
    pub peer: Option<String>,
    pub message: String,
    pub evidence: String,
    pub fix: String,
}

impl Report {
    pub fn of(node: &Node) -> Self {
        let (shown, output) = desk::doctor(node);
        let report: Self = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| {
            panic!("no report: {}", String::from_utf8_lossy(&output.stderr));
        });
        let has_error = report.findings.iter().any(|f| f.severity == "error");
        assert_eq!(report.healthy, !has_error, "{report:#?}");
        assert_eq!(output.status.code(), Some(has_error.into()), "{report:#?}");
        let page = checkout_file("docs/troubleshooting.md");
        for finding in &report.findings {
            let parts = [&finding.message, &finding.evidence, &finding.fix];
            assert!(parts.iter().all(|part| !part.is_empty()), "{finding:#?}");
            let code = format!("`{}`", finding.code);
            assert!(page.contains(&code), "troubleshooting.md lacks {code}");
        }
        report.assert_shown_at_the_desk(node.name(), &shown);
        report
    }

    /// The plugin names the node and the cause of each finding, and exits 1 if there is any.
    fn assert_shown_at_the_desk(&self, node: &str, shown: &Ran) {
        let code = i32::from(!self.findings.is_empty());
        assert_eq!(shown.code, Some(code), "{shown:#?}");
        let text = &shown.stdout;
        assert!(text.lines().all(|line| line.len() <= 100), "{text}");
        // It breaks long lines, and continues commands.
        let unbroken = |text: &str| text.replace([' ', '\n', '\\'], "");
        for own in &self.findings {
            let peer = own.peer.as_deref();
            let words = match own.message.split_once(" is blocked ") {
                // It words these anew, for both ends at once.
                Some((tunnel, _)) => vec![
                    format!("{tunnel} is blocked"),
                    node.into(),
                    peer.unwrap_or(node).into(),
                ],
                None => vec![
                    format!(" on {}", peer.unwrap_or(node)),
                    own.message.clone(),
                    own.evidence.clone(),
                    own.fix.clone(),
                ],
            };
            let has_all =
                |part: &str| (words.iter()).all(|it| unbroken(part).contains(&unbroken(it)));
            assert!(text.split("\n\n").any(has_all), "no {words:#?} in\n{text}");
        }
    }

    /// Waits until the findings are exactly these, in this order.
    #[track_caller]
    pub fn wait_for(node: &Node, codes: &[&str]) -> Self {
        eventually(&format!("{codes:?} on {}", node.name()), || {
            let report = Self::of(node);
            ensure!(report.codes() == codes, "{report:#?}");
            Ok(report)
        })
    }

    pub fn codes(&self) -> Vec<&str> {
        self.findings.iter().map(|f| f.code.as_str()).collect()
    }

    /// The first finding has this severity, and its message or evidence has each of `words`.
    #[track_caller]
    pub fn assert_cause(&self, severity: &str, words: &[&str]) -> &Finding {
        let cause = &self.findings[0];
        assert_eq!(cause.severity, severity, "{cause:#?}");
        assert_mentions(&format!("{}\n{}", cause.message, cause.evidence), words);
        cause
    }
}
