//! A Pod that started although something was known to be unmet.

use crate::model::{Record, names, needs::origin, text, wire::pod::Pod};

#[derive(Clone, Debug)]
pub struct Unconfirmed {
    pub namespace: String,
    pub name: String,
    /// As `KIND/NAME`.
    pub workload: String,
    /// A sentence without its subject and its full stop.
    pub what: String,
}

impl Unconfirmed {
    /// `None` for any other Pod, and for one that has finished or is being deleted.
    pub fn of(pod: &Pod) -> Option<Self> {
        let has_ended =
            pod.metadata.deletion_timestamp.is_some() || matches!(&*pod.status.phase, "Succeeded" | "Failed");
        Self::ever(pod).filter(|_| !has_ended)
    }

    /// The same, whether or not it still runs.
    pub fn ever(pod: &Pod) -> Option<Self> {
        let meta = &pod.metadata;
        let what = what_was_unmet(pod)?;
        Some(Self {
            namespace: meta.namespace.clone()?,
            name: meta.name.clone()?,
            workload: origin::workload("Pod", meta),
            what,
        })
    }
}

/// `None` unless the Pod has the label.
pub fn what_was_unmet(pod: &Pod) -> Option<String> {
    names::label(&pod.metadata, names::UNCONFIRMED)?;
    // The record is left out of a Pod whose annotations have no room.
    let unmet = Record::read(&pod.metadata).map(|record| record.unmet).unwrap_or_default();
    let unmet = if unmet.is_empty() { "something that it needs".into() } else { text::some_of(unmet, 5, ", ") };
    Some(format!("started in spite of {unmet}"))
}
