//! Output within 100 columns, and progress on standard error.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use overlay_agent::desk::render::{self, Format, View, printable};

pub const WIDTH: usize = 100;
/// Text that begins with one of these is a command.
const PROGRAMS: [&str; 8] = [
    "kubectl",
    "helm",
    "ip",
    "iptables",
    "ip6tables",
    "nft",
    "firewall-cmd",
    "ufw",
];

/// The width of the progress line on the terminal.
static DRAWN: AtomicUsize = AtomicUsize::new(0);

pub enum Verdict {
    Well,
    Problem,
}

pub trait Judged: View {
    fn is_well(&self) -> bool;
}

pub fn show(view: &impl Judged, format: Format) -> Result<Verdict> {
    draw("");
    match format {
        Format::Table => render::emit(&fit(&view.text()), format).map(drop)?,
        Format::Json => render::print(view, format)?,
    }
    Ok(if view.is_well() {
        Verdict::Well
    } else {
        Verdict::Problem
    })
}

/// A line for the person who waits. It stays out of the output.
pub fn note(text: &str) {
    draw("");
    let _ = writeln!(io::stderr(), "{}", fit(&printable(text)));
}

/// Only a terminal gets it.
pub fn progress(what: &str, done: usize, all: usize) {
    draw(&format!("{what}: {done} of {all}"));
}

fn draw(line: &str) {
    let before = DRAWN.swap(line.len(), Ordering::Relaxed);
    if io::stderr().is_terminal() && before + line.len() > 0 {
        let _ = write!(io::stderr(), "\r{line:before$}\r{line}");
    }
}

/// Such as "alder, birch and 3 more".
pub fn some(names: &[impl AsRef<str>], shown: usize) -> String {
    let mut words = Vec::from_iter(names.iter().take(shown).map(|it| it.as_ref().to_owned()));
    words.extend((names.len() > shown).then(|| format!("{} more", names.len() - shown)));
    match words.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => words.concat(),
    }
}

/// For a table's cell. Both ends stay, since names differ at either.
pub fn shortened(text: &str, width: usize) -> String {
    let characters = Vec::from_iter(text.chars());
    if characters.len() <= width {
        return text.into();
    }
    let (head, tail) = (width / 2, characters.len() - (width - 1) / 2);
    String::from_iter(
        characters[..head]
            .iter()
            .chain(&['~'])
            .chain(&characters[tail..]),
    )
}

/// Breaks long lines between words. A command still works when it is pasted.
fn fit(text: &str) -> String {
    Vec::from_iter(text.lines().map(fit_line)).join("\n")
}

fn fit_line(line: &str) -> String {
    const CONTINUED: &str = " \\";
    let width = |text: &str| text.chars().count();
    if width(line) <= WIDTH {
        return line.into();
    }
    let text = line.trim_start();
    let margin = &line[..line.len() - text.len()];
    let first = text
        .trim_start_matches("Fix: ")
        .split(' ')
        .next()
        .unwrap_or_default();
    let is_command = !text.starts_with("kubectl overlay: ")
        && PROGRAMS
            .iter()
            .any(|name| first == *name || first.starts_with(&format!("{name}-")));
    let (mut lines, mut current) = (Vec::new(), margin.to_owned());
    for (word, continues_command) in words(text, is_command) {
        if current.trim().is_empty() {
            current += word;
        } else if width(&current) + 1 + width(word) + CONTINUED.len() <= WIDTH {
            current += &format!(" {word}");
        } else {
            lines.push(current + if continues_command { CONTINUED } else { "" });
            current = format!("{margin}    {word}");
        }
    }
    lines.push(current);
    lines.join("\n")
}

/// The pieces between which a line may break, and whether each is the rest of a command. A command
/// in backticks is one piece if it is short, and so is whatever a command has in quotes.
fn words(text: &str, is_command: bool) -> Vec<(&str, bool)> {
    const SHORT: usize = 85;
    let (mut pieces, mut start, mut continues) = (Vec::new(), 0, false);
    let (mut in_command, mut is_whole, mut quote) = (is_command, false, None);
    for (at, character) in text.char_indices() {
        match character {
            '`' if quote.is_none() && !is_command => {
                let end = text[at + 1..].find('`');
                in_command = !in_command && end.is_some();
                is_whole = in_command && end < Some(SHORT);
            }
            '\'' | '"' if in_command && quote.is_none() => quote = Some(character),
            _ if quote == Some(character) => quote = None,
            ' ' if quote.is_none() && !is_whole => {
                pieces.extend((at > start).then(|| (&text[start..at], continues)));
                (start, continues) = (at + 1, in_command);
            }
            _ => {}
        }
    }
    pieces.push((&text[start..], continues));
    pieces
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_long_command_is_continued_outside_its_quotes() {
        let patch = r#"'{"spec": {"podCIDR": "10.71.1.0/24", "podCIDRs": ["10.71.1.0/24"]}}'"#;
        let command = format!("kubectl patch node a-node-with-a-long-name -p {patch}");
        let continued = format!("kubectl patch node a-node-with-a-long-name -p \\\n    {patch}");
        assert_eq!(fit(&command), continued);
        assert_eq!(
            fit(&format!("Run `{command}`.")),
            format!("Run `{continued}`.")
        );
        assert!(!fit(&format!("kubectl overlay: {}", "word ".repeat(30))).contains('\\'));
        let prose = "it's ".repeat(18);
        assert_eq!(
            fit(&format!("{prose}`kubectl get nodes`")),
            format!("{}\n    `kubectl get nodes`", prose.trim())
        );
    }

    #[test]
    fn lists_and_names_are_cut_short() {
        let names = ["a", "b", "c", "d"];
        assert_eq!(
            [0, 1, 2, 4].map(|count| some(&names[..count], 2)),
            ["", "a", "a and b", "a, b and 2 more"]
        );
        assert_eq!(
            [shortened("worker-0042", 11), shortened("worker-0042", 8)],
            ["worker-0042", "work~042"]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_word_is_kept_within_the_width(line in "( {0,4})([a-zé]{1,30} |`([a-z]{1,9} ){1,14}x` ){0,20}") {
            let fitted = fit(&line);
            prop_assert!(fitted.lines().all(|line| line.chars().count() <= WIDTH), "{}", fitted);
            prop_assert!(fitted.replace('\\', "").split_whitespace().eq(line.split_whitespace()));
        }
    }
}
