//! Warns whoever applies a workload of references that do not exist. It changes nothing, and says nothing when in doubt.

use super::{Admission, admit::Context};
use crate::{
    cluster::client::barrier::ReadBarrier,
    model::{
        Finding, Needs, Reason,
        hold::job::JobView,
        names,
        needs::{annotations, origin::Origin},
        verdict::{data, finding::without_first_syncs},
        wire::pod::WorkloadSpec,
    },
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use std::time::Duration;
use tokio::time::timeout_at;

/// Well within the 1 s that the chart lets the API server wait for this.
const LONGEST: Duration = Duration::from_millis(700);

impl Admission {
    pub(super) async fn warn(&self, context: &Context<'_>, spec: &WorkloadSpec) -> Vec<String> {
        let (meta, template) = match &spec.job_template {
            Some(job) => {
                let view = JobView::new(job.metadata.as_ref().map(|meta| &meta.0), &job.spec);
                (Some(view.pod_meta()).filter(|_| !view.is_managed_elsewhere()), &job.spec.template)
            }
            None => (Some(spec.template.metadata.clone().map(|meta| meta.0).unwrap_or_default()), &spec.template),
        };
        let (Some(meta), Some(pod)) = (meta.filter(|meta| !names::skipped(meta)), &template.spec) else {
            return Vec::new();
        };
        let mut warnings = annotations::lint(&meta);
        let Some(known) = context.known.as_ref().filter(|_| !self.budget.is_zero()) else {
            return warnings;
        };
        let own = Needs::of(&meta, pod);
        let needs = known.defaults.needs(&own);
        let mistakes = Box::pin(self.mistakes(context, &needs));
        let mistakes = timeout_at(context.arrived + self.budget.min(LONGEST), mistakes).await;
        for finding in
            mistakes.unwrap_or_else(|_| data::judge_spec(&needs)).iter().filter(|finding| is_mistake(finding))
        {
            warnings.push(format!("its Pods cannot start as they should yet: {finding}"));
        }
        warnings
    }

    async fn mistakes(&self, context: &Context<'_>, needs: &Needs) -> Vec<Finding> {
        let pins =
            self.checker.store.pin(context.namespace, &needs.objects, ReadBarrier::at_request(context.arrived)).await;
        let mut findings = data::judge(needs, &pins);
        // Only now is it worth looking for producers, which may be about to write what is missing.
        if findings.iter().any(is_mistake) {
            let preview = self.preview(context, needs, &Origin::of_pod(&ObjectMeta::default())).await;
            let remaining = without_first_syncs(&preview);
            findings.retain(|finding| remaining.iter().any(|other| other.cause == finding.cause));
        }
        findings
    }
}

fn is_mistake(finding: &Finding) -> bool {
    matches!(finding.reason(), Reason::ObjectMissing | Reason::KeyMissing | Reason::InvalidAnnotation)
}
