//! Parses the entries of other components' ConfigMaps. One that is unusable is logged and ignored.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::model::net_conf::NetConf;
use crate::model::subnet::Subnet;
use crate::model::{limits, text};

pub fn yaml(name: &str, text: &str) -> Value {
    or_ignored(name, configuration(text))
}

pub fn flannel_networks(json: &str) -> Vec<Subnet> {
    match json {
        "" => Vec::new(),
        _ => or_ignored("kube-flannel-cfg", NetConf::networks(json)),
    }
}

fn or_ignored<T: Default>(name: &str, parsed: Result<T>) -> T {
    parsed.unwrap_or_else(|error| {
        let why = text::message(&format!("{error:#}"));
        tracing::warn!(
            "ConfigMap {name} is ignored: {why}. Fix: correct it, or give the ranges with \
             --pod-network and --service-network"
        );
        T::default()
    })
}

fn configuration(text: &str) -> Result<Value> {
    let limit = limits::CONFIG;
    ensure!(
        text.len() <= limit.0,
        "it is larger than the limit of {limit}"
    );
    let all: Vec<Value> = super::yaml::documents(text, "YAML")?;
    Ok(all.into_iter().next().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aliases_within_the_limit_are_expanded() {
        let text = "base: &base {podSubnet: 10.71.0.0/16}\nnetworking:\n  <<: *base\n";
        let value = configuration(text).unwrap();
        assert_eq!(value["networking"]["podSubnet"], "10.71.0.0/16");
        assert_eq!(configuration("").unwrap(), Value::Null);
    }

    #[test]
    fn each_limit_is_named() {
        let doubling = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
        let long = "x".repeat(100_000);
        let indented = (0..300).map(|level| format!("{}a:\n", " ".repeat(level)));
        for (text, limit) in [
            (
                format!("a0: &a0 x\n{}", String::from_iter(doubling)),
                "100000 values",
            ),
            (
                format!("a: &a {long}\nb: [{}]", "*a,".repeat(200)),
                "16 MiB",
            ),
            (
                format!("a: {}{}", "[".repeat(40), "]".repeat(40)),
                "32 levels",
            ),
            (format!("a: {}", "[".repeat(100_000)), "32 levels"),
            (String::from_iter(indented), "32 levels"),
            (long.repeat(3), "256 KiB"),
        ] {
            let error = configuration(&text).unwrap_err().to_string();
            assert!(error.contains(limit), "{limit}: {error}");
        }
    }
}
