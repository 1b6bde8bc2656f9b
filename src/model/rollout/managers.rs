//! Tells field managers apart, as far as that bears on who is sending a release.

use crate::model::{Policy, wire::resource::Write};

/// These send Secrets and ConfigMaps before workloads, as Helm does. Knowing that only shortens a wait.
const DATA_FIRST: [&str; 2] = ["argocd-controller", "kustomize-controller"];

/// A manager's name without what changes from one run of the tool to the next: a version, a random suffix, or
/// kubectl's mode of applying.
fn tool(manager: &str) -> &str {
    if ["kubectl-client-side-apply", "kubectl-last-applied"].contains(&manager) {
        return "kubectl";
    }
    for (at, _) in manager.match_indices(['-', '_']) {
        let word = manager[at + 1..].split(['-', '_']).next().unwrap_or_default();
        let is_random = word.len() >= 8 && word.chars().all(|c| c.is_ascii_hexdigit());
        if is_random || word.contains(|c: char| c.is_ascii_digit()) {
            return &manager[..at];
        }
    }
    manager
}

impl Write {
    /// Helm's library writes under the name of the program that embeds it.
    pub fn is_by_helm(&self) -> bool {
        self.owns_helm_mark || self.manager.starts_with("helm")
    }

    pub fn is_by_the_same_tool(&self, other: &Write) -> bool {
        tool(&self.manager) == tool(&other.manager) || (self.is_by_helm() && other.is_by_helm())
    }

    pub fn sends_data_first(&self) -> bool {
        self.is_by_helm() || DATA_FIRST.contains(&tool(&self.manager))
    }

    /// Such as `kubectl create` and `kubectl edit`, which send one object and no release.
    pub fn is_by_hand(&self) -> bool {
        tool(&self.manager).strip_prefix("kubectl-").is_some_and(|verb| verb != "replace")
    }

    /// Whether it comes from a manifest that was applied. A controller or a script creates and updates instead.
    pub fn is_from_a_manifest(&self, policy: &Policy) -> bool {
        let is_listed = policy.installers.iter().any(|listed| tool(listed) == tool(&self.manager));
        self.is_apply || self.sends_data_first() || tool(&self.manager) == "kubectl" || is_listed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn managers_that_differ_in_a_version_a_suffix_or_kubectls_mode_are_one_tool() {
        for (one, other, want) in [
            ("kubectl-client-side-apply", "kubectl", true),
            ("kubectl-rollout", "kubectl", false),
            ("pulumi-kubernetes-1a2b3c4d", "pulumi-kubernetes-abcdefab", true),
            ("terraform-provider-helm_v3.1.2_x5", "terraform-provider-helm_v3.2.0_x5", true),
            ("terraform-provider-helm_v3.1.2_x5", "terraform-provider-kubernetes_v2.38.0_x5", false),
            ("k8s-deployer", "k8s-scaler", false),
            ("argocd-controller", "argocd-image-updater", false),
        ] {
            assert_eq!(tool(one) == tool(other), want, "{one} {other}");
        }
    }
}
