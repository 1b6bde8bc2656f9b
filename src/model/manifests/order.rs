//! When Helm or Argo CD applies an object, and so what a hook cannot count on.

use crate::model::{
    fingerprint,
    manifests::manifest::Manifest,
    needs::origin::{ARGO_HOOK, HELM_HOOK},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Early,
    Main,
    /// Neither waits for the other stages, unless Helm is told to.
    Unordered,
    /// Such as a PostSync, test or delete hook.
    Late,
}

/// An object's place in the order of a release.
#[derive(Clone, Copy)]
pub struct Order {
    stage: Stage,
    /// The sync wave or the hook's weight.
    step: i64,
    /// What it is, if the release waits for it to finish before it sends the ordinary objects.
    awaited_hook: Option<&'static str>,
    /// A hash of the release or the Application that it says it belongs to.
    release: Option<u64>,
    /// For a Helm hook, whether it runs before the ordinary objects are sent.
    helm_hook_is_early: Option<bool>,
    /// Helm deletes it as soon as the hooks of its phase have succeeded.
    is_deleted: bool,
}

impl Order {
    /// A pre-upgrade hook is not part of a first install, so it comes early only when `upgrading`.
    pub fn of(manifest: &Manifest, upgrading: bool) -> Self {
        let helm = |phases: &[&str]| phases.iter().any(|phase| manifest.has_phase(HELM_HOOK, phase));
        let argo = |phase| manifest.has_phase(ARGO_HOOK, phase);
        let stage = if argo("PreSync") || helm(&["pre-install"]) || (upgrading && helm(&["pre-upgrade"])) {
            Stage::Early
        } else if helm(&["pre-upgrade", "post-install", "post-upgrade"]) {
            Stage::Unordered
        } else if argo("Sync") || manifest.annotation(ARGO_HOOK).or(manifest.annotation(HELM_HOOK)).is_none() {
            Stage::Main
        } else {
            Stage::Late
        };
        let number = |key| manifest.annotation(key).and_then(|text| text.trim().parse::<i64>().ok());
        let weight = number("helm.sh/hook-weight").filter(|_| stage == Stage::Early);
        // Helm waits for a hook only if it is a Job or a Pod. Argo CD waits for any.
        let is_awaited = matches!(manifest.kind(), "Job" | "Pod") || manifest.annotation(ARGO_HOOK).is_some();
        Self {
            stage,
            step: number("argocd.argoproj.io/sync-wave").or(weight).unwrap_or(0),
            awaited_hook: manifest.early_hook().filter(|_| is_awaited),
            release: manifest.release().map(fingerprint),
            helm_hook_is_early: manifest.annotation(HELM_HOOK).map(|phases| phases.contains("pre-")),
            is_deleted: manifest.annotation(HELM_HOOK).is_some()
                && manifest.has_phase("helm.sh/hook-delete-policy", "hook-succeeded"),
        }
    }

    /// Why `other` is applied only once this has finished, if that is so.
    pub fn blocks(self, other: Order) -> Option<String> {
        match (self.stage, other.stage) {
            // A release orders only its own objects.
            _ if self.release.zip(other.release).is_some_and(|(ours, theirs)| ours != theirs) => None,
            _ if (other.stage, other.step) <= (self.stage, self.step) => None,
            (Stage::Early, _) => {
                Some(format!("this is {}, and that is applied only after it has finished", self.awaited_hook?))
            }
            (Stage::Main, Stage::Main) => Some("that is in a later Argo CD sync wave".into()),
            (Stage::Main, Stage::Late) => Some("that is a hook that runs later, or not at all".into()),
            _ => None,
        }
    }

    /// Whether `other` has been deleted again by the time that this is sent, or will be while this still needs it.
    pub fn outlasts(self, other: Order) -> bool {
        other.is_deleted && self.helm_hook_is_early != other.helm_hook_is_early
    }
}

impl Manifest {
    /// The tool that waits for this to finish before it applies the ordinary objects.
    pub fn early_hook(&self) -> Option<&'static str> {
        if self.has_phase(ARGO_HOOK, "PreSync") {
            Some("an Argo CD PreSync hook")
        } else if self.has_phase(HELM_HOOK, "pre-install") {
            Some("a Helm pre-install hook")
        } else {
            self.has_phase(HELM_HOOK, "pre-upgrade").then_some("a Helm pre-upgrade hook")
        }
    }

    fn release(&self) -> Option<&str> {
        let label = |key: &str| self.0["metadata"]["labels"][key].as_str();
        let tracked = self.annotation("argocd.argoproj.io/tracking-id").and_then(|id| id.split(':').next());
        tracked.or(label("argocd.argoproj.io/instance")).or(label("app.kubernetes.io/instance"))
    }

    fn has_phase(&self, key: &str, phase: &str) -> bool {
        self.annotation(key).is_some_and(|phases| phases.split(',').any(|other| other.trim() == phase))
    }
}
