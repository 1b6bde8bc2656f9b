//! Where a Pod or Job comes from, as far as its own metadata tells.

use crate::model::{names, text, wire::resource::Write};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

pub const HELM_HOOK: &str = "helm.sh/hook";
pub const REVISION_HASH: &str = "controller-revision-hash";
pub const ARGO_HOOK: &str = "argocd.argoproj.io/hook";

#[derive(Clone, Debug)]
pub enum Origin {
    Owned {
        owner: Owner,
        /// The label by which a ReplicaSet, a StatefulSet or a DaemonSet tells its revisions apart.
        revision: Option<String>,
        /// The Pod's own. It is empty in the review of one whose name is yet to be generated.
        name: String,
    },
    /// A Job, or a Pod with no owner.
    Itself {
        /// The name of a Job.
        job: Option<String>,
        /// What has made that Job.
        parent: Option<Owner>,
        /// The write that created it.
        write: Option<Write>,
        installation: Installation,
    },
}

/// The controller of an object, of any kind.
#[derive(Clone, Debug)]
pub struct Owner {
    pub group: String,
    pub version: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
    /// False for a mere owner, which makes no other Pod in the place of one that is deleted.
    pub is_controller: bool,
}

/// What an installer has written on a workload.
#[derive(Clone, Debug, Default)]
pub struct Installation {
    /// The installer waits for a hook before it goes on, so a hook must not wait for the installer.
    pub is_hook: bool,
    /// It runs before the release's ordinary objects are sent.
    pub is_early_hook: bool,

    /// The name and the namespace of its Helm release.
    pub helm_release: Option<(String, String)>,
}

impl Owner {
    pub fn of(references: Option<&[OwnerReference]>) -> Option<Self> {
        let references = references.unwrap_or_default();
        let owner = references.iter().find(|owner| owner.controller == Some(true)).or(references.first())?;
        Some(Self::new(owner))
    }

    pub fn new(OwnerReference { api_version, kind, name, uid, controller, .. }: &OwnerReference) -> Self {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        Self {
            group: group.into(),
            version: version.into(),
            kind: kind.clone(),
            name: name.clone(),
            uid: uid.clone(),
            is_controller: *controller == Some(true),
        }
    }

    pub fn api_version(&self) -> String {
        if self.group.is_empty() { self.version.clone() } else { format!("{}/{}", self.group, self.version) }
    }

    pub fn is(&self, group: &str, kind: &str) -> bool {
        self.group == group && self.kind == kind
    }
}

impl Installation {
    pub fn of<'a>(annotation: impl Fn(&str) -> Option<&'a str>) -> Self {
        let release = annotation("meta.helm.sh/release-name").zip(annotation("meta.helm.sh/release-namespace"));
        let phases = || [HELM_HOOK, ARGO_HOOK].into_iter().filter_map(&annotation);
        Self {
            is_hook: phases().next().is_some(),
            is_early_hook: phases().any(|phases| phases.contains("pre-") || phases.contains("PreSync")),
            helm_release: release.map(|(name, namespace)| (name.into(), namespace.into())),
        }
    }
}

impl Origin {
    pub fn of_pod(meta: &ObjectMeta) -> Self {
        let Some(owner) = Owner::of(meta.owner_references.as_deref()) else { return Self::itself(meta, None) };
        let label = if owner.is("apps", "ReplicaSet") { "pod-template-hash" } else { REVISION_HASH };
        let revision = names::label(meta, label);
        Self::Owned { owner, revision: revision.map(Into::into), name: meta.name.clone().unwrap_or_default() }
    }

    pub fn of_job(meta: &ObjectMeta) -> Self {
        Self::itself(meta, meta.name.clone())
    }

    fn itself(meta: &ObjectMeta, job: Option<String>) -> Self {
        let writes = meta.managed_fields.iter().flatten().filter(|entry| entry.subresource.is_none());
        let installation = Installation::of(|key| names::annotation(meta, key));
        let write = writes.min_by_key(|entry| entry.time.as_ref().map(|time| time.0)).map(|entry| Write {
            manager: entry.manager.clone().unwrap_or_default(),
            is_apply: entry.operation.as_deref() == Some("Apply"),
            owns_helm_mark: installation.helm_release.is_some(),
            ..Write::default()
        });
        let parent = Owner::of(meta.owner_references.as_deref());
        Self::Itself { job, parent, write, installation }
    }

    pub fn owner(&self) -> Option<&Owner> {
        match self {
            Origin::Owned { owner, .. } => Some(owner),
            Origin::Itself { .. } => None,
        }
    }

    /// Whether this object is one whose state depends on the Pod, so that waiting for it could never end.
    pub fn comes_from(&self, group: &str, kind: &str, name: &str) -> bool {
        match self {
            Origin::Itself { job, .. } => (group, kind) == ("batch", "Job") && job.as_deref() == Some(name),
            // A Deployment names each ReplicaSet after itself and the revision.
            Origin::Owned { owner, revision: Some(hash), .. } if (group, kind) == ("apps", "Deployment") => {
                owner.is("apps", "ReplicaSet") && owner.name == format!("{name}-{hash}")
            }
            Origin::Owned { owner, .. } => owner.is(group, kind) && owner.name == name,
        }
    }
}

/// `KIND/NAME` of what a new Pod or Job belongs to, as far as its metadata tells. A review has no time to look it up.
pub fn workload(kind: &str, meta: &ObjectMeta) -> String {
    let own =
        || meta.generate_name.as_ref().map(|prefix| format!("{prefix}*")).or(meta.name.clone()).unwrap_or_default();
    let (kind, name) = Owner::of(meta.owner_references.as_deref())
        .map_or_else(|| (kind.into(), own()), |owner| (owner.kind, owner.name));
    let hash = names::label(meta, "pod-template-hash");
    let (kind, name) = match (kind.as_str(), name.rsplit_once('-')) {
        ("ReplicaSet", Some((stem, suffix))) if Some(suffix) == hash => ("Deployment", stem),
        // A CronJob names each Job after itself and the minutes since 1970.
        ("Job", Some((stem, suffix)))
            if suffix.len() == 8
                && suffix.parse().is_ok_and(|minutes: u32| (28_000_000..60_000_000).contains(&minutes)) =>
        {
            ("CronJob", stem)
        }
        (kind, _) => (kind, name.as_str()),
    };
    text::shorten(&format!("{}/{name}", kind.to_lowercase()), 300)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::from;
    use serde_json::json;

    #[test]
    fn pods_are_counted_under_the_workload_that_people_know() {
        let owned = |kind, name| json!({"labels": {"pod-template-hash": "5d9c"}, "ownerReferences": [{"kind": kind, "name": name}]});
        for (meta, want) in [
            (owned("ReplicaSet", "web-5d9c"), "deployment/web"),
            (owned("ReplicaSet", "by-hand"), "replicaset/by-hand"),
            (owned("Job", "backup-29971234"), "cronjob/backup"),
            (owned("Job", "migrate-20261225"), "job/migrate-20261225"),
            (json!({"generateName": "runner-"}), "pod/runner-*"),
            (json!({"name": "p"}), "pod/p"),
        ] {
            assert_eq!(workload("Pod", &from(meta)), want);
        }
    }
}
