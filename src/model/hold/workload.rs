//! A stored Pod or Job that refgate holds, reduced to what it takes to decide on it and to let it go.

use crate::model::{
    Finding, Hold, Needs, Record, Version,
    check::placement::Placement,
    hold::{
        job::{JobView, Resumed},
        patch::{Edits, PodShape, Shape},
    },
    names,
    wire::pod::{Job, JobSpec, Pod},
};
use jiff::Timestamp;
use json_patch::Patch;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use std::{collections::BTreeSet, time::Duration};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum HeldKind {
    Pod,
    Job,
}

impl HeldKind {
    pub fn title(self) -> &'static str {
        match self {
            HeldKind::Pod => "Pod",
            HeldKind::Job => "Job",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub kind: HeldKind,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl Identity {
    pub fn of(kind: HeldKind, meta: &ObjectMeta) -> Option<Self> {
        Some(Self { kind, namespace: meta.namespace.clone()?, name: meta.name.clone()?, uid: meta.uid.clone()? })
    }
}

/// What refgate's condition says while it is `False`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Waiting {
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Debug)]
pub struct HeldWorkload {
    pub id: Identity,
    pub version: Version,
    pub created: Timestamp,
    pub needs: Needs,
    pub skipped: bool,
    pub waiting: Option<Waiting>,
    /// The Job that owns this Pod.
    pub job: Option<Box<Identity>>,
    pub form: Form,
}

#[derive(Clone, Debug)]
pub enum Form {
    Pod { shape: PodShape, placement: Placement },
    Job { meta: Box<ObjectMeta>, spec: Box<JobSpec>, started: bool },
}

/// What goes with a release that follows a check.
pub struct Clearance {
    pub record: Record,
    pub avoid: BTreeSet<String>,
    /// Findings that no longer hold because their time is up.
    pub waived: Vec<Finding>,
}

impl HeldWorkload {
    /// `None` unless the Pod has refgate's gate or label. A Pod that is being deleted needs no release.
    pub fn from_pod(pod: &Pod) -> Option<Self> {
        let (meta, spec) = (&pod.metadata, &pod.spec);
        let shape = PodShape::of(Some(meta), spec);
        if shape.gate.is_none() && !shape.meta.held {
            return None;
        }
        let waiting = waiting(pod.status.conditions.iter().map(|c| (&c.type_, &c.status, &c.reason, &c.message)));
        let owner =
            meta.owner_references.iter().flatten().find(|owner| owner.kind == "Job" && owner.api_version == "batch/v1");
        let mut workload =
            Self::new(HeldKind::Pod, meta, Needs::of(meta, spec), Form::Pod { shape, placement: Placement::of(spec) })?;
        let namespace = workload.id.namespace.clone();
        workload.job = owner.map(|job| {
            Box::new(Identity { kind: HeldKind::Job, namespace, name: job.name.clone(), uid: job.uid.clone() })
        });
        Some(Self { waiting, ..workload })
    }

    /// `None` unless the Job has refgate's mark.
    pub fn from_job(job: &Job) -> Option<Self> {
        let spec = &job.spec;
        let view = JobView::new(Some(&job.metadata), spec);
        if !view.is_marked() && !Shape::of(Some(&job.metadata)).held {
            return None;
        }
        let pod_meta = view.pod_meta();
        let needs = Needs::of(&pod_meta, spec.template.spec.as_ref()?);
        let waiting = waiting(job.status.conditions.iter().map(|c| (&c.type_, &c.status, &c.reason, &c.message)));
        let mut spec = Box::new(spec.clone());
        spec.template.spec = None;
        let meta = Box::new(job.metadata.clone());
        let started = job.status.start_time.is_some();
        let workload = Self::new(HeldKind::Job, &job.metadata, needs, Form::Job { meta, spec, started })?;
        Some(Self { waiting, skipped: names::skipped(&pod_meta), ..workload })
    }

    fn new(kind: HeldKind, meta: &ObjectMeta, needs: Needs, form: Form) -> Option<Self> {
        if meta.deletion_timestamp.is_some() {
            return None;
        }
        Some(Self {
            id: Identity::of(kind, meta)?,
            version: meta.resource_version.as_ref()?.parse().ok()?,
            created: meta.creation_timestamp.as_ref()?.0,
            skipped: names::skipped(meta),
            waiting: None,
            job: None,
            needs,
            form,
        })
    }

