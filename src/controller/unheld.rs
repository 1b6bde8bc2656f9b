//! Looks at Pods that are not held, on their way to a node, for what would otherwise go wrong in silence.

use super::event_limits::REPEAT_AFTER;
use crate::{
    cluster::{
        client::{bounded_map::BoundedMap, watch::Event},
        read::namespaces::{Mode, Namespaces},
        write::events::EventDraft,
    },
    model::{
        Needs, Record,
        hold::{
            patch::PodShape,
            steering,
            workload::{HeldKind, Identity},
        },
        names, text,
        wire::pod::Pod,
    },
    telemetry::METRICS,
};
use std::{collections::HashMap, sync::Arc, time::Duration};
use tokio::time::Instant;

/// A steered Pod may be unschedulable for a moment, while another makes room.
const STAYS_UNSCHEDULABLE: Duration = Duration::from_secs(10);

pub struct UnheldPods {
    namespaces: Arc<Namespaces>,
    /// By UID, with the time at which its Event is next due.
    unschedulable: HashMap<String, (Instant, EventDraft)>,
    /// A Pod that refgate has had its say on may lose its annotations, or its gate, without being unchecked.
    accounted_for: BoundedMap<String, ()>,
}

impl UnheldPods {
    pub fn new(namespaces: Arc<Namespaces>) -> Self {
        Self { namespaces, unschedulable: HashMap::new(), accounted_for: BoundedMap::new(4096) }
    }

    pub fn look(&mut self, event: &Event<Pod>, now: Instant) -> Option<EventDraft> {
        match event {
            Event::Init => self.unschedulable.clear(),
            Event::InitDone => {}
            Event::Delete(pod) => drop(self.unschedulable.remove(pod.metadata.uid.as_ref()?)),
            Event::InitApply(pod) | Event::Apply(pod) => {
                let (id, record) = (Identity::of(HeldKind::Pod, &pod.metadata)?, Record::read(&pod.metadata));
                if let Some(warning) = record.as_ref().and_then(|record| steering::warning(pod, record)) {
                    let draft = EventDraft::new(&id, true, "UnschedulableAfterSteering", warning);
                    self.unschedulable.entry(id.uid.clone()).or_insert((now + STAYS_UNSCHEDULABLE, draft));
                }
                return self.unchecked(&id, pod, record.as_ref());
            }
        }
        None
    }

    pub fn due(&mut self, now: Instant) -> Vec<EventDraft> {
        let repeat_later = |(due, draft): &mut (Instant, EventDraft)| {
            *due = now + REPEAT_AFTER;
            draft.clone()
        };
        self.unschedulable.values_mut().filter(|(due, _)| *due <= now).map(repeat_later).collect()
    }

    fn unchecked(&mut self, id: &Identity, pod: &Pod, record: Option<&Record>) -> Option<EventDraft> {
        let (meta, spec) = (&pod.metadata, &pod.spec);
        let known = self.namespaces.get(&id.namespace).filter(|known| known.mode == Mode::Enforce)?;
        let (since, defaults) = (known.since, &known.defaults);
        let shape = PodShape::of(Some(meta), spec);
        let has_condition = pod.status.conditions.iter().any(|c| c.type_ == names::CONDITION);
        let is_new =
            self.accounted_for.insert(id.uid.clone(), ()).is_none() && meta.creation_timestamp.as_ref()?.0 > since;
        if !is_new || shape.gate.is_some() || shape.meta.held || has_condition || names::skipped(meta) {
            return None;
        }
        let own = Needs::of(meta, spec);
        let needs = defaults.needs(&own);
        let message = match record {
            // A Pod that needs nothing gets no record.
            None if needs.is_empty() => return None,
            None => {
                "Nothing was confirmed for this Pod. It was created without refgate's review, or another webhook added \
                     its references after the review. Run: refgate doctor"
                    .to_owned()
            }
            Some(record) if record.omitted > 0 || record.incomplete => return None,
            Some(record) => {
                let late = needs.objects.iter().filter(|need| !record.objects.contains_key(&need.object.to_string()));
                let late = Some(text::some_of(late.map(|need| need.object.titled()), 10, ", "))
                    .filter(|late| !late.is_empty())?;
                format!("Another webhook added {late} after refgate's last review, so that was not confirmed")
            }
        };
        METRICS.unchecked_pods.inc();
        tracing::warn!(namespace = id.namespace, name = id.name, why = message, "a Pod went unchecked");
        Some(EventDraft::new(id, true, "Unchecked", message))
    }
}
