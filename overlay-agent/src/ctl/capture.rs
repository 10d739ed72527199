//! `overlayctl capture`: the packets that tcpdump on the host cannot see, as pcap.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use overlay_common::tap::CAPTURE;
use pcap_file::PcapError;
use pcap_file::pcap::{PcapPacket, PcapWriter};

use super::tapped::{self, Selection, Taken};
use crate::model::paths::StateDir;

pub async fn run(
    state: &StateDir,
    selection: &Selection,
    path: Option<&Path>,
    snap_length: u32,
) -> Result<()> {
    let output = match path.filter(|&path| path != Path::new("-")) {
        Some(path) => {
            // Only root may read pods' traffic.
            let mut options = File::options();
            let file = options
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(path);
            file.with_context(|| format!("cannot write {}; choose another file", path.display()))?
        }
        None => {
            ensure!(
                !io::stdout().is_terminal(),
                "pcap is binary; pass --write FILE, or pipe it to `tcpdump -nr -`"
            );
            io::stdout().as_fd().try_clone_to_owned()?.into()
        }
    };
    let mut pcap = PcapWriter::new(output)?;
    tapped::read(state, CAPTURE, snap_length, selection, |packet, _| {
        let time = packet.time.duration_since(SystemTime::UNIX_EPOCH)?;
        let kept = &packet.frame[..packet.frame.len().min(snap_length as usize)];
        match pcap.write_packet(&PcapPacket::new(time, packet.length, kept)) {
            Err(PcapError::IoError(error)) if error.kind() == ErrorKind::BrokenPipe => {
                Ok(Taken::Stop)
            }
            written => written
                .map(|_| Taken::Yes)
                .context("cannot write the capture"),
        }
    })
    .await
}
