//! A stored Pod or Job that refgate holds, reduced to what it takes to decide on it and to let it go.

use crate::model::{
    Finding, Hold, Needs, Policy, Reason, Record, Version, fingerprint,
    hold::{
        job::{JobView, Resumed},
        patch::{Edits, PodShape, Shape},
        steering,
    },
    names,
    needs::origin::{Origin, Owner},
    stale::placement::Placement,
    text,
    verdict::{
        clearance::Clearance,
        finding::{Cause, leading_reason},
        message,
    },
    wire::pod::{Job, JobSpec, Pod},
};
use jiff::Timestamp;
use json_patch::Patch;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use std::{collections::BTreeSet, time::Duration};

/// A use takes about 130 bytes. These two bound what is kept of a Pod between its checks to about 8 kB.
const MOST_KEPT_USES: usize = 32;
const MOST_KEPT_MESSAGE_BYTES: usize = 1024;
const MOST_SUMMARY_BYTES: usize = 700;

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

impl Waiting {
    pub fn for_findings(findings: &[Finding], policy: &Policy, age: Duration) -> Self {
        let message =
            if age >= policy.timeout { message::overdue(findings, policy.timeout) } else { message::list(findings) };
        Self { reason: leading_reason(findings).map_or("", Reason::name).into(), message }
    }

    pub fn for_refusal(refusal: &str) -> Self {
        Self { reason: Reason::ReleaseFailed.name().into(), message: message::refused(refusal) }
    }

    pub fn is_for(&self, reason: Reason) -> bool {
        self.reason == reason.name()
    }
}

/// Why the last check held it, as far as the Events and the metrics have to know.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Why {
    pub reason: Reason,
    pub is_overdue: bool,
    /// It is the same for Pods that wait for the same thing.
    pub summary: Box<str>,
    /// The kinds of producer that it waits for, each with whether it has failed.
    pub producers: Box<[(&'static str, bool)]>,
}

impl Why {
    pub fn of_findings(findings: &[Finding], policy: &Policy, age: Duration) -> Self {
        let mut producers = BTreeSet::new();
        for finding in findings {
            if let Cause::Producer(unsynced) = &finding.cause {
                producers.insert((unsynced.kind, unsynced.has_failed));
            }
        }
        Self {
            reason: leading_reason(findings).unwrap_or(Reason::ApiError),
            is_overdue: age >= policy.timeout,
            summary: text::shorten(&message::summary(findings), MOST_SUMMARY_BYTES).into(),
            producers: producers.into_iter().collect(),
        }
    }

    pub fn of_refusal(refusal: &str) -> Self {
        let summary = text::shorten(&message::refused(refusal), MOST_SUMMARY_BYTES).into();
        Self { reason: Reason::ReleaseFailed, is_overdue: false, summary, producers: Box::default() }
    }

    /// Whether it is unlikely to end without someone's help.
    pub fn is_warning(&self) -> bool {
        self.is_overdue || self.reason <= Reason::ProducerFailed || self.reason == Reason::StaleNodes
    }
}

#[derive(Clone, Debug)]
pub struct HeldWorkload {
    pub id: Identity,
    pub version: Version,
    pub created: Timestamp,
    pub needs: Needs,
    /// A hash of `needs`, which outlasts [`HeldWorkload::trim`].
    pub needs_hash: u64,
    pub is_trimmed: bool,
    pub skipped: bool,
    pub waiting: Option<Waiting>,
    pub origin: Box<Origin>,
    pub form: Form,
}

#[derive(Clone, Debug)]
pub enum Form {
    Pod { shape: PodShape, placement: Placement, recorded: Recorded },
    Job { meta: Box<ObjectMeta>, spec: Box<JobSpec>, started: bool },
}

/// What the record of a released Pod says about its release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recorded {
    Confirmed,
    SomethingUnmet,
    NoCheck,
}

impl HeldWorkload {
    /// `None` unless the Pod has refgate's gate, its label, or its condition still `False`. A Pod that is being
    /// deleted needs no release.
    pub fn from_pod(pod: &Pod) -> Option<Self> {
        let meta = &pod.metadata;
        let spec = &pod.spec;
        let shape = PodShape::of(Some(meta), spec);
        let waiting = waiting(pod.status.conditions.iter().map(|c| (&c.type_, &c.status, &c.reason, &c.message)));
        if shape.gate.is_none() && !shape.meta.held && waiting.is_none() {
            return None;
        }
        let recorded = match Record::read(meta) {
            Some(record) if !record.incomplete => Recorded::Confirmed,
            Some(record) if !record.objects.is_empty() => Recorded::SomethingUnmet,
            _ => Recorded::NoCheck,
        };
        let form = Form::Pod { shape, placement: Placement::of(spec), recorded };
        Self::new(HeldKind::Pod, meta, Needs::of(meta, spec), waiting, form)
    }

