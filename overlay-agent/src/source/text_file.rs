//! Reads a text file that a person saved, in whatever encoding their tools chose.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

/// 5,000 real Nodes are about 100 MiB of indented JSON.
const SIZE_LIMIT: u64 = 512 << 20;

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    let too_big = || anyhow!("it is larger than the limit of {} MiB", SIZE_LIMIT >> 20);
    ensure!(file.metadata()?.len() <= SIZE_LIMIT, too_big());
    let mut bytes = Vec::new();
    file.take(SIZE_LIMIT + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= SIZE_LIMIT, too_big());
    Ok(bytes)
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
        // Everything that overlay reads is ASCII, so a comment in another code page does no harm.
        _ => {
            let lossy =
                |e: std::string::FromUtf8Error| String::from_utf8_lossy(e.as_bytes()).into();
            return Ok(String::from_utf8(bytes).unwrap_or_else(lossy));
        }
    };
    let (pairs, rest) = bytes.as_chunks::<2>();
    ensure!(rest.is_empty(), "it is UTF-16 that was cut short");
    let characters = char::decode_utf16(pairs.iter().map(|&pair| from_units(pair)));
    let text = characters.collect::<Result<_, _>>();
    text.context("it is neither UTF-8 nor UTF-16")
}
