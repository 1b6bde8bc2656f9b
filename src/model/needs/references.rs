//! Finds every Secret and ConfigMap that a PodSpec names, and how the kubelet will use it.

use crate::model::{
    DataRef, Hold, Kind, names, text,
    wire::pod::{Container, Mount, PodSpec, Projection, Volume},
};
use k8s_openapi::api::core::v1::KeyToPath;
use std::{collections::HashMap, fmt, sync::Arc};

const SECRETS_STORE_DRIVER: &str = "secrets-store.csi.k8s.io";
const INJECTED_VOLUME_PREFIX: &str = "kube-api-access-";
const INJECTED_CONFIG_MAPS: [&str; 2] = ["kube-root-ca.crt", "openshift-service-ca.crt"];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Use {
    pub place: Place,
    pub key: Option<String>,
    /// How long the absence of the object or key holds the Pod. `None` for an optional reference.
    pub hold: Option<Hold>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Env {
        container: String,
        variable: String,
    },
    EnvFrom {
        container: String,
    },
    Volume(String),
    /// `others` are the volume's other sources, any of which may supply the key.
    SubPath {
        container: String,
        volume: String,
        others: Arc<[DataRef]>,
    },
    PullSecret,
    /// Read from the store by a volume driver, past the kubelet's cache.
    Driver(String),
    /// Not waited for. It still keeps the kubelet's copy of the object alive.
    Unused,
    /// Named in the annotation, which no kubelet reads.
    WaitFor,
}

impl Place {
    pub fn is_env(&self) -> bool {
        matches!(self, Place::Env { .. } | Place::EnvFrom { .. })
    }

    pub fn is_cached_by_kubelet(&self) -> bool {
        !matches!(self, Place::Driver(_) | Place::WaitFor)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quote = text::quote;
        match self {
            Place::Env { container, variable } => {
                write!(f, "container {}, env {}", quote(container), text::printable(&text::shorten(variable, 256)))
            }
            Place::EnvFrom { container } => write!(f, "container {}, envFrom", quote(container)),
            Place::Volume(volume) | Place::Driver(volume) => write!(f, "volume {}", quote(volume)),
            Place::SubPath { container, volume, .. } => {
                write!(f, "container {}, subPath of volume {}", quote(container), quote(volume))
            }
            Place::PullSecret => f.write_str("imagePullSecrets"),
            Place::WaitFor => f.write_str(names::WAIT_FOR),
            Place::Unused => f.write_str("a volume that is not used"),
        }
    }
}

#[derive(Default)]
pub struct References {
    pub uses: Vec<(DataRef, Use)>,
    /// The Pod mounts a Secrets Store CSI volume, and that mount may be what creates its Secrets.
    pub mount_creates_secrets: bool,
}

pub fn find(spec: &PodSpec) -> References {
    let mut found = References::default();
    let mut mounts: HashMap<&str, Vec<(&Container, &Mount)>> = HashMap::new();
    let init = &spec.init_containers;
    for (position, container) in init.iter().chain(&spec.containers).enumerate() {
        let after_an_init_container = position > 0 && !init.is_empty();
        found.environment(container, if after_an_init_container { Hold::Grace } else { Hold::Timeout });
        for mount in container.volume_mounts.iter().chain(&container.volume_devices) {
            mounts.entry(&mount.name).or_default().push((container, mount));
        }
    }
    for volume in &spec.volumes {
        // Taking the mounts keeps the work linear where a Pod, not yet validated, repeats a volume's name.
        found.volume(volume, &mounts.remove(volume.name.as_str()).unwrap_or_default());
    }
    for secret in &spec.image_pull_secrets {
        found.add(Kind::Secret, &secret.name, Place::PullSecret, None, None);
    }
    found
}

/// Every object for which the kubelet counts this Pod as a user, whether or not it reads the object for it.
pub fn counted_by_kubelet(spec: &PodSpec) -> Vec<(DataRef, Use)> {
    let mut found = find(spec);
    found.uses.retain(|(_, used)| used.place.is_cached_by_kubelet());
    for secret in spec.volumes.iter().filter_map(driver_secret) {
        found.add(Kind::Secret, secret, Place::Unused, None, None);
    }
    for container in &spec.ephemeral_containers {
        found.environment(container, Hold::Timeout);
    }
    found.uses
}

/// A secret or configMap volume, or one source of a projected volume.
pub struct VolumeSource<'a> {
    pub kind: Kind,
    pub name: &'a str,
    pub items: &'a [KeyToPath],
    pub optional: bool,
}

fn source<'a>(
    kind: Kind,
    name: &'a str,
    items: &'a Option<Vec<KeyToPath>>,
    optional: Option<bool>,
) -> VolumeSource<'a> {
    VolumeSource { kind, name, items: items.as_deref().unwrap_or_default(), optional: optional == Some(true) }
}

