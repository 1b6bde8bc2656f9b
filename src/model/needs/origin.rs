//! Where a Pod or Job comes from, as far as its own metadata tells.

use crate::model::names;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

pub const HELM_HOOK: &str = "helm.sh/hook";
pub const ARGO_HOOK: &str = "argocd.argoproj.io/hook";

#[derive(Clone, Debug)]
pub enum Origin {
    Owned {
        owner: Owner,
        /// The label by which a ReplicaSet, a StatefulSet or a DaemonSet tells its revisions apart.
        revision: Option<String>,
    },
    /// A Job, or a Pod with no owner.
    Itself {
        /// The name of a Job.
        job: Option<String>,
        /// The field manager that created it.
        manager: Option<String>,
        installation: Installation,
    },
}

/// The controller of an object, of any kind.
#[derive(Clone, Debug)]
pub struct Owner {
    pub group: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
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

    pub fn new(OwnerReference { api_version, kind, name, uid, .. }: &OwnerReference) -> Self {
        let group = api_version.split_once('/').map_or("", |(group, _)| group);
        Self { group: group.into(), kind: kind.clone(), name: name.clone(), uid: uid.clone() }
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
        let revision = names::label(meta, "pod-template-hash").or(names::label(meta, "controller-revision-hash"));
        Self::Owned { owner, revision: revision.map(Into::into) }
    }

    pub fn of_job(meta: &ObjectMeta) -> Self {
        Self::itself(meta, meta.name.clone())
    }

    fn itself(meta: &ObjectMeta, job: Option<String>) -> Self {
        let writes = meta.managed_fields.iter().flatten().filter(|entry| entry.subresource.is_none());
        let manager =
            writes.min_by_key(|entry| entry.time.as_ref().map(|time| time.0)).and_then(|entry| entry.manager.clone());
        Self::Itself { job, manager, installation: Installation::of(|key| names::annotation(meta, key)) }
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
            Origin::Owned { owner, revision: Some(hash) } if (group, kind) == ("apps", "Deployment") => {
                owner.is("apps", "ReplicaSet") && owner.name == format!("{name}-{hash}")
            }
            Origin::Owned { owner, .. } => owner.is(group, kind) && owner.name == name,
        }
    }
}
