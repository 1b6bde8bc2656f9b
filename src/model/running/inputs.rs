//! What a container copies when it starts, and never reads again: its env, and each file mounted with a `subPath`.
//!
//! `needs::references` answers another question, what must exist before a Pod can start. So it leaves out optional
//! files, and does not say which variable hides which.

use crate::model::{
    DataRef, Facts, Kind,
    needs::references::{Place, VolumeSource, sources},
    wire::pod::{Container, Mount, PodSpec},
};
use k8s_openapi::api::core::v1::KeyToPath;
use std::collections::{BTreeSet, HashSet};

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Inputs {
    /// Those from `envFrom` are in the order of the spec, in which a later one hides an earlier one.
    pub list: Vec<StartInput>,
    /// The names in `env`, which hide those from `envFrom`.
    variables: BTreeSet<String>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct StartInput {
    pub object: DataRef,
    pub keys: Keys,
    pub place: Place,
    pub optional: bool,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub enum Keys {
    One(String),
    All {
        prefix: String,
    },
    /// A `subPathExpr` chooses the key from the container's env.
    Unknown,
}

impl Inputs {
    pub fn of(spec: &PodSpec, container: &Container) -> Self {
        let mut list = Vec::new();
        let mut add = |kind, name: &str, keys, place, optional: Option<bool>| {
            list.push(StartInput { object: DataRef::new(kind, name), keys, place, optional: optional == Some(true) });
        };
        for from in &container.env_from {
            let secret = from.secret_ref.as_ref().map(|r| (Kind::Secret, &r.name, r.optional));
            let config_map = from.config_map_ref.as_ref().map(|r| (Kind::ConfigMap, &r.name, r.optional));
            for (kind, name, optional) in secret.into_iter().chain(config_map) {
                let keys = Keys::All { prefix: from.prefix.clone().unwrap_or_default() };
                add(kind, name, keys, Place::EnvFrom { container: container.name.clone() }, optional);
            }
        }
        // Of two variables with one name, the last counts.
        let mut seen = HashSet::new();
        for variable in container.env.iter().rev().filter(|variable| seen.insert(&variable.name)) {
            let from = &variable.value_from;
            let secret = from.secret_key_ref.as_ref().map(|r| (Kind::Secret, &r.name, &r.key, r.optional));
            let config_map = from.config_map_key_ref.as_ref().map(|r| (Kind::ConfigMap, &r.name, &r.key, r.optional));
            for (kind, name, key, optional) in secret.into_iter().chain(config_map) {
                let place = Place::Env { container: container.name.clone(), variable: variable.name.clone() };
                add(kind, name, Keys::One(key.clone()), place, optional);
            }
        }
        for mount in &container.volume_mounts {
            let volume = spec.volumes.iter().find(|volume| volume.name == mount.name);
            for VolumeSource { kind, name, items, optional } in volume.into_iter().flat_map(sources) {
                for keys in mounted_keys(mount, items) {
                    let (container, volume) = (container.name.clone(), mount.name.clone());
                    add(kind, name, keys, Place::SubPath { container, volume, others: [].into() }, Some(optional));
                }
            }
        }
        list.retain(|input| input.object.can_exist());
        let variables = seen.into_iter().filter(|_| !container.env_from.is_empty()).cloned().collect();
        Self { list, variables }
    }

    /// The keys of the stored object that reach the container through the input at this position.
    pub fn keys_used<'a>(&self, position: usize, stored: impl Fn(&DataRef) -> Option<&'a Facts>) -> BTreeSet<&'a str> {
        let input = &self.list[position];
        let Some(facts) = stored(&input.object) else { return BTreeSet::new() };
        let is_hidden = |variable: &str| {
            let sets_it = |later: &StartInput| {
                let Keys::All { prefix } = &later.keys else { return false };
                let key = variable.strip_prefix(prefix).and_then(|key| stored(&later.object)?.keys.get(key));
                key.is_some_and(|key| !key.binary)
            };
            self.variables.contains(variable) || self.list[position + 1..].iter().any(sets_it)
        };
        let is_used = |key: &&str| match &input.keys {
            Keys::One(wanted) => wanted == key,
            Keys::All { prefix } => !is_hidden(&format!("{prefix}{key}")),
            Keys::Unknown => true,
        };
        let readable = facts.keys.iter().filter(|(_, key)| !(key.binary && input.place.is_env()));
        readable.map(|(name, _)| name.as_str()).filter(is_used).collect()
    }
}