impl References {
    fn add(&mut self, kind: Kind, name: &str, place: Place, key: Option<&str>, hold: Option<Hold>) {
        if !name.is_empty() {
            self.uses.push((DataRef::new(kind, name), Use { place, key: key.map(str::to_owned), hold }));
        }
    }

    fn environment(&mut self, container: &Container, hold: Hold) {
        let unless = |optional: Option<bool>| (optional != Some(true)).then_some(hold);
        // Bounded, because it is copied for each variable and has not been validated yet.
        let name = || text::shorten(&container.name, 64);
        for from in &container.env_from {
            let secret = from.secret_ref.as_ref().map(|r| (Kind::Secret, &r.name, r.optional));
            let config_map = from.config_map_ref.as_ref().map(|r| (Kind::ConfigMap, &r.name, r.optional));
            for (kind, object, optional) in secret.into_iter().chain(config_map) {
                self.add(kind, object, Place::EnvFrom { container: name() }, None, unless(optional));
            }
        }
        for variable in &container.env {
            let from = &variable.value_from;
            let secret = from.secret_key_ref.as_ref().map(|r| (Kind::Secret, &r.name, &r.key, r.optional));
            let config_map = from.config_map_key_ref.as_ref().map(|r| (Kind::ConfigMap, &r.name, &r.key, r.optional));
            for (kind, object, key, optional) in secret.into_iter().chain(config_map) {
                let place = Place::Env { container: name(), variable: variable.name.clone() };
                self.add(kind, object, place, Some(key), unless(optional));
            }
        }
    }

    fn volume(&mut self, volume: &Volume, mounts: &[(&Container, &Mount)]) {
        let sources = sources(volume);
        let name = text::shorten(&volume.name, 64);
        for source in &sources {
            if mounts.is_empty() || is_injected(volume, source) {
                self.add(source.kind, source.name, Place::Unused, None, None);
                continue;
            }
            if !DataRef::new(source.kind, source.name).can_exist() || source.items.is_empty() {
                self.add_volume_use(source, &name, None);
            } else {
                source.items.iter().for_each(|item| self.add_volume_use(source, &name, Some(&item.key)));
            }
        }
        if mounts.is_empty() {
            return;
        }
        if let Some(secret) = driver_secret(volume) {
            self.add(Kind::Secret, secret, Place::Driver(name.clone()), None, Some(Hold::Timeout));
        }
        self.mount_creates_secrets |= volume.csi.as_ref().is_some_and(|csi| csi.driver == SECRETS_STORE_DRIVER);
        self.sub_paths(volume, &sources, mounts);
    }

    fn add_volume_use(&mut self, source: &VolumeSource<'_>, volume: &str, key: Option<&str>) {
        let hold = (!source.optional).then_some(Hold::Timeout);
        self.add(source.kind, source.name, Place::Volume(volume.to_owned()), key, hold);
    }

    /// A `subPath` names a key only where a source has no `items`, and nothing else in the volume makes that path.
    fn sub_paths(&mut self, volume: &Volume, sources: &[VolumeSource<'_>], mounts: &[(&Container, &Mount)]) {
        /// Each use is judged against every source, so a bound here keeps the work linear.
        const MOST_SOURCES: usize = 8;
        if mounts.iter().all(|(_, mount)| mount.sub_path.is_empty()) {
            return;
        }
        let whole: Vec<_> = sources.iter().filter(|source| source.items.is_empty()).collect();
        let usable =
            |source: &&VolumeSource<'_>| !source.optional && crate::model::wire::refs::is_object_name(source.name);
        let Some((first, rest)) = whole.split_first() else { return };
        if whole.len() > MOST_SOURCES || !whole.iter().all(usable) {
            return;
        }
        let others: Arc<[_]> = rest.iter().map(|source| DataRef::new(source.kind, source.name)).collect();
        let named_paths = named_paths(volume, sources);
        for (container, mount) in mounts {
            let key = mount.sub_path.trim_start_matches("./").trim_end_matches('/');
            if matches!(key, "" | ".") || key.contains('/') || key.starts_with("..") || named_paths.contains(key) {
                continue;
            }
            let place = Place::SubPath {
                container: text::shorten(&container.name, 64),
                volume: text::shorten(&volume.name, 64),
                others: others.clone(),
            };
            self.add(first.kind, first.name, place, Some(key), Some(Hold::Grace));
        }
    }
}

fn projections(volume: &Volume) -> &[Projection] {
    volume.projected.as_ref().map_or(&[], |projected| &projected.sources)
}

pub fn sources(volume: &Volume) -> Vec<VolumeSource<'_>> {
    let mut sources = Vec::new();
    if let Some(s) = &volume.secret {
        sources.push(source(Kind::Secret, s.secret_name.as_deref().unwrap_or_default(), &s.items, s.optional));
    }
    sources.extend(volume.config_map.iter().map(|c| source(Kind::ConfigMap, &c.name, &c.items, c.optional)));
    for part in projections(volume) {
        sources.extend(part.secret.iter().map(|s| source(Kind::Secret, &s.name, &s.items, s.optional)));
        sources.extend(part.config_map.iter().map(|c| source(Kind::ConfigMap, &c.name, &c.items, c.optional)));
    }
    sources
}

