//! Tries TCP and UDP through the tunnel. A NIC that writes wrong checksums lets pings pass, since
//! it leaves theirs alone.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use tokio::io::Interest;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::Finding;
use crate::model::code::Code;
use crate::model::family::Family;
use crate::model::health::{Health, Reach};
use crate::model::plan::{Local, Peer};
use crate::model::status::Status;
use crate::model::text::command_word;
use crate::model::transport::SavedTransports;
use crate::probe;

/// The fault would be in this node's NIC, so a few peers tell as much as all.
const PEERS_TRIED: usize = 3;
/// "Discard", on which nothing listens. A refusal shows that the packet arrived whole.
pub const CLOSED_PORT: u16 = 9;
const ATTEMPTS: usize = 3;
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(1);

/// No NIC computes a checksum for what is inside WireGuard. It corrects `health` for a peer that has
/// only just stopped answering.
pub async fn test(
    status: &Status,
    local: &Local,
    saved: &SavedTransports,
    health: &mut Health,
) -> Vec<Finding> {
    let answering = status.peers.iter().filter(|peer| {
        health.of(&peer.name).reach == Reach::Up && !saved.choice(&peer.name).is_encrypted()
    });
    let tests = answering
        .take(PEERS_TRIED)
        .map(|peer| test_peer(local, peer));
    let mut findings = Vec::from_iter(join_all(tests).await.into_iter().flatten());
    if findings.is_empty() {
        return findings;
    }
    // The agent takes some seconds to notice that pings are lost too.
    let mut suspects = status.clone();
    (suspects.peers).retain(|peer| findings.iter().any(|it| is_about(it, &peer.name)));
    for (name, fresh) in probe::once(&suspects).await.peers {
        if fresh.reach > Reach::Up {
            findings.retain(|it| !is_about(it, &name));
            health.peers.insert(name, fresh);
        }
    }
    findings
}

fn is_about(finding: &Finding, peer: &str) -> bool {
    finding.problem.peer.as_deref() == Some(peer)
}

async fn test_peer(local: &Local, peer: &Peer) -> Option<Finding> {
    let target = SocketAddr::new(*peer.tunnel_addresses.first()?, CLOSED_PORT);
    let tcp = is_answered(async || TcpStream::connect(target).await.map(drop));
    let failing = match tokio::join!(tcp, refuses_udp(target)) {
        (true, true) => return None,
        (false, true) => "TCP",
        (true, false) => "UDP",
        (false, false) => "TCP or UDP",
    };
    let (name, device) = (&peer.name, &local.tunnel().device);
    let problem = Code::OnlyPingsPass.warning(format!("node {name} answers pings through the tunnel, but not {failing}"),
        format!(
            "check for a firewall on {name} that drops them. If there is none, this node's NIC may compute wrong checksums: turn that offload off with \
             `ethtool -K {device} tx off` and `ethtool -K {} tx-udp_tnl-segmentation off`",
            command_word(&local.tunnel().nic.name, "NIC")
        ),
    );
    Some(problem.of_peer(name).shown_by(format!(
        "{ATTEMPTS} connection attempts to {target} timed out; a closed port would have refused them"
    )))
}

pub async fn refuses_udp(target: SocketAddr) -> bool {
    is_answered(async || udp_exchange(target).await).await
}

async fn udp_exchange(target: SocketAddr) -> io::Result<()> {
    let socket = UdpSocket::bind((Family::of(target.ip()).unspecified(), 0)).await?;
    socket.connect(target).await?;
    socket.send(b"overlay doctor").await?;
    socket
        .ready(Interest::READABLE | Interest::ERROR)
        .await
        .map(drop)
}

async fn is_answered(attempt: impl AsyncFn() -> io::Result<()>) -> bool {
    for _ in 0..ATTEMPTS {
        match timeout(ATTEMPT_TIMEOUT, attempt()).await {
            Ok(Ok(())) => return true,
            // A firewall's rejection is an answer too.
            Ok(Err(error))
                if matches!(
                    error.kind(),
                    ErrorKind::ConnectionRefused | ErrorKind::HostUnreachable
                ) =>
            {
                return true;
            }
            _ => {}
        }
    }
    false
}
