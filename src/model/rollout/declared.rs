//! The kinds of object whose controllers write Secrets and ConfigMaps.
//!
//! Each is declared by a few [`Expression`]s. The built-in ones are in a file of the chart, in the same form as the ones
//! that an administrator adds. [`super::state`] tells from a declaration how far a producer has got.

use crate::model::{
    DataRef, Kind, ResourceRef, ResourceType,
    rollout::expression::{self, Expression, Variables},
    text::quote,
    wire::{
        refs::is_object_name,
        resource::{Resource, Writes},
    },
};
use kube::core::{ApiResource, GroupVersionKind};
use serde::Deserialize;
use serde_json::{Map, Value};
use std::{collections::BTreeMap, str::FromStr, sync::LazyLock};

const BUILT_IN: &str = include_str!("../../../deploy/helm/refgate/files/producers.yaml");

/// What an expression sees before the target is known, and what it sees once it is.
const OF_THE_OBJECT: [&str; 2] = ["self", "ns"];
const OF_THE_STATE: [&str; 7] = ["self", "ns", "target", "generation", "conditions", "current", "child"];

/// Each is kept in an index, and a tenant can list any number.
const MOST_TARGETS: usize = 256;

/// All declarations. They are read once, and last as long as the program.
#[derive(Clone, Copy)]
pub struct Declared(&'static [ProducerKind]);

pub struct ProducerKind {
    pub of: ResourceType,
    /// Its kind, or else the name of its resource.
    pub title: String,
    pub is_built_in: bool,
    kind: Option<String>,
    secret: Option<Expression>,
    config_map: Option<Expression>,
    pub(super) skip: Option<Expression>,
    pub(super) unsure: Option<Expression>,
    pub(super) synced: Option<Expression>,
    pub(super) failed: Option<Expression>,
    pub(super) refreshed: Option<Expression>,
    /// The condition that says whether it has synced, where `synced` does not.
    pub(super) condition: String,
    /// Whether `synced` can tell a success after the latest change from one before it.
    pub(super) is_synced_dated: bool,
    creates: Option<Expression>,
    keys: Option<Expression>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Written {
    kind: Option<String>,
    secret: Option<String>,
    config_map: Option<String>,
    skip: Option<String>,
    unsure: Option<String>,
    synced: Option<String>,
    failed: Option<String>,
    refreshed: Option<String>,
    condition: Option<String>,
    creates: Option<String>,
    keys: Option<String>,
}

/// The metadata of a Secret or ConfigMap.
pub struct Signs<'a> {
    pub annotation: &'a dyn Fn(&str) -> Option<&'a str>,
    pub labels: &'a BTreeMap<String, String>,
    pub writes: &'a Writes,
}

impl Default for Declared {
    fn default() -> Self {
        static ALONE: LazyLock<Declared> =
            LazyLock::new(|| Declared::with(Map::new()).expect("the built-in declarations are tested"));
        *ALONE
    }
}

/// The chart's value `producers`, as YAML or JSON.
impl FromStr for Declared {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::with(serde_saphyr::from_str(text).map_err(|_| "write a map from resources to their declarations")?)
    }
}

impl Declared {
    /// Each of the administrator's `own` adds a kind, changes some fields of a built-in one, or turns that off.
    pub fn with(own: Map<String, Value>) -> Result<Self, String> {
        let built_in: Map<String, Value> = serde_saphyr::from_str(BUILT_IN).map_err(|error| error.to_string())?;
        let mut all = built_in.clone();
        for (name, declaration) in own {
            match declaration {
                Value::Bool(false) => drop(all.remove(&name)),
                Value::Bool(true) | Value::Null => drop(all.entry(name).or_insert(Map::new().into())),
                fields => json_patch::merge(all.entry(name).or_insert(Value::Null), &fields),
            }
        }
        let mut kinds = Vec::new();
        for (name, declaration) in all {
            let kind = ProducerKind::compile(&name, declaration, built_in.contains_key(&name));
            kinds.push(kind.map_err(|cause| format!("the producer {} is declared wrongly: {cause}", quote(&name)))?);
        }
        Ok(Self(kinds.leak()))
    }

    pub fn iter(self) -> impl Iterator<Item = &'static ProducerKind> {
        self.0.iter()
    }

    pub fn find(self, of: &ResourceType) -> Option<&'static ProducerKind> {
        self.iter().find(|kind| kind.of == *of)
    }

    /// The producers that an object names in the manner of the built-in ones: by the label or annotation `GROUP/KIND`
    /// or `GROUP/KIND-name`, or by the field manager `RESOURCE/NAME`.
    pub fn named_by(self, marks: &Signs<'_>) -> Vec<ResourceRef> {
        let mut named = Vec::new();
        for kind in self.iter() {
            let resource = kind.of.to_string();
            let mut names = Vec::from_iter(
                marks.writes.all.iter().filter_map(|write| write.manager.strip_prefix(&resource)?.strip_prefix('/')),
            );
            if let Some(singular) = &kind.kind {
                let key = format!("{}/{}", kind.of.group, singular.to_lowercase());
                names.extend(marks.labels.get(&key).map(String::as_str));
                names.extend((marks.annotation)(&format!("{key}-name")));
            }
            named.extend(names.into_iter().filter(|name| is_object_name(name)).map(|name| kind.of.named(name)));
        }
        named
    }
}

