//! Everything that one Pod asks of the cluster: the [`references`] in its spec, the expectations in its
//! [`annotations`], and the [`policy`] that says how long it waits. Its [`origin`] is what made it, and the [`catalog`]
//! says which other resources it may wait for. Some objects are [`ignored`], and its namespace can set [`defaults`].
//! This directory uses only `wire`.

pub mod annotations;
pub mod catalog;
pub mod defaults;
pub mod ignored;
pub mod origin;
pub mod policy;
pub mod references;

use crate::model::{
    DataRef, Directives, names,
    needs::{
        annotations::{AnnotationMatch, WantedCondition},
        references::{Place, Use},
    },
    wire::pod::PodSpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use std::collections::BTreeMap;

/// The most distinct objects that refgate checks for one Pod. A kubelet opens a watch for each.
pub const MAX_OBJECTS: usize = 2000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Needs {
    /// Sorted by object. Empty where there are too many.
    pub objects: Vec<Need>,
    pub too_many: bool,
    /// Without the lists of Secrets and ConfigMaps, which have gone into `objects`.
    pub directives: Directives,
    pub mount_creates_secrets: bool,
    /// It has another scheduling gate, or is in a gang. What it lacks may then be made only once refgate has let it go.
    pub keeps_others_waiting: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Need {
    pub object: DataRef,
    pub uses: Vec<Use>,
    /// The conditions from `wait-for`, if it names the object.
    pub expected: Option<Vec<WantedCondition>>,
}

impl Needs {
    pub fn of(meta: &ObjectMeta, spec: &PodSpec) -> Self {
        let mut directives = Directives::read(meta);
        let mut ignored = std::mem::take(&mut directives.ignore);
        ignored.extend(ignored::Pattern::made_after_scheduling(meta));
        let found = references::find(spec);
        let mut objects: BTreeMap<DataRef, (Vec<Use>, Option<Vec<WantedCondition>>)> = BTreeMap::new();
        for (object, used) in found.uses.into_iter().filter(|(_, used)| used.place != Place::Unused) {
            objects.entry(object).or_default().0.push(used);
        }
        for expectation in std::mem::take(&mut directives.wait_for) {
            objects.entry(expectation.object).or_default().1.get_or_insert_default().extend(expectation.conditions);
        }
        objects.retain(|object, _| !ignored.iter().any(|pattern| pattern.matches(object)));
        let too_many = objects.len() > MAX_OBJECTS;
        if too_many {
            objects.clear();
        }
        let need = |(object, (mut uses, expected)): (_, (Vec<_>, _))| {
            uses.shrink_to_fit();
            Need { object, uses, expected }
        };
        let mut objects: Vec<_> = objects.into_iter().map(need).collect();
        objects.shrink_to_fit();
        let has_another_gate = spec.scheduling_gates.iter().flatten().any(|gate| gate.name != names::GATE);
        Self {
            objects,
            too_many,
            directives,
            mount_creates_secrets: found.mount_creates_secrets,
            keeps_others_waiting: has_another_gate || spec.scheduling_group.or(spec.workload_ref).is_some(),
        }
    }

    /// Whether a check of it reads nothing.
    pub fn is_empty(&self) -> bool {
        self.objects.is_empty() && self.directives.resources.is_empty()
    }

    pub fn get(&self, data: &DataRef) -> Option<&Need> {
        self.objects.binary_search_by(|need| need.object.cmp(data)).ok().map(|index| &self.objects[index])
    }

    pub fn names(&self, data: &DataRef) -> bool {
        self.get(data).is_some()
    }

    pub fn is_cached_by_kubelet(&self, data: &DataRef) -> bool {
        self.get(data).is_some_and(|need| need.places().any(Place::is_cached_by_kubelet))
    }
}

impl Need {
    pub fn matches(&self) -> Vec<AnnotationMatch> {
        let wanted = |condition: &WantedCondition| match condition {
            WantedCondition::Annotation(wanted) => Some(wanted.clone()),
            _ => None,
        };
        self.expected.iter().flatten().filter_map(wanted).collect()
    }

    /// No container reads such a Secret, and a pull that fails says so.
    pub fn is_only_for_pulls(&self) -> bool {
        self.uses.iter().all(|used| used.place == Place::PullSecret) && !self.uses.is_empty()
    }

    pub fn places(&self) -> impl Iterator<Item = &Place> {
        self.uses.iter().map(|used| &used.place).chain(self.expected.iter().map(|_| &Place::WaitFor))
    }
}
