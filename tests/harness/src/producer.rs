//! Stand-ins for the controllers that write Secrets and ConfigMaps.
//!
//! They write the fields that the real ones write, and in the same order: the target, and then the status. They do
//! nothing until they are told to, so a test decides how long a producer lags.

use crate::{Cluster, Metrics, Namespace, Via, from_config_map, merged, on, reader, release::apply, until};
use anyhow::{Context, Result};
use jiff::Timestamp;
use serde_json::{Value, json};

const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    ExternalSecret,
    SealedSecret,
    VaultStaticSecret,
    VaultDynamicSecret,
    VaultPKISecret,
    Certificate,
    /// trust-manager's. It is cluster-scoped, and this stand-in writes a ConfigMap.
    Bundle,
}

impl Kind {
    pub const ALL: [Self; 7] = [
        Self::ExternalSecret,
        Self::SealedSecret,
        Self::VaultStaticSecret,
        Self::VaultDynamicSecret,
        Self::VaultPKISecret,
        Self::Certificate,
        Self::Bundle,
    ];

    pub fn name(self) -> String {
        format!("{self:?}")
    }

    pub fn plural(self) -> String {
        self.name().to_lowercase() + "s"
    }

    pub fn group(self) -> &'static str {
        self.group_and_version().0
    }

    /// The version that the current release of its controller serves.
    pub fn version(self) -> &'static str {
        self.group_and_version().1
    }

    /// As kubectl takes it, which is also the name of its CRD.
    pub fn resource(self) -> String {
        format!("{}.{}", self.plural(), self.group())
    }

    fn group_and_version(self) -> (&'static str, &'static str) {
        match self {
            Self::ExternalSecret => ("external-secrets.io", "v1"),
            Self::SealedSecret => ("bitnami.com", "v1alpha1"),
            Self::VaultStaticSecret | Self::VaultDynamicSecret | Self::VaultPKISecret => {
                ("secrets.hashicorp.com", "v1beta1")
            }
            Self::Certificate => ("cert-manager.io", "v1"),
            Self::Bundle => ("trust.cert-manager.io", "v1alpha1"),
        }
    }
}

impl Cluster {
    /// Installs every kind's CRD, and waits until refgate follows them all. It can be called again.
    pub async fn install_producers(&self) -> Result<()> {
        futures::future::try_join_all(Kind::ALL.map(|kind| self.define(kind, kind.version(), &[]))).await?;
        self.await_covered(&Kind::ALL).await
    }

    /// Creates or changes a CRD so that it serves one version. One that was stored before has to stay as `retired`.
    pub async fn define(&self, kind: Kind, served: &str, retired: &[&str]) -> Result<()> {
        self.define_kind(kind.group(), &kind.name(), kind != Kind::Bundle, served, retired).await
    }

    /// The same for any kind whose plural ends in a plain `s`.
    pub async fn define_kind(
        &self,
        group: &str,
        kind: &str,
        namespaced: bool,
        served: &str,
        retired: &[&str],
    ) -> Result<()> {
        let plural = kind.to_lowercase() + "s";
        let resource = format!("{plural}.{group}");
        let version = |name: &&str| {
            json!({
                "name": name,
                "served": *name == served,
                "storage": *name == served,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
                "subresources": {"status": {}},
            })
        };
        let versions: Vec<_> = [served].iter().chain(retired).map(version).collect();
        let definition = json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": resource},
            "spec": {
                "group": group,
                "scope": if namespaced { "Namespaced" } else { "Cluster" },
                "names": {"kind": kind, "plural": plural},
                "versions": versions,
            },
        });
        apply(&self.api, &format!("{DEFINITIONS}/{resource}"), "harness", &definition).await?;
        // A new kind answers 404, and then 429 until its cache has started.
        let collection = format!("/apis/{group}/{served}/{plural}?limit=1");
        until("a new kind to be served", async || self.api.get(&collection).await.map(|_| Some(()))).await
    }

    /// Removes a CRD and all its objects, if it is there.
    pub async fn undefine(&self, kind: Kind) -> Result<()> {
        let path = format!("{DEFINITIONS}/{}", kind.resource());
        self.api.call("DELETE", &path, &Value::Null).await?;
        until(
            "a CRD to go",
            async || Ok((self.api.call("GET", &path, &Value::Null).await?.status == 404).then_some(())),
        )
        .await
    }

    /// Waits until every replica follows these kinds.
    pub async fn await_covered(&self, kinds: &[Kind]) -> Result<()> {
        if self.has_nodes() {
            let replicas = self.replicas().await?;
            return until("every replica to cover the producers", async || {
                let metrics = Metrics::of(&replicas).await?;
                let count = |kind: &Kind| metrics.sum("refgate_producer_covered", &[&format!("producer=\"{kind:?}\"")]);
                Ok(kinds.iter().all(|kind| count(kind) == replicas.len() as f64).then_some(()))
            })
            .await;
        }
        // The local process does not tell where its metrics are, but there is only one to ask.
        let namespace = self.gated().await?;
        for kind in kinds {
            let producer = Producer::new(*kind, &namespace, &format!("{}-{}", namespace.name, kind.plural()));
            producer.apply("probe").await?;
            producer.await_noticed().await?;
        }
        Ok(())
    }
}

