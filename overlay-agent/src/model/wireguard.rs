//! WireGuard's keys and devices, and how a Node announces them. Names, ports and sizes are flannel's,
//! so that either can take over from the other.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use x25519_dalek::{X25519_BASEPOINT_BYTES, x25519};

use super::family::Family;
use super::flannel;
use super::node::Node;

/// The node's [`Offer`], while it has a device.
pub const OFFER: &str = "overlay.internal/wireguard";
/// Its [`Encryption`], unless that is `off`.
pub const MODE: &str = "overlay.internal/encryption";
/// flannel's name for the backend.
pub const BACKEND: &str = "wireguard";
/// What it adds over IPv6. flannel takes the same off over IPv4.
pub const OVERHEAD: u32 = 80;
/// Over IPv4. The device over IPv6 has the next.
pub const PORT: u16 = 51_820;

pub fn device_name(underlay: Family) -> &'static str {
    underlay.pick("flannel-wg", "flannel-wg-v6")
}

/// The value of `--encryption`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Encryption {
    /// Pod traffic crosses the network in clear
    #[default]
    Off,
    /// The step between: accept both forms, and encrypt to each node that can
    Migrate,
    /// Send and accept pod traffic only through WireGuard
    Wireguard,
}

impl Encryption {
    pub(crate) const ALL: [Self; 3] = [Self::Off, Self::Migrate, Self::Wireguard];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Migrate => "migrate",
            Self::Wireguard => "wireguard",
        }
    }

    pub(crate) fn is_required(self) -> bool {
        self == Self::Wireguard
    }
}

fn decode(text: &str) -> Option<[u8; 32]> {
    BASE64_STANDARD.decode(text.trim()).ok()?.try_into().ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct PublicKey(pub [u8; 32]);

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&BASE64_STANDARD.encode(self.0))
    }
}

impl From<PublicKey> for String {
    fn from(key: PublicKey) -> Self {
        key.to_string()
    }
}

impl TryFrom<String> for PublicKey {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let key = decode(&text).map(Self);
        key.ok_or_else(|| format!("{text:?} is not a WireGuard key: 32 bytes in base64"))
    }
}

/// A private or preshared key. It cannot be printed or serialized by accident.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Secret(pub(crate) [u8; 32]);

impl Secret {
    pub(crate) fn random() -> std::io::Result<Self> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes)?;
        Ok(Self(bytes))
    }

    pub(crate) fn public_key(&self) -> PublicKey {
        PublicKey(x25519(self.0, X25519_BASEPOINT_BYTES))
    }

    /// For its own file alone.
    pub(crate) fn reveal(&self) -> String {
        BASE64_STANDARD.encode(self.0)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("(secret)")
    }
}

impl FromStr for Secret {
    type Err = &'static str;

    /// The error does not quote the text, which may be a key with one character wrong.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let key = decode(text).map(Self);
        key.ok_or("it is not a WireGuard key: one line of 44 characters, as `wg genpsk` prints")
    }
}

/// A node's UDP port over each underlay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ports(pub [u16; 2]);

impl Ports {
    pub fn from(first: u16) -> Self {
        Self([first, first.saturating_add(1)])
    }

    pub fn over(self, underlay: Family) -> u16 {
        self.0[underlay as usize]
    }
}

/// What it takes to reach a node through WireGuard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub key: PublicKey,
    pub ports: Ports,
}

impl Offer {
    /// The value of [`OFFER`].
    pub fn annotation(&self) -> String {
        let Ports([v4, v6]) = self.ports;
        json!({ "PublicKey": self.key, "Port": v4, "PortV6": v6 }).to_string()
    }

    /// flannel's `backend-data`.
    pub fn backend_data(&self, underlay: Family) -> String {
        json!({ "PublicKey": self.key, "Port": self.ports.over(underlay) }).to_string()
    }

