//! A set of manifests, reduced to what a forecast needs.
//!
//! A manifest takes tens of times its size as a tree of values. So each is dropped as soon as it has been read, and a
//! workload is kept as text until its turn comes.

use crate::model::{
    DataRef, Kind,
    manifests::{
        custom,
        expected::Assumed,
        makers::{self, Makers},
        manifest::{Manifest, Template, items},
        namers::Namers,
        near::Names,
        order::Order,
        rbac::Rbac,
        scoped::ByNamespace,
        sources::{self, Provider, Source},
        validate,
    },
    needs::{catalog::Catalog, origin::Origin},
    text::quote,
};
use serde_json::Value;
use std::collections::{BTreeSet, HashMap};

/// Takes the manifests one at a time.
pub struct Builder {
    /// For manifests that name none. `None` where it is not known, so that they match every namespace.
    namespace: Option<String>,
    upgrading: bool,
    catalog: Catalog,
    /// With the source that stands for all that they cover.
    expected: (Vec<Assumed>, Source),
    namers: Namers,
    workloads: Vec<Kept>,
    sources: ByNamespace<DataRef, Source>,
    /// The SecretProviderClasses in the input, and those that its workloads mount.
    classes: ByNamespace<String, ()>,
    mounted: ByNamespace<String, ()>,
    rbac: Rbac,
}

struct Kept {
    json: Box<str>,
    namespace: Option<String>,
    accounts: BTreeSet<String>,
}

/// What became of one manifest.
pub struct Added {
    pub is_workload: bool,
    pub warnings: Vec<String>,
}

pub struct Bundle {
    input: Builder,
    names: HashMap<Kind, Names>,
    pub(super) makers: Makers,
}

pub struct Workload {
    pub(super) index: usize,
    pub manifest: Manifest,
    pub namespace: Option<String>,
    pub(super) origin: Origin,
    /// A custom resource may have several.
    pub pods: Vec<Pods>,
}

/// One sort of Pod that a workload makes.
pub struct Pods {
    pub template: Template,
    /// The path of a template that is only a part of the Pods, so that what it lacks is no proof of a hold.
    pub(super) partial: Option<String>,
    /// The SecretProviderClasses that it mounts.
    pub(super) classes: Vec<String>,
}

impl Builder {
    /// `upgrading` is whether an earlier release may be in the cluster. `expected` will be there, with any keys.
    pub fn new(namespace: Option<&str>, upgrading: bool, expected: Vec<Assumed>, catalog: Catalog) -> Self {
        let root_ca = Source::given(DataRef::new(Kind::ConfigMap, "kube-root-ca.crt"), Some(vec!["ca.crt"]));
        let mut sources = ByNamespace::default();
        sources.insert(root_ca.object.clone(), None, root_ca);
        Self {
            namespace: namespace.map(Into::into),
            upgrading,
            catalog,
            expected: (expected, Source::given(DataRef::new(Kind::Secret, ""), None)),
            namers: Namers::default(),
            workloads: Vec::new(),
            sources,
            classes: ByNamespace::default(),
            mounted: ByNamespace::default(),
            rbac: Rbac::new(),
        }
    }

    pub fn add(&mut self, manifest: &Manifest) -> Result<Added, String> {
        let mut warnings = validate::object(manifest)?;
        let namespace = manifest.namespace().or(self.namespace.as_deref());
        // It is copied into every index entry, so it has to be short.
        if let Some(long) = namespace.filter(|namespace| namespace.len() > 253) {
            return Err(format!("{} is not a valid namespace", quote(long)));
        }
        let order = Order::of(manifest, self.upgrading);
        let sources = sources::of(manifest, namespace, order, &self.catalog);
        let is_understood = !sources.is_empty();
        for source in sources {
            self.sources.insert(source.object.clone(), source.namespace.clone().as_deref(), source);
        }
        if manifest.kind() == "SecretProviderClass" {
            self.classes.insert(manifest.name().into(), namespace, ());
        }
        self.rbac.add(manifest, namespace);

        let all = pods(manifest, Some(&mut warnings))?;
        for pods in &all {
            validate::rendered(manifest, &pods.template)?;
            pods.classes.iter().for_each(|class| self.mounted.insert(class.clone(), namespace, ()));
        }
        if !is_understood && all.iter().all(|pods| pods.partial.is_some()) {
            self.namers.add(manifest, namespace, order, !all.is_empty());
        }
        if !all.is_empty() {
            let accounts = all.iter().map(|pods| makers::account_of(&pods.template).to_owned()).collect();
            let (json, namespace) = (manifest.0.to_string().into(), namespace.map(Into::into));
            self.workloads.push(Kept { json, namespace, accounts });
        }
        Ok(Added { is_workload: !all.is_empty(), warnings })
    }

