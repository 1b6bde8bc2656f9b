//! Refuses a manifest that the API would refuse, or that is still a template, since a forecast for it would mislead.

use crate::model::{
    manifests::{
        fields, kinds,
        manifest::{Manifest, Template},
    },
    needs::references,
};
use k8s_openapi::{
    api::{apps::v1 as apps, batch::v1 as batch, core::v1 as core},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;
use std::collections::BTreeMap;

pub const RENDER_IT: &str =
    "it has not been rendered; pipe in the output of `helm template`, or of the tool that fills it in";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(dead_code, reason = "only whether it parses matters")]
struct Workload<Spec> {
    api_version: IgnoredAny,
    kind: IgnoredAny,
    metadata: Option<ObjectMeta>,
    spec: Option<Spec>,
    status: Option<IgnoredAny>,
    sops: Option<IgnoredAny>,
}

/// Its values are not decoded, because they may be encrypted with SOPS until they are applied.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(dead_code, reason = "only whether it parses matters")]
struct Secret {
    api_version: IgnoredAny,
    kind: IgnoredAny,
    metadata: Option<ObjectMeta>,
    immutable: Option<bool>,
    data: Option<BTreeMap<String, String>>,
    string_data: Option<BTreeMap<String, String>>,
    r#type: Option<String>,
    sops: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(dead_code, reason = "only whether it parses matters")]
struct ConfigMap {
    api_version: IgnoredAny,
    kind: IgnoredAny,
    metadata: Option<ObjectMeta>,
    immutable: Option<bool>,
    data: Option<BTreeMap<String, String>>,
    binary_data: Option<BTreeMap<String, String>>,
    sops: Option<IgnoredAny>,
}

/// Returns warnings. An unknown field is only that, because the cluster may be newer than refgate.
pub fn object(manifest: &Manifest) -> Result<Vec<String>, String> {
    kinds::check(manifest)?;
    let identity = [manifest.name(), manifest.namespace().unwrap_or_default()];
    // Flux fills in variables as it applies, so they are let through in the objects that the check does not read.
    if identity.iter().any(|text| text.contains("{{")) {
        return Err(RENDER_IT.into());
    }
    let compare = match manifest.workload_kind().map(|kind| kind.title) {
        Some("Pod") => fields::compare::<Workload<core::PodSpec>>,
        Some("Job") => fields::compare::<Workload<batch::JobSpec>>,
        Some("CronJob") => fields::compare::<Workload<batch::CronJobSpec>>,
        Some("Deployment") => fields::compare::<Workload<apps::DeploymentSpec>>,
        Some("StatefulSet") => fields::compare::<Workload<apps::StatefulSetSpec>>,
        Some("DaemonSet") => fields::compare::<Workload<apps::DaemonSetSpec>>,
        Some("ReplicaSet") => fields::compare::<Workload<apps::ReplicaSetSpec>>,
        Some(_) => fields::compare::<Workload<core::ReplicationControllerSpec>>,
        None if manifest.object().is_none() => return Ok(Vec::new()),
        None if is_template(manifest.name()) => return Err(RENDER_IT.into()),
        None if manifest.kind() == "Secret" => fields::compare::<Secret>,
        None => fields::compare::<ConfigMap>,
    };
    let (result, unknown) = compare(&manifest.0, "");
    result.map(|()| unknown.iter().map(ToString::to_string).collect())
}

/// Looks only at the places where the marks of a template can have no other meaning. In a value, an argument or an
/// annotation they may be meant for the program that reads it.
pub fn rendered(manifest: &Manifest, template: &Template) -> Result<(), String> {
    let uses = references::find(&template.spec).uses;
    let mut names = uses.iter().flat_map(|(object, used)| [&object.name].into_iter().chain(&used.key));
    let is_unrendered = if manifest.workload_kind().is_some() {
        names.any(|name| is_template(name)) || has_templated_image(&manifest.0["spec"])
    } else {
        // A custom resource may have templates of its own, such as `{{args.name}}`, so only Helm's words count there.
        let helm = [".Values", ".Release", ".Chart", "include ", "template "];
        names.any(|name| name.contains("{{") && helm.iter().any(|word| name.contains(word)))
    };
    if is_unrendered { Err(RENDER_IT.into()) } else { Ok(()) }
}

/// Whether it has the marks of a Go or Jinja template, or a variable for `envsubst` or the like.
pub fn is_template(name: &str) -> bool {
    ["{{", "{%", "${", "$("].iter().any(|mark| name.contains(mark))
}

fn has_templated_image(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_templated_image),
        Value::Object(map) => map.iter().any(|(key, value)| match value.as_str() {
            Some(text) => key == "image" && text.contains("{{"),
            None => key != "metadata" && has_templated_image(value),
        }),
        _ => false,
    }
}
