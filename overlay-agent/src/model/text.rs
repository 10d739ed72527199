//! Makes text from the cluster, a file or a request safe to keep, to show and to paste.

use std::borrow::Cow;
use std::fmt::{Display, Write};

use super::limits::{self, Size};

/// Follows the start of a value that was too long to keep.
const CLIP_MARK: &str = "... (over the limit of ";

/// Control characters, and those that break a line or reorder text.
pub fn steers_terminal(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        )
}

/// One line, with such characters escaped as in `\u{1b}`. Escaping twice changes nothing more.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match steers_terminal(character) {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

/// The same JSON value. serde_json escapes only the controls below U+0020, and this the rest.
pub fn printable_json(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for character in json.chars() {
        match character > ' ' && steers_terminal(character) {
            true => drop(write!(shown, "\\u{:04x}", u32::from(character))),
            false => shown.push(character),
        }
    }
    shown
}

/// A [`printable`] line of at most [`limits::MESSAGE`]. The end stays, since it has the fix.
pub fn message(text: &str) -> String {
    printable_within(text, limits::MESSAGE)
}

pub fn printable_within(text: &str, limit: Size) -> String {
    without_middle(&printable(&without_middle(text, limit)), limit).into_owned()
}

fn without_middle(text: &str, Size(limit): Size) -> Cow<'_, str> {
    const GAP: &str = " [...] ";
    if text.len() <= limit {
        return text.into();
    }
    let half = (limit - GAP.len()) / 2;
    let head = &text[..text.floor_char_boundary(half)];
    let tail = &text[text.ceil_char_boundary(text.len() - half)..];
    [head, GAP, tail].concat().into()
}

/// The value, or if it is too long, its start and a note that names the limit. The note makes it
/// invalid as an address, a number or JSON, so it is refused where it is used.
pub fn clipped(value: &str, limit: Size) -> String {
    const KEPT: usize = 32;
    match value.len() <= limit.0 {
        true => value.to_owned(),
        false => clip_note(&value[..value.floor_char_boundary(KEPT)], limit),
    }
}

pub fn clip_note(start: &str, limit: impl Display) -> String {
    format!("{start}{CLIP_MARK}{limit})")
}

pub fn is_clipped(value: &str) -> bool {
    value.ends_with(')') && value.contains(CLIP_MARK)
}

/// The name of a Node, a device or the like, for a command that people paste into a shell. A name
/// that the shell or the command could take for syntax gives way to `placeholder`.
pub fn command_word<'a>(name: &'a str, placeholder: &'a str) -> &'a str {
    let is_plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && (name.chars()).all(|c| c.is_ascii_alphanumeric() || "-._@".contains(c));
    if is_plain { name } else { placeholder }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn hostile_text() -> impl Strategy<Value = String> {
        let odd = prop::sample::select(&['\x1b', '\n', '\x7f', '\u{9b}', '\u{202e}', '\\', '"']);
        prop::collection::vec(prop_oneof![odd, any::<char>()], 0..200).prop_map(String::from_iter)
    }

    #[test]
    fn escapes_name_the_character() {
        assert_eq!(printable("é\x1b[2J\n\u{202e}"), r"é\u{1b}[2J\n\u{202e}");
        assert_eq!(printable_json("[\n\"\u{9b}é\"]"), "[\n\"\\u009bé\"]");
    }

    #[test]
    fn a_value_at_the_limit_is_kept_and_a_longer_one_is_marked() {
        let longest = "n".repeat(253);
        assert_eq!(clipped(&longest, limits::NAME), longest);
        let marked = clipped(&format!("{longest}n"), limits::NAME);
        assert!(marked.ends_with("n... (over the limit of 253 bytes)"));
        assert!(is_clipped(&marked) && !is_clipped(&longest));
        assert_eq!(clipped(&marked, limits::NAME), marked);
    }

    #[test]
    fn only_plain_names_go_into_commands() {
        for plain in ["ip-10-0-1-7.ec2.internal", "bond0.100", "wg_0"] {
            assert_eq!(command_word(plain, "NAME"), plain);
        }
        for odd in ["", "--all", "a b", "a;b", "$(a)", "`a`", "a'", "a*", "a\n"] {
            assert_eq!(command_word(odd, "NAME"), "NAME");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn shown_text_is_harmless_and_bounded(text in hostile_text()) {
            let shown = printable_within(&text, Size(100));
            prop_assert!(shown.len() <= 100 && !shown.contains(steers_terminal));
            prop_assert_eq!(printable_within(&shown, Size(100)), shown);
        }

        #[test]
        fn escaped_json_is_harmless_and_the_same_value(text in hostile_text()) {
            let json = printable_json(&serde_json::to_string(&text).unwrap());
            prop_assert!(!json.contains(steers_terminal));
            prop_assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
        }
    }
}
