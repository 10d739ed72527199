//! The ServiceAccount token in the kubeconfig with which calico-ipam reaches the API server.

use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::Value;

use super::{calico, yaml};
use crate::input;
use crate::model::config::Config;
use crate::model::limits;

/// Whatever its lifetime, a token is due this long before its end.
const LEAST_MARGIN: SignedDuration = SignedDuration::from_mins(15);

pub struct Kubeconfig {
    pub path: PathBuf,
    text: String,
    token: String,
    pub claims: Claims,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Claims {
    pub namespace: String,
    pub account: String,
    issued: Timestamp,
    pub expires: Timestamp,
}

impl Kubeconfig {
    /// `None` unless there is one, with a token that expires.
    pub fn find(config: &Config) -> Option<Self> {
        let network = calico::delegate(config).config;
        let path = PathBuf::from(network["kubernetes"]["kubeconfig"].as_str()?);
        let text = input::read_text(&path, limits::CONFIG).ok()?;
        let token = current_token(&text)?;
        Some(Self {
            claims: Claims::of(&token)?,
            path,
            text,
            token,
        })
    }

    /// The file's text, with nothing else changed.
    pub fn with_token(&self, token: &str) -> String {
        self.text.replace(&self.token, token)
    }
}

fn current_token(text: &str) -> Option<String> {
    let documents: Vec<Value> = yaml::documents(text, "YAML").ok()?;
    let file = documents.first()?;
    let named = |list: &str, name: &Value| {
        let mut entries = file[list].as_array()?.iter();
        entries.find(|entry| entry["name"] == *name)
    };
    let context = named("contexts", &file["current-context"])?;
    let user = named("users", &context["context"]["user"])?;
    Some(user["user"]["token"].as_str()?.to_owned())
}

impl Claims {
    /// Unverified: the API server decides what they are good for.
    fn of(token: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Payload {
            sub: String,
            iat: i64,
            exp: i64,
        }
        let payload = URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
        let Payload { sub, iat, exp } = serde_json::from_slice(&payload).ok()?;
        let (namespace, account) = sub
            .strip_prefix("system:serviceaccount:")?
            .split_once(':')?;
        // They become part of a URL, and of a command in a message.
        let is_name = |name: &str| {
            name.starts_with(|first: char| first.is_ascii_alphanumeric())
                && (name.chars()).all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        };
        (is_name(namespace) && is_name(account)).then_some(Self {
            namespace: namespace.to_owned(),
            account: account.to_owned(),
            issued: Timestamp::from_second(iat).ok()?,
            expires: Timestamp::from_second(exp).ok()?,
        })
    }

    /// calico-node renews it within the first half of its life, so a running one is left to it.
    pub fn is_due(&self, now: Timestamp) -> bool {
        let half = self.expires.duration_since(self.issued) / 2;
        self.expires.duration_since(now) < half.max(LEAST_MARGIN)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const SUBJECT: &str = "system:serviceaccount:kube-system:calico-cni-plugin";

    fn claims(payload: Value) -> Option<Claims> {
        Claims::of(&format!(
            "e30.{}.c2ln",
            URL_SAFE_NO_PAD.encode(payload.to_string())
        ))
    }

    #[test]
    fn a_token_is_due_after_half_its_life_or_shortly_before_its_end() {
        for (lifetime, age, is_due) in [
            (86_400, 43_199, false),
            (86_400, 43_201, true),
            (86_400, 90_000, true),
            (3600, 0, false),
            (600, 0, true),
        ] {
            let claims = claims(json!({"sub": SUBJECT, "iat": 0, "exp": lifetime})).unwrap();
            let now = Timestamp::from_second(age).unwrap();
            assert_eq!(claims.is_due(now), is_due, "{age} s of {lifetime}");
        }
    }

    #[test]
    fn only_a_service_accounts_token_that_expires_counts() {
        for payload in [
            json!({"sub": SUBJECT}),
            json!({"sub": "admin", "iat": 0, "exp": 1}),
            json!({"sub": "system:serviceaccount:a:../b", "iat": 0, "exp": 1}),
            json!({"sub": SUBJECT, "iat": 0, "exp": i64::MAX}),
        ] {
            assert_eq!(claims(payload), None);
        }
        assert_eq!(Claims::of("a-static-token"), None);
    }

    #[test]
    fn the_token_is_that_of_the_current_context() {
        let text = "
# A comment.
users:
- {name: other, user: {token: wrong}}
- name: calico
  user:
    token: right
contexts:
- {name: calico-context, context: {cluster: local, user: calico}}
current-context: calico-context";
        assert_eq!(current_token(text).as_deref(), Some("right"));
        assert_eq!(current_token("users: 7"), None);
    }
}
