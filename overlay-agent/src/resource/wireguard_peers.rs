//! Each WireGuard device's peers. A peer's allowed ranges are the check on its sender.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;

use super::{
    Context, Failures, Kind, Resource, RowDiff, Rows, describe_row, note, wireguard_devices,
};
use crate::kernel::runtime::unblock;
use crate::kernel::wireguard::{Device, PeerSettings};
use crate::model::code::Code;
use crate::model::config::Masquerade;
use crate::model::desired::Input;
use crate::model::family::Family;
use crate::model::subnet::Subnet;
use crate::model::transport::Remote;
use crate::model::wireguard::{PublicKey, device_name};

pub static KIND: Kind = Kind {
    inputs: &[Input::Peers],
    needs: &[&wireguard_devices::KIND],
    finding: Some((
        Code::TunnelDrift,
        "WireGuard's peers do not match the cluster",
    )),
    ..Kind::named("WireGuard peers")
};

#[derive(Default)]
pub struct WireGuardPeers;

impl Resource for WireGuardPeers {
    /// With the device's underlay.
    type Key = (Family, PublicKey);
    type Value = PeerSettings;
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        Ok(self.rows_of(cx, &cx.desired.peers))
    }

    fn rows_of(&self, cx: &Context, peers: &[Arc<Remote>]) -> Option<Rows<Self>> {
        let local =
            (cx.desired.local.as_ref()).filter(|_| cx.desired.transports.offer.is_some())?;
        // A pod that is not masqueraded gets a node's answers from that node's own address.
        let hears_nodes =
            local.masquerade == Masquerade::Off || !cx.options.non_masquerade.is_empty();
        let mut rows = Vec::new();
        for (peer, offer) in peers
            .iter()
            .filter_map(|peer| Some((peer, peer.choice.offer.as_ref()?)))
        {
            for end in &peer.ends {
                let subnets = local
                    .routed(peer)
                    .filter(|it| peer.end_for(it.family()) == end);
                let node = hears_nodes.then(|| Subnet::single(end.address));
                let mut allowed = Vec::from_iter(subnets.chain(node));
                allowed.sort_unstable();
                let settings = PeerSettings {
                    endpoint: Some(SocketAddr::new(
                        end.address,
                        offer.ports.over(end.underlay()),
                    )),
                    allowed,
                    preshared_key: cx.options.preshared_key,
                    keeps_trying: !peer.choice.is_encrypted(),
                };
                rows.push(((end.underlay(), offer.key), settings));
            }
        }
        Some(rows.into_iter().collect())
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let mut rows = Vec::new();
        for (underlay, name) in cx.desired.transports.wireguard_devices(cx.local()?) {
            let peers = unblock(move || Device::named(name)?.peers()).await?;
            rows.extend(peers.into_iter().map(|(key, mut peer)| {
                // Only the agent is told that key.
                peer.settings.preshared_key.take_if(|_| cx.is_observer);
                ((underlay, key), peer.settings)
            }));
        }
        Ok(rows.into_iter().collect())
    }

    async fn write(
        &self,
        _: &Context,
        diff: &RowDiff<Self>,
        held: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        let with_held =
            |(key, peer): &(_, PeerSettings)| (*key, peer.clone(), held.get(key).cloned());
        let written = Vec::from_iter(diff.write.iter().map(with_held));
        let removed = Vec::from_iter(diff.remove.iter().map(|(key, _)| *key));
        unblock(move || {
            let [v4, v6] = Family::ALL.map(|underlay| Device::named(device_name(underlay)));
            let (devices, mut failures) = ([v4?, v6?], Vec::new());
            for (row @ (underlay, key), peer, held) in written {
                note(
                    &mut failures,
                    &row,
                    devices[underlay as usize].set_peer(key, &peer, held.as_ref()),
                );
            }
            for row @ (underlay, key) in removed {
                note(
                    &mut failures,
                    &row,
                    devices[underlay as usize].remove_peer(key),
                );
            }
            Ok(failures)
        })
        .await
    }

    /// The kernel follows a peer to wherever its packets come from.
    fn is_own_change(_: &Context, held: &PeerSettings, wanted: &PeerSettings) -> bool {
        let endpoint = held.endpoint;
        *held
            == PeerSettings {
                endpoint,
                ..wanted.clone()
            }
    }

    fn describe(
        (underlay, key): &Self::Key,
        held: Option<&PeerSettings>,
        wanted: Option<&PeerSettings>,
    ) -> String {
        describe_row(
            format!("the peer {key} of {}", device_name(*underlay)),
            held,
            wanted,
        )
    }
}
