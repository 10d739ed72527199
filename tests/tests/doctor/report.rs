//! Runs `overlayctl doctor`, and holds every report to the same promises.

use anyhow::ensure;
use kubectl_overlay::findings;
use overlay_tests::{Node, product_binary};
use serde::Deserialize;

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
        let mut command = node.command(product_binary("overlayctl"));
        let output = command.args(["doctor", "--output=json"]).output().unwrap();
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
        report.assert_shown_at_the_desk(node.name(), &output.stdout);
        report
    }

    /// `kubectl overlay doctor` merges these, and exits 1 if any finding is left.
    fn assert_shown_at_the_desk(&self, node: &str, json: &[u8]) {
        let answer: findings::Doctor = serde_json::from_slice(json).unwrap();
        let merged = findings::merge(answer.reports(node).collect(), &[node].into());
        assert_eq!(merged.is_empty(), self.findings.is_empty());
        for own in &self.findings {
            let names_both = |it: &findings::Finding| {
                it.code == own.code
                    && [node]
                        .into_iter()
                        .chain(own.peer.as_deref())
                        .all(|name| it.text().contains(name))
            };
            assert!(merged.iter().any(names_both), "{own:#?} in {merged:#?}");
            let is_kept = merged
                .iter()
                .any(|it| it.message == own.message && it.fix == own.fix);
            assert!(is_kept || own.peer.is_some(), "{own:#?} in {merged:#?}");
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
