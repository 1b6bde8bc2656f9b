//! How far a producer has got with its latest change, by its declaration and by the conventions.
//!
//! A controller is taken to write its target before the status that reports it.

use crate::model::{
    Version,
    rollout::{
        declared::{ProducerKind, as_value, scope_of},
        expression::{self, Expression, Variables},
    },
    wire::resource::{Resource, StatusCondition},
};
use jiff::Timestamp;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It will not write, so there is nothing to wait for.
    Never,
    Synced,
    Failed,
    Pending,
    /// Nothing shows whether it has acted on what was written at this time.
    Unsure(Timestamp),
    /// This expression of its declaration fails on it.
    Unreadable(&'static str),
}

/// When a producer's spec became what it is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SpecChange {
    pub time: Timestamp,
    /// The version that it made, where a watch has shown that.
    pub version: Option<Version>,
}

/// What a producer's state depends on, beside its own object.
pub struct Circumstances<'a> {
    /// The generation that it has to have reached.
    pub generation: i64,
    pub change: SpecChange,
    pub namespace: &'a str,
    pub namespace_labels: Option<&'a BTreeMap<String, String>>,
    pub target: TargetFacts<'a>,
    /// Another producer of the same target, which this one owns.
    pub child: Option<&'a Resource>,
}

#[derive(Default, Hash)]
pub struct TargetFacts<'a> {
    pub exists: bool,
    /// The names of those that have a value.
    pub keys: Vec<&'a str>,
    /// Its content has been written since the change, and no other producer can have done that.
    pub is_written: bool,
    /// It names another producer of this kind, which still writes it.
    pub is_taken: bool,
}

impl SpecChange {
    /// From the object alone. The time of a write moves with a label too, so this may be later than the real change.
    pub fn of(producer: &Resource) -> Self {
        let time = if producer.metadata.generation == 1 { producer.created() } else { producer.spec_written() };
        Self { time, version: None }
    }

    /// Times are in whole seconds, and a controller often acts within the same one. Then the versions decide.
    pub fn precedes(&self, time: Option<Timestamp>, version: Option<&Version>) -> bool {
        time > Some(self.time)
            || (time == Some(self.time) && (self.version.is_none() || version > self.version.as_ref()))
    }
}

impl Circumstances<'_> {
    /// Where nothing is known but the producer itself.
    pub fn of(producer: &Resource) -> Self {
        Self {
            generation: producer.metadata.generation,
            change: SpecChange::of(producer),
            namespace: "",
            namespace_labels: None,
            target: TargetFacts { exists: true, ..TargetFacts::default() },
            child: None,
        }
    }
}

/// What a status says, whichever change that is about.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Report {
    Nothing,
    Success,
    Failure,
    NotYet,
}

/// The conditions that have observed this generation.
fn current(producer: &Resource, generation: i64) -> impl Iterator<Item = StatusCondition<'_>> {
    producer.conditions().filter(move |condition| producer.observed_by(*condition) >= Some(generation))
}

impl ProducerKind {
    pub fn state(&self, producer: &Resource, context: &Circumstances<'_>) -> State {
        if producer.is_deleting() {
            return State::Never;
        }
        self.try_state(producer, context).unwrap_or_else(State::Unreadable)
    }

