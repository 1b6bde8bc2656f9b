//! What the Helm chart renders.

use crate::support::*;
use anyhow::{Context, Result};
use harness::{CHART, Output, run};
use serde_json::Value;
use std::fs;

async fn template(values: &str) -> Result<Output> {
    run(helm()?.args(["template", "other", CHART, "-n", "default", "-f", "-"]), values.as_bytes()).await
}

#[tokio::test]
async fn rendering_is_deterministic_and_has_no_certificate_and_no_uid() -> Result<()> {
    let rendered = template("{global: {a: b}, enabled: true}").await?.success()?;
    assert_eq!(rendered, template("").await?.success()?);
    let blank = "{webhook: {excludedNamespaces: null}, rbac: {namespaces: null}, producers: null}";
    assert_eq!(rendered, template(blank).await?.success()?);
    assert!(["caBundle:", "kind: Secret", "runAsUser"].iter().all(|word| !rendered.contains(word)));
    assert_has(
        template("{gate: {staleNodes: off}, image: {tag: 20261225}}").await?.success()?,
        &["--stale-nodes=off", "refgate:20261225"],
    );
    for (values, cause) in [
        ("gate: {timeout: 90}", "timeout"),
        ("webhook: {failurPolicy: Fail}", "failurPolicy"),
        ("tls: {source: secret}", "tls.secretName"),
        ("rollouts: {settle: null}", "settle"),
        ("hooks: {uninstall: null}", "uninstall"),
    ] {
        assert_has(template(values).await?.stderr, &[cause]);
    }
    Ok(())
}

#[tokio::test]
async fn every_value_is_documented_and_in_the_schema() -> Result<()> {
    let file = fs::read_to_string(format!("{CHART}/values.yaml"))?;
    let lines: Vec<_> = file.lines().collect();
    let schema: Value = serde_json::from_str(&fs::read_to_string(format!("{CHART}/values.schema.json"))?)?;
    let (mut pending, mut leaves) = (vec![(0, 0, &schema)], 0);
    while let Some((from, indent, schema)) = pending.pop() {
        for (key, schema) in schema["properties"]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| indent > 0 || !["global", "enabled"].contains(&key.as_str()))
        {
            let start = format!("{:indent$}{key}:", "");
            let at = from
                + lines[from..]
                    .iter()
                    .position(|line| line.starts_with(&start))
                    .with_context(|| format!("{key} has no default"))?;
            if schema["properties"].is_object() {
                pending.push((at, indent + 2, schema));
            } else {
                assert!(lines[at - 1].trim().starts_with('#'), "{key} has no comment");
                leaves += 1;
            }
        }
    }
    assert!(leaves > 40);
    Ok(())
}

#[tokio::test]
async fn the_ledger_has_no_data_and_can_be_patched_whoever_makes_the_certificate() -> Result<()> {
    for source in ["refgate", "certManager", "secret"] {
        let rendered = template(&format!("tls: {{source: {source}, secretName: own}}")).await?.success()?;
        let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered)?;
        let find = |kind: &str, name: &str| {
            let found = objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
            found.with_context(|| format!("there is no {kind} {name} with {source}"))
        };
        assert_eq!(find("ConfigMap", "other-refgate-ledger")?.get("data"), None);
        assert_eq!(find("RoleBinding", "other-refgate")?["roleRef"]["name"], "other-refgate");
        let rules = &find("Role", "other-refgate")?["rules"];
        assert_has(&rules[0], &["configmaps", "other-refgate-ledger", "patch"]);
        assert_eq!(rules.to_string().contains("secrets"), source == "refgate");
    }
    Ok(())
}
