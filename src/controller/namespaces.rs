//! Acts on changes to the namespaces that have opted in: new defaults wake their Pods, and mistakes get an Event.

use super::{
    event_limits::REPEAT_AFTER,
    messages::{Input, Message},
};
use crate::{
    cluster::{
        follow::namespaces::Namespaces,
        scope::{Notice, Scope},
        write::events::{EventDraft, Involved},
    },
    model::{needs::defaults::Defaults, text},
};
use std::{collections::HashMap, sync::Arc};
use tokio::time::Instant;

#[derive(Default)]
pub struct NamespaceChanges(HashMap<String, Seen>);

struct Seen {
    defaults: Arc<Defaults>,
    missing: Vec<String>,
    reported: Instant,
}

impl NamespaceChanges {
    /// What follows from the changes since the last call.
    pub fn take(&mut self, namespaces: &Namespaces, now: Instant) -> Vec<Message> {
        let mut before = std::mem::take(&mut self.0);
        let mut messages = Vec::new();
        for (name, known) in namespaces.all() {
            let missing = namespaces.grants.as_ref().and_then(|grants| grants.missing(&name)).unwrap_or_default();
            let mut seen = Seen { defaults: known.defaults.clone(), missing, reported: now };
            let old = before.remove(&name);
            if old.as_ref().map_or(*seen.defaults != Defaults::default(), |old| old.defaults != seen.defaults) {
                messages.push(Message::Input(Input::Heard(Notice::Gap(Scope::Namespace(name.clone())))));
            }
            match old.filter(|old| {
                (&old.defaults, &old.missing) == (&seen.defaults, &seen.missing) && now < old.reported + REPEAT_AFTER
            }) {
                Some(old) => seen.reported = old.reported,
                None => {
                    let about = Involved {
                        api_version: "v1".into(),
                        kind: "Namespace".into(),
                        namespace: name.clone(),
                        name: name.clone(),
                        uid: known.uid.clone(),
                    };
                    messages.extend(seen.events(&about).map(Message::Noticed));
                }
            }
            self.0.insert(name, seen);
        }
        messages
    }
}

impl Seen {
    fn events(&self, about: &Involved) -> impl Iterator<Item = EventDraft> {
        let (complaints, missing) =
            (text::some_of(&self.defaults.complaints, 5, "; "), text::some_of(&self.missing, 5, ", "));
        let messages = [
            ("InvalidAnnotation", (!complaints.is_empty()).then(|| format!("This has no effect: {complaints}"))),
            (
                "AccessMissing",
                (!missing.is_empty()).then(|| {
                    format!("refgate may not {missing} here, so it gates nothing. Restore its Role with helm upgrade")
                }),
            ),
        ];
        messages.into_iter().filter_map(|(reason, message)| {
            let message = message?;
            tracing::warn!(namespace = about.name, reason, why = message, "a namespace needs attention");
            Some(EventDraft::new(about.clone(), true, reason, message))
        })
    }
}
