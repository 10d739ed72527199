//! flannel's `net-conf.json`. As in flannel, keys match in any case and unknown ones are ignored.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::config::{TunnelChoice, Vni};
use super::flannel;
use super::subnet::Subnet;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NetConf {
    pub networks: Vec<Subnet>,
    pub subnet_len: Option<u8>,
    pub tunnel: TunnelChoice,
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
fn number<T: TryFrom<u64>>(object: &Value, name: &str) -> Result<Option<T>> {
    match field(object, name) {
        None => Ok(None),
        Some(value) if value == 0 => Ok(None),
        Some(value) => (value.as_u64().and_then(|n| T::try_from(n).ok()).map(Some))
            .ok_or_else(|| anyhow!("{name} is {value}; give a whole number in its range")),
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
        let config: Value = serde_json::from_str(json).context("it is not JSON")?;
        let network = field(&config, "Network").and_then(Value::as_str);
        let network = network.context("it has no Network; add one, such as \"10.244.0.0/16\"")?;
        Ok(vec![
            network.parse().map_err(|why| anyhow!("Network {why}"))?,
        ])
    }

    pub fn parse(json: &str) -> Result<Self> {
        let config: Value = serde_json::from_str(json).context("it is not JSON")?;
        let backend = field(&config, "Backend").unwrap_or(&Value::Null);
        // No backend means udp to flannel.
        let kind = field(backend, "Type")
            .and_then(Value::as_str)
            .unwrap_or("udp");
        ensure!(
            kind == flannel::VXLAN,
            "Backend.Type is {kind:?}, which overlay does not support; move flannel to \"vxlan\" first"
        );
        let unsupported = [
            (&config, "EnableIPv4", false),
            (&config, "EnableIPv6", true),
            (backend, "DirectRouting", true),
            (backend, "GBP", true),
            (backend, "Learning", true),
        ];
        for (object, name, refused) in unsupported {
            if switch(object, name)? == Some(refused) {
                bail!("{name} is {refused}, which overlay does not support; remove that key");
            }
        }
        let vni = number::<u64>(backend, "VNI")?;
        let vni = vni.map(|vni| Vni::new(vni).ok_or_else(|| anyhow!("VNI {vni} is over 24 bits")));
        Ok(Self {
            networks: Self::networks(json)?,
            subnet_len: number(&config, "SubnetLen")?,
            tunnel: TunnelChoice {
                vni: Some(vni.transpose()?.unwrap_or(Vni::FLANNEL)),
                port: Some(number(backend, "Port")?.unwrap_or(flannel::PORT)),
                mtu: number(backend, "MTU")?,
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_match_in_any_case() {
        let json = r#"{"network": "10.71.0.9/16", "Other": 1,
                       "BACKEND": {"type": "vxlan", "vni": 4096, "pORT": 4789, "MTU": 0}}"#;
        let expected = NetConf {
            networks: vec!["10.71.0.0/16".parse().unwrap()],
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
