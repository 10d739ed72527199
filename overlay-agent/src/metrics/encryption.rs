//! The metrics of encryption, and of how peers are reached.

use std::fmt;

use super::Families;
use crate::kernel::wireguard;
use crate::model::paths::StateDir;
use crate::model::status::Status;
use crate::model::transport::{SavedTransports, Transport};
use crate::model::wireguard::Encryption;

pub struct Reading {
    saved: SavedTransports,
    without_handshake: usize,
}

impl Reading {
    pub fn take(state: &StateDir) -> Self {
        let saved = SavedTransports::read(state);
        let devices = saved.own.offer.map(|_| wireguard::peers_by_underlay());
        let peers = devices.iter().flatten().flatten();
        let mut failing = Vec::from_iter(peers.filter_map(|(key, peer)| {
            (peer.last_handshake.is_none() && peer.sent_bytes > 0).then_some(key)
        }));
        failing.sort_unstable();
        failing.dedup();
        Self {
            without_handshake: failing.len(),
            saved,
        }
    }

    pub fn encode(&self, out: &mut Families, status: &Status) -> fmt::Result {
        let is_on = |mode| u8::from(self.saved.own.encryption == mode).into();
        out.gauges(
            "encryption_mode",
            "1 for this node's mode of encryption.",
            Encryption::ALL.map(|mode| (vec![("mode", mode.name())], is_on(mode))),
        )?;
        let transports =
            (status.peers.iter()).map(|peer| self.saved.choice(&peer.name).summary(peer));
        let count = |wanted| transports.clone().filter(|&it| it == wanted).count() as f64;
        out.gauges(
            "peers_by_transport",
            "Routed peers, by what carries pods' packets to them.",
            Transport::ALL.map(|it| (vec![("transport", it.name())], count(it))),
        )?;
        out.gauge(
            "wireguard_peers_without_handshake",
            "Peers that WireGuard has tried, and never reached.",
            self.without_handshake as f64,
        )
    }
}
