//! Mistakes that hold nothing, because Kubernetes starts the container regardless.

use crate::model::{
    manifests::{near, order::Order, scene::Scene},
    needs::{Need, references::Place},
    text::{self, quote},
    verdict::evidence::{Observed, Pins},
    wire::pod::{PodSpec, Volume},
};
use std::collections::{BTreeMap, BTreeSet, HashMap};

impl Scene<'_> {
    /// The optional references and pull secrets that find nothing. Most are meant to, so one is reported only where the
    /// input has something that it nearly names.
    pub(super) fn optional_slips(&self, pins: &Pins) -> Vec<String> {
        let mut slips = Vec::new();
        for need in &self.needs.objects {
            match pins.get(&need.object) {
                Observed::Present(facts) => slips.extend(self.key_slips(need, |key| facts.keys.contains_key(key))),
                _ if need.expected.is_none() && need.uses.iter().all(|used| used.hold.is_none()) => {
                    slips.extend(self.name_slip(need))
                }
                _ => {}
            }
        }
        slips
    }

    /// What a hook finds in the cluster, but as the previous release left it.
    pub(super) fn previous_content(&self, pins: &Pins) -> Vec<String> {
        let (ours, mut slips) = (Order::of(&self.workload.manifest, true), Vec::new());
        let Some(hook) = self.workload.manifest.early_hook() else { return slips };
        for (object, _) in pins.known().filter(|(_, facts)| facts.is_some()) {
            let sources = self.bundle.sources(object, self.namespace());
            let orders = Vec::from_iter(sources.iter().filter_map(|source| source.order_in_an_upgrade));
            if !orders.is_empty() && orders.iter().all(|theirs| ours.blocks(*theirs).is_some()) {
                slips.push(format!(
                    "this is {hook}, and runs before its release sends what writes {}. So it reads the previous content. \
                     Give it a copy of its own, as an earlier hook",
                    object.titled()
                ));
            }
        }
        slips
    }

    fn name_slip(&self, Need { object, uses, .. }: &Need) -> Option<String> {
        let names = self.bundle.names_around(object, self.namespace()).into_iter();
        let hint = match nearest_slip(&object.name, names) {
            Some(near) => format!("Did you mean {}?", quote(near)),
            None => self.elsewhere(object)?,
        };
        let places = describe(uses.iter().map(|used| &used.place));
        Some(format!("{} does not exist ({places}), and the Pod would go without it. {hint}", object.titled()))
    }

    fn key_slips(&self, Need { object, uses, .. }: &Need, exists: impl Fn(&str) -> bool) -> Vec<String> {
        let asked: BTreeSet<_> = uses.iter().filter_map(|used| used.key.as_deref()).collect();
        let mut absent: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for used in uses.iter().filter(|used| used.hold.is_none()) {
            if let Some(key) = used.key.as_deref().filter(|key| !exists(key)) {
                absent.entry(key).or_default().push(&used.place);
            }
        }
        let slip = |(key, places): (&str, Vec<&Place>)| {
            // A key that the Pod reads as well is a sibling of this one, and not what it should have been.
            let unread = self.keys_around(object, key).into_iter().filter(|other| !asked.contains(other));
            let (near, key, places) = (quote(nearest_slip(key, unread)?), quote(key), describe(places));
            let object = object.titled();
            Some(format!("{object} has no key {key} ({places}), and the Pod would go without it. Did you mean {near}?"))
        };
        absent.into_iter().filter_map(slip).collect()
    }
}

fn nearest_slip<'a>(typed: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    text::nearest(typed, names.filter(|name| typed.len() <= 253 && near::is_slip(typed, name)))
}

fn describe<'a>(places: impl IntoIterator<Item = &'a Place>) -> String {
    text::some_of(places.into_iter().map(ToString::to_string), 5, "; ")
}

/// The `subPath`s that name none of the files that a volume's `items` list. The container finds an empty directory there.
pub fn unlisted_sub_paths(spec: &PodSpec) -> Vec<String> {
    let listed: HashMap<_, _> = spec.volumes.iter().filter_map(|it| Some((&it.name, listed_paths(it)?))).collect();
    let mut slips = Vec::new();
    for container in spec.init_containers.iter().chain(&spec.containers) {
        for mount in &container.volume_mounts {
            let (Some((paths, names)), Some(path)) = (listed.get(&mount.name), first_part(&mount.sub_path)) else {
                continue;
            };
            if !paths.contains(path) {
                let near = text::nearest(path, names.around(path));
                slips.push(format!(
                    "volume {} has no item with the path {} (container {}, subPath){}",
                    quote(&mount.name),
                    quote(path),
                    quote(&container.name),
                    near.map(|near| format!(". Did you mean {}?", quote(near))).unwrap_or_default()
                ));
            }
        }
    }
    slips
}

fn listed_paths(volume: &Volume) -> Option<(BTreeSet<&str>, near::Names)> {
    let secret = volume.secret.as_ref().and_then(|source| source.items.as_ref());
    let items = secret.or(volume.config_map.as_ref().and_then(|source| source.items.as_ref()))?;
    let paths: BTreeSet<_> = items.iter().filter_map(|item| first_part(&item.path)).collect();
    let names = near::Names::new(paths.iter().copied());
    (!paths.is_empty()).then_some((paths, names))
}

fn first_part(path: &str) -> Option<&str> {
    path.split('/').find(|part| !matches!(*part, "" | ".")).filter(|part| !part.starts_with(".."))
}
