//! The two objects that carry refgate's certificate: its Secret, and the webhook configuration.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, JSON, JSON_PATCH, METADATA, Path},
            watch,
        },
    },
    model::{Version, hold::patch::Edits},
};
use futures::{Stream, StreamExt, stream};
use http::Method;
use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Secret},
};
use serde_json::json;

/// PEM, as in a Secret of type `kubernetes.io/tls`. It has no `Debug`, so that the key cannot be logged.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Material {
    pub ca: Vec<u8>,
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

pub struct TlsSecret {
    pub material: Material,
    version: Option<String>,
}

pub struct TlsObjects {
    pub api: Api,
    pub namespace: String,
    pub secret: String,
    pub configuration: String,
}

impl TlsObjects {
    fn secrets(&self) -> Path {
        Path::core(Some(&self.namespace), "secrets")
    }

    /// An item each time that either object may have changed.
    pub fn changes(&self) -> impl Stream<Item = ()> + Send + use<> {
        let follow =
            |path, name| watch::changes(self.api.clone(), path, Some(format!("metadata.name={name}")), METADATA);
        stream::select(
            follow(self.secrets(), &self.secret),
            follow(Path::webhook_configurations(), &self.configuration),
        )
        .map(drop)
    }

    pub async fn read_configuration(&self) -> Result<Option<MutatingWebhookConfiguration>, Error> {
        api::optional(
            self.api.json(Call::get("certificate", Path::webhook_configurations().join(&self.configuration))).await,
        )
    }

    pub async fn read_secret(&self) -> Result<Option<TlsSecret>, Error> {
        let secret: Option<Secret> =
            api::optional(self.api.json(Call::get("certificate", self.secrets().join(&self.secret))).await)?;
        Ok(secret.map(|secret| {
            let mut data = secret.data.unwrap_or_default();
            let mut take = |key| data.remove(key).unwrap_or_default().0;
            let material = Material { ca: take("ca.crt"), certificate: take("tls.crt"), key: take("tls.key") };
            TlsSecret { material, version: secret.metadata.resource_version }
        }))
    }

    /// Fails with a conflict if another replica has written since `replaces` was read, so that all agree on one CA.
    pub async fn write_secret(
        &self,
        material: Material,
        replaces: Option<&TlsSecret>,
        owner: &MutatingWebhookConfiguration,
    ) -> Result<(), Error> {
        // The chart does not know of this Secret. With an owner, it goes when the chart does.
        let owner = json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "MutatingWebhookConfiguration",
            "name": owner.metadata.name,
            "uid": owner.metadata.uid,
        });
        let version = replaces.map(|stored| &stored.version);
        let secret = json!({
            "metadata": {"name": self.secret, "resourceVersion": version, "ownerReferences": [owner]},
            "type": "kubernetes.io/tls",
            "data": {"ca.crt": ByteString(material.ca), "tls.crt": ByteString(material.certificate), "tls.key": ByteString(material.key)},
        });
        let call = match replaces {
            Some(_) => Call::write("certificate", Method::PUT, self.secrets().join(&self.secret), JSON, &secret),
            None => Call::post("certificate", self.secrets(), &secret),
        };
        self.api.send(call.accept(METADATA)).await.map(drop)
    }

    /// `addresses` has the new path or URL of each webhook that needs one.
    pub async fn write_clients(
        &self,
        configuration: &MutatingWebhookConfiguration,
        bundle: Option<Vec<u8>>,
        addresses: Vec<Option<String>>,
    ) -> Result<(), Error> {
        let meta = &configuration.metadata;
        let version: Option<Version> = meta.resource_version.as_ref().and_then(|version| version.parse().ok());
        let mut edits =
            meta.uid.as_ref().zip(version).map(|(uid, version)| Edits::guarded(uid, &version)).unwrap_or_default();
        for (index, (webhook, address)) in configuration.webhooks.iter().flatten().zip(addresses).enumerate() {
            let client = ["webhooks", &index.to_string(), "clientConfig"];
            if let Some(bundle) = &bundle {
                edits.add(&[&client[..], &["caBundle"]].concat(), json!(ByteString(bundle.clone())));
            }
            if let Some(address) = address {
                let field: &[_] = if webhook.client_config.service.is_some() { &["service", "path"] } else { &["url"] };
                edits.add(&[&client[..], field].concat(), json!(address));
            }
        }
        let path = Path::webhook_configurations().join(&self.configuration);
        self.api.send(Call::write("certificate", Method::PATCH, path, JSON_PATCH, &edits.into_patch())).await.map(drop)
    }
}
