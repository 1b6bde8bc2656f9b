//! What the input shows about why an object or a key is missing.

use crate::model::{
    DataRef, Finding, Kind,
    manifests::{
        scene::Scene,
        sources::{Provider, Source},
    },
    names::IGNORE,
    text::{self, quote},
    verdict::finding::Problem,
};
use std::collections::BTreeSet;

impl Scene<'_> {
    /// A finding's sentence, followed by what is known of its cause.
    pub(super) fn explain(&self, finding: &Finding) -> String {
        let mut hints = Vec::new();
        if let Some((object, problem)) = finding.data().zip(finding.problem()) {
            if let Some(why) = self.late(object) {
                return format!("{finding}. It is in the input, but {why}");
            }
            if matches!(problem, Problem::Absent) {
                hints.extend(self.not_created(object).or_else(|| self.elsewhere(object)));
                hints.extend(self.other_kind(object).into_iter().chain(self.operators(object)));
            }
        }
        hints.extend(self.suggestion(finding).map(|near| format!("Did you mean {}?", quote(near))));
        [finding.to_string()].into_iter().chain(hints).collect::<Vec<_>>().join(". ")
    }

    pub(super) fn suggestion(&self, finding: &Finding) -> Option<&str> {
        let object = finding.data()?;
        match finding.problem()? {
            Problem::KeyMissing(key) => text::nearest(key, self.keys_around(object, key)),
            Problem::Absent | Problem::InvalidName => {
                text::nearest(&object.name, self.bundle.names_around(object, self.namespace()))
            }
            _ => None,
        }
    }

    pub(super) fn keys_around(&self, object: &DataRef, key: &str) -> Vec<&str> {
        let written = self.sources(object).into_iter().flat_map(|source| source.content.key_names().around(key));
        let stored = self.stored(object).into_iter().flat_map(|facts| facts.keys.keys().map(String::as_str));
        // A slip such as `password:example` puts a value into a key, and then the key must not be shown.
        let is_key = |key: &&str| key.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        written.chain(stored).filter(is_key).collect()
    }

    pub(super) fn late(&self, object: &DataRef) -> Option<String> {
        let sources = self.bundle.sources(object, self.namespace());
        sources.into_iter().find_map(|source| self.why_missed(source))
    }

    /// Why a source is of no use to this workload, if it is not.
    pub(super) fn why_missed(&self, source: &Source) -> Option<String> {
        let (ours, theirs) = (self.order(), source.order?);
        if source.writer == Provider::Installer && ours.outlasts(theirs) {
            let (name, kind) = (quote(&source.object.name), self.workload.manifest.kind());
            return Some(format!(
                "as a hook with the policy hook-succeeded. Helm deletes {name} before it sends the {kind}"
            ));
        }
        ours.blocks(theirs)
    }

    fn not_created(&self, object: &DataRef) -> Option<String> {
        self.sources(object).into_iter().find_map(|source| match &source.writer {
            Provider::Merger(producer) => Some(format!("{producer} names it, but is set not to create it")),
            Provider::Mount(class) => Some(format!(
                "SecretProviderClass {} creates it only for a Pod that mounts the class, and none does",
                quote(class)
            )),
            Provider::Installer | Provider::Controller => None,
        })
    }

    pub(super) fn elsewhere(&self, object: &DataRef) -> Option<String> {
        let mut others = BTreeSet::new();
        for source in self.bundle.sources(object, None) {
            others.extend(source.namespace.as_deref().filter(|own| Some(*own) != self.namespace()).map(quote));
        }
        let namespace = self.namespace().filter(|_| !others.is_empty())?;
        Some(format!(
            "The input has it in namespace {}, but not in {}",
            text::some_of(others, 3, ", "),
            quote(namespace)
        ))
    }

    fn other_kind(&self, object: &DataRef) -> Option<String> {
        let kind = Kind::ALL.into_iter().find(|kind| *kind != object.kind)?;
        // A chart often gives its Secret and its ConfigMap one name, so one that the Pod reads as well is no sign.
        let other = DataRef::new(kind, &object.name);
        let is_meant = !self.needs.names(&other) && !self.sources(&other).is_empty();
        is_meant.then(|| format!("The input has a {} of that name", kind.title()))
    }

    fn operators(&self, object: &DataRef) -> Option<String> {
        let operators = Some(self.bundle.makers.operators(self.waiter(), object)).filter(|all| !all.is_empty())?;
        Some(format!(
            "It may be created by {}. If so, declare it as expected with --expect {object}. Unlike {IGNORE}, that \
             leaves the gate on for it",
            text::some_of(operators, 3, ", "),
        ))
    }
}
