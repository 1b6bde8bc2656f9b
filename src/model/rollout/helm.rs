//! Looks ahead in a Helm release record, for the objects that Helm is about to change.
//!
//! A record holds secret values, and any tenant can forge one. So its size is limited, nothing in it reaches an error,
//! and all that comes out is the specs of the few objects that a Pod depends on.

use crate::model::{
    DataRef, ResourceRef,
    needs::catalog::Catalog,
    wire::{
        refs::is_object_name,
        resource::{MOST_VALUES, Resource, Write},
    },
};
use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::read::GzDecoder;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use std::{collections::BTreeMap, io::Read, sync::Arc};

pub const MOST_UNPACKED_BYTES: u64 = 16 << 20;
/// A larger document is passed over. etcd would hardly store it, and parsing it would take a hundred times its size.
const MOST_DOCUMENT_BYTES: usize = 256 << 10;
/// Of the documents of a kind that is of interest, together. A record with more is passed over.
const MOST_PARSED_BYTES: usize = 2 << 20;
/// Each takes a read, and is kept while a Pod waits for it.
const MOST_OBJECTS: usize = 64;

/// The latest revision of a release.
#[derive(Clone, Debug)]
pub struct HelmRelease {
    pub record: DataRef,
    pub created: Timestamp,
    /// `None` once the release is no longer pending, and everything has been sent.
    pub changes: Option<Vec<HelmChange>>,
}

/// An object whose spec, labels or annotations this revision changes.
#[derive(Clone, Debug)]
pub struct HelmChange {
    pub name: ResourceRef,
    /// The Pod's object that it writes. One that `wait-for` names may write none.
    pub target: Option<DataRef>,
    new: Spec,
    old: Option<Spec>,
}

/// What a Pod depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Interest {
    pub namespace: String,
    /// Its Secrets and ConfigMaps, sorted. It is empty where producers are not waited for.
    pub data: Vec<DataRef>,
    /// What its `wait-for` names and the producers that it is known to have, each with its kind. A producer comes with
    /// the object that it writes.
    pub named: Vec<(ResourceRef, String, Option<DataRef>)>,
}

/// An object's spec, labels and annotations as JSON text, which is far smaller than a tree.
type Spec = Arc<str>;

/// The objects of interest in one record, each with the Pod's object that it writes.
pub type Specs = BTreeMap<ResourceRef, (Option<DataRef>, Spec)>;

impl Interest {
    /// Takes the JSON of a record's Secret. `None` means that it is not a record that can be read.
    pub fn find_in(&self, secret: &[u8], catalog: &Catalog) -> Option<Specs> {
        let manifest = manifest(secret)?;
        let producers = catalog.served.iter().filter(|served| catalog.producers.find(&served.of).is_some());
        let kinds =
            Vec::from_iter(producers.map(|served| &served.kind).chain(self.named.iter().map(|(_, kind, _)| kind)));
        // Searching is far quicker than parsing, and most documents are of no interest.
        let names_a_kind = |line: &str| line.contains("kind") && kinds.iter().any(|kind| line.contains(*kind));
        let may_matter = |document: &&str| document.len() <= MOST_DOCUMENT_BYTES && document.lines().any(names_a_kind);
        let documents: Vec<_> = manifest.split("\n---").filter(may_matter).collect();
        let is_small = documents.iter().map(|document| document.len()).sum::<usize>() <= MOST_PARSED_BYTES;
        let found = documents.into_iter().filter_map(|document| self.find_in_document(document, catalog));
        is_small.then(|| found.take(MOST_OBJECTS).collect())
    }

    fn find_in_document(&self, document: &str, catalog: &Catalog) -> Option<(ResourceRef, (Option<DataRef>, Spec))> {
        let options = serde_saphyr::options! {
            duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
            legacy_octal_numbers: true,
            // Aliases could otherwise multiply a document's size.
            budget: serde_saphyr::budget! { max_nodes: MOST_VALUES, max_total_scalar_bytes: 2 * document.len() },
        };
        let value: Value = serde_saphyr::from_str_with_options(document, options).ok()?;
        let (version, kind) = (value["apiVersion"].as_str()?, value["kind"].as_str()?);
        let group = version.split_once('/').map_or("", |(group, _)| group);
        let mut object = Resource::deserialize(&value).ok().filter(|object| is_object_name(&object.metadata.name))?;
        let namespace = object.metadata.namespace.take().filter(|namespace| !namespace.is_empty());
        object.metadata.namespace = Some(self.namespace.clone());
        let produced = catalog.producer(group, kind).and_then(|producer| {
            let target =
                producer.targets(&object)?.into_iter().find(|target| self.data.binary_search(target).is_ok())?;
            Some((producer.of.named(&object.metadata.name), Some(target)))
        });
        let named = self.named.iter().find(|(name, its_kind, _)| {
            name.of.group == group && its_kind == kind && name.name == object.metadata.name
        });
        let (name, target) = produced.or_else(|| named.map(|(name, _, target)| (name.clone(), target.clone())))?;
        let is_here = !name.of.namespaced || namespace.is_none_or(|other| other == self.namespace);
        is_here.then(|| (name, (target, comparable(&object).to_string().into())))
    }
}

