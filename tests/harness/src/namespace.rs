//! A namespace to play in, and builders for what goes into it.

use crate::{Client, Cluster, Response, SYSTEM, until};
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::iter;

pub const GATE: &str = "refgate.dev/references";
pub const BUSYBOX: &str = "example.test/busybox:1";

#[derive(Clone)]
pub struct Namespace {
    pub name: String,
    pub api: Client,
}

impl Cluster {
    /// The namespace that refgate is installed in.
    pub fn system(&self) -> Namespace {
        Namespace { name: SYSTEM.into(), api: self.api.clone() }
    }

    pub async fn plain(&self) -> Result<Namespace> {
        self.namespace(json!({})).await
    }

    pub async fn gated(&self) -> Result<Namespace> {
        self.namespace(json!({"refgate.dev/enabled": "true"})).await
    }

    /// Returns once a Pod can start in it, also on a kubelet whose API server is then held back.
    pub async fn namespace(&self, labels: Value) -> Result<Namespace> {
        self.prefixed_namespace("test", labels).await
    }

    /// The same, with a name that begins with `prefix` and a hyphen.
    pub async fn prefixed_namespace(&self, prefix: &str, labels: Value) -> Result<Namespace> {
        let name = format!("{prefix}-{}", iter::repeat_with(fastrand::lowercase).take(6).collect::<String>());
        self.api.post("/api/v1/namespaces", json!({"metadata": {"name": name, "labels": labels}})).await?;
        let namespace = Namespace { name, api: self.api.clone() };
        until("a ServiceAccount", async || namespace.get("serviceaccounts", "default").await.map(Some)).await?;
        self.cached(&namespace.path("configmaps", "kube-root-ca.crt")).await?;
        Ok(namespace)
    }

    pub async fn opt_all_out(&self) -> Result<()> {
        for namespace in self.api.list("/api/v1/namespaces?labelSelector=refgate.dev/enabled").await? {
            let name = namespace["metadata"]["name"].as_str().context("no name")?.into();
            Namespace { name, api: self.api.clone() }.set_label(None).await?;
        }
        Ok(())
    }

    /// Waits until the kubelets' API server has the stored version of an object in its cache.
    pub async fn cached(&self, path: &str) -> Result<()> {
        let theirs = self.server(usize::from(self.has_nodes()));
        until("a cache", async || {
            Ok((theirs.get(&format!("{path}?resourceVersion=0")).await? == self.api.get(path).await?).then_some(()))
        })
        .await
    }
}

impl Namespace {
    /// Of the collection, where `name` is empty.
    pub fn path(&self, plural: &str, name: &str) -> String {
        let group = match plural {
            "jobs" | "cronjobs" => "apis/batch/v1",
            "deployments" | "daemonsets" | "statefulsets" => "apis/apps/v1",
            "roles" | "rolebindings" => "apis/rbac.authorization.k8s.io/v1",
            _ => "api/v1",
        };
        format!("/{group}/namespaces/{}/{plural}/{name}", self.name).trim_end_matches('/').into()
    }

    /// Sets or removes the label by which it opts in.
    pub async fn set_label(&self, value: Option<&str>) -> Result<Value> {
        self.set_metadata(json!({"labels": {"refgate.dev/enabled": value}})).await
    }

    pub async fn set_metadata(&self, metadata: Value) -> Result<Value> {
        self.api.patch(&format!("/api/v1/namespaces/{}", self.name), json!({"metadata": metadata})).await
    }

    /// The whole response, with its warnings. `fields` may add to the metadata.
    pub async fn submit(&self, plural: &str, name: &str, fields: Value) -> Result<Response> {
        self.api.call("POST", &self.path(plural, ""), &merged(json!({"metadata": {"name": name}}), fields)).await
    }

    /// Of a Pod.
    pub async fn dry_run(&self, fields: Value) -> Result<Response> {
        self.api
            .call(
                "POST",
                &format!("{}?dryRun=All", self.path("pods", "")),
                &merged(json!({"metadata": {"name": "dry"}}), fields),
            )
            .await
    }

    pub async fn create(&self, plural: &str, name: &str, fields: Value) -> Result<Value> {
        self.submit(plural, name, fields).await?.json()
    }

    pub async fn get(&self, plural: &str, name: &str) -> Result<Value> {
        self.api.get(&self.path(plural, name)).await
    }

    pub async fn list(&self, plural: &str) -> Result<Vec<Value>> {
        self.api.list(&self.path(plural, "")).await
    }

    pub async fn patch(&self, plural: &str, name: &str, patch: Value) -> Result<Value> {
        self.api.patch(&self.path(plural, name), patch).await
    }

    pub async fn delete(&self, plural: &str, name: &str) -> Result<Value> {
        self.api.delete(&self.path(plural, name)).await
    }

    /// With one key, `K`.
    pub async fn secret(&self, name: &str, value: &str) -> Result<Value> {
        self.create("secrets", name, json!({"stringData": {"K": value}})).await
    }

    pub async fn pod(&self, name: &str, spec: Value) -> Result<Value> {
        self.create("pods", name, json!({"spec": spec})).await
    }

    pub async fn annotated_pod(&self, name: &str, annotations: Value, spec: Value) -> Result<Value> {
        self.create("pods", name, json!({"metadata": {"annotations": annotations}, "spec": spec})).await
    }

