//! Reads and sets WireGuard devices. Every call blocks.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use netlink_packet_generic::ctrl::nlas::GenlCtrlAttrs;
use netlink_packet_generic::ctrl::{GenlCtrl, GenlCtrlCmd};
use netlink_packet_generic::{GenlFamily, GenlMessage};
use netlink_packet_wireguard::{
    WireguardAddressFamily, WireguardAllowedIp, WireguardAllowedIpAttr as IpAttribute,
    WireguardAttribute as Attribute, WireguardCmd, WireguardDeviceFlags, WireguardMessage,
    WireguardPeer, WireguardPeerAttribute as PeerAttribute, WireguardPeerFlags as PeerFlags,
};
use nix::net::if_::if_nametoindex;
use rtnetlink::sys::protocols::NETLINK_GENERIC;

use super::request::{self, Answers};
use crate::model::family::Family;
use crate::model::subnet::Subnet;
use crate::model::wireguard::{PublicKey, Secret, device_name};

/// WireGuard's own advice for getting through NAT, in seconds.
const KEEPALIVE: u16 = 25;
/// A request's list of peers must be under 64 KiB.
const RANGES_PER_REQUEST: usize = 1000;

pub struct Settings {
    pub private_key: Option<Secret>,
    pub public_key: Option<PublicKey>,
    pub port: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PeerSettings {
    pub endpoint: Option<SocketAddr>,
    /// Sorted. Packets go to the peer by these, and may come from it only with these sources.
    pub allowed: Vec<Subnet>,
    pub preshared_key: Option<Secret>,
    /// Whether it tries for a handshake even with nothing to send.
    pub keeps_trying: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Peer {
    pub settings: PeerSettings,
    pub last_handshake: Option<SystemTime>,
    /// Of all that passed WireGuard's checks, handshakes too.
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

/// The number changes when the module is loaded again, so it is not kept.
fn family_id() -> Result<u16> {
    let name = GenlCtrlAttrs::FamilyName(WireguardMessage::family_name().into());
    let mut question = GenlMessage::from_payload(GenlCtrl {
        cmd: GenlCtrlCmd::GetFamily,
        nlas: vec![name],
    });
    question.finalize();
    let mut id = None;
    request::send(NETLINK_GENERIC, question, Answers::One, |answer| {
        id = answer.payload.nlas.iter().find_map(|found| match found {
            GenlCtrlAttrs::FamilyId(id) => Some(*id),
            _ => None,
        });
    })?;
    id.context("the kernel has no WireGuard")
}

pub struct Device {
    name: &'static str,
    family_id: u16,
}

impl Device {
    /// This loads the module, so call it only where WireGuard is wanted or has a device.
    pub fn named(name: &'static str) -> Result<Self> {
        let family_id = family_id().context("cannot reach the kernel's WireGuard")?;
        Ok(Self { name, family_id })
    }

    fn send(
        &self,
        mut attributes: Vec<Attribute>,
        answers: Answers,
        mut visit: impl FnMut(Attribute),
    ) -> Result<()> {
        let (cmd, verb) = match answers {
            Answers::Acknowledgement => (WireguardCmd::SetDevice, "set up"),
            _ => (WireguardCmd::GetDevice, "read"),
        };
        attributes.insert(0, Attribute::IfName(self.name.into()));
        let mut message = GenlMessage::from_payload(WireguardMessage { cmd, attributes });
        message.set_resolved_family_id(self.family_id);
        message.finalize();
        let mut is_readable = true;
        // The decoder's own error could quote a key.
        let outcome = request::send_undecoded(NETLINK_GENERIC, message, answers, &mut |bytes| {
            match request::decode::<GenlMessage<WireguardMessage>>(bytes) {
                Ok(answer) => {
                    (answer.into_iter().flat_map(|it| it.payload.attributes)).for_each(&mut visit)
                }
                Err(_) => is_readable = false,
            }
            Ok(())
        });
        outcome.with_context(|| format!("cannot {verb} {}", self.name))?;
        anyhow::ensure!(
            is_readable,
            "cannot decode what the kernel says of {}",
            self.name
        );
        Ok(())
    }

    fn set(&self, attributes: Vec<Attribute>) -> Result<()> {
        self.send(attributes, Answers::Acknowledgement, drop)
    }

    pub fn settings(&self) -> Result<Settings> {
        let (mut private_key, mut public_key, mut port) = (None, None, 0);
        self.send(Vec::new(), Answers::First, |attribute| match attribute {
            Attribute::PrivateKey(key) => private_key = Some(Secret(key)),
            Attribute::PublicKey(key) => public_key = Some(PublicKey(key)),
            Attribute::ListenPort(found) => port = found,
            _ => {}
        })?;
        Ok(Settings {
            private_key,
            public_key,
            port,
        })
    }

    pub fn set_port(&self, port: u16) -> Result<()> {
        self.set(vec![Attribute::ListenPort(port)])
    }

    /// It also removes every peer, so that adding each again begins a handshake with it.
    pub fn replace_key(&self, key: &Secret) -> Result<()> {
        let no_peers = Attribute::Flags(WireguardDeviceFlags::ReplacePeers);
        self.set(vec![Attribute::PrivateKey(key.0), no_peers])
    }

    pub fn peers(&self) -> Result<BTreeMap<PublicKey, Peer>> {
        let mut peers = BTreeMap::<_, Peer>::new();
        self.send(Vec::new(), Answers::Dump, |attribute| {
            let Attribute::Peers(listed) = attribute else {
                return;
            };
            // A peer with many ranges goes on in the next message.
            for WireguardPeer(attributes) in listed {
                if let Some(&PeerAttribute::PublicKey(key)) = attributes.first() {
                    let peer = peers.entry(PublicKey(key)).or_default();
                    attributes.into_iter().for_each(|found| peer.learn(found));
                }
            }
        })?;
        (peers.values_mut()).for_each(|peer| peer.settings.allowed.sort_unstable());
        Ok(peers)
    }

    /// Takes any of the ranges from the peer that had them. A new peer gets a handshake at once: it may
    /// hold a session with an earlier device or key of ours, and would go on using that for 15 s.
    pub fn set_peer(
        &self,
        key: PublicKey,
        peer: &PeerSettings,
        held: Option<&PeerSettings>,
    ) -> Result<()> {
        let entry = |mut attributes: Vec<_>| {
            attributes.insert(0, PeerAttribute::PublicKey(key.0));
            WireguardPeer(attributes)
        };
        let kept = held.map_or(&[][..], |held| &held.allowed);
        // Replacing leaves the peer with no range for a moment, so only a removal does that.
        let loses_any = (kept.iter()).any(|range| peer.allowed.binary_search(range).is_err());
        let mut flags = PeerFlags::empty();
        flags.set(PeerFlags::ReplaceAllowedIps, loses_any || held.is_none());
        let mut first = vec![
            PeerAttribute::Flags(flags),
            PeerAttribute::PresharedKey(peer.preshared_key.map_or([0; 32], |key| key.0)),
        ];
        first.extend(peer.endpoint.map(PeerAttribute::Endpoint));
        let mut entries = vec![entry(first)];
        for (index, ranges) in peer.allowed.chunks(RANGES_PER_REQUEST).enumerate() {
            if index > 0 {
                self.set(vec![Attribute::Peers(std::mem::take(&mut entries))])?;
            }
            let ranges = ranges.iter().copied().map(allowed_ip).collect();
            entries.push(entry(vec![PeerAttribute::AllowedIps(ranges)]));
        }
        // The kernel sends a packet whenever this changes from zero.
        let seconds = [held.is_none() || peer.keeps_trying, peer.keeps_trying];
        let keepalive =
            |is_on| PeerAttribute::PersistentKeepalive(if is_on { KEEPALIVE } else { 0 });
        entries.extend(seconds.map(|is_on| entry(vec![keepalive(is_on)])));
        self.set(vec![Attribute::Peers(entries)])
    }

    pub fn remove_peer(&self, key: PublicKey) -> Result<()> {
        let attributes = vec![
            PeerAttribute::PublicKey(key.0),
            PeerAttribute::Flags(PeerFlags::RemoveMe),
        ];
        self.set(vec![Attribute::Peers(vec![WireguardPeer(attributes)])])
    }
}

impl Peer {
    fn learn(&mut self, attribute: PeerAttribute) {
        let settings = &mut self.settings;
        match attribute {
            PeerAttribute::Endpoint(endpoint) => settings.endpoint = Some(endpoint),
            PeerAttribute::PresharedKey(key) => {
                settings.preshared_key = (key != [0; 32]).then_some(Secret(key))
            }
            PeerAttribute::PersistentKeepalive(seconds) => settings.keeps_trying = seconds != 0,
            PeerAttribute::AllowedIps(ranges) => {
                settings.allowed.extend(ranges.iter().filter_map(subnet))
            }
            PeerAttribute::LastHandshake(time) if time.seconds > 0 => {
                let since_epoch = Duration::new(time.seconds as u64, time.nano_seconds as u32);
                self.last_handshake = Some(UNIX_EPOCH + since_epoch);
            }
            PeerAttribute::RxBytes(bytes) => self.received_bytes = bytes,
            PeerAttribute::TxBytes(bytes) => self.sent_bytes = bytes,
            _ => {}
        }
    }
}

fn allowed_ip(range: Subnet) -> WireguardAllowedIp {
    let family = (range.family()).pick(WireguardAddressFamily::Ipv4, WireguardAddressFamily::Ipv6);
    WireguardAllowedIp(vec![
        IpAttribute::Family(family),
        IpAttribute::IpAddr(range.first()),
        IpAttribute::Cidr(range.prefix()),
    ])
}

fn subnet(WireguardAllowedIp(attributes): &WireguardAllowedIp) -> Option<Subnet> {
    let (mut first, mut prefix) = (None, None);
    for attribute in attributes {
        match *attribute {
            IpAttribute::IpAddr(address) => first = Some(address),
            IpAttribute::Cidr(length) => prefix = Some(length),
            _ => {}
        }
    }
    Subnet::around(first?, prefix?)
}

/// The peers of the device over each underlay, where there is one.
pub fn peers_by_underlay() -> [BTreeMap<PublicKey, Peer>; 2] {
    Family::ALL.map(|underlay| {
        let name = device_name(underlay);
        let read = |_| Device::named(name).and_then(|device| device.peers()).ok();
        if_nametoindex(name).ok().and_then(read).unwrap_or_default()
    })
}
