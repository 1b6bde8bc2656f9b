//! The custom resources in the input whose operators probably make a Secret or ConfigMap, going by its name.
//!
//! An operator takes the name from its resource's spec, or builds it on that resource's own name.

use crate::model::{
    manifests::{manifest::Manifest, order::Order, scoped::ByNamespace},
    wire::refs::is_object_name,
};
use serde_json::Value;
use std::{collections::BTreeSet, rc::Rc};

pub struct Namer {
    pub title: String,
    pub order: Order,
}

#[derive(Default)]
pub struct Namers {
    by_name: ByNamespace<String, Rc<Namer>>,
    by_word: ByNamespace<String, Rc<Namer>>,
}

impl Manifest {
    pub fn is_custom(&self) -> bool {
        self.group().contains('.') && !self.group().ends_with(".k8s.io")
    }

    /// Whether it is a HelmRelease, an Application or the like, whose workloads are not in the input.
    pub fn installs_others(&self) -> bool {
        const SOURCES: [&str; 5] = ["/chart", "/chartRef", "/sourceRef", "/source/repoURL", "/sources/0/repoURL"];
        let specs = [&self.0["spec"], &self.0["spec"]["template"]["spec"]];
        self.is_custom() && specs.iter().any(|spec| SOURCES.iter().any(|source| spec.pointer(source).is_some()))
    }
}

impl Namers {
    /// The spec of one that has Pod templates names what those read, so then only its own name counts.
    pub fn add(&mut self, manifest: &Manifest, namespace: Option<&str>, order: Order, has_templates: bool) {
        let spec = &manifest.0["spec"];
        let mut fields = spec.as_object().into_iter().flatten().map(|(field, _)| field.to_lowercase());
        // A monitor, a route or an autoscaler is named after its workload, and makes nothing for it.
        let points_at_workloads =
            |field: String| ["selector", "targetref", "routes", "hosts"].iter().any(|it| field.ends_with(it));
        if !manifest.is_custom() || fields.any(points_at_workloads) {
            return;
        }
        let namer = Rc::new(Namer { title: manifest.titled(), order });
        if is_object_name(manifest.name()) {
            self.by_name.insert(manifest.name().into(), namespace, namer.clone());
        }
        if !has_templates && !manifest.installs_others() {
            let (mut words, mut names_a_namespace) = (BTreeSet::new(), false);
            collect(spec, &mut words, &mut names_a_namespace);
            for word in words {
                self.by_word.insert(word.into(), namespace.filter(|_| !names_a_namespace), namer.clone());
            }
        }
    }

    /// Those that spell this name out, and then those whose own name it has or begins with, the longest first.
    pub fn of(&self, name: &str, namespace: Option<&str>) -> Vec<&Namer> {
        let mut found = Vec::from_iter(self.by_word.get(&name.to_owned(), namespace));
        let ends = [name.len()].into_iter().chain(name.rmatch_indices(['-', '.']).map(|(at, _)| at));
        for end in ends {
            found.extend(self.by_name.get(&name[..end].to_owned(), namespace));
        }
        found.into_iter().map(Rc::as_ref).collect()
    }
}

fn collect<'a>(value: &'a Value, words: &mut BTreeSet<&'a str>, names_a_namespace: &mut bool) {
    match value {
        Value::String(text) if is_object_name(text) => drop(words.insert(text)),
        Value::Array(items) => items.iter().for_each(|item| collect(item, words, names_a_namespace)),
        Value::Object(fields) => {
            for (field, value) in fields {
                *names_a_namespace |= field.to_lowercase().contains("namespace");
                collect(value, words, names_a_namespace);
            }
        }
        _ => {}
    }
}
