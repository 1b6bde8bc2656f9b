//! Looks at Pods that are not held, on their way to a node, for what would otherwise go wrong in silence.

use crate::{
    cluster::{
        client::{latest, watch::Event},
        follow::namespaces::{Mode, Namespaces},
        write::events::EventDraft,
    },
    model::{
        Needs, Record,
        hold::{
            patch::PodShape,
            unconfirmed::what_was_unmet,
            workload::{HeldKind, Identity},
        },
        names, text,
        wire::pod::Pod,
    },
    telemetry::METRICS,
};
use lru::LruCache;
use std::sync::Arc;

pub struct UnheldPods {
    namespaces: Arc<Namespaces>,
    /// A Pod that refgate has had its say on may lose its annotations, or its gate, without being unchecked.
    accounted_for: LruCache<String, ()>,
}

impl UnheldPods {
    pub fn new(namespaces: Arc<Namespaces>) -> Self {
        Self { namespaces, accounted_for: latest(4096) }
    }

    pub fn look(&mut self, event: &Event<Pod>) -> Option<EventDraft> {
        let (Event::InitApply(pod) | Event::Apply(pod)) = event else { return None };
        let id = &Identity::of(HeldKind::Pod, &pod.metadata)?;
        let meta = &pod.metadata;
        let spec = &pod.spec;
        let known = self.namespaces.get(&id.namespace).filter(|known| known.mode == Mode::Enforce)?;
        let since = known.since;
        let defaults = &known.defaults;
        let shape = PodShape::of(Some(meta), spec);
        let has_condition = pod.status.conditions.iter().any(|c| c.type_ == names::CONDITION);
        let is_new =
            self.accounted_for.put(id.uid.clone(), ()).is_none() && meta.creation_timestamp.as_ref()?.0 > since;
        if !is_new || shape.gate.is_some() || shape.meta.held || has_condition || names::skipped(meta) {
            return None;
        }
        // The webhook has let it go, and cannot write an Event about a Pod that does not exist yet.
        if let Some(what) = what_was_unmet(pod) {
            tracing::warn!(namespace = id.namespace, name = id.name, why = what, "a Pod is unconfirmed");
            let message = format!("Not held, because it could not wait any longer. It {what}");
            return Some(EventDraft::new(id, true, "Unconfirmed", message));
        }
        let own = Needs::of(meta, spec);
        let needs = defaults.needs(&own);
        let message = match Record::read(meta) {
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
