//! Finds the Pod templates in a custom resource by their shape, so that no kind has to be known by name.

use crate::model::{
    manifests::{
        fields,
        manifest::{Manifest, Template, items},
    },
    needs::annotations::lint,
    text,
};
use k8s_openapi::api::core::v1 as core;
use serde_json::Value;

/// What is under one of these fields describes other objects, as a policy's rules and a chart's values do.
const NOT_ITS_OWN: [&str; 9] =
    ["metadata", "status", "pattern", "anyPattern", "validate", "mutate", "generate", "values", "valuesObject"];

/// Something that has the shape of a PodSpec.
pub struct FoundTemplate<'a> {
    pub path: String,
    meta: &'a Value,
    pub spec: &'a Value,
    /// Whether Pods are made from it as it stands. Otherwise it is a part that an operator builds on, or an object that
    /// is sent somewhere else, and the Secrets that it names may come from there too.
    pub is_whole: bool,
}

pub fn find(manifest: &Manifest) -> Vec<FoundTemplate<'_>> {
    let mut found = Vec::new();
    // A custom resource's group has a dot. The schema in a CustomResourceDefinition may have a Pod as its default.
    if manifest.group().contains('.') && manifest.group() != "apiextensions.k8s.io" {
        search(&manifest.0, &mut Vec::new(), false, &mut found);
    }
    found
}

enum Step<'a> {
    Field(&'a str),
    Item(usize),
}

fn search<'a>(parent: &'a Value, path: &mut Vec<Step<'a>>, is_embedded: bool, found: &mut Vec<FoundTemplate<'a>>) {
    let is_embedded =
        is_embedded || (!path.is_empty() && parent["apiVersion"].is_string() && parent["kind"].is_string());
    let fields = parent.as_object().into_iter().flatten();
    let fields = fields.filter(|(key, _)| !NOT_ITS_OWN.contains(&key.as_str()) && !key.starts_with("patch"));
    let listed = items(parent).iter().enumerate().map(|(index, item)| (Step::Item(index), item));
    for (step, value) in fields.map(|(key, value)| (Step::Field(key), value)).chain(listed) {
        if !value.is_object() && !value.is_array() {
            continue;
        }
        let is_spec = matches!(step, Step::Field("spec"));
        path.push(step);
        let containers = || items(&value["containers"]).iter().chain(items(&value["initContainers"]));
        if containers().any(Value::is_object) {
            let has_image = items(&value["containers"]).iter().any(|container| container["image"].is_string());
            let is_whole = has_image && !is_embedded && names_a_template(&path[..path.len() - usize::from(is_spec)]);
            let meta = if is_spec && path.len() > 1 { &parent["metadata"] } else { &Value::Null };
            found.push(FoundTemplate { path: describe(path), meta, spec: value, is_whole });
        } else {
            search(value, path, is_embedded, found);
        }
        path.pop();
    }
}

/// Whether the last field is one such as `template`, `workerTemplate` or `podSpec`.
fn names_a_template(path: &[Step<'_>]) -> bool {
    let Some(Step::Field(key)) = path.last() else { return false };
    ["template", "templatespec", "podspec"].iter().any(|ending| key.to_lowercase().ends_with(ending))
}

fn describe(path: &[Step<'_>]) -> String {
    let step = |step: &Step<'_>| match step {
        Step::Field(key) => format!(".{}", fields::shown(key)),
        Step::Item(index) => format!("[{index}]"),
    };
    // The path is copied for each template that is found under it, so it has to be short.
    text::shorten(path.iter().map(step).collect::<String>().trim_start_matches('.'), 256)
}

impl FoundTemplate<'_> {
    pub fn template(&self) -> Result<Template, String> {
        let meta = fields::read::<Option<_>>(self.meta, "the template's metadata")?.unwrap_or_default();
        Ok(Template { spec: fields::read(self.spec, &self.path)?, warnings: lint(&meta), meta })
    }

    /// A custom kind may add fields of its own, so only one that is nearly a field of a PodSpec counts.
    pub fn misspelt_fields(&self) -> Vec<String> {
        let (_, unknown) = fields::compare::<core::PodSpec>(self.spec, &self.path);
        unknown.iter().filter(|field| self.is_whole && field.meant.is_some()).map(ToString::to_string).collect()
    }
}
