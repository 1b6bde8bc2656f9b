//! The parts of an application's release, and the ways in which installers send them.

use crate::{Client, Cluster, Namespace, Via, merged, reader};
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::{fs, path::PathBuf};

pub(crate) async fn apply(api: &Client, path: &str, manager: &str, object: &Value) -> Result<Value> {
    let path = format!("{path}?fieldManager={manager}&force=true");
    let response = api.send("PATCH", &path, "application/apply-patch+yaml", object.to_string()).await?;
    response.json().with_context(|| format!("applying {path}"))
}

/// The Deployment "web", whose Pods are labelled with `revision`. An old Pod stays until a new one is ready.
pub fn deployment(revision: u32, pod: Value) -> Value {
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web"},
        "spec": {
            "selector": {"matchLabels": {"app": "web"}},
            "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "template": {
                "metadata": {"labels": {"app": "web", "revision": revision.to_string()}},
                "spec": merged(pod, json!({"restartPolicy": "Always"})),
            },
        },
    })
}

/// Like [`reader`], for the key `K` of a ConfigMap.
pub fn from_config_map(name: &str) -> Value {
    let mut spec = reader(name, Via::EnvFrom);
    spec["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": name}}]);
    spec
}

impl Namespace {
    /// A server-side apply of any kind whose plural ends in a plain `s`.
    pub async fn apply(&self, manager: &str, object: &Value) -> Result<Value> {
        apply(&self.api, &self.path_of(object)?, manager, object).await
    }

    /// Merges these fields into the object's status.
    pub async fn report(&self, object: &Value, status: Value) -> Result<Value> {
        self.api.patch(&(self.path_of(object)? + "/status"), json!({"status": status})).await
    }

    fn path_of(&self, object: &Value) -> Result<String> {
        let version = object["apiVersion"].as_str().context("no apiVersion")?;
        let plural = object["kind"].as_str().context("no kind")?.to_lowercase() + "s";
        let name = object["metadata"]["name"].as_str().context("no name")?;
        let root = if version.contains('/') { "apis" } else { "api" };
        Ok(format!("/{root}/{version}/namespaces/{}/{plural}/{name}", self.name))
    }

    /// Waits for a Pod of this revision of a [`deployment`], and returns its name.
    pub async fn pod_of(&self, revision: u32) -> Result<String> {
        self.another_pod_of(revision, &[]).await
    }

    pub async fn another_pod_of(&self, revision: u32, known: &[&str]) -> Result<String> {
        let label = revision.to_string();
        self.await_pod("web", &format!("a Pod of revision {revision}"), |pod| {
            let metadata = &pod["metadata"];
            let is_wanted = metadata["labels"]["revision"] == label && metadata["deletionTimestamp"].is_null();
            metadata["name"].as_str().filter(|name| is_wanted && !known.contains(name)).map(String::from)
        })
        .await
    }
}

impl Cluster {
    /// Replaces the namespace's chart with one of these objects. Their files, in `templates`, sort in this order.
    pub fn chart(&self, namespace: &Namespace, objects: &[Value]) -> Result<PathBuf> {
        let directory = format!("charts/{}", namespace.name);
        let _ = fs::remove_dir_all(self.sandbox.home.join(&directory));
        for (index, object) in objects.iter().enumerate() {
            self.write(&format!("{directory}/templates/{index:03}.yaml"), format!("{object:#}"))?;
        }
        let file = self.write(&format!("{directory}/Chart.yaml"), "{apiVersion: v2, name: web, version: 1.0.0}")?;
        Ok(file.with_file_name(""))
    }
}
