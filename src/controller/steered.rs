//! Looks after Pods that refgate has kept off stale nodes, and that the scheduler can place nowhere else.
//!
//! Node affinity cannot be taken back. So once such a node is clean, only a new Pod can use it.

use super::{event_limits::REPEAT_AFTER, messages::Message, release::Releaser, remake::Stuck};
use crate::{
    cluster::{client::watch::Event, write::events::EventDraft},
    model::{
        DataRef, Record, Version,
        hold::{
            steering,
            workload::{HeldKind, Identity},
        },
        needs::origin::Owner,
        wire::pod::Pod,
    },
};
use std::{collections::HashMap, sync::Arc, time::Duration};
use tokio::time::Instant;

/// A steered Pod may be unschedulable for a moment, while another makes room.
const STAYS_UNSCHEDULABLE: Duration = Duration::from_secs(10);

/// By UID.
#[derive(Default)]
pub struct SteeredPods(HashMap<String, Unschedulable>);

struct Unschedulable {
    id: Identity,
    version: Version,
    owner: Option<Owner>,
    objects: Vec<DataRef>,
    excluded: Vec<String>,
    warning: String,
    next_warning: Instant,
    next_attempt: Instant,
}

impl SteeredPods {
    pub fn look(&mut self, event: &Event<Pod>, now: Instant) {
        let pod = match event {
            Event::Init => return self.0.clear(),
            Event::InitDone => return,
            Event::InitApply(pod) | Event::Apply(pod) | Event::Delete(pod) => pod,
        };
        let known = pod.metadata.uid.as_ref().and_then(|uid| self.0.remove(uid));
        if let Some(mut stuck) = Unschedulable::of(pod, now).filter(|_| !matches!(event, Event::Delete(_))) {
            if let Some(known) = known {
                stuck.next_warning = known.next_warning;
                stuck.next_attempt = known.next_attempt;
            }
            self.0.insert(stuck.id.uid.clone(), stuck);
        }
    }

    /// The Warnings that are due.
    pub fn warnings(&mut self, now: Instant) -> Vec<Message> {
        let mut warnings = Vec::new();
        for pod in self.0.values_mut().filter(|pod| pod.next_warning <= now) {
            pod.next_warning = now + REPEAT_AFTER;
            warnings.push(Message::Noticed(EventDraft::new(
                &pod.id,
                true,
                "UnschedulableAfterSteering",
                pod.warning.clone(),
            )));
        }
        warnings
    }

    /// The deletions that are due, to be awaited while the watch goes on.
    pub fn remakes(
        &mut self,
        releaser: &Arc<Releaser>,
        now: Instant,
    ) -> Vec<impl Future<Output = Option<Message>> + use<>> {
        let holders = &releaser.checker.holders;
        let mut remakes = Vec::new();
        for pod in self.0.values_mut().filter(|pod| pod.next_attempt <= now) {
            let is_clean =
                |node: &&String| pod.objects.iter().all(|data| holders.is_clean(&pod.id.namespace, data, node));
            let Some(node) = pod.excluded.iter().find(is_clean) else { continue };
            let cause = format!("it was unschedulable, and kept off {node}, which no longer has a stale copy");
            let releaser = releaser.clone();
            let id = pod.id.clone();
            let version = pod.version.clone();
            let owner = pod.owner.clone();
            pod.next_attempt = now + STAYS_UNSCHEDULABLE;
            remakes.push(async move {
                let stuck = Stuck { id: &id, version: &version, owner: owner.as_ref(), cause: &cause };
                releaser.remaker.remake(stuck).await.map(Message::Did)
            });
        }
        remakes
    }
}

impl Unschedulable {
    fn of(pod: &Pod, now: Instant) -> Option<Self> {
        let meta = &pod.metadata;
        if !steering::is_unschedulable(pod) || meta.deletion_timestamp.is_some() {
            return None;
        }
        let record = Record::read_trusted(meta)?;
        Some(Self {
            warning: steering::warning(pod, &record)?,
            id: Identity::of(HeldKind::Pod, meta)?,
            version: meta.resource_version.as_ref()?.parse().ok()?,
            owner: steering::is_replaceable(pod).then(|| Owner::of(meta.owner_references.as_deref())).flatten(),
            objects: record.objects.keys().filter_map(|object| object.parse().ok()).collect(),
            excluded: steering::excluded(pod, &record).into_iter().collect(),
            next_warning: now + STAYS_UNSCHEDULABLE,
            next_attempt: now + STAYS_UNSCHEDULABLE,
        })
    }
}
