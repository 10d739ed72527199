//! Reads a text file that a person saved, in whatever encoding their tools chose.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::input;
use crate::model::limits::{self, Size};

/// Reads a node list, from a file or a pipe.
pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    // kubectl prints nothing until it has fetched every Node.
    const PATIENCE: Duration = Duration::from_secs(600);
    Ok(input::read_file_or_pipe(
        path,
        limits::NODES_FILE,
        PATIENCE,
    )?)
}

/// Reads a configuration that the command line names, from a file or a pipe.
pub(crate) fn read_argument(path: &Path, limit: Size) -> Result<String> {
    const PATIENCE: Duration = Duration::from_secs(10);
    decode(input::read_file_or_pipe(path, limit, PATIENCE)?)
}

/// The text, without a byte order mark.
pub fn decode(bytes: Vec<u8>) -> Result<String> {
    let mut text = decode_units(bytes)?;
    let marks = text.len() - text.trim_start_matches('\u{feff}').len();
    text.drain(..marks);
    Ok(text)
}

/// Windows PowerShell's `>` writes UTF-16.
fn decode_units(bytes: Vec<u8>) -> Result<String> {
    let from_units = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=127, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=127, ..] => u16::from_be_bytes,
        _ => return Ok(String::from_utf8(bytes).unwrap_or_else(|e| ascii_part(e.into_bytes()))),
    };
    let (pairs, rest) = bytes.as_chunks::<2>();
    ensure!(rest.is_empty(), "it is UTF-16 that was cut short");
    let characters = char::decode_utf16(pairs.iter().map(|&pair| from_units(pair)));
    let text = characters.collect::<Result<_, _>>();
    text.context("it is neither UTF-8 nor UTF-16")
}

/// Everything that overlay reads is ASCII, so a comment in another code page does no harm. U+FFFD
/// in place of `?` would triple a large binary file.
fn ascii_part(mut bytes: Vec<u8>) -> String {
    const MARK: &[u8] = "\u{feff}".as_bytes();
    if bytes.starts_with(MARK) {
        bytes.drain(..MARK.len());
    }
    let others = bytes.iter_mut().filter(|byte| !byte.is_ascii());
    others.for_each(|byte| *byte = b'?');
    String::from_utf8(bytes).unwrap_or_default()
}
