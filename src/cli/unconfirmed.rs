//! Unconfirmed Pods, as `status`, `doctor` and `wait` tell of them. This type is part of their JSON output.

use crate::model::{hold::unconfirmed::Unconfirmed, text};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// The Pods of one workload that started without the same thing.
#[derive(Serialize)]
pub struct Group {
    pub namespace: String,
    pub workload: String,
    pub pods: BTreeSet<String>,
    pub message: String,
    pub restart: String,
}

pub fn group(pods: impl IntoIterator<Item = Unconfirmed>) -> Vec<Group> {
    let mut groups = BTreeMap::new();
    for Unconfirmed { namespace, name, workload, what, restart } in pods {
        let key = (namespace.clone(), workload.clone(), what.clone());
        let group =
            groups.entry(key).or_insert(Group { namespace, workload, pods: BTreeSet::new(), message: what, restart });
        group.pods.insert(name);
    }
    groups.into_values().collect()
}

impl Group {
    pub fn sentence(&self) -> String {
        let Self { namespace, workload, pods, message, restart } = self;
        let pods = text::some_of(pods, 3, ", ");
        format!("{workload} in {namespace} is unconfirmed: {pods} {message}. Put that right, and then run: {restart}")
    }
}
