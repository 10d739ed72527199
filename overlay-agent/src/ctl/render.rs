//! Prints a view for people or for scripts.

use std::io::{self, ErrorKind, Write};

use anyhow::Result;
use comfy_table::Table;
use comfy_table::presets::NOTHING;
use serde::Serialize;

use crate::model::problem::{Problem, Severity};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Table,
    Json,
}

/// Its JSON fields are a stable interface; its text is not.
pub trait View: Serialize {
    fn text(&self) -> String;
}

pub fn print(view: &impl View, format: Format) -> Result<()> {
    let text = match format {
        Format::Table => view.text(),
        Format::Json => serde_json::to_string_pretty(view)?,
    };
    match writeln!(io::stdout(), "{}", text.trim_end()) {
        // The reader, such as `head`, has what it wanted.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => Ok(other?),
    }
}

/// Aligned columns with no borders. An empty `header` prints none.
pub fn table<const N: usize>(
    header: &[&str],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING);
    if !header.is_empty() {
        table.set_header(header);
    }
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// Text from the cluster must not steer the terminal.
pub fn printable(text: &str) -> String {
    let escaped = |c: char| match c.is_control() {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.chars().map(escaped).collect()
}

pub fn or_dash(text: String) -> String {
    if text.is_empty() { "-".into() } else { text }
}

pub fn problem_text(problem: &Problem) -> String {
    let severity = match problem.severity {
        Severity::Error => "Error",
        Severity::Warning => "Warning",
    };
    let (message, fix) = (printable(&problem.message), printable(&problem.fix));
    format!("{severity}: {message}\n  Fix: {fix}")
}