    pub async fn job(&self, name: &str, metadata: Value, spec: Value) -> Result<Response> {
        self.submit(
            "jobs",
            name,
            json!({"metadata": metadata, "spec": {"backoffLimit": 0, "template": {"spec": spec}}}),
        )
        .await
    }

    /// Waits for something to be true of a Pod that is called `name` or was generated from it.
    pub async fn await_pod<T>(&self, name: &str, what: &str, look: impl Fn(&Value) -> Option<T>) -> Result<T> {
        let matches = |pod: &&Value| {
            pod["metadata"]["name"].as_str().is_some_and(|full| full == name || full.starts_with(&format!("{name}-")))
        };
        let result = until(what, async || Ok(self.list("pods").await?.iter().filter(matches).find_map(&look))).await;
        let Err(error) = result else { return result };
        let statuses: Vec<_> = self
            .list("pods")
            .await?
            .iter()
            .filter(matches)
            .map(|pod| pod["status"]["conditions"].to_string())
            .collect();
        Err(error.context(format!("Pod {name} in {} has the conditions {}", self.name, statuses.join("\n"))))
    }

    /// What the container of a [`reader`] found.
    pub async fn saw(&self, name: &str) -> Result<String> {
        self.await_pod(name, "a container to finish", |pod| {
            let ended = pod["status"]["containerStatuses"][0]["state"]["terminated"].as_object()?;
            Some(
                ended
                    .get("message")
                    .and_then(Value::as_str)
                    .map(str::trim)
                    .filter(|text| !text.is_empty())
                    .unwrap_or("nothing")
                    .to_owned(),
            )
        })
        .await
    }

    pub async fn running(&self, name: &str) -> Result<Value> {
        self.await_pod(name, "a Pod to run", |pod| (pod["status"]["phase"] == "Running").then(|| pod.clone())).await
    }

    pub async fn released(&self, name: &str) -> Result<Value> {
        self.await_pod(name, "a release", |pod| (!is_gated(pod)).then(|| pod.clone())).await
    }

    /// Waits until the Pod is gated with a condition that has this text, and returns the whole message.
    pub async fn held_for(&self, name: &str, text: &str) -> Result<String> {
        self.await_pod(name, &format!("a hold for {text:?}"), |pod| {
            condition(pod)["message"]
                .as_str()
                .filter(|message| is_gated(pod) && message.contains(text))
                .map(String::from)
        })
        .await
    }

    pub async fn events(&self, about: &str) -> Result<Vec<Value>> {
        self.api.list(&format!("{}?fieldSelector=involvedObject.name={about}", self.path("events", ""))).await
    }

    pub async fn event(&self, about: &str, reason: &str) -> Result<Value> {
        until(&format!("the Event {reason}"), async || {
            Ok(self.events(about).await?.into_iter().find(|event| event["reason"] == reason))
        })
        .await
    }
}

#[derive(Clone, Copy)]
pub enum Via {
    Volume,
    OptionalVolume,
    Env,
    EnvFrom,
}

/// A PodSpec whose container reports the value of a Secret's key `K`.
pub fn reader(secret: &str, via: Via) -> Value {
    let command = json!(["sh", "-c", "(cat /s/K 2>/dev/null || echo $K) >/dev/termination-log"]);
    let mut spec = json!({"restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "containers": [{"name": "c", "image": BUSYBOX, "command": command}]});
    let container = &mut spec["containers"][0];
    match via {
        Via::Env => {
            container["env"] = json!([{"name": "K", "valueFrom": {"secretKeyRef": {"name": secret, "key": "K"}}}])
        }
        Via::EnvFrom => container["envFrom"] = json!([{"secretRef": {"name": secret}}]),
        Via::Volume | Via::OptionalVolume => {
            container["volumeMounts"] = json!([{"name": "s", "mountPath": "/s"}]);
            spec["volumes"] = json!([{"name": "s", "secret": {"secretName": secret, "optional": matches!(via, Via::OptionalVolume)}}]);
        }
    }
    spec
}

/// Like [`reader`], but no node fits: for tests of the gate alone, to spare the kubelets.
pub fn parked(secret: &str, via: Via) -> Value {
    on("nowhere", reader(secret, via))
}

/// Like [`reader`] with a volume, but it keeps running.
pub fn keeper(secret: &str) -> Value {
    let mut spec = merged(reader(secret, Via::Volume), json!({"restartPolicy": "Always"}));
    spec["containers"][0]["command"] = json!(["sh", "-c", "cat /s/K; echo; exec sleep 9999"]);
    spec
}

pub fn on(node: &str, spec: Value) -> Value {
    merged(spec, json!({"nodeSelector": {"kubernetes.io/hostname": node}}))
}

/// Merges objects, and replaces everything else.
pub fn merged(base: Value, more: Value) -> Value {
    match (base, more) {
        (Value::Object(mut base), Value::Object(more)) => {
            for (key, value) in more {
                let old = base.remove(&key).unwrap_or_default();
                base.insert(key, merged(old, value));
            }
            base.into()
        }
        (_, more) => more,
    }
}

pub fn gates(pod: &Value) -> Vec<&str> {
    pod["spec"]["schedulingGates"].as_array().into_iter().flatten().filter_map(|gate| gate["name"].as_str()).collect()
}

pub fn is_gated(pod: &Value) -> bool {
    gates(pod).contains(&GATE)
}

/// refgate's condition on a Pod or Job, or null.
pub fn condition(object: &Value) -> &Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == "refgate.dev/ReferencesReady").unwrap_or(&Value::Null)
}
