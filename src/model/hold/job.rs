//! How a Job is held: through its Pods, or by suspending it.

use crate::model::{
    hold::patch::{Edits, Shape},
    names,
    needs::policy::JobHold,
    text::quote,
    wire::pod::JobSpec,
    wire::record::Waiver,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;
use std::collections::BTreeSet;

const TEMPLATE: &[&str] = &["spec", "template", "metadata"];
/// The annotations of a Job that reach its Pods. The chart's fallback policy copies them by the same rules.
const CARRIED: [&str; 4] = [names::WAIT_FOR, names::IGNORE, names::TIMEOUT, names::ON_TIMEOUT];
const LISTS: [&str; 2] = [names::WAIT_FOR, names::IGNORE];

/// Why a Job is resumed. Its Pods must not wait all over again for what it has given up on.
pub enum Resumed {
    InTime,
    /// With the waiver of each finding that it was resumed in spite of.
    TimedOut(BTreeSet<String>),
    Unchecked,
}

#[derive(Clone, Copy)]
pub struct JobView<'a> {
    meta: Option<&'a ObjectMeta>,
    spec: &'a JobSpec,
}

impl<'a> JobView<'a> {
    pub fn new(meta: Option<&'a ObjectMeta>, spec: &'a JobSpec) -> Self {
        Self { meta, spec }
    }

