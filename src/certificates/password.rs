//! The password by which the webhook knows an API server.
//!
//! An API server presents no certificate to a webhook. So refgate writes a random word into the path of each of its
//! webhooks, which the chart leaves out. Only those who may read the webhook configuration can learn it.

use super::pem;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhook;
use parking_lot::RwLock;
use subtle::ConstantTimeEq;

const RANDOM_BYTES: usize = 16;

/// The current one, and the one before it, which a slow API server may still use.
#[derive(Default)]
pub struct Passwords(RwLock<[Option<String>; 2]>);

impl Passwords {
    pub fn accepts(&self, offered: &str) -> bool {
        self.0.read().iter().flatten().any(|known| known.as_bytes().ct_eq(offered.as_bytes()).into())
    }

    pub(super) fn adopt(&self, password: &str) {
        let mut known = self.0.write();
        if known[0].as_deref() != Some(password) {
            known[1] = known[0].replace(password.into());
        }
    }

    /// The one that the webhooks have, or else the one that they had, or else a new one.
    pub(super) fn choose(&self, webhooks: &[MutatingWebhook]) -> anyhow::Result<String> {
        let published = webhooks.iter().filter_map(|webhook| address(webhook).rsplit('/').next());
        let is_password = |word: &&str| word.len() == 2 * RANDOM_BYTES && word.bytes().all(|it| it.is_ascii_hexdigit());
        if let Some(known) = published.filter(is_password).map(String::from).next().or(self.0.read()[0].clone()) {
            return Ok(known);
        }
        let mut random = [0; RANDOM_BYTES];
        pem::provider()
            .secure_random
            .fill(&mut random)
            .map_err(|_| anyhow::anyhow!("the system has no random numbers"))?;
        Ok(format!("{:032x}", u128::from_be_bytes(random)))
    }
}

/// The path of its Service, or its URL.
fn address(webhook: &MutatingWebhook) -> &str {
    let client = &webhook.client_config;
    client.service.as_ref().map_or(&client.url, |service| &service.path).as_deref().unwrap_or_default()
}

/// What the webhook's [`address`] has to become, unless it is right already. A route without a password is left alone:
/// `helm rollback` writes it for replicas that understand no other.
pub(super) fn correction(webhook: &MutatingWebhook, password: &str) -> Option<String> {
    let route = match webhook.name.split('.').next() {
        Some("audit") => "audit",
        Some("workloads") => "warn",
        _ => "mutate",
    };
    let origin = webhook.client_config.url.iter().flat_map(|url| url.split('/').take(3)).collect::<Vec<_>>().join("/");
    let (bare, wanted) = (format!("{origin}/{route}"), format!("{origin}/{route}/{password}"));
    (address(webhook) != bare && address(webhook) != wanted).then_some(wanted)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_path_gets_the_password_unless_it_is_a_bare_route() {
        for (name, client, want) in [
            ("pods.refgate.dev", json!({"service": {}}), Some("/mutate/word")),
            ("audit.refgate.dev", json!({"service": {"path": "/audit/other"}}), Some("/audit/word")),
            ("workloads.refgate.dev", json!({"url": "https://host:1"}), Some("https://host:1/warn/word")),
            ("pods.refgate.dev", json!({"service": {"path": "/mutate/word"}}), None),
            ("pods.refgate.dev", json!({"service": {"path": "/mutate"}}), None),
        ] {
            let webhook = serde_json::from_value(json!({"name": name, "clientConfig": client})).unwrap();
            assert_eq!(correction(&webhook, "word").as_deref(), want, "{client}");
        }
    }
}
