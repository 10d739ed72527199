//! Under `--encryption migrate`, follows which peers WireGuard has reached. No event tells of that.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::kernel::runtime::unblock;
use crate::kernel::wireguard;
use crate::model::wireguard::{Encryption, PublicKey};

const POLL: Duration = Duration::from_millis(500);
/// Among thousands of peers, reading takes at most one part in this many.
const DUTY: u32 = 50;

/// The keys that have had a handshake on each device that knows them. The sender is dropped only by
/// a crash.
pub fn follow(mode: Encryption) -> watch::Receiver<BTreeSet<PublicKey>> {
    let (sender, receiver) = watch::channel(BTreeSet::new());
    tokio::spawn(async move {
        if mode != Encryption::Migrate {
            return sender.closed().await;
        }
        loop {
            let began = Instant::now();
            let proven = unblock(proven_keys).await;
            sender.send_if_modified(|held| std::mem::replace(held, proven) != *held);
            tokio::time::sleep(POLL.max(began.elapsed() * DUTY)).await;
        }
    });
    receiver
}

fn proven_keys() -> BTreeSet<PublicKey> {
    let devices = wireguard::peers_by_underlay();
    let is_proven = |key: &PublicKey| {
        let mut known = devices.iter().filter_map(|peers| peers.get(key));
        known.all(|peer| peer.last_handshake.is_some())
    };
    let keys = devices.iter().flat_map(|peers| peers.keys());
    keys.copied().filter(is_proven).collect()
}