    /// The error is the field whose expression has failed.
    fn try_state(&self, producer: &Resource, context: &Circumstances<'_>) -> Result<State, &'static str> {
        let scope = scope(producer, context);
        if is_true("skip", &self.skip, &scope)? {
            return Ok(State::Never);
        }
        let writes = &producer.metadata.managed_fields;
        if is_true("unsure", &self.unsure, &scope)? {
            let edited = writes.latest(|write| write.owns_spec || write.owns_labels_or_annotations);
            return Ok(State::Unsure(edited.unwrap_or(context.change.time)));
        }
        let (report, is_dated) = self.report(producer, context, &scope)?;
        let Circumstances { change, target, .. } = context;
        let is_reported = change.precedes(writes.status, producer.metadata.resource_version.as_ref());
        // Unless a condition shows that the controller has seen the change, the target is the better witness.
        let target_tells = target.is_written && current(producer, context.generation).next().is_none();
        Ok(match report {
            Report::Success if is_dated || is_reported || target.is_written => {
                self.unless_relabelled(producer, context, &scope)?
            }
            Report::Nothing if target.is_written => State::Synced,
            // What has failed is a later refresh.
            Report::Failure if !is_dated && target_tells => State::Synced,
            Report::Failure => State::Failed,
            Report::Nothing if !target.exists => State::Pending,
            Report::Success | Report::Nothing => State::Unsure(change.time),
            // A controller that fails to write its status may not try again.
            Report::NotYet if target_tells => State::Unsure(change.time),
            Report::NotYet => State::Pending,
        })
    }

    /// Also says whether the report shows which change it is about.
    fn report(
        &self,
        producer: &Resource,
        context: &Circumstances<'_>,
        scope: &Variables,
    ) -> Result<(Report, bool), &'static str> {
        let (mut report, is_dated) = match &self.synced {
            None => self.by_convention(producer, context.generation),
            Some(_) if is_true("synced", &self.synced, scope)? => (Report::Success, self.is_synced_dated),
            Some(_) if producer.status.is_null() && !self.is_synced_dated => (Report::Nothing, false),
            Some(_) => (Report::NotYet, self.is_synced_dated),
        };
        if self.failed.is_some() && report != Report::Success {
            if is_true("failed", &self.failed, scope)? {
                report = Report::Failure;
            } else if report == Report::Failure {
                report = Report::NotYet;
            }
        }
        Ok((report, is_dated))
    }

    fn by_convention(&self, producer: &Resource, generation: i64) -> (Report, bool) {
        let condition = producer.condition(&self.condition);
        let observed = condition.map_or(producer.status["observedGeneration"].as_i64(), |it| producer.observed_by(it));
        // Crossplane's resources and Flux's are not ready while all goes well, and say so in another condition.
        let is_at_work = producer.condition_is("Synced", "True") || producer.condition_is("Reconciling", "True");
        let report = match condition {
            _ if observed.is_some_and(|observed| observed < generation) => Report::NotYet,
            None => Report::Nothing,
            Some(condition) if condition.is("True") => Report::Success,
            Some(condition) if condition.is("False") && !is_at_work => Report::Failure,
            Some(_) => Report::NotYet,
        };
        (report, observed.is_some())
    }

    /// Some controllers also act on a new label or annotation, such as `force-sync`, which makes no new generation.
    fn unless_relabelled(
        &self,
        producer: &Resource,
        context: &Circumstances<'_>,
        scope: &Variables,
    ) -> Result<State, &'static str> {
        let Some(refreshed) = &self.refreshed else { return Ok(State::Synced) };
        let refreshed = refreshed.texts(scope).map_err(|_| "refreshed")?;
        let refreshed = refreshed.and_then(|texts| texts.first()?.parse::<Timestamp>().ok());
        let writes = &producer.metadata.managed_fields;
        // That time is on the controller's clock. The time of a status that reports success is on the API server's.
        let reported = writes.status.filter(|_| producer.condition_is(&self.condition, "True"));
        let is_latest = context.generation == producer.metadata.generation;
        Ok(match writes.latest(|write| write.owns_labels_or_annotations) {
            Some(time) if is_latest && refreshed.is_some() && Some(time) > refreshed.max(reported) => {
                State::Unsure(time)
            }
            _ => State::Synced,
        })
    }
}

fn is_true(field: &'static str, expression: &Option<Expression>, scope: &Variables) -> Result<bool, &'static str> {
    expression.as_ref().map_or(Ok(false), |expression| expression.is_true(scope).map_err(|_| field))
}

fn scope(producer: &Resource, context: &Circumstances<'_>) -> Variables {
    let Circumstances { generation, target, .. } = context;
    let mut scope = scope_of(producer);
    if !context.namespace.is_empty() {
        scope.set("ns", context.namespace);
    }
    scope.set("generation", *generation);
    scope.set("conditions", by_type(producer.conditions()));
    scope.set("current", by_type(current(producer, *generation)));
    scope.set("child", context.child.map_or_else(|| expression::map([]), as_value));
    let facts = [
        ("exists", target.exists.into()),
        ("keys", target.keys.clone().into()),
        ("written", target.is_written.into()),
        ("taken", target.is_taken.into()),
    ];
    scope.set("target", expression::map(facts));
    scope.set_labels(context.namespace_labels.cloned(), target.exists);
    scope
}

fn by_type<'a>(conditions: impl Iterator<Item = StatusCondition<'a>>) -> cel::Value {
    expression::map(conditions.map(|condition| (condition.name(), expression::fields_of(condition.0))))
}
