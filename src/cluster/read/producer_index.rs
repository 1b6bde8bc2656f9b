//! Which producers write which Secrets and ConfigMaps, so that an object with no producer costs no read.
//!
//! It says what to read, and when each producer's spec changed. The rest of a producer's state is taken from the store.

use crate::model::{
    DataRef, ResourceRef, ResourceType, Version,
    rollout::{declared::ProducerKind, state::SpecChange},
    wire::resource::Resource,
};
use std::collections::{HashMap, HashSet};
use tokio::time::Instant;

/// What a watch or a list has shown of one producer.
#[derive(Clone)]
pub struct ProducerSighting {
    /// Empty for a kind that has none.
    pub namespace: String,
    pub name: ResourceRef,
    pub targets: Vec<DataRef>,
    pub version: Option<Version>,
    /// It was stored in that version by this moment.
    pub seen: Instant,
    generation: i64,
    change: SpecChange,
}

impl ProducerSighting {
    pub fn of(kind: &ProducerKind, object: Resource) -> Self {
        Self {
            targets: kind.targets(&object).unwrap_or_default(),
            generation: object.metadata.generation,
            change: SpecChange::of(&object),
            name: kind.of.named(&object.metadata.name),
            namespace: object.metadata.namespace.unwrap_or_default(),
            version: object.metadata.resource_version,
            seen: Instant::now(),
        }
    }
}

#[derive(Default)]
pub struct ProducerIndex {
    namespaces: HashMap<String, Namespace>,
    /// For each kind, the namespaces that the index speaks for.
    covered: HashMap<ResourceType, HashSet<String>>,
}

#[derive(Default)]
struct Namespace {
    by_name: HashMap<ResourceRef, Box<ProducerSighting>>,
    by_target: HashMap<DataRef, Vec<ResourceRef>>,
}

impl ProducerIndex {
    /// Takes what a watch has brought. That is every version, so the first one with a new generation is the change.
    pub fn update(&mut self, mut sighting: ProducerSighting) {
        match self.get(&sighting.namespace, &sighting.name) {
            Some(before) if before.generation == sighting.generation => sighting.change = before.change.clone(),
            _ => sighting.change.version = sighting.version.clone(),
        }
        self.insert(sighting);
    }

    pub fn get(&self, namespace: &str, name: &ResourceRef) -> Option<&ProducerSighting> {
        self.namespaces.get(if name.of.namespaced { namespace } else { "" })?.by_name.get(name).map(Box::as_ref)
    }

    /// When the spec of a producer that has just been read became what it is, if its kind is watched.
    pub fn change(&self, namespace: &str, name: &ResourceRef, read: &Resource) -> Option<SpecChange> {
        match self.get(namespace, name) {
            Some(seen) if seen.generation == read.metadata.generation => Some(seen.change.clone()),
            // The watch has yet to bring the change, and will have the Pod checked again when it does.
            _ if self.covers(&name.of, namespace) => {
                Some(SpecChange { version: read.metadata.resource_version.clone(), ..SpecChange::of(read) })
            }
            _ => None,
        }
    }

    fn insert(&mut self, sighting: ProducerSighting) {
        self.remove(&sighting.namespace, &sighting.name);
        let namespace = self.namespaces.entry(sighting.namespace.clone()).or_default();
        for target in &sighting.targets {
            namespace
                .by_target
                .entry(target.clone())
                .or_insert_with(|| Vec::with_capacity(1))
                .push(sighting.name.clone());
        }
        namespace.by_name.insert(sighting.name.clone(), Box::new(sighting));
    }

    pub fn remove(&mut self, namespace: &str, name: &ResourceRef) {
        let Some(Namespace { by_name, by_target }) = self.namespaces.get_mut(namespace) else { return };
        let targets = by_name.remove(name).map(|sighting| sighting.targets).unwrap_or_default();
        for target in &targets {
            let names = by_target.entry(target.clone()).or_default();
            names.retain(|other| other != name);
            if names.is_empty() {
                by_target.remove(target);
            }
        }
        if by_name.is_empty() {
            self.namespaces.remove(namespace);
        }
    }

    /// Takes all that there is of one kind in these namespaces.
    pub fn replace(&mut self, of: &ResourceType, namespaces: &[String], mut listed: Vec<ProducerSighting>) {
        for sighting in &mut listed {
            let before = self.get(&sighting.namespace, &sighting.name);
            if let Some(before) =
                before.filter(|before| before.generation == sighting.generation && before.generation > 1)
            {
                sighting.change = before.change.clone();
            }
        }
        for namespace in namespaces {
            self.uncover(of, namespace);
        }
        self.cover(of, namespaces);
        let namespaces: HashSet<_> = namespaces.iter().collect();
        listed
            .into_iter()
            .filter(|sighting| namespaces.contains(&sighting.namespace))
            .for_each(|sighting| self.insert(sighting));
    }

