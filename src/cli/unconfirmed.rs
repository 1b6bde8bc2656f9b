//! Unconfirmed Pods, as `status`, `doctor` and `wait` tell of them. This type is part of their JSON output.

use super::suggest::Suggester;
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

pub fn group(pods: impl IntoIterator<Item = Unconfirmed>, suggest: &Suggester) -> Vec<Group> {
    let mut groups = BTreeMap::new();
    for pod in pods {
        let restart = restart(&pod, suggest);
        let Unconfirmed { namespace, name, workload, what } = pod;
        let key = (namespace.clone(), workload.clone(), what.clone());
        let group =
            groups.entry(key).or_insert(Group { namespace, workload, pods: BTreeSet::new(), message: what, restart });
        group.pods.insert(name);
    }
    groups.into_values().collect()
}

/// How to have it read its configuration again.
fn restart(Unconfirmed { namespace, name, workload, .. }: &Unconfirmed, suggest: &Suggester) -> String {
    let delete = suggest.on("kubectl delete", &format!("pod/{name}"), namespace);
    match workload.split_once('/') {
        Some(("deployment" | "statefulset" | "daemonset", _)) => {
            suggest.on("kubectl rollout restart", workload, namespace)
        }
        Some(("pod", _)) => delete + ", and create it again",
        _ => delete,
    }
}

impl Group {
    pub fn sentence(&self) -> String {
        let Self { namespace, workload, pods, message, restart } = self;
        let pods = text::some_of(pods, 3, ", ");
        format!("{workload} in {namespace} is unconfirmed: {pods} {message}. Put that right, and then run: {restart}")
    }
}