    fn annotation(&self, key: &str) -> Option<&'a str> {
        names::annotation(self.meta?, key)
    }

    fn label(&self, key: &str) -> Option<&'a str> {
        names::label(self.meta?, key)
    }

    fn template(&self) -> Option<&'a ObjectMeta> {
        self.spec.template.metadata.as_ref().map(|meta| &meta.0)
    }

    /// The metadata that the Job's Pods get: the template's, and what is carried over from the Job.
    pub fn pod_meta(&self) -> ObjectMeta {
        let mut meta = self.template().cloned().unwrap_or_default();
        for key in CARRIED {
            let Some(ours) = self.annotation(key) else { continue };
            let annotations = meta.annotations.get_or_insert_default();
            match annotations.get_mut(key) {
                Some(list) if LISTS.contains(&key) => append(list, ours),
                Some(_) => {}
                None => drop(annotations.insert(key.into(), ours.into())),
            }
        }
        if self.meta.is_some_and(names::skipped) {
            meta.labels.get_or_insert_default().entry(names::SKIP.into()).or_insert("true".into());
        }
        meta
    }

    pub fn is_marked(&self) -> bool {
        self.annotation(names::SUSPENDED).is_some()
    }

    /// Whether refgate suspended it, and nothing else has a say in `suspend`.
    pub fn is_suspended_by_us(&self) -> bool {
        self.is_marked() && self.may_be_resumed()
    }

    pub fn may_be_resumed(&self) -> bool {
        self.spec.suspend && self.other_controller().is_none()
    }

    /// Whether the Job's Pods may run in another cluster, with objects that are not in this one.
    pub fn is_managed_elsewhere(&self) -> bool {
        self.spec.managed_by.as_deref().is_some_and(|by| by != "kubernetes.io/job-controller")
    }

    fn other_controller(&self) -> Option<&'static str> {
        let owners = self.meta.into_iter().flat_map(|meta| meta.owner_references.iter().flatten());
        let owned_by_job_set = owners.into_iter().any(|owner| owner.kind == "JobSet");
        const QUEUE: &str = "kueue.x-k8s.io/queue-name";
        if self.label(QUEUE).or(self.annotation(QUEUE)).is_some() {
            Some("Kueue")
        } else if owned_by_job_set || self.label("jobset.sigs.k8s.io/jobset-name").is_some() {
            Some("JobSet")
        } else {
            self.is_managed_elsewhere().then_some("another controller (managedBy)")
        }
    }

    /// Argo CD and Flux misjudge the health of a Job that is, or has been, suspended.
    fn is_gitops(&self) -> bool {
        const MARKS: [&str; 3] = ["argocd.argoproj.io/", "kustomize.toolkit.fluxcd.io/", "helm.toolkit.fluxcd.io/"];
        let maps = self.meta.into_iter().flat_map(|meta| meta.labels.iter().chain(&meta.annotations));
        maps.flat_map(|map| map.keys()).any(|key| MARKS.iter().any(|mark| key.starts_with(mark)))
    }

    /// How to hold a new Job, and a warning where that is not what it asked for.
    pub fn hold(&self, default: JobHold) -> (JobHold, Option<String>) {
        let key = names::JOB_HOLD;
        let typed = self.annotation(key).or_else(|| names::annotation(self.template()?, key));
        let asked = match typed.map(|typed| (typed, typed.parse())) {
            Some((typed, Err(form))) => {
                return (
                    JobHold::Pods,
                    Some(format!("{key} {} is not understood, so pods is used: {form}", quote(typed))),
                );
            }
            Some((_, Ok(asked))) => Some(asked),
            None => None,
        };
        if asked.unwrap_or(if self.is_gitops() { JobHold::Pods } else { default }) == JobHold::Pods {
            return (JobHold::Pods, None);
        }
        let obstacle = match self.other_controller() {
            Some(other) => format!("{other} controls this Job"),
            None if self.spec.suspend => "this Job is already suspended".into(),
            None if !Shape::of(self.meta).has_room_for(names::SUSPENDED, "true") => {
                "its annotations are too large".into()
            }
            None => return (JobHold::Suspend, None),
        };
        (JobHold::Pods, asked.map(|_| format!("{obstacle}, so refgate holds its Pods and does not suspend it")))
    }

    /// The annotations are carried over on resuming, so that they can still be corrected on the Job.
    pub fn suspend(&self, edits: &mut Edits) {
        let mut shape = Shape::of(self.meta);
        edits.add(&["spec", "suspend"], json!(true));
        shape.annotate(edits, names::SUSPENDED, "true");
        shape.set_held(edits, true);
        self.take_back(edits);
    }

    /// Undoes the copy that the fallback policy has made, which a correction on the Job would not reach.
    fn take_back(&self, edits: &mut Edits) {
        for key in CARRIED {
            let copied = self.template().and_then(|template| names::annotation(template, key));
            let path = [TEMPLATE, &["annotations", key]].concat();
            match copied.zip(self.annotation(key)).and_then(|(copied, ours)| copied.strip_suffix(ours)) {
                Some("") => edits.remove(&path),
                Some(rest) if LISTS.contains(&key) && rest.ends_with('\n') => {
                    edits.add(&path, json!(rest[..rest.len() - 1]))
                }
                _ => {}
            }
        }
    }

    pub fn resume(&self, edits: &mut Edits, ending: Resumed) {
        let mut wanted = self.pod_meta();
        match ending {
            Resumed::InTime => {}
            Resumed::TimedOut(findings) => {
                wanted.annotations.get_or_insert_default().insert(names::WAIVED.into(), Waiver::encode(findings));
            }
            Resumed::Unchecked => drop(wanted.labels.get_or_insert_default().insert(names::SKIP.into(), "true".into())),
        }
        edits.add(&["spec", "suspend"], json!(false));
        self.unmark(edits);
        self.write_template(edits, &wanted);
    }

    /// Removes refgate's claim on the Job, and leaves `suspend` as it is.
    pub fn unmark(&self, edits: &mut Edits) {
        Shape::of(self.meta).set_held(edits, false);
        if self.is_marked() {
            edits.remove(&["metadata", "annotations", names::SUSPENDED]);
        }
    }

    /// Copies the Job's annotations and opt-out to its template. Returns false if something did not fit.
    pub fn carry(&self, edits: &mut Edits) -> bool {
        self.write_template(edits, &self.pod_meta())
    }

    fn write_template(&self, edits: &mut Edits, wanted: &ObjectMeta) -> bool {
        let mut shape = Shape::at(TEMPLATE, self.template());
        if names::skipped(wanted) && !self.template().is_some_and(names::skipped) {
            shape.label(edits, names::SKIP, "true");
        }
        let mut all_fit = true;
        for (key, value) in wanted.annotations.iter().flatten() {
            if self.template().and_then(|template| names::annotation(template, key)) != Some(value) {
                all_fit &= shape.annotate(edits, key, value);
            }
        }
        all_fit
    }
}

