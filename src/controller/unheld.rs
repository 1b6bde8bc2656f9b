//! Looks at Pods that are not held, on their way to a node, for what would otherwise go wrong in silence.

use crate::{
    cluster::{
        client::{bounded_map::BoundedMap, watch::Event},
        scope::{Mode, Namespaces},
        write::workloads::EventDraft,
    },
    model::{
        Needs, Record,
        check::placement::Placement,
        hold::{
            patch::PodShape,
            workload::{HeldKind, Identity},
        },
        names, text,
        wire::pod::Pod,
    },
    telemetry::METRICS,
};
use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};
use tokio::time::Instant;

/// A steered Pod may be unschedulable for a moment, while another makes room.
const STAYS_UNSCHEDULABLE: Duration = Duration::from_secs(10);

pub struct UnheldPods {
    namespaces: Arc<Namespaces>,
    /// By UID. The Event is taken once it is due.
    unschedulable: HashMap<String, (Instant, Option<EventDraft>)>,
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
                if let Some(note) = record.as_ref().and_then(|record| blocked_by_exclusion(&id, pod, record)) {
                    self.unschedulable.entry(id.uid.clone()).or_insert((now + STAYS_UNSCHEDULABLE, Some(note)));
                }
                return self.unchecked(&id, pod, record.as_ref());
            }
        }
        None
    }

    pub fn due(&mut self, now: Instant) -> Vec<EventDraft> {
        self.unschedulable.values_mut().filter(|(due, _)| *due <= now).filter_map(|(_, note)| note.take()).collect()
    }

    fn unchecked(&mut self, id: &Identity, pod: &Pod, record: Option<&Record>) -> Option<EventDraft> {
        let (meta, spec) = (&pod.metadata, &pod.spec);
        let (_, since) = self.namespaces.get(&id.namespace).filter(|(mode, _)| *mode == Mode::Enforce)?;
        let shape = PodShape::of(Some(meta), spec);
        let has_condition = pod.status.conditions.iter().any(|c| c.type_ == names::CONDITION);
        let is_new =
            self.accounted_for.insert(id.uid.clone(), ()).is_none() && meta.creation_timestamp.as_ref()?.0 > since;
        if !is_new || shape.gate.is_some() || shape.meta.held || has_condition || names::skipped(meta) {
            return None;
        }
        let message = match record {
            None => "This Pod was created without refgate's review, so nothing was confirmed. Run: refgate doctor"
                .to_owned(),
            Some(record) if record.omitted > 0 || record.incomplete => return None,
            Some(record) => {
                let needs = Needs::of(meta, spec);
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

fn blocked_by_exclusion(id: &Identity, pod: &Pod, record: &Record) -> Option<EventDraft> {
    pod.status
        .conditions
        .iter()
        .find(|condition| condition.type_ == "PodScheduled" && condition.reason.as_deref() == Some("Unschedulable"))?;
    let placement = Placement::of(&pod.spec);
    let stale = record.objects.values().flatten().flat_map(|pin| &pin.stale_on);
    let excluded: BTreeSet<_> =
        stale.filter(|node| placement.excludes(node)).map(|node| text::printable(node)).collect();
    let message = format!(
        "This Pod is still unschedulable. The cause may be that refgate keeps it off {}, which held a stale copy. That \
         cannot be undone: delete the Pod to clear it",
        text::some_of(&excluded, 10, ", ")
    );
    (!excluded.is_empty()).then(|| EventDraft::new(id, true, "UnschedulableAfterSteering", message))
}