    pub fn finish(self) -> Result<Bundle, String> {
        let mut makers = Makers::default();
        for (index, kept) in self.workloads.iter().enumerate() {
            let namespace = kept.namespace.as_deref();
            let creators = kept.accounts.iter().filter(|account| makers.add_account(&self.rbac, account, namespace));
            if creators.count() > 0 {
                let workload = kept.open(index)?;
                // Each template would be indexed by the words of them all, so only the first is.
                workload
                    .pods
                    .iter()
                    .take(1)
                    .for_each(|it| makers.add(index, &workload.manifest, &it.template, namespace));
            }
        }
        let names = |kind| Names::new(self.sources.keys().filter(|it| it.kind == kind).map(|it| it.name.as_str()));
        let names = Kind::ALL.map(|kind| (kind, names(kind))).into();
        Ok(Bundle { input: self, names, makers })
    }
}

impl Kept {
    fn open(&self, index: usize) -> Result<Workload, String> {
        let manifest = Manifest(serde_json::from_str(&self.json).map_err(|_| "it nests too deeply")?);
        Ok(Workload {
            index,
            pods: pods(&manifest, None)?,
            origin: manifest.origin(),
            manifest,
            namespace: self.namespace.clone(),
        })
    }
}

impl Bundle {
    /// In the order in which they were added.
    pub fn workloads(&self) -> impl Iterator<Item = Result<Workload, String>> {
        self.input.workloads.iter().enumerate().map(|(index, kept)| kept.open(index))
    }

    pub(super) fn order_of(&self, workload: &Workload) -> Order {
        Order::of(&workload.manifest, self.input.upgrading)
    }

    pub(super) fn sources(&self, object: &DataRef, namespace: Option<&str>) -> Vec<&Source> {
        let (patterns, given) = &self.input.expected;
        let expected = patterns.iter().any(|pattern| pattern.covers(object)).then_some(given);
        expected.into_iter().chain(self.input.sources.get(object, namespace)).collect()
    }

    pub(super) fn catalog(&self) -> &Catalog {
        &self.input.catalog
    }

    pub(super) fn namers(&self) -> &Namers {
        &self.input.namers
    }

    pub(super) fn creates(&self, source: &Source, namespace: Option<&str>) -> bool {
        match &source.writer {
            Provider::Installer | Provider::Controller => true,
            Provider::Merger(_) => false,
            Provider::Mount(class) => self.input.mounted.has(class, namespace),
        }
    }

    pub(super) fn has_class(&self, name: &String, namespace: Option<&str>) -> bool {
        self.input.classes.has(name, namespace)
    }

    /// The names in the namespace that are worth comparing with the object's.
    pub(super) fn names_around(&self, object: &DataRef, namespace: Option<&str>) -> Vec<&str> {
        let mut names = self.names[&object.kind].around(&object.name);
        names.retain(|name| self.input.sources.has(&DataRef::new(object.kind, *name), namespace));
        names
    }
}

/// `warnings` gets what is wrong with the templates of a custom resource.
fn pods(manifest: &Manifest, mut warnings: Option<&mut Vec<String>>) -> Result<Vec<Pods>, String> {
    if let Some(template) = manifest.template()? {
        let specs = ["/spec/jobTemplate/spec/template/spec", "/spec/template/spec", "/spec"];
        let classes = specs.iter().find_map(|spec| manifest.0.pointer(spec)).map(classes).unwrap_or_default();
        return Ok(vec![Pods { template, partial: None, classes }]);
    }
    let mut all = Vec::new();
    for found in custom::find(manifest) {
        let template = found.template();
        if let Some(warnings) = &mut warnings {
            warnings.extend(found.misspelt_fields());
            let failure = template.as_ref().err().filter(|_| found.is_whole);
            warnings.extend(failure.map(|cause| format!("its Pod template was not checked: {cause}")));
        }
        let (classes, partial) = (classes(found.spec), (!found.is_whole).then_some(found.path));
        all.extend(template.map(|template| Pods { template, partial, classes }));
    }
    Ok(all)
}

fn classes(spec: &Value) -> Vec<String> {
    let volumes = items(&spec["volumes"]).iter();
    volumes.filter_map(|it| it["csi"]["volumeAttributes"]["secretProviderClass"].as_str()).map(Into::into).collect()
}
