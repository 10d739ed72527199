//! Just enough HTTP to ask a daemon's health port.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::Namespace;

pub(crate) fn expect_ok(from: &Namespace, address: &str, path: &str) -> Result<()> {
    let (code, body) = get(from, address, path)?;
    ensure!(code == 200, "{path} answers {code}: {body}");
    Ok(())
}

pub(crate) fn get(from: &Namespace, address: &str, path: &str) -> Result<(u16, String)> {
    let mut stream = from.run(|| TcpStream::connect(address))?;
    stream.set_read_timeout(Some(Duration::from_secs(20)))?;
    // HTTP/1.0, so that the body is not chunked and ends with the connection.
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    let (head, body) = response
        .split_once("\r\n\r\n")
        .context("no HTTP response")?;
    let code = head.split(' ').nth(1).context("no status code")?;
    Ok((code.parse()?, body.to_owned()))
}
