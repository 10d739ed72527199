//! `overlayctl rotate-key`: gives this node a new WireGuard key. It only saves the key. The agent
//! announces that, and uses it once peers can know it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::render::View;
use crate::kernel::wireguard::Device;
use crate::model::paths::StateDir;
use crate::model::transport::SavedTransports;
use crate::model::wireguard::{PublicKey, Secret};
use crate::state::{lock, wireguard_key};

const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);

#[derive(Serialize)]
pub struct Rotation {
    public_key: PublicKey,
}

impl Rotation {
    pub async fn run(state: &StateDir) -> Result<Self> {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "only root may replace the key; use sudo"
        );
        let (status, transports) = (
            super::saved_status(state)?,
            SavedTransports::read(state).own,
        );
        let local = (status.local.as_ref().filter(|_| transports.offer.is_some())).context(
            "this node has no WireGuard key; run its agent with --encryption migrate or wireguard",
        )?;
        ensure!(
            lock::is_running(state),
            "overlay-agent is not running, so nothing would announce the key; start it first"
        );
        let key = Secret::random()?;
        wireguard_key::save(state, &key)?;
        let (public_key, deadline) = (key.public_key(), Instant::now() + PATIENCE);
        let has_it = |&(_, name): &(_, &'static str)| {
            let settings = Device::named(name).and_then(|device| device.settings());
            settings.is_ok_and(|settings| settings.public_key == Some(public_key))
        };
        while !transports.wireguard_devices(local).iter().all(has_it) {
            ensure!(
                Instant::now() < deadline,
                "the new key {public_key} is saved, but the old one stays in use until this Node announces it; run `overlayctl doctor` for the cause"
            );
            tokio::time::sleep(POLL).await;
        }
        Ok(Self { public_key })
    }
}

impl View for Rotation {
    fn text(&self) -> String {
        format!("This node's WireGuard key is now {}.", self.public_key)
    }
}