    /// `None` unless the Job has one of refgate's marks, or its condition still `False`.
    pub fn from_job(job: &Job) -> Option<Self> {
        let view = JobView::new(Some(&job.metadata), &job.spec);
        let waiting = waiting(job.status.conditions.iter().map(|c| (&c.type_, &c.status, &c.reason, &c.message)));
        if !view.is_marked() && !Shape::of(Some(&job.metadata)).held && waiting.is_none() {
            return None;
        }
        let pod_meta = view.pod_meta();
        let needs = Needs::of(&pod_meta, job.spec.template.spec.as_ref()?);
        let mut spec = Box::new(job.spec.clone());
        spec.template.spec = None;
        let form = Form::Job { meta: Box::new(job.metadata.clone()), spec, started: job.status.start_time.is_some() };
        let workload = Self::new(HeldKind::Job, &job.metadata, needs, waiting, form)?;
        Some(Self { skipped: names::skipped(&pod_meta), ..workload })
    }

    fn new(kind: HeldKind, meta: &ObjectMeta, needs: Needs, waiting: Option<Waiting>, form: Form) -> Option<Self> {
        if meta.deletion_timestamp.is_some() {
            return None;
        }
        Some(Self {
            id: Identity::of(kind, meta)?,
            version: meta.resource_version.as_ref()?.parse().ok()?,
            created: meta.creation_timestamp.as_ref()?.0,
            skipped: names::skipped(meta),
            origin: Box::new(if kind == HeldKind::Job { Origin::of_job(meta) } else { Origin::of_pod(meta) }),
            needs_hash: fingerprint(&needs),
            is_trimmed: false,
            waiting,
            needs,
            form,
        })
    }

    /// Drops what grows with the number of references. One that has lost its needs has to be read again for a check.
    pub fn trim(&mut self) {
        let uses = self.needs.objects.iter().flat_map(|need| need.places()).count();
        if uses + self.needs.directives.resources.len() > MOST_KEPT_USES {
            self.needs = Needs::default();
            self.is_trimmed = true;
        }
        if let Some(waiting) = &mut self.waiting {
            waiting.message = text::shorten(&waiting.message, MOST_KEPT_MESSAGE_BYTES);
        }
    }

    /// Becomes what a release has made of it.
    pub fn note_released(&mut self, version: Version) {
        self.version = version;
        self.needs = Needs::default();
        match &mut self.form {
            Form::Pod { shape, .. } => (shape.gate, shape.meta.held) = (None, false),
            Form::Job { meta, spec, .. } => (**meta, spec.suspend) = (ObjectMeta::default(), false),
        }
    }

    /// The Job that owns this Pod.
    pub fn job(&self) -> Option<Identity> {
        let Owner { name, uid, .. } = self.origin.owner().filter(|owner| owner.is("batch", "Job"))?;
        Some(Identity {
            kind: HeldKind::Job,
            namespace: self.id.namespace.clone(),
            name: name.clone(),
            uid: uid.clone(),
        })
    }

    /// Its controller, of any kind.
    pub fn owner(&self) -> Option<Owner> {
        match &self.form {
            Form::Pod { .. } => self.origin.owner().cloned(),
            Form::Job { meta, .. } => Owner::of(meta.owner_references.as_deref()),
        }
    }

    /// False where nothing is left to do but to turn the condition `True`.
    pub fn has_marks(&self) -> bool {
        match &self.form {
            Form::Pod { shape, .. } => shape.gate.is_some() || shape.meta.held,
            Form::Job { meta, spec, .. } => self.is_labelled() || JobView::new(Some(meta), spec).is_marked(),
        }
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
            Form::Pod { shape, .. } if !self.is_held() => {
                let mut meta = shape.meta;
                meta.set_held(&mut edits, false);
                if !meta.recorded {
                    meta.set_record(&mut edits, Some(&self.unchecked()).filter(|record| !record.unmet.is_empty()));
                }
            }
            Form::Job { meta, spec, .. } if !self.is_held() => JobView::new(Some(meta), spec).unmark(&mut edits),
            Form::Pod { shape, placement, .. } => {
                let record = clearance.map_or_else(|| self.unchecked(), Clearance::record);
                shape.clone().release(&mut edits, Some(&record));
                if let Some(clearance) = clearance {
                    steering::exclude(placement, &mut edits, &clearance.avoid, &clearance.exclusion);
                }
            }
            Form::Job { meta, spec, .. } => JobView::new(Some(meta), spec).resume(&mut edits, resumed(clearance)),
        }
        edits.into_patch()
    }

    /// The record of a Pod that goes without a check. What its condition last said is unmet, unless it has opted out.
    fn unchecked(&self) -> Record {
        let mut record = Record::new(true);
        let waiting = self.waiting.iter().filter(|waiting| !self.skipped && !waiting.is_for(Reason::ReleaseFailed));
        record.note_unmet(waiting.map(|waiting| waiting.reason.clone()));
        record
    }
}

fn resumed(clearance: Option<&Clearance>) -> Resumed {
    match clearance {
        None => Resumed::Unchecked,
        Some(clearance) if clearance.waived.iter().any(|finding| finding.hold > Hold::Grace) => {
            Resumed::TimedOut(clearance.waived.iter().map(Finding::waiver).collect())
        }
        Some(_) => Resumed::InTime,
    }
}

type ConditionFields<'a> = (&'a String, &'a String, &'a Option<String>, &'a Option<String>);

fn waiting<'a>(mut conditions: impl Iterator<Item = ConditionFields<'a>>) -> Option<Waiting> {
    let (_, _, reason, message) =
        conditions.find(|(name, status, ..)| *name == names::CONDITION && *status == "False")?;
    Some(Waiting { reason: reason.clone().unwrap_or_default(), message: message.clone().unwrap_or_default() })
}
