//! Refuses a kind or an apiVersion that the API would not know, where the object would otherwise be passed over.

use crate::model::{
    Kind,
    manifests::manifest::{Manifest, WORKLOAD_KINDS},
    rollout::declared::Declared,
    text::{nearest, quote},
};

/// Every kind in the groups that the check reads. Nobody can add a custom kind to these.
const BUILT_IN: [(&str, &str); 4] = [
    (
        "v1",
        "Binding ComponentStatus ConfigMap Endpoints Event LimitRange List Namespace Node PersistentVolume \
         PersistentVolumeClaim Pod PodTemplate ReplicationController ResourceQuota Secret Service ServiceAccount",
    ),
    ("apps/v1", "ControllerRevision DaemonSet Deployment ReplicaSet StatefulSet"),
    ("batch/v1", "CronJob Job"),
    ("rbac.authorization.k8s.io/v1", "ClusterRole ClusterRoleBinding Role RoleBinding"),
];

pub fn check(manifest: &Manifest) -> Result<(), String> {
    let (version, group, kind) = (manifest.api_version(), manifest.group(), manifest.kind());
    let siblings: Vec<_> = match BUILT_IN.iter().find(|(known, _)| *known == version) {
        Some((_, kinds)) => kinds.split(' ').collect(),
        None => Declared::default()
            .iter()
            .filter(|known| known.of.group == group)
            .map(|known| known.title.as_str())
            .collect(),
    };
    if siblings.contains(&kind) {
        return Ok(());
    }
    // A custom resource's group has a dot, and its kind may share a name with a built-in one.
    if !group.contains('.') {
        let workloads = WORKLOAD_KINDS.iter().map(|known| (known.api_version(), known.title));
        let mut read = workloads.chain(Kind::ALL.map(|known| ("v1", known.title())));
        let is_meant = |title: &str| title == kind || nearest(kind, [title]).is_some();
        if let Some((version, title)) = read.find(|(_, title)| is_meant(title)) {
            return Err(format!("the API knows this as apiVersion {version}, kind {title}"));
        }
    }
    let unknown = format!("{version} has no kind {}", quote(kind));
    match nearest(kind, siblings) {
        Some(near) => Err(format!("{unknown}. Did you mean {}?", quote(near))),
        None if BUILT_IN.iter().any(|(known, _)| *known == version) => Err(unknown),
        None => Ok(()),
    }
}
