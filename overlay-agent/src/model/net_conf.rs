//! flannel's `net-conf.json`. As in flannel, keys match in any case and unknown ones are ignored.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::config::{TunnelChoice, Vni};
use super::family::Family;
use super::subnet::Subnet;
use super::{flannel, limits, wireguard};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NetConf {
    pub networks: Vec<Subnet>,
    pub subnet_len: Option<u8>,
    pub direct_routing: bool,
    pub tunnel: TunnelChoice,
}

fn object(json: &str) -> Result<Value> {
    let limit = limits::CONFIG;
    ensure!(
        json.len() <= limit.0,
        "it is larger than the limit of {limit}"
    );
    ensure!(!json.trim().is_empty(), "it is empty");
    serde_json::from_str(json).context("it is not JSON")
}

/// Go takes the last of several spellings, and treats null as absent.
fn field<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    let fields = object.as_object()?.iter();
    let mut matching = fields.filter(|(key, _)| key.eq_ignore_ascii_case(name));
    matching
        .next_back()
        .map(|(_, value)| value)
        .filter(|value| !value.is_null())
}

/// Zero means "the default" in flannel.
fn number<T: TryFrom<u64>>(object: &Value, name: &str, most: u32) -> Result<Option<T>> {
    match field(object, name) {
        None => Ok(None),
        Some(value) if value == 0 => Ok(None),
        Some(value) => {
            let number = value
                .as_u64()
                .filter(|&n| n <= most.into())
                .and_then(|n| T::try_from(n).ok());
            let fix = format!("give a whole number up to {most}, without quotes");
            number
                .map(Some)
                .ok_or_else(|| anyhow!("{name} is {value}; {fix}"))
        }
    }
}

fn switch(object: &Value, name: &str) -> Result<Option<bool>> {
    let read = |value: &Value| {
        let on = value.as_bool();
        on.ok_or_else(|| anyhow!("{name} is {value}; give true or false"))
    };
    field(object, name).map(read).transpose()
}

impl NetConf {
    /// Only the ranges, whatever the backend.
    pub fn networks(json: &str) -> Result<Vec<Subnet>> {
        let config = object(json)?;
        let families = [
            (Family::V4, "EnableIPv4", "Network", "10.244.0.0/16"),
            (Family::V6, "EnableIPv6", "IPv6Network", "fd00:244::/56"),
        ];
        let mut networks = Vec::new();
        for (family, enable, name, example) in families {
            if switch(&config, enable)?.unwrap_or(family == Family::V4) {
                let text = field(&config, name).and_then(Value::as_str);
                let text = text
                    .with_context(|| format!("it has no {name}; add one, such as {example:?}"))?;
                let network: Subnet = text.parse().map_err(|why| anyhow!("{name} {why}"))?;
                ensure!(
                    network.family() == family,
                    "{name} is {network}; give an {family} range"
                );
                networks.push(network);
            }
        }
        ensure!(
            !networks.is_empty(),
            "EnableIPv4 is false and EnableIPv6 is not true; enable one"
        );
        Ok(networks)
    }

    /// It refuses the wireguard backend, whose settings it has no fields for.
    pub fn parse(json: &str) -> Result<Self> {
        Self::parse_with(json, flannel::VXLAN)
    }

    /// `also` is one more backend to accept.
    pub(crate) fn parse_with(json: &str, also: &str) -> Result<Self> {
        let config = object(json)?;
        let backend = field(&config, "Backend").unwrap_or(&Value::Null);
        let kind = field(backend, "Type").and_then(Value::as_str);
        let kind = kind.context(
            "it has no Backend.Type, so flannel would use \"udp\"; overlay needs \"vxlan\"",
        )?;
        ensure!(
            kind == flannel::VXLAN || kind == flannel::HOST_GW || kind == also,
            "Backend.Type is {kind:?}, which overlay does not support; move flannel to \"vxlan\" first"
        );
        for name in ["GBP", "Learning"] {
            if switch(backend, name)? == Some(true) {
                bail!("{name} is true, which overlay does not support; remove that key");
            }
        }
        let vni = number(backend, "VNI", Vni::MAX)?.and_then(Vni::new);
        Ok(Self {
            networks: Self::networks(json)?,
            subnet_len: number(&config, "SubnetLen", 32)?,
            direct_routing: switch(backend, "DirectRouting")?.unwrap_or(false),
            tunnel: TunnelChoice {
                vni: Some(vni.unwrap_or(Vni::FLANNEL)),
                port: Some(number(backend, "Port", u16::MAX.into())?.unwrap_or(flannel::PORT)),
                mtu: number(backend, "MTU", u16::MAX.into())?,
            },
        })
    }
}

/// The settings of flannel's wireguard backend.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct WireGuardConf {
    pub port: Option<u16>,
    pub preshared_key: Option<String>,
    /// Both IP families are on one device, which overlay cannot talk to.
    pub shares_a_device: bool,
}

impl WireGuardConf {
    /// `None` for another backend.
    pub fn parse(json: &str) -> Result<Option<Self>> {
        let config = object(json)?;
        let backend = field(&config, "Backend").unwrap_or(&Value::Null);
        let text = |name| {
            field(backend, name)?
                .as_str()
                .filter(|text| !text.is_empty())
        };
        let conf = Self {
            port: number(backend, "ListenPort", (u16::MAX - 1).into())?,
            preshared_key: text("PSK").map(String::from),
            shares_a_device: switch(&config, "EnableIPv6")? == Some(true)
                && text("Mode").is_some_and(|mode| mode != "separate"),
        };
        Ok((text("Type") == Some(wireguard::BACKEND)).then_some(conf))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_match_in_any_case() {
        let json = r#"{"network": "10.71.0.9/16", "Other": 1, "enableipv6": true, "ipv6network": "fd71::/48",
                       "BACKEND": {"type": "vxlan", "vni": 4096, "pORT": 4789, "MTU": 0, "directrouting": true}}"#;
        let expected = NetConf {
            networks: ["10.71.0.0/16", "fd71::/48"]
                .map(|range| range.parse().unwrap())
                .into(),
            direct_routing: true,
            subnet_len: None,
            tunnel: TunnelChoice {
                vni: Vni::new(4096),
                port: Some(4789),
                mtu: None,
            },
        };
        assert_eq!(NetConf::parse(json).unwrap(), expected);
    }

    #[test]
    fn what_is_unsupported_or_wrong_is_refused_by_name() {
        for (backend, name) in [
            ("null", "\"udp\""),
            (r#"{"Type": "wireguard"}"#, "wireguard"),
            (r#"{"Type": "vxlan", "gbp": true}"#, "GBP"),
            (r#"{"Type": "vxlan", "Learning": "yes"}"#, "Learning"),
            (r#"{"Type": "vxlan", "Port": 70000}"#, "70000"),
            (r#"{"Type": "vxlan", "VNI": 16777216}"#, "16777216"),
        ] {
            let json = format!(r#"{{"Network": "10.71.0.0/16", "Backend": {backend}}}"#);
            let error = NetConf::parse(&json).unwrap_err().to_string();
            assert!(error.contains(name), "{error}");
        }
    }
}
