//! flannel's Node annotations, which is how nodes publish their tunnel endpoints.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde_json::Value;

use super::code::Code;
use super::config::Vni;
use super::family::Family;
use super::mac::Mac;
use super::problem::Problem;

pub const MANAGED: &str = "flannel.alpha.coreos.com/kube-subnet-manager";
pub const BACKEND_TYPE: &str = "flannel.alpha.coreos.com/backend-type";

/// The annotations that exist once for each family of the underlay.
pub struct Keys {
    pub backend_data: &'static str,
    pub public_ip: &'static str,
    /// Set by the operator: the local address to use.
    pub node_public_ip: &'static str,
    /// Set by the operator: the address to publish, which need not be local.
    pub overwrite: &'static str,
}

pub fn keys(underlay: Family) -> Keys {
    match underlay {
        Family::V4 => Keys {
            backend_data: "flannel.alpha.coreos.com/backend-data",
            public_ip: "flannel.alpha.coreos.com/public-ip",
            node_public_ip: "flannel.alpha.coreos.com/node-public-ip",
            overwrite: "flannel.alpha.coreos.com/public-ip-overwrite",
        },
        Family::V6 => Keys {
            backend_data: "flannel.alpha.coreos.com/backend-v6-data",
            public_ip: "flannel.alpha.coreos.com/public-ipv6",
            node_public_ip: "flannel.alpha.coreos.com/node-public-ipv6",
            overwrite: "flannel.alpha.coreos.com/public-ipv6-overwrite",
        },
    }
}

pub const PORT: u16 = 8472;
pub const VXLAN: &str = "vxlan";
pub(crate) const HOST_GW: &str = "host-gw";

/// The value of [`Keys::backend_data`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BackendData {
    pub vni: Option<u64>,
    /// Windows publishes an empty one until its network is up.
    pub vtep_mac: Option<Mac>,
}

impl BackendData {
    /// Keys match in any case, as they do in Go.
    pub fn parse(json: &str) -> Result<Self, String> {
        let fields: BTreeMap<String, Value> =
            serde_json::from_str(json).map_err(|_| format!("{json:?} is not a JSON object"))?;
        let field = |name: &str| {
            let mut fields = fields.iter();
            fields.find_map(|(key, value)| key.eq_ignore_ascii_case(name).then_some(value))
        };
        let vtep_mac = match field("VtepMAC").and_then(Value::as_str) {
            None => return Err(format!("{json:?} has no VtepMAC")),
            Some("") => None,
            Some(text) => Some(text.parse::<Mac>()?),
        };
        if let Some(mac) = vtep_mac.filter(|mac| !mac.is_unicast()) {
            return Err(format!("VtepMAC {mac} is not a unicast address"));
        }
        let vni = field("VNI").and_then(Value::as_u64);
        Ok(Self { vni, vtep_mac })
    }
}

/// What a node publishes about one of its tunnel endpoints.
pub fn annotations(endpoint: IpAddr, vni: Vni, vtep_mac: Mac) -> BTreeMap<String, String> {
    // flannel finds its MAC again by splitting this text: no spaces, and VtepMAC last.
    let data = format!(r#"{{"VNI":{vni},"VtepMAC":"{vtep_mac}"}}"#);
    let keys = keys(Family::of(endpoint));
    [
        (MANAGED, "true".to_owned()),
        (BACKEND_TYPE, VXLAN.to_owned()),
        (keys.backend_data, data),
        (keys.public_ip, endpoint.to_string()),
    ]
    .map(|(key, value)| (key.to_owned(), value))
    .into()
}

pub(crate) const DAEMON: &str = "flanneld";

/// `place` is its pod or process.
pub(crate) fn still_runs(place: &str, fix: String) -> Problem {
    let message = format!(
        "{DAEMON} still runs on this node, as {place}; it and overlay overwrite each other's \
         tunnel device, routes and Node annotations"
    );
    Code::FlanneldRunning.warning(message, fix)
}