impl ProducerKind {
    fn compile(name: &str, declaration: Value, is_built_in: bool) -> Result<Self, String> {
        let of: ResourceType = name.parse()?;
        if of.group.is_empty() {
            return Err("write its name as PLURAL.GROUP, as kubectl get crd shows it".into());
        }
        let written = Written::deserialize(declaration).map_err(|error| error.to_string())?;
        let compile = |field: &str, source: &Option<String>, variables: &[&str]| {
            let compiled = source.as_ref().map(|source| Expression::compile(source, variables));
            compiled.transpose().map_err(|cause| format!("{field}: {cause}"))
        };
        let synced = compile("synced", &written.synced, &OF_THE_STATE)?;
        let source = written.synced.as_deref().unwrap_or_default().to_lowercase();
        Ok(Self {
            title: written.kind.clone().unwrap_or_else(|| of.to_string()),
            is_built_in,
            secret: compile("secret", &written.secret, &OF_THE_OBJECT)?,
            config_map: compile("configMap", &written.config_map, &OF_THE_OBJECT)?,
            skip: compile("skip", &written.skip, &OF_THE_STATE)?,
            unsure: compile("unsure", &written.unsure, &OF_THE_STATE)?,
            failed: compile("failed", &written.failed, &OF_THE_STATE)?,
            refreshed: compile("refreshed", &written.refreshed, &OF_THE_OBJECT)?,
            creates: compile("creates", &written.creates, &OF_THE_OBJECT)?,
            keys: compile("keys", &written.keys, &["self", "ns", "target"])?,
            is_synced_dated: source.contains("generation")
                || synced.as_ref().is_some_and(|synced| synced.uses("current")),
            synced,
            condition: written.condition.unwrap_or("Ready".into()),
            kind: written.kind,
            of,
        })
    }

    /// Where the declaration names no kind, this goes by the usual plural of one.
    pub fn is(&self, group: &str, kind: &str) -> bool {
        self.of.group == group
            && match &self.kind {
                Some(declared) => declared == kind,
                None => ApiResource::from_gvk(&GroupVersionKind::gvk(group, "", kind)).plural == self.of.plural,
            }
    }

    pub fn names_its_targets(&self) -> bool {
        self.secret.is_some() || self.config_map.is_some()
    }

    /// What it writes, sorted. `None` where its object does not say, so that only a target can show that it belongs to it.
    pub fn targets(&self, producer: &Resource) -> Option<Vec<DataRef>> {
        if !self.names_its_targets() {
            return None;
        }
        let (scope, mut targets) = (scope_of(producer), Vec::new());
        for (kind, names) in [(Kind::Secret, &self.secret), (Kind::ConfigMap, &self.config_map)] {
            let Some(names) = names else { continue };
            let names = names.texts(&scope).ok()?.unwrap_or_default();
            targets.extend(names.into_iter().take(MOST_TARGETS).map(|name| DataRef::new(kind, name)));
        }
        targets.retain(DataRef::can_exist);
        targets.sort();
        targets.dedup();
        Some(targets)
    }

    /// Whether it creates a target that is absent.
    pub fn creates(&self, producer: &Resource) -> bool {
        self.creates.as_ref().is_none_or(|creates| creates.is_true(&scope_of(producer)).unwrap_or(true))
    }

    /// The keys that it writes to a target of this kind. `None` where its object does not list them all.
    pub fn keys(&self, producer: &Resource, kind: Kind) -> Option<Vec<String>> {
        let mut scope = scope_of(producer);
        scope.set("target", expression::map([("kind", kind.title().into())]));
        self.keys.as_ref()?.texts(&scope).ok()?
    }
}

pub(super) fn scope_of(producer: &Resource) -> Variables {
    let mut scope = Variables::new();
    scope.set("self", as_value(producer));
    scope.set("ns", producer.metadata.namespace.as_deref().unwrap_or_default());
    scope
}

/// Its spec, status, labels and annotations are there even if they are empty, so that `has` works on their fields.
pub(super) fn as_value(Resource { metadata, spec, status, .. }: &Resource) -> cel::Value {
    let metadata = expression::map([
        ("name", metadata.name.as_str().into()),
        ("namespace", metadata.namespace.as_deref().unwrap_or_default().into()),
        ("generation", metadata.generation.into()),
        ("labels", expression::fields_of(&metadata.labels)),
        ("annotations", expression::fields_of(&metadata.annotations)),
    ]);
    expression::map([
        ("metadata", metadata),
        ("spec", expression::fields_of(spec)),
        ("status", expression::fields_of(status)),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_declaration_adds_a_kind_changes_one_or_turns_it_off() {
        let declared: Declared =
            "{widgets.example.com: {}, sealedsecrets.bitnami.com: false, certificates.cert-manager.io: {skip: 'true'}}"
                .parse()
                .unwrap();
        let find = |group, kind| declared.iter().find(|known| known.is(group, kind));
        assert!(!find("example.com", "Widget").unwrap().is_built_in);
        assert!(find("bitnami.com", "SealedSecret").is_none());
        assert!(find("cert-manager.io", "Certificate").unwrap().secret.is_some());
        assert_eq!(declared.iter().count(), Declared::default().iter().count());
    }

    #[test]
    fn a_bad_declaration_is_refused_by_its_name() {
        for (declaration, want) in [
            ("a.example.com: {synced: 'self.status.ready =='}", "synced: it is not valid CEL"),
            ("a.example.com: {secret: target.name}", "secret: it uses target"),
            ("a.example.com: {secrets: self.spec.name}", "unknown field `secrets`"),
            ("a.example.com: {synced: true}", "expected a string"),
            ("a.example.com: self.spec.name", "invalid type"),
            ("a: {}", "PLURAL.GROUP"),
            ("A.example.com: {}", "is not a resource"),
        ] {
            let error = declaration.parse::<Declared>().err().unwrap();
            let name = quote(declaration.split(':').next().unwrap());
            assert!(error.contains(&name) && error.contains(want), "{error}");
        }
    }
}