fn comparable(object: &Resource) -> Value {
    json!({"spec": object.spec, "labels": object.metadata.labels, "annotations": object.metadata.annotations})
}

/// The key `release` holds gzipped JSON under two layers of base64: the Secret's and Helm's own.
fn manifest(secret: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Secret {
        data: Data,
    }
    #[derive(Deserialize)]
    struct Data {
        release: String,
    }
    #[derive(Deserialize)]
    struct Release {
        manifest: String,
    }
    let once = BASE64_STANDARD.decode(serde_json::from_slice::<Secret>(secret).ok()?.data.release).ok()?;
    let mut json = Vec::new();
    GzDecoder::new(&BASE64_STANDARD.decode(once).ok()?[..]).take(MOST_UNPACKED_BYTES).read_to_end(&mut json).ok()?;
    // One that was cut off at the limit is not valid JSON.
    Some(serde_json::from_slice::<Release>(&json).ok()?.manifest)
}

/// Comparing records with each other, and not with the cluster, avoids the fields that the API fills in. There is more
/// than one `earlier` record where the last release failed, and may not have applied its own.
pub fn changes(latest: &Specs, earlier: &[Arc<Specs>]) -> Vec<HelmChange> {
    let change = |(name, (target, new)): (&ResourceRef, &(Option<DataRef>, Spec))| {
        let mut before = earlier.iter().map(|specs| specs.get(name).map(|(_, old)| old));
        let old = if earlier.is_empty() { None } else { before.find(|old| *old != Some(new))? };
        Some(HelmChange { name: name.clone(), target: target.clone(), new: new.clone(), old: old.cloned() })
    };
    latest.iter().filter_map(change).collect()
}

impl HelmChange {
    /// Whether the stored object shows that the writer of `by` has applied it, in a release that began at `began`.
    pub fn is_applied(&self, live: &Resource, by: &Write, began: Timestamp) -> bool {
        let parse = |spec: &Spec| serde_json::from_str::<Value>(spec).unwrap_or_default();
        let (new, old) = (parse(&self.new), self.old.as_ref().map(parse));
        // Where the change only removes fields, the old object has all of the new spec too.
        let stored = comparable(live);
        let is_still_old = old.is_some_and(|old| !contains(&new, &old) && contains(&stored, &old));
        let written = live.metadata.managed_fields.latest(|write| write.is_by_the_same_tool(by));
        written >= Some(began) || (contains(&stored, &new) && !is_still_old)
    }
}