/// One custom resource and its controller. The value that it is asked for ends up under the target's key `K`.
#[derive(Clone)]
pub struct Producer {
    pub kind: Kind,
    pub version: &'static str,
    pub namespace: Namespace,
    pub name: String,
    pub target: String,
}

impl Producer {
    /// The message of every condition. A real one can quote a provider's answer, so refgate must never repeat it.
    pub const MESSAGE: &str = "marked-words-of-the-provider";

    /// Creates nothing yet. A Bundle is named after its target, which therefore has to be unique in the cluster.
    pub fn new(kind: Kind, namespace: &Namespace, target: &str) -> Self {
        let name = match kind {
            Kind::SealedSecret | Kind::Bundle => target.into(),
            _ => format!("{target}-source"),
        };
        Self { kind, version: kind.version(), namespace: namespace.clone(), name, target: target.into() }
    }

    /// One that has been asked for `value`, and has written it.
    pub async fn synced(kind: Kind, namespace: &Namespace, target: &str, value: &str) -> Result<Self> {
        let producer = Self::new(kind, namespace, target);
        producer.sync_from(&producer.apply(value).await?).await?;
        Ok(producer)
    }

    pub fn path(&self) -> String {
        let scope = if self.kind == Kind::Bundle { "".into() } else { format!("/namespaces/{}", self.namespace.name) };
        format!("/apis/{}/{}{scope}/{}/{}", self.kind.group(), self.version, self.kind.plural(), self.name)
    }

