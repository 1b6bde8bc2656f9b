//! Warns whoever applies a workload of references that do not exist. It changes nothing, and says nothing when in doubt.

use super::Admission;
use crate::{
    cluster::{client::barrier::ReadBarrier, read::namespaces::OptedIn},
    model::{Needs, Reason, hold::job::JobView, names, needs::annotations, verdict::data, wire::pod::WorkloadSpec},
};
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

/// Well within the 1 s that the chart lets the API server wait for this.
const LONGEST: Duration = Duration::from_millis(700);

impl Admission {
    pub(super) async fn warn(
        &self,
        namespace: &str,
        known: Option<&OptedIn>,
        spec: &WorkloadSpec,
        arrived: Instant,
    ) -> Vec<String> {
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
        let Some(known) = known.filter(|_| !self.budget.is_zero()) else {
            return warnings;
        };
        let own = Needs::of(&meta, pod);
        let needs = known.defaults.needs(&own);
        let read = Box::pin(self.checker.store.pin(namespace, &needs.objects, ReadBarrier::at_request(arrived)));
        let pins = timeout_at(arrived + self.budget.min(LONGEST), read).await.unwrap_or_default();
        let findings = data::judge(&needs, &pins, jiff::Timestamp::UNIX_EPOCH);
        let mistakes = findings.iter().filter(|finding| {
            matches!(finding.reason(), Reason::ObjectMissing | Reason::KeyMissing | Reason::InvalidAnnotation)
        });
        warnings.extend(mistakes.map(|finding| format!("its Pods cannot start as they should yet: {finding}")));
        warnings
    }
}