    /// False where someone else has let it go, and only refgate's marks are left to remove.
    pub fn is_held(&self) -> bool {
        match &self.form {
            Form::Pod { shape, .. } => shape.gate.is_some(),
            // A Job that has run was resumed by someone else, so this suspension is theirs.
            Form::Job { started: true, .. } => false,
            Form::Job { meta, spec, .. } => {
                let job = JobView::new(Some(meta), spec);
                // The label and the condition together stand in for an annotation that has been lost.
                job.may_be_resumed() && (job.is_marked() || (self.is_labelled() && self.waiting.is_some()))
            }
        }
    }

    pub fn age(&self, now: Timestamp) -> Duration {
        now.duration_since(self.created).try_into().unwrap_or_default()
    }

    pub fn placement(&self) -> Option<&Placement> {
        match &self.form {
            Form::Pod { placement, .. } => Some(placement),
            Form::Job { .. } => None,
        }
    }

    fn shape(&self) -> Shape {
        match &self.form {
            Form::Pod { shape, .. } => shape.meta,
            Form::Job { meta, .. } => Shape::of(Some(meta)),
        }
    }

    pub fn is_labelled(&self) -> bool {
        self.shape().held
    }

    pub fn relabel(&self) -> Patch {
        let mut edits = Edits::guarded(&self.id.uid, &self.version);
        self.shape().set_held(&mut edits, true);
        edits.into_patch()
    }

    /// The one write that lets it go. Without a clearance, it goes unchecked.
    pub fn release(&self, clearance: Option<&Clearance>) -> Patch {
        let mut edits = Edits::guarded(&self.id.uid, &self.version);
        match &self.form {
            Form::Pod { shape, .. } if !self.is_held() => { shape.meta }.set_held(&mut edits, false),
            Form::Job { meta, spec, .. } if !self.is_held() => JobView::new(Some(meta), spec).unmark(&mut edits),
            Form::Pod { shape, placement } => {
                let unchecked = Record::of(&Default::default(), true);
                shape.clone().release(&mut edits, Some(clearance.map_or(&unchecked, |clearance| &clearance.record)));
                clearance.inspect(|clearance| placement.exclude(&mut edits, &clearance.avoid));
            }
            Form::Job { meta, spec, .. } => JobView::new(Some(meta), spec).resume(&mut edits, resumed(clearance)),
        }
        edits.into_patch()
    }
}

fn resumed(clearance: Option<&Clearance>) -> Resumed {
    match clearance {
        None => Resumed::Unchecked,
        Some(clearance) if clearance.waived.iter().any(|finding| finding.hold > Hold::Grace) => Resumed::TimedOut,
        Some(_) => Resumed::InTime,
    }
}

impl Waiting {
    /// The message without the places in brackets, so that Pods that wait for the same thing say the same.
    pub fn gist(&self) -> String {
        let (mut gist, mut depth, mut quoted, mut escaped) = (String::new(), 0usize, false, false);
        for c in self.message.chars() {
            match c {
                '"' if !escaped => quoted = !quoted,
                '(' if !quoted => depth += 1,
                _ => {}
            }
            escaped = c == '\\' && !escaped;
            match c {
                '(' if !quoted && depth == 1 => gist.truncate(gist.trim_end().len()),
                ')' if !quoted && depth > 0 => depth -= 1,
                _ if depth == 0 => gist.push(c),
                _ => {}
            }
        }
        gist
    }
}

type ConditionFields<'a> = (&'a String, &'a String, &'a Option<String>, &'a Option<String>);

fn waiting<'a>(mut conditions: impl Iterator<Item = ConditionFields<'a>>) -> Option<Waiting> {
    let (_, _, reason, message) =
        conditions.find(|(name, status, ..)| *name == names::CONDITION && *status == "False")?;
    Some(Waiting { reason: reason.clone().unwrap_or_default(), message: message.clone().unwrap_or_default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gist_leaves_out_the_places() {
        let message =
            r#"Secret "a(" has no key "k" (container "c)\"", env A; volume "v"); Secret "b" does not exist (x)"#;
        let waiting = Waiting { reason: String::new(), message: message.into() };
        assert_eq!(waiting.gist(), r#"Secret "a(" has no key "k"; Secret "b" does not exist"#);
    }
}