    /// As in flannel, keys match in any case, and a port that is left out is the reader's `own`.
    pub fn parse(json: &str, own: Ports) -> Result<Self, String> {
        let fields: BTreeMap<String, Value> =
            serde_json::from_str(json).map_err(|_| format!("{json:?} is not a JSON object"))?;
        let field = |name: &str| {
            let mut fields = fields.iter();
            fields.find_map(|(key, value)| key.eq_ignore_ascii_case(name).then_some(value))
        };
        let port = |name, underlay| match field(name).filter(|value| **value != 0) {
            None => Ok(own.over(underlay)),
            Some(value) => (value.as_u64().and_then(|port| port.try_into().ok()))
                .ok_or_else(|| format!("{name} {value} is not a port")),
        };
        let key = field("PublicKey").and_then(Value::as_str);
        let key = key.ok_or_else(|| format!("{json:?} has no PublicKey"))?;
        Ok(Self {
            key: key.to_owned().try_into()?,
            ports: Ports([port("Port", Family::V4)?, port("PortV6", Family::V6)?]),
        })
    }
}

/// What a Node says of its encryption.
pub struct Announcement<'a> {
    node: &'a Node,
    pub mode: Encryption,
    is_flannels: bool,
}

impl<'a> Announcement<'a> {
    /// Our annotations outlast a move back to another network, or to a release without encryption.
    /// What that one writes tells them apart. A nodes file says nothing of who runs there.
    pub fn of(node: &'a Node, is_offline: bool) -> Self {
        let backend = node.flannel_backend();
        let is_flannels = backend == Some(BACKEND);
        let is_ours = node.runs_overlay || is_offline;
        let mode = match node.annotation(MODE).filter(|_| is_ours) {
            _ if is_flannels => Encryption::Wireguard,
            Some("migrate") => Encryption::Migrate,
            Some("wireguard") if backend.is_none() => Encryption::Wireguard,
            _ => Encryption::Off,
        };
        Self {
            node,
            mode,
            is_flannels,
        }
    }

    /// An error has the annotation's key, and what is wrong with it.
    pub fn offer(&self, own: Ports) -> Result<Option<Offer>, (&'static str, String)> {
        let read = |key, own| {
            let json = self
                .node
                .annotation(key)
                .filter(|json| !["", "null"].contains(json));
            let offer = json.map(|json| Offer::parse(json, own)).transpose();
            offer.map_err(|why| (key, why))
        };
        if self.mode == Encryption::Off {
            return Ok(None);
        }
        if !self.is_flannels {
            return read(OFFER, own);
        }
        // flannel has one key, and an annotation with a `Port` for each underlay.
        let [v4, v6] = Family::ALL.map(|underlay| {
            read(
                flannel::keys(underlay).backend_data,
                Ports([own.over(underlay); 2]),
            )
        });
        let (v4, v6) = (v4?, v6?);
        let port =
            |offer: Option<Offer>, underlay| offer.map_or(own.over(underlay), |it| it.ports.0[0]);
        Ok(v4.or(v6).map(|offer| Offer {
            ports: Ports([port(v4, Family::V4), port(v6, Family::V6)]),
            ..offer
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Alice's, from RFC 7748, section 6.1.
    const PRIVATE: &str = "dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=";
    const PUBLIC: &str = "hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo=";

    #[test]
    fn a_secret_gives_its_public_key_and_shows_in_no_message() {
        let secret: Secret = format!(" {PRIVATE}\r\n").parse().unwrap();
        assert_eq!(secret.public_key().to_string(), PUBLIC);
        assert_eq!(secret.reveal(), PRIVATE);
        assert_eq!(format!("{secret:?}"), "(secret)");
        let error = PRIVATE[1..].parse::<Secret>().unwrap_err();
        assert!(!error.contains(&PRIVATE[1..9]));
    }

    #[test]
    fn an_offer_reads_back_and_a_bad_one_is_named() {
        let own = Ports::from(PORT);
        let offer = Offer {
            key: PUBLIC.to_owned().try_into().unwrap(),
            ports: Ports([7, 9]),
        };
        assert_eq!(Offer::parse(&offer.annotation(), own), Ok(offer));
        let portless = Offer::parse(&format!(r#"{{"publickey":"{PUBLIC}","Port":0}}"#), own);
        assert_eq!(portless.unwrap().ports, own);
        for (json, named) in [
            ("[]", "[]"),
            ("{}", "no PublicKey"),
            (r#"{"PublicKey":"c2hvcnQ="}"#, "c2hvcnQ="),
            (
                &format!(r#"{{"PublicKey":"{PUBLIC}","Port":70000}}"#),
                "70000",
            ),
        ] {
            assert!(Offer::parse(json, own).unwrap_err().contains(named));
        }
    }
}
