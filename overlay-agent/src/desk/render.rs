//! Prints a view for people or for scripts.

use std::io::{self, ErrorKind, IsTerminal, Write};

use anyhow::Result;
use comfy_table::Table;
use comfy_table::presets::NOTHING;
use serde::Serialize;

use crate::model::problem::{Problem, Severity};
pub use crate::model::text::printable;
use crate::model::text::printable_json;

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
    emit(&text, format).map(drop)
}

/// Prints the view once, or with `watch` whenever it changes: on a terminal in place, and JSON on
/// one line each time.
pub fn show<V: View>(read: impl Fn() -> Result<V>, format: Format, watch: bool) -> Result<()> {
    const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
    if !watch {
        return print(&read()?, format);
    }
    let mut shown = String::new();
    loop {
        let text = match (read(), format) {
            (Ok(view), Format::Table) => view.text(),
            (Ok(view), Format::Json) => serde_json::to_string(&view)?,
            // The pins are briefly missing during an upgrade.
            (Err(_), _) if !shown.is_empty() => shown.clone(),
            (Err(error), _) => return Err(error),
        };
        if text != shown {
            let before = match format {
                Format::Table if io::stdout().is_terminal() => CLEAR_SCREEN,
                Format::Table if !shown.is_empty() => "\n",
                _ => "",
            };
            if !write(before, &text, format)? {
                return Ok(());
            }
            shown = text;
        }
        std::thread::sleep(std::time::Duration::from_secs(1));
    }
}

/// Writes a line or more, with control characters escaped. False if the reader, such as `head`, has
/// what it wanted.
pub fn emit(text: &str, format: Format) -> Result<bool> {
    write("", text, format)
}

/// Only `prefix` may steer the terminal.
fn write(prefix: &str, text: &str, format: Format) -> Result<bool> {
    match writeln!(io::stdout(), "{prefix}{}", styled(text, format).trim_end()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}

/// The text as it goes to standard output.
pub(crate) fn styled(text: &str, format: Format) -> String {
    let text = match format {
        Format::Table => Vec::from_iter(text.split('\n').map(printable)).join("\n"),
        Format::Json => printable_json(text),
    };
    let wants_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    match format == Format::Table && io::stdout().is_terminal() && wants_colour {
        true => coloured(&text),
        false => text,
    }
}

/// Colours the cells that show a state. It comes after the layout, which escapes would upset.
fn coloured(text: &str) -> String {
    const RED: u8 = 31;
    const GREEN: u8 = 32;
    const YELLOW: u8 = 33;
    let paint = |cell: &str| {
        let word = cell
            .trim_start()
            .split([':', ' '])
            .next()
            .unwrap_or_default();
        let colour = match word {
            "Error" | "FAIL" | "drop" | "skipped" | "host_down" => RED,
            _ if word.starts_with("blocked") => RED,
            "Warning" | "degraded" | "kernel" => YELLOW,
            "ready" | "ok" | "up" | "fast" => GREEN,
            _ => return cell.to_owned(),
        };
        cell.replacen(word, &format!("\x1b[{colour}m{word}\x1b[0m"), 1)
    };
    let line = |line: &str| line.split("  ").map(paint).collect::<Vec<_>>().join("  ");
    text.lines().map(line).collect::<Vec<_>>().join("\n")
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