/// It is empty for a mount of the whole volume, which the kubelet keeps up to date.
fn mounted_keys(mount: &Mount, items: &[KeyToPath]) -> Vec<Keys> {
    fn components(path: &str) -> Vec<&str> {
        path.split('/').filter(|component| !matches!(*component, "" | ".")).collect()
    }
    let path = components(&mount.sub_path);
    match path[..] {
        _ if !mount.sub_path_expr.is_empty() => vec![Keys::Unknown],
        [] => Vec::new(),
        [key] if items.is_empty() => vec![Keys::One(key.into())],
        _ => {
            let mounted = items.iter().filter(|item| components(&item.path).starts_with(&path));
            mounted.map(|item| Keys::One(item.key.clone())).collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{from, stored};
    use serde_json::{Value, json};

    /// Every object has the keys `a` and `b`, and the binary key `bin`.
    fn used(container: Value, mut volume: Value) -> String {
        volume["name"] = json!("v");
        let spec: PodSpec = from(json!({"containers": [container], "volumes": [volume]}));
        let facts = stored(json!({"data": {"a": "x", "b": "x"}, "binaryData": {"bin": "eA=="}}), &[]);
        let inputs = Inputs::of(&spec, &spec.containers[0]);
        let keys = inputs.list.iter().enumerate().flat_map(|(position, input)| {
            let keys = inputs.keys_used(position, |_| Some(&facts));
            keys.into_iter().map(|key| format!("{}.{key}", input.object.name))
        });
        keys.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_variable_that_is_hidden_or_binary_is_not_used() {
        let all = |name, prefix| json!({"configMapRef": {"name": name}, "prefix": prefix});
        let one = |key| json!({"name": "a", "valueFrom": {"configMapKeyRef": {"name": "c", "key": key}}});
        let table = [
            (json!({"env": [one("b")]}), "c.b"),
            (json!({"env": [one("bin")]}), ""),
            (json!({"env": [one("absent")]}), ""),
            (json!({"env": [one("b"), {"name": "a"}]}), ""),
            (json!({"envFrom": [all("c", "")]}), "c.a c.b"),
            (json!({"envFrom": [all("c", "")], "env": [{"name": "a"}]}), "c.b"),
            (json!({"envFrom": [all("c", "p_")], "env": [{"name": "a"}, {"name": "p_b"}]}), "c.a"),
            (json!({"envFrom": [all("c", ""), all("d", "")]}), "d.a d.b"),
            (json!({"envFrom": [all("c", ""), all("d", "p_")]}), "c.a c.b d.a d.b"),
        ];
        for (container, want) in table {
            assert_eq!(used(container.clone(), json!({})), want, "{container}");
        }
    }

    #[test]
    fn only_a_sub_path_keeps_a_file_from_being_refreshed() {
        let whole = json!({"secret": {"secretName": "s", "optional": true}});
        let items = json!([{"key": "a", "path": "dir/one"}, {"key": "b", "path": "directory"}]);
        let listed = json!({"projected": {"sources": [{"configMap": {"name": "c", "items": items}}]}});
        let table = [
            (&whole, "subPath", "", ""),
            (&whole, "subPath", ".", ""),
            (&whole, "subPath", "./a", "s.a"),
            (&whole, "subPath", "bin", "s.bin"),
            (&whole, "subPathExpr", "$(NAME)", "s.a s.b s.bin"),
            (&listed, "subPath", "a", ""),
            (&listed, "subPath", "dir/one", "c.a"),
            (&listed, "subPath", "dir/", "c.a"),
            (&json!({"emptyDir": {}}), "subPath", "a", ""),
        ];
        for (volume, field, path, want) in table {
            assert_eq!(used(json!({"volumeMounts": [{"name": "v", field: path}]}), volume.clone()), want, "{path}");
        }
    }
}