    /// Has what the index has of one kind count as all that there is in these namespaces.
    pub fn cover(&mut self, of: &ResourceType, namespaces: &[String]) {
        self.covered.entry(of.clone()).or_default().extend(namespaces.iter().cloned());
    }

    pub fn uncover(&mut self, of: &ResourceType, namespace: &str) {
        if let Some(covered) = self.covered.get_mut(of) {
            covered.remove(namespace);
        }
        let known = self.namespaces.get(namespace).into_iter().flat_map(|known| known.by_name.keys());
        for name in Vec::from_iter(known.filter(|name| name.of == *of).cloned()) {
            self.remove(namespace, &name);
        }
    }

    pub fn uncover_everywhere(&mut self, of: &ResourceType) {
        let namespaces = Vec::from_iter(self.namespaces.keys().cloned());
        for namespace in &namespaces {
            self.uncover(of, namespace);
        }
        self.covered.remove(of);
    }

    pub fn covers(&self, of: &ResourceType, namespace: &str) -> bool {
        self.covered.get(of).is_some_and(|covered| covered.contains(if of.namespaced { namespace } else { "" }))
    }

    pub fn writing<'a>(
        &'a self,
        namespace: &str,
        target: &'a DataRef,
    ) -> impl Iterator<Item = &'a ProducerSighting> + use<'a> {
        let namespaces = [namespace, ""].map(|name| self.namespaces.get(name)).into_iter().flatten();
        namespaces.flat_map(|namespace| {
            let names = namespace.by_target.get(target).into_iter().flatten();
            names.filter_map(|name| namespace.by_name.get(name).map(Box::as_ref))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        needs::catalog::Catalog,
        testing::{at, from, secret},
    };
    use serde_json::json;

    #[test]
    fn a_change_keeps_its_time_and_its_version_through_later_writes_that_leave_the_spec_alone() {
        let kind = Catalog::default().producer("onepassword.com", "OnePasswordItem").unwrap();
        let object = |generation: i64, second: i64| -> Resource {
            let writes = json!([{"time": at(second), "fieldsV1": {"f:spec": {}}}]);
            from(json!({"metadata": {
                "namespace": "n", "name": "a", "generation": generation, "resourceVersion": second.to_string(), "managedFields": writes,
            }}))
        };
        let change = |second: i64| Some(SpecChange { time: at(second), version: second.to_string().parse().ok() });
        let (mut index, name) = (ProducerIndex::default(), kind.of.named("a"));
        assert_eq!(index.change("n", &name, &object(2, 10)), None);
        index.cover(&kind.of, &["n".into()]);
        index.update(ProducerSighting::of(kind, object(2, 10)));
        index.update(ProducerSighting::of(kind, object(2, 20)));
        index.replace(&kind.of, &["n".into()], vec![ProducerSighting::of(kind, object(2, 20))]);
        assert_eq!(index.change("n", &name, &object(2, 20)), change(10));
        assert_eq!(index.change("n", &name, &object(3, 30)), change(30));
    }

    #[test]
    fn a_producer_is_found_only_under_what_it_writes_now() {
        let kind = Catalog::default().producer("cert-manager.io", "Certificate").unwrap();
        let seen = |name, target| {
            ProducerSighting::of(
                kind,
                from(json!({"metadata": {"namespace": "n", "name": name}, "spec": {"secretName": target}})),
            )
        };
        let counts = |index: &ProducerIndex| ["a", "b"].map(|target| index.writing("n", &secret(target)).count());
        let mut index = ProducerIndex::default();
        let (of, own) = (kind.of.clone(), ["n".to_owned()]);
        index.replace(&of, &own, vec![seen("one", "a"), seen("two", "a")]);
        index.replace(&of, &["other".into()], Vec::new());
        assert!(index.covers(&of, "n") && !index.covers(&of, "new"));
        assert_eq!((counts(&index), index.writing("other", &secret("a")).count()), ([2, 0], 0));
        index.insert(seen("one", "b"));
        assert_eq!(counts(&index), [1, 1]);
        index.uncover(&of, "n");
        assert!(index.namespaces.is_empty() && !index.covers(&of, "n"));
    }
}