/// Adds entries to a list, unless an earlier invocation of the webhook has done so.
fn append(list: &mut String, entries: &str) {
    if list.is_empty() {
        list.push_str(entries);
    } else if !list.strip_suffix(entries).is_some_and(|rest| rest.is_empty() || rest.ends_with('\n')) {
        list.extend(["\n", entries]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{any_metadata, apply, from, object, seeded};
    use proptest::prelude::*;
    use serde_json::Value;

    fn with_view<T>(job: &Value, look: impl FnOnce(JobView<'_>) -> T) -> T {
        let meta: Option<ObjectMeta> = from(job["metadata"].clone());
        look(JobView::new(meta.as_ref(), &from(job["spec"].clone())))
    }

    fn edited(job: &Value, edit: impl FnOnce(JobView<'_>, &mut Edits)) -> Value {
        let mut edits = Edits::default();
        with_view(job, |view| edit(view, &mut edits));
        apply(job, edits)
    }

    fn carried(job: &Value) -> Value {
        edited(job, |view, edits| assert!(view.carry(edits)))
    }

    #[test]
    fn lists_are_merged_and_the_templates_own_timeout_wins() {
        let annotations = |list, timeout| json!({"annotations": {names::WAIT_FOR: list, names::TIMEOUT: timeout}});
        let job = json!({"metadata": annotations("secret/db", "1m"), "spec": {"template": {"metadata": annotations("cm/a, secret/db-2", "2m")}}});
        assert_eq!(carried(&job)["spec"]["template"]["metadata"], annotations("cm/a, secret/db-2\nsecret/db", "2m"));
    }

    #[test]
    fn a_job_is_suspended_only_where_nothing_else_has_a_say() {
        use JobHold::{Pods, Suspend};
        let asks = json!({names::JOB_HOLD: "suspend"});
        let flux = json!({"kustomize.toolkit.fluxcd.io/name": "x"});
        let table = [
            (json!({}), json!({}), Pods, Pods, false),
            (json!({}), json!({}), Suspend, Suspend, false),
            (json!({"annotations": asks}), json!({}), Pods, Suspend, false),
            (json!({"annotations": {names::JOB_HOLD: "pods"}}), json!({}), Suspend, Pods, false),
            (json!({"annotations": {names::JOB_HOLD: "supsend"}}), json!({}), Pods, Pods, true),
            (json!({"annotations": asks}), json!({"suspend": true}), Pods, Pods, true),
            (json!({"annotations": asks}), json!({"managedBy": "example.com/x"}), Pods, Pods, true),
            (json!({"annotations": asks}), json!({"managedBy": "kubernetes.io/job-controller"}), Pods, Suspend, false),
            (json!({"annotations": asks, "labels": {"kueue.x-k8s.io/queue-name": "q"}}), json!({}), Pods, Pods, true),
            (json!({"labels": {"jobset.sigs.k8s.io/jobset-name": "s"}}), json!({}), Suspend, Pods, false),
            (json!({"annotations": {"argocd.argoproj.io/hook": "PreSync"}}), json!({}), Suspend, Pods, false),
            (json!({"labels": flux}), json!({}), Suspend, Pods, false),
            (json!({"labels": flux, "annotations": asks}), json!({}), Pods, Suspend, false),
        ];
        for (metadata, spec, default, want, warns) in table {
            let job = json!({"metadata": metadata, "spec": spec});
            let (hold, warning) = with_view(&job, |view| view.hold(default));
            assert_eq!((hold, warning.is_some()), (want, warns), "{job} by default {default:?}");
        }
    }

    #[test]
    fn a_job_that_timed_out_passes_on_only_what_it_gave_up_on() {
        let job =
            json!({"metadata": {"annotations": {names::TIMEOUT: "1m"}}, "spec": {"suspend": true, "template": {}}});
        let resumed =
            edited(&job, |view, edits| view.resume(edits, Resumed::TimedOut(["ObjectMissing secret/s".into()].into())));
        let want = json!({names::TIMEOUT: "1m", names::WAIVED: r#"{"v":1,"findings":["ObjectMissing secret/s"]}"#});
        assert_eq!(resumed["spec"]["template"]["metadata"]["annotations"], want);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn every_edit_applies_to_any_job(metadata in any_metadata(), template in any_metadata()) {
            let job = object([("metadata", metadata), ("spec", Some(json!({"template": object([("metadata", template)])})))]);
            let once = carried(&job);
            prop_assert_eq!(&carried(&once), &once);
            let suspended = edited(&job, |view, edits| view.suspend(edits));
            prop_assert!(with_view(&suspended, |view| view.is_suspended_by_us()));
            let resumed = edited(&suspended, |view, edits| view.resume(edits, Resumed::Unchecked));
            prop_assert!(with_view(&resumed, |view| !view.is_marked() && view.template().is_some_and(names::skipped)));
            prop_assert_eq!(&resumed["spec"]["suspend"], false);
        }
    }
}
