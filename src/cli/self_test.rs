//! `refgate self-test`: a real Pod is held for a ConfigMap, and released when that appears.

use super::{
    connection::Session,
    output::{self, BAD, GOOD, paint},
};
use crate::{
    cluster::{client::retry::Retry, inspect, write::workloads},
    model::{
        hold::workload::{HeldKind, HeldWorkload},
        names,
    },
};
use anyhow::Context;
use serde_json::{Value, json};
use std::time::Duration;
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(45);

/// A Pod that needs a ConfigMap of its own name. It passes the restricted profile, and a second gate keeps it from
/// ever running.
pub fn canary(name: &str) -> Value {
    let resources = json!({"cpu": "10m", "memory": "16Mi"});
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "schedulingGates": [{"name": "refgate.dev/self-test"}],
            "automountServiceAccountToken": false,
            "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "never-run",
                "image": "refgate.invalid/never-pulled:1",
                "envFrom": [{"configMapRef": {"name": name}}],
                "resources": {"requests": resources, "limits": resources},
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        },
    })
}

pub fn canary_name() -> String {
    format!("refgate-self-test-{:x}", jiff::Timestamp::now().as_microsecond())
}

pub fn is_gated(pod: &Value) -> bool {
    pod["spec"]["schedulingGates"].as_array().is_some_and(|gates| gates.iter().any(|gate| gate["name"] == names::GATE))
}

/// The fallback policy adds the gate too, but only the webhook says why.
pub fn is_reviewed(warnings: &[String]) -> bool {
    warnings.iter().any(|warning| warning.contains("refgate: "))
}

pub async fn run(session: Session) -> anyhow::Result<bool> {
    let name = canary_name();
    let result = play(&session, &name).await;
    for plural in ["pods", "configmaps"] {
        if let Err(error) = inspect::delete(&session.api, &session.namespace, plural, &name).await {
            output::complain("warning", &format!("cannot delete {plural}/{name}: {error}"));
        }
    }
    result
}

async fn play(Session { api, namespace, .. }: &Session, name: &str) -> anyhow::Result<bool> {
    let report = |passed: bool, claim: &str| {
        let verdict = if passed { paint(GOOD, "ok    ") } else { paint(BAD, "FAILED") };
        let remedy = if passed { "" } else { ". Run: refgate doctor" };
        output::print(&format!("{verdict} {claim}{remedy}\n")).map(|_| passed)
    };
    let eventually = async |holds: fn(Option<HeldWorkload>) -> bool| {
        let poll = async {
            while !holds(workloads::get(api, HeldKind::Pod, namespace, name).await?) {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            anyhow::Ok(true)
        };
        timeout(PATIENCE, poll).await.unwrap_or(Ok(false))
    };
    let (mut retry, began) = (Retry::default(), tokio::time::Instant::now());
    let (pod, warnings) = loop {
        match inspect::create(api, namespace, "pods", &canary(name), false).await {
            // A new namespace gets its ServiceAccount a moment later.
            Err(error)
                if error.to_string().contains("serviceaccount \"default\" not found") && began.elapsed() < PATIENCE =>
            {
                retry.wait().await
            }
            other => break other.context("cannot create a Pod")?,
        }
    };
    if !report(is_gated(&pod), &format!("a Pod in {namespace} whose ConfigMap is missing is gated"))?
        || !report(is_reviewed(&warnings), "the webhook has reviewed it")?
        || !report(eventually(|pod| pod.is_some_and(|pod| pod.waiting.is_some())).await?, "its condition says why")?
    {
        return Ok(false);
    }
    inspect::create(api, namespace, "configmaps", &json!({"metadata": {"name": name}}), false)
        .await
        .context("cannot create a ConfigMap")?;
    Ok(report(
        eventually(|pod| pod.is_none_or(|pod| !pod.is_held())).await?,
        "it is released once the ConfigMap exists",
    )?)
}