fn contains(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (_, Value::Null) => true,
        (Value::Object(_), Value::Object(fields)) => fields.iter().all(|(key, part)| contains(&whole[key], part)),
        (Value::Array(all), Value::Array(parts)) => {
            all.len() == parts.len() && all.iter().zip(parts).all(|(whole, part)| contains(whole, part))
        }
        _ => whole == part,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        ResourceType,
        manifests::catalog::assumed,
        testing::{at, from, secret},
    };
    use flate2::{Compression, write::GzEncoder};
    use serde_json::json;
    use std::io::Write as _;

    fn record(manifest: &str) -> Vec<u8> {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(json!({"config": {"password": "MARKED"}, "manifest": manifest}).to_string().as_bytes()).unwrap();
        let release = BASE64_STANDARD.encode(BASE64_STANDARD.encode(gzip.finish().unwrap()));
        json!({"data": {"release": release}}).to_string().into()
    }

    fn interest() -> Interest {
        let job = (ResourceType::namespaced("batch", "jobs").named("migrate"), "Job".into(), None);
        Interest { namespace: "n".into(), data: vec![secret("s")], named: vec![job] }
    }

    fn find_in(record: &[u8]) -> Option<Specs> {
        interest().find_in(record, &assumed(Default::default()))
    }

    fn specs(spec: &str) -> Arc<Specs> {
        let manifest = format!(
            "---\n# Source: a\napiVersion: bitnami.com/v1alpha1\nkind: SealedSecret\nmetadata: {{name: s}}\nspec: {spec}\n"
        );
        Arc::new(find_in(&record(&manifest)).unwrap())
    }

    #[test]
    fn only_what_the_pod_depends_on_comes_out_of_a_record() {
        let documents = [
            "apiVersion: v1\nkind: Secret\nmetadata: {name: s}\nstringData: {a: MARKED Certificate}",
            "apiVersion: cert-manager.io/v1\nkind: Certificate\nmetadata: {name: a}\nspec: {secretName: other, a: MARKED}",
            "apiVersion: cert-manager.io/v1\nkind: Certificate\nmetadata: {name: b, namespace: elsewhere}\nspec: {secretName: s}",
            "apiVersion: cert-manager.io/v1\nkind: Certificate\nmetadata: {name: ../c}\nspec: {secretName: s}",
            "kind: Certificate\n  MARKED: [",
            r#"{"apiVersion": "cert-manager.io/v1", "kind": "Certificate", "metadata": {"name": "d"}, "spec": {"secretName": "s"}}"#,
            "apiVersion: batch/v1\nkind: Job\nmetadata:\n  name: migrate\n  creationTimestamp: null\nspec: {}",
        ];
        let found = find_in(&record(&documents.join("\n---\n"))).unwrap();
        assert_eq!(
            Vec::from_iter(found.keys().map(ToString::to_string)),
            ["jobs.batch/migrate", "certificates.cert-manager.io/d"]
        );
        assert!(!format!("{found:?}").contains("MARKED"));
    }

    #[test]
    fn a_record_that_is_corrupt_or_too_large_is_passed_over() {
        let whole = record("");
        let garbled =
            json!({"data": {"release": BASE64_STANDARD.encode(BASE64_STANDARD.encode("not gzip"))}}).to_string();
        let bomb = record(&" ".repeat(MOST_UNPACKED_BYTES as usize));
        let crowded = record(&format!("kind: Certificate\n# {}\n---\n", "x".repeat(1000)).repeat(3000));
        for bad in [&whole[..whole.len() - 9], garbled.as_bytes(), b"{}", &bomb, &crowded] {
            assert!(find_in(bad).is_none());
        }
    }

    #[test]
    fn a_document_that_would_take_far_more_memory_than_its_size_is_passed_over() {
        let aliased = format!("{{a: &a {}, b: [{}]}}", "x".repeat(10_000), "*a, ".repeat(50));
        let wide = format!("[{}]", "{a: 0}, ".repeat(MOST_VALUES));
        assert_eq!([&aliased, &wide, "{a: &a x, b: *a}"].map(|spec| specs(spec).len()), [0, 0, 1]);
    }

    #[test]
    fn a_change_is_one_from_any_record_that_may_be_the_one_in_the_cluster() {
        let count =
            |earlier: &[&str]| changes(&specs("{a: 2}"), &Vec::from_iter(earlier.iter().map(|spec| specs(spec)))).len();
        assert_eq!([count(&["{a: 2}"]), count(&["{a: 1}"]), count(&["{a: 2}", "{a: 1}"]), count(&[])], [0, 1, 1, 1]);
    }

    #[test]
    fn a_changed_label_or_annotation_is_a_change() {
        let with = |metadata: &str| {
            let manifest =
                format!("apiVersion: bitnami.com/v1alpha1\nkind: SealedSecret\nmetadata: {{name: s, {metadata}}}");
            Arc::new(find_in(&record(&manifest)).unwrap())
        };
        for field in ["labels", "annotations"] {
            let found = changes(&with(&format!("{field}: {{a: new}}")), &[with(&format!("{field}: {{a: old}}"))]);
            let is_applied = |value| {
                let live = from(json!({"metadata": {field: {"a": value, "added": "by another"}}}));
                found[0].is_applied(&live, &Write::default(), at(10))
            };
            assert_eq!([is_applied("old"), is_applied("new")], [false, true], "{field}");
        }
    }

    #[test]
    fn a_change_is_applied_once_helm_has_written_the_object_or_it_has_the_new_spec() {
        for (old, new, live, written, want) in [
            ("{a: 1}", "{a: 2}", json!({"a": 1}), 9, false),
            ("{a: 1}", "{a: 2}", json!({"a": "normalised"}), 10, true),
            ("{a: 1}", "{a: 2}", json!({"a": 2, "defaulted": 0}), 9, true),
            ("{a: 1, b: 1}", "{a: 1}", json!({"a": 1, "b": 1}), 9, false),
            ("{a: 1, b: 1}", "{a: 1}", json!({"a": 1}), 9, true),
            ("{a: 1}", "{a: 1, b: 1}", json!({"a": 1, "b": 1}), 9, true),
        ] {
            let object =
                from(json!({"metadata": {"managedFields": [{"manager": "helm", "time": at(written)}]}, "spec": live}));
            assert_eq!(
                changes(&specs(new), &[specs(old)])[0].is_applied(
                    &object,
                    &object.metadata.managed_fields.all[0],
                    at(10)
                ),
                want,
                "{old} {new} {live}"
            );
        }
    }
}
