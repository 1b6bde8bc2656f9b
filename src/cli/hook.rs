//! `refgate hook`: what the chart's Jobs run when refgate is uninstalled, or loses its access to some namespaces.
//!
//! `helm template` prints hooks like any other object. So the Job first makes sure that it is being run as a hook, and
//! has not merely been applied along with the rest.

use super::{connection::Session, installation::Installed, output, release};
use crate::{
    cluster::{client::api::Path, inspect},
    model::names,
};
use anyhow::Context;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

#[derive(clap::Args)]
pub struct Options {
    /// Name of the installation
    #[arg(long)]
    name: String,
    /// Name of the Job that runs this
    #[arg(long)]
    job: String,
    /// Stop gating first
    #[arg(long)]
    uninstall: bool,
    /// Release only what is in these namespaces [default: all that the installed release has access to]
    #[arg(long, value_delimiter = ',')]
    leaving: Vec<String>,
    /// Release everything but what is in these namespaces
    #[arg(long, value_delimiter = ',')]
    staying: Vec<String>,
}

pub async fn run(
    Options { name, job, uninstall, leaving, staying }: Options,
    Session { api, namespace, .. }: Session,
) -> anyhow::Result<()> {
    let job = inspect::metadata(&api, Path::new("/apis/batch/v1", Some(&namespace), "jobs").join(&job))
        .await
        .context("cannot read its own Job")?;
    let deployment = inspect::metadata(&api, Path::deployment(&namespace, &name)).await;
    let deployment = crate::cluster::client::api::optional(deployment).context("cannot read refgate's Deployment")?;
    if let Some(why) = objection(&job, deployment.as_ref()) {
        output::print(&format!("Nothing was changed, because {why}.\n"))?;
        return Ok(());
    }
    let namespaces = if leaving.is_empty() && !uninstall {
        Installed { namespace, name: name.clone() }
            .settings(&api)
            .await
            .context("cannot read refgate's settings")?
            .namespaces
    } else {
        leaving
    };
    if uninstall {
        release::stop_gating(&api, &name, false).await?;
    }
    let held = async || {
        let mut held = release::held_within(&api, &namespaces).await?;
        held.retain(|workload| !staying.contains(&workload.id.namespace));
        Ok(held)
    };
    release::sweep(&api, held, false).await
}

fn managers(meta: &ObjectMeta) -> impl Iterator<Item = &str> {
    let writes = meta.managed_fields.iter().flatten().filter(|entry| entry.subresource.is_none());
    writes.filter_map(|entry| entry.manager.as_deref()).filter(|manager| *manager != "kube-controller-manager")
}

/// Why this Job must not act, if there is a reason.
fn objection(job: &ObjectMeta, deployment: Option<&ObjectMeta>) -> Option<&'static str> {
    let creator = managers(job).next().unwrap_or_default();
    // Other tools run Helm's library under their own names. These two only ever apply what they are given.
    let is_helms = |deployment: &ObjectMeta| {
        names::annotation(deployment, "meta.helm.sh/release-name").is_some()
            && managers(deployment).any(|manager| manager == creator)
            && !creator.starts_with("kubectl")
            && creator != "kustomize-controller"
    };
    if !(creator.contains("helm") || creator.contains("argocd") || deployment.is_some_and(is_helms)) {
        return Some(
            "this Job was applied as an ordinary object, and not run as a hook; render the chart with --no-hooks",
        );
    }
    let created = |meta: &ObjectMeta| meta.creation_timestamp.as_ref().map(|time| time.0);
    (deployment.and_then(created) > created(job)).then_some("this Job is left over from an earlier installation")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{at, from};
    use serde_json::json;

    #[test]
    fn only_a_job_that_an_installer_runs_as_a_hook_of_this_installation_acts() {
        for (creator, installers, is_marked, installed, acts) in [
            ("helm", "helm", true, 0, true),
            ("fleetagent", "fleetagent kubectl-rollout", true, 0, true),
            ("fleetagent", "fleetagent Reloader", true, 0, true),
            ("stranger", "fleetagent", true, 0, false),
            ("argocd-controller", "argocd-controller", false, 0, true),
            ("kubectl-client-side-apply", "kubectl-client-side-apply", false, 0, false),
            ("kubectl", "helm kubectl", true, 0, false),
            ("kustomize-controller", "kustomize-controller", false, 0, false),
            ("kustomize-controller", "helm kustomize-controller", true, 0, false),
            ("helm", "helm", true, 20, false),
        ] {
            let job: ObjectMeta = from(json!({"creationTimestamp": at(10), "managedFields": [{"manager": creator}]}));
            let annotations = is_marked.then(|| json!({"meta.helm.sh/release-name": "refgate"}));
            let writes = Vec::from_iter(installers.split(' ').map(|manager| json!({"manager": manager})));
            let deployment =
                from(json!({"creationTimestamp": at(installed), "annotations": annotations, "managedFields": writes}));
            assert_eq!(objection(&job, Some(&deployment)).is_none(), acts, "{creator} {installed}");
        }
    }
}
