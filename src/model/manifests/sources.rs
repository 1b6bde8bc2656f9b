//! What a manifest contributes to a Secret or ConfigMap: the object itself, or a controller's promise to write it.

use crate::model::{
    DataRef, Facts, Kind,
    manifests::{
        manifest::{Manifest, items},
        near::Names,
        order::Order,
    },
    needs::catalog::Catalog,
    rollout::declared::Declared,
    text,
    verdict::facts::{Key, Placeholder},
    wire::{refs::is_object_name, resource::Resource},
};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

/// A key that a controller will write.
pub const FILLED: Key = Key { empty: false, binary: false };

#[derive(Clone)]
pub struct Source {
    pub object: DataRef,
    /// `None` for one that may be in any namespace.
    pub namespace: Option<String>,
    /// `None` for what is there before the release begins.
    pub order: Option<Order>,
    pub order_in_an_upgrade: Option<Order>,
    pub writer: Provider,
    pub content: Rc<Provided>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Provider {
    /// The manifest is the object itself.
    Installer,
    Controller,
    /// This producer writes to an object that exists, and does not create one.
    Merger(String),
    /// The SecretProviderClass of this name, whose Secrets are created when a Pod mounts it.
    Mount(String),
}

/// There is no field that could hold a key's value.
#[derive(Default)]
pub struct Provided {
    pub keys: BTreeMap<String, Key>,
    /// Whether it will get keys that cannot be known yet.
    pub is_open: bool,
    /// For `wait-for` to look at.
    pub annotations: BTreeMap<String, String>,
    pub placeholder: Option<Placeholder>,
    key_names: OnceCell<Names>,
}

impl Provided {
    /// `None` stands for keys that are not known.
    fn of(keys: Option<impl IntoIterator<Item = impl Into<String>>>) -> Rc<Self> {
        let is_open = keys.is_none();
        let keys = keys.into_iter().flatten().map(|key| (key.into(), FILLED)).collect();
        Rc::new(Self { keys, is_open, ..Self::default() })
    }

