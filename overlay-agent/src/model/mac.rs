//! Ethernet addresses.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// The tunnel MAC of a node that has announced none. Every node derives the same one, so a
    /// nodes file needs no annotations and the MAC survives a reboot. This must never change.
    pub fn for_node(name: &str) -> Self {
        const LOCALLY_ADMINISTERED: u8 = 0x0e;
        let mut octets = [LOCALLY_ADMINISTERED; 6];
        octets[1..].copy_from_slice(&Sha256::digest(name)[..5]);
        Self(octets)
    }

    /// The tunnel MAC that Calico assumes for a node that has announced none.
    pub fn for_calico_node(name: &str) -> Self {
        let mut octets = [0x66; 6];
        octets[1..].copy_from_slice(&sha1::Sha1::digest(name)[..5]);
        Self(octets)
    }

    /// A random group address, which no real sender has as its source.
    pub fn xdp_signature() -> Result<Self, getrandom::Error> {
        const LOCAL_GROUP: u8 = 0x0f;
        let mut octets = [LOCAL_GROUP; 6];
        getrandom::fill(&mut octets[1..]).map(|()| Self(octets))
    }

    /// An IPv6 link-local address that no other MAC gives.
    pub fn link_local(self) -> IpAddr {
        let [a, b, c, d, e, f] = self.0;
        [
            0xfe,
            0x80,
            0,
            0,
            0,
            0,
            0,
            0,
            a ^ 2,
            b,
            c,
            0xff,
            0xfe,
            d,
            e,
            f,
        ]
        .into()
    }

    pub fn from_slice(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    pub fn is_unicast(self) -> bool {
        self.0[0] & 1 == 0 && self.0 != [0; 6]
    }
}

impl FromStr for Mac {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let octet = |part: &str| {
            let is_hex_pair = part.len() == 2 && part.bytes().all(|b| b.is_ascii_hexdigit());
            u8::from_str_radix(part, 16).ok().filter(|_| is_hex_pair)
        };
        let (mut parts, mut octets) = (text.split([':', '-']), [0; 6]);
        let filled = (octets.iter_mut())
            .try_for_each(|slot| octet(parts.next()?).map(|value| *slot = value));
        (filled.filter(|()| parts.next().is_none()))
            .map(|()| Self(octets))
            .ok_or_else(|| format!("{text:?} is not a MAC address like 0e:1a:2b:3c:4d:5e"))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [a, b, c, d, e, g] = self.0;
        write!(f, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{g:02x}")
    }
}

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.to_string()
    }
}

impl TryFrom<String> for Mac {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Mac> for overlay_common::address::Mac {
    fn from(Mac(octets): Mac) -> Self {
        Self { octets }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_derived_mac_is_the_same_in_every_release() {
        // SHA-256 of "abc" begins ba 78 16 bf 8f (FIPS 180-2).
        assert_eq!(Mac::for_node("abc").to_string(), "0e:ba:78:16:bf:8f");
        assert_eq!(
            Mac::for_calico_node("node1").to_string(),
            "66:f9:37:c3:7e:94"
        );
    }

    #[test]
    fn only_six_hex_pairs_parse() {
        assert_eq!("0E-2a-00-01-02-ff".parse(), Ok(Mac([14, 42, 0, 1, 2, 255])));
        for bad in ["", "0e:2a", "0e:2a:00:01:02:+f", "0e:2a:00:01:02:03:04"] {
            assert!(bad.parse::<Mac>().is_err(), "{bad}");
        }
    }
}