/// The first component of each path that the volume spells out.
fn named_paths<'a>(volume: &'a Volume, sources: &[VolumeSource<'a>]) -> std::collections::HashSet<&'a str> {
    let mut paths: Vec<&String> = sources.iter().flat_map(|source| source.items).map(|item| &item.path).collect();
    for part in projections(volume) {
        let files = part.service_account_token.iter().chain(&part.cluster_trust_bundle).chain(&part.downward_api.items);
        paths.extend(files.map(|file| &file.path));
        if let Some(certificate) = &part.pod_certificate {
            paths.extend([
                &certificate.credential_bundle_path,
                &certificate.key_path,
                &certificate.certificate_chain_path,
            ]);
        }
    }
    paths.into_iter().filter_map(|path| path.trim_start_matches("./").split('/').next()).collect()
}

fn is_injected(volume: &Volume, source: &VolumeSource<'_>) -> bool {
    volume.name.starts_with(INJECTED_VOLUME_PREFIX)
        && volume.projected.is_some()
        && source.kind == Kind::ConfigMap
        && INJECTED_CONFIG_MAPS.contains(&source.name)
}

fn driver_secret(volume: &Volume) -> Option<&str> {
    let Volume { azure_file, cephfs, cinder, csi, flex_volume, iscsi, rbd, scale_io, storageos, .. } = volume;
    let drivers = [azure_file, cephfs, cinder, csi, flex_volume, iscsi, rbd, scale_io, storageos];
    drivers.into_iter().flatten().find_map(|driver| {
        let reference = driver.secret_ref.as_ref().or(driver.node_publish_secret_ref.as_ref());
        reference.map(|reference| reference.name.as_str()).or(driver.secret_name.as_deref())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{from, mounting};
    use serde_json::{Value, json};

    fn found(spec: Value) -> Vec<String> {
        let describe = |(object, used): &(DataRef, Use)| {
            format!("{object} {} {:?} ({})", used.key.as_deref().unwrap_or("-"), used.hold, used.place)
        };
        find(&from(spec)).uses.iter().map(describe).collect()
    }

    #[test]
    fn every_volume_type_that_names_a_secret_is_found() {
        let named = json!({"secretRef": {"name": "s"}});
        let mut volumes = vec![
            json!({"secret": {"secretName": "s"}}),
            json!({"azureFile": {"secretName": "s"}}),
            json!({"csi": {"nodePublishSecretRef": {"name": "s"}}}),
            json!({"projected": {"sources": [{"downwardAPI": {}}, {"secret": {"name": "s"}}]}}),
        ];
        volumes.extend(
            ["cephfs", "cinder", "flexVolume", "iscsi", "rbd", "scaleIO", "storageos"].map(|t| json!({t: named})),
        );
        for volume in volumes {
            assert_eq!(found(mounting(volume.clone())), [r#"secret/s - Some(Timeout) (volume "v")"#], "{volume}");
        }
    }

    #[test]
    fn only_the_first_container_to_start_cannot_have_its_env_made_for_it() {
        let container = |name: &str| json!({"name": name, "envFrom": [{"configMapRef": {"name": name}}]});
        let holds = |spec| find(&from(spec)).uses.iter().map(|(_, used)| used.hold.unwrap()).collect::<Vec<_>>();
        let with_init = json!({"initContainers": [container("a"), container("b")], "containers": [container("c")]});
        assert_eq!(holds(with_init), [Hold::Timeout, Hold::Grace, Hold::Grace]);
        assert_eq!(holds(json!({"containers": [container("a"), container("b")]})), [Hold::Timeout; 2]);
    }

    #[test]
    fn items_name_keys_and_optional_is_kept() {
        let volume = json!({"configMap": {"name": "c", "optional": true, "items": [{"key": "k", "path": "p"}]}});
        assert_eq!(found(mounting(volume)), [r#"configmap/c k None (volume "v")"#]);
    }

    #[test]
    fn only_the_injected_root_ca_is_passed_over() {
        let places = |name: &str| {
            let volume = json!({"name": name, "projected": {"sources": [{"configMap": {"name": "kube-root-ca.crt"}}]}});
            let spec = json!({"containers": [{"volumeMounts": [{"name": name}]}], "volumes": [volume]});
            find(&from(spec)).uses.remove(0).1.place
        };
        assert_eq!(places("kube-api-access-x7k2p"), Place::Unused);
        assert_eq!(places("ca"), Place::Volume("ca".into()));
    }
}