    pub fn key_names(&self) -> &Names {
        self.key_names.get_or_init(|| Names::new(self.keys.keys().map(String::as_str)))
    }
}

impl Source {
    /// An object that every namespace has, or will get from something that is not in the input.
    pub fn given(object: DataRef, keys: Option<Vec<&str>>) -> Self {
        Self {
            object,
            namespace: None,
            order: None,
            order_in_an_upgrade: None,
            writer: Provider::Controller,
            content: Provided::of(keys),
        }
    }
}

/// `namespace` is the one that the manifest would be applied to.
pub fn of(manifest: &Manifest, namespace: Option<&str>, order: Order, catalog: &Catalog) -> Vec<Source> {
    let (order, order_in_an_upgrade) = (Some(order), Some(Order::of(manifest, true)));
    let source = |object, writer, content| Source {
        object,
        namespace: namespace.map(String::from),
        order,
        order_in_an_upgrade,
        writer,
        content,
    };
    let mut sources = Vec::new();
    if let Some(object) = manifest.object() {
        sources.push(source(object, Provider::Installer, Rc::new(written(manifest).unwrap_or_default())));
    } else if let Some(kind) = catalog.producer(manifest.group(), manifest.kind()) {
        let [labels, annotations] = ["labels", "annotations"].map(|field| &manifest.0["metadata"][field]);
        let metadata =
            json!({"name": manifest.name(), "namespace": namespace, "labels": labels, "annotations": annotations});
        let producer =
            Resource::deserialize(json!({"metadata": metadata, "spec": manifest.0["spec"]})).unwrap_or_default();
        for object in kind.targets(&producer).into_iter().flatten() {
            let writer =
                if kind.creates(&producer) { Provider::Controller } else { Provider::Merger(manifest.titled()) };
            let content = Provided::of(kind.keys(&producer, object.kind));
            let namespace = namespace.filter(|_| kind.of.namespaced).map(String::from);
            sources.push(Source { namespace, ..source(object, writer, content) });
        }
    } else if (manifest.group(), manifest.kind()) == ("secrets-store.csi.x-k8s.io", "SecretProviderClass") {
        for synced in items(&manifest.0["spec"]["secretObjects"]) {
            let Some(name) = synced["secretName"].as_str() else { continue };
            let keys = items(&synced["data"]).iter().filter_map(|entry| entry["key"].as_str());
            let writer = Provider::Mount(text::shorten(manifest.name(), 256));
            sources.push(source(DataRef::new(Kind::Secret, name), writer, Provided::of(Some(keys))));
        }
    } else {
        for (name, keys) in certificates(manifest) {
            sources.push(source(
                DataRef::new(Kind::Secret, name),
                Provider::Controller,
                Provided::of(Some(keys.iter().copied())),
            ));
        }
    }
    if let [original] = &sources[..] {
        let copy = |namespace| Source { namespace, writer: Provider::Controller, ..original.clone() };
        let copies: Vec<_> = copied_to(manifest).into_iter().map(copy).collect();
        sources.extend(copies);
    }
    sources
}

/// The Secrets that an annotation asks OpenShift or cert-manager for, each with its keys.
fn certificates(manifest: &Manifest) -> Vec<(&str, &[&str])> {
    const KEYS: [&str; 3] = ["tls.crt", "tls.key", "ca.crt"];
    let (spec, mut found) = (&manifest.0["spec"], Vec::new());
    for stage in ["alpha", "beta"].into_iter().filter(|_| manifest.kind() == "Service") {
        let name = manifest.annotation(&format!("service.{stage}.openshift.io/serving-cert-secret-name"));
        found.extend(name.map(|name| (name, &KEYS[..2])));
    }
    let marks = ["cert-manager.io/issuer", "cert-manager.io/cluster-issuer", "kubernetes.io/tls-acme"];
    if marks.into_iter().any(|mark| manifest.annotation(mark).is_some_and(|value| value != "false")) {
        let of_an_ingress = items(&spec["tls"]).iter().map(|tls| &tls["secretName"]);
        let listed = items(&spec["listeners"]).iter().flat_map(|listener| items(&listener["tls"]["certificateRefs"]));
        let names = of_an_ingress.chain(listed.map(|reference| &reference["name"])).filter_map(Value::as_str);
        found.extend(names.map(|name| (name, &KEYS[..])));
    }
    found
}

/// What a Secret or ConfigMap has once it is applied, and once the controllers that it asks for have filled it.
fn written(manifest: &Manifest) -> Option<Provided> {
    let entries = |fields: &[&str]| -> Value {
        let entries = fields.iter().filter_map(|field| manifest.0[field].as_object()).flatten();
        entries.map(|(key, value)| (key.clone(), if value.is_null() || value == "" { "" } else { "x" })).collect()
    };
    let texts = |field: &str| -> BTreeMap<String, String> {
        let entries = manifest.0["metadata"][field].as_object().into_iter().flatten();
        entries.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned()))).collect()
    };
    let secret_type = (manifest.kind() == "Secret").then(|| manifest.text("/type").unwrap_or("Opaque"));
    let annotations = texts("annotations");
    let stored = json!({
        "metadata": {"uid": "", "resourceVersion": "1", "annotations": annotations, "labels": texts("labels")},
        "type": secret_type,
        "data": entries(&["data", "stringData"]),
        "binaryData": entries(&["binaryData"]),
    });
    let Facts { mut keys, placeholder, .. } =
        Facts::parse(stored.to_string().as_bytes(), &[], Declared::default()).ok()?;
    // The generator's other types, such as an SSH key pair, bring keys that the annotations do not list.
    let mut is_open = manifest.annotation("secret-generator.v1.mittwald.de/type").is_some_and(|kind| kind != "string");
    let placeholder = match placeholder {
        Some(Placeholder::Unfilled(unfilled)) => {
            is_open |= unfilled.keys.is_none();
            keys.extend(unfilled.keys.into_iter().flatten().map(|key| (key, FILLED)));
            None
        }
        _ if secret_type == Some("kubernetes.io/service-account-token") => {
            keys.extend(["token", "ca.crt", "namespace"].map(|key| (key.to_owned(), FILLED)));
            None
        }
        blank => blank,
    };
    Some(Provided { keys, is_open, placeholder, annotations, key_names: OnceCell::new() })
}

/// Where Reflector or kubernetes-replicator will create copies of the object that a manifest is or produces.
fn copied_to(manifest: &Manifest) -> Vec<Option<String>> {
    let holders = ["/metadata", "/spec/secretTemplate", "/spec/template/metadata", "/spec/target/template/metadata"];
    let mark = |key: &str| holders.iter().find_map(|at| manifest.0.pointer(at)?["annotations"][key].as_str());
    let reflector = |key: &str| mark(&format!("reflector.v1.k8s.emberstack.com/reflection-{key}"));
    let is_on = |key| reflector(key).is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let reflected = (is_on("allowed") && is_on("auto-enabled")).then(|| {
        let mut lists = ["auto-namespaces", "allowed-namespaces"].into_iter().filter_map(reflector);
        lists.find(|list| !list.is_empty()).unwrap_or(".*")
    });
    let by_label = mark("replicator.v1.mittwald.de/replicate-to-matching").map(|_| ".*");
    let lists = [reflected, mark("replicator.v1.mittwald.de/replicate-to"), by_label].into_iter().flatten();
    let entries = lists.flat_map(|list| list.split(',')).map(str::trim).filter(|entry| !entry.is_empty());
    // An entry that is not a plain name is a regular expression, which is taken to match.
    BTreeSet::from_iter(entries).into_iter().map(|entry| is_object_name(entry).then(|| entry.into())).collect()
}