    pub fn target_kind(&self) -> &'static str {
        if self.kind == Kind::Bundle { "ConfigMap" } else { "Secret" }
    }

    pub fn target_path(&self) -> String {
        self.namespace.path(&(self.target_kind().to_lowercase() + "s"), &self.target)
    }

    /// A PodSpec whose container reports the value in the target.
    pub fn reader(&self) -> Value {
        if self.kind == Kind::Bundle { from_config_map(&self.target) } else { reader(&self.target, Via::EnvFrom) }
    }

    /// The same, but no node fits.
    pub fn parked(&self) -> Value {
        on("nowhere", self.reader())
    }

    pub fn manifest(&self, value: &str) -> Value {
        let destination = json!({"name": self.target, "create": true});
        let spec = match self.kind {
            Kind::ExternalSecret => json!({
                "secretStoreRef": {"name": "store"},
                "refreshInterval": "1h",
                "target": {"name": self.target},
                "data": [{"secretKey": "K", "remoteRef": {"key": value}}],
            }),
            Kind::SealedSecret => json!({"encryptedData": {"K": value}}),
            Kind::VaultStaticSecret => {
                json!({"mount": "kv", "type": "kv-v2", "path": value, "destination": destination})
            }
            Kind::VaultDynamicSecret => json!({"mount": "db", "path": value, "destination": destination}),
            Kind::VaultPKISecret => {
                json!({"mount": "pki", "role": "web", "commonName": value, "destination": destination})
            }
            Kind::Certificate => json!({"secretName": self.target, "issuerRef": {"name": "ca"}, "commonName": value}),
            Kind::Bundle => json!({
                "sources": [{"inLine": value}],
                "target": {
                    "configMap": {"key": "K"},
                    "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.namespace.name}},
                },
            }),
        };
        let api_version = format!("{}/{}", self.kind.group(), self.version);
        json!({"apiVersion": api_version, "kind": self.kind.name(), "metadata": {"name": self.name}, "spec": spec})
    }

    /// Asks for a value, under a field manager that writes no workload.
    pub async fn apply(&self, value: &str) -> Result<Value> {
        self.apply_with(value, json!({})).await
    }

    /// The same, with `more` merged into the manifest.
    pub async fn apply_with(&self, value: &str, more: Value) -> Result<Value> {
        apply(&self.namespace.api, &self.path(), "harness", &merged(self.manifest(value), more)).await
    }

    pub async fn apply_as(&self, manager: &str, value: &str) -> Result<Value> {
        apply(&self.namespace.api, &self.path(), manager, &self.manifest(value)).await
    }

    pub async fn get(&self) -> Result<Value> {
        self.namespace.api.get(&self.path()).await
    }

    /// Waits until admission warns that a Pod would wait for this producer.
    pub async fn await_noticed(&self) -> Result<()> {
        let words = format!("is written by {:?} \"{}\"", self.kind, self.name);
        until(&format!("a warning that the target {words}"), async || {
            // A target that is required and has yet to be written for the first time gets no warning.
            let mut spec = self.parked();
            let source = &mut spec["containers"][0];
            let reference = if self.kind == Kind::Bundle { "configMapRef" } else { "secretRef" };
            (source["env"], source["envFrom"]) =
                (json!([]), json!([{reference: {"name": self.target, "optional": true}}]));
            let warnings = self.namespace.dry_run(json!({"spec": spec})).await?.warnings;
            Ok(warnings.concat().contains(&words).then_some(()))
        })
        .await
    }

    /// Writes what the object asks for now, and reports success. Returns the target.
    pub async fn sync(&self) -> Result<Value> {
        self.sync_from(&self.get().await?).await
    }

    /// The same for the object as it once was, like a controller that is overtaken by an edit.
    pub async fn sync_from(&self, object: &Value) -> Result<Value> {
        let target = self.write_target(object).await?;
        self.report(object, true).await?;
        Ok(target)
    }

    /// Reports that the current generation has failed, and leaves the target alone.
    pub async fn fail(&self) -> Result<()> {
        self.report(&self.get().await?, false).await
    }

    /// The first half of a sync.
    pub async fn write_target(&self, object: &Value) -> Result<Value> {
        let pointer = match self.kind {
            Kind::ExternalSecret => "/spec/data/0/remoteRef/key",
            Kind::SealedSecret => "/spec/encryptedData/K",
            Kind::VaultStaticSecret | Kind::VaultDynamicSecret => "/spec/path",
            Kind::VaultPKISecret | Kind::Certificate => "/spec/commonName",
            Kind::Bundle => "/spec/sources/0/inLine",
        };
        let value = object.pointer(pointer).context("the producer asks for no value")?;
        let content = match self.kind {
            Kind::Bundle => json!({"data": {"K": value}}),
            Kind::Certificate => json!({"stringData": {"K": value, "tls.crt": value, "tls.key": value}}),
            _ => json!({"stringData": {"K": value}}),
        };
        let manager = match self.kind {
            Kind::ExternalSecret => &format!("{}/{}", self.kind.resource(), self.name),
            Kind::SealedSecret => "controller",
            Kind::Certificate => "cert-manager-certificates-issuing",
            Kind::Bundle => "trust-manager",
            _ => "vault-secrets-operator",
        };
        let metadata = merged(json!({"name": self.target}), self.marks(object));
        let target = merged(json!({"apiVersion": "v1", "kind": self.target_kind(), "metadata": metadata}), content);
        apply(&self.namespace.api, &self.target_path(), manager, &target).await
    }

    /// What leads from the target back to the producer.
    fn marks(&self, object: &Value) -> Value {
        let uid = &object["metadata"]["uid"];
        let owner = json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "name": self.name, "uid": uid});
        let controlled = json!({"ownerReferences": [merged(owner.clone(), json!({"controller": true}))]});
        match self.kind {
            Kind::ExternalSecret => {
                let is_owned = object["spec"]["target"]["creationPolicy"].as_str().is_none_or(|how| how == "Owner");
                let label = json!({"labels": {"reconcile.external-secrets.io/managed": "true"}});
                if is_owned { merged(label, controlled) } else { label }
            }
            Kind::SealedSecret => controlled,
            Kind::Certificate => json!({"annotations": {"cert-manager.io/certificate-name": self.name}}),
            Kind::Bundle => merged(json!({"labels": {"trust.cert-manager.io/bundle": self.name}}), controlled),
            _ => json!({"ownerReferences": [owner]}),
        }
    }

    /// The second half of a sync, or the whole of a failure.
    pub async fn report(&self, object: &Value, synced: bool) -> Result<()> {
        let (generation, now) = (&object["metadata"]["generation"], Timestamp::now().strftime("%FT%TZ").to_string());
        let plain = |name: &str, reason: &str| {
            let status = if synced { "True" } else { "False" };
            json!({"type": name, "status": status, "reason": reason, "message": Self::MESSAGE, "lastTransitionTime": now})
        };
        let observed = |name, reason| merged(plain(name, reason), json!({"observedGeneration": generation}));
        let outcome = if synced { "Synced" } else { "Failed" };
        self.set_status(match (self.kind, synced) {
            (Kind::ExternalSecret, true) => json!({
                "syncedResourceVersion": format!("{generation}-5d41402abc"),
                "refreshTime": now,
                "conditions": [plain("Ready", "SecretSynced")],
            }),
            (Kind::ExternalSecret, false) => json!({"conditions": [plain("Ready", "SecretSyncedError")]}),
            (Kind::SealedSecret, _) => json!({"observedGeneration": generation, "conditions": [plain("Synced", "")]}),
            (Kind::VaultStaticSecret | Kind::VaultDynamicSecret, _) => {
                json!({"lastGeneration": generation, "conditions": [observed("Healthy", outcome)]})
            }
            // As before release 1.0, which added the condition.
            (Kind::VaultPKISecret, _) => {
                json!({"lastGeneration": generation, "valid": synced, "error": if synced { "" } else { Self::MESSAGE }})
            }
            (Kind::Certificate, true) => json!({"conditions": [observed("Ready", "Ready")], "lastFailureTime": null}),
            (Kind::Certificate, false) => json!({
                "conditions": [observed("Ready", "RequestChanged"), observed("Issuing", "Failed")],
                "lastFailureTime": now,
            }),
            (Kind::Bundle, _) => json!({"conditions": [observed("Synced", outcome)]}),
        })
        .await
    }

    /// Merges these fields into the status.
    pub async fn set_status(&self, status: Value) -> Result<()> {
        self.namespace.api.patch(&(self.path() + "/status"), json!({"status": status})).await.map(drop)
    }
}
