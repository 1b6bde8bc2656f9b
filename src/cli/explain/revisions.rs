//! The Pods that a workload really has, by revision. Its template says only what the next ones will be like.

use super::Revision;
use crate::{
    cli::connection::Session,
    cluster::{Error, inspect},
    model::{
        Needs, Record,
        hold::{unconfirmed::Unconfirmed, workload::HeldWorkload},
        manifests::manifest::{Manifest, WORKLOAD_KINDS},
        names,
        needs::origin::Owner,
        verdict::message,
        wire::pod::Pod,
    },
};
use std::collections::{BTreeMap, BTreeSet, HashMap};

#[derive(Default)]
pub struct PodsByRevision {
    /// The newest comes first.
    pub revisions: Vec<Revision>,
    /// The messages of the held Pods' conditions.
    pub reported: BTreeSet<String>,
    pub unconfirmed: Vec<Unconfirmed>,
}

pub async fn pods(session: &Session, workload: &Manifest) -> Result<PodsByRevision, Error> {
    let (api, namespace, uid) = (&session.api, &session.namespace, workload.text("/metadata/uid").unwrap_or_default());
    let middle =
        [("Deployment", "ReplicaSet"), ("CronJob", "Job")].into_iter().find(|(top, _)| *top == workload.kind());
    let middle = WORKLOAD_KINDS.iter().find(|kind| middle.is_some_and(|(_, title)| title == kind.title));
    let mut children = None;
    if let Some(kind) = middle
        && let Ok(listed) = inspect::selected(api, kind, namespace, "").await
    {
        let own = listed.iter().filter(|child| {
            Owner::of(child.metadata.owner_references.as_deref()).is_some_and(|owner| owner.uid == uid)
        });
        let number = |text: Option<&str>| text?.parse::<u64>().ok();
        let numbered = own
            .map(|child| (child.metadata.uid.clone(), number(child.annotation("deployment.kubernetes.io/revision"))));
        children = Some(HashMap::<_, _>::from_iter(numbered));
    }
    let revision_of = |pod: &Pod| {
        let owner = Owner::of(pod.metadata.owner_references.as_deref())?;
        if owner.uid == uid {
            return Some((
                names::label(&pod.metadata, "controller-revision-hash").map_or(owner.name, Into::into),
                None,
            ));
        }
        // Someone who may not list the children can still tell them by their names, which have one more part.
        let is_named_alike =
            middle?.title == owner.kind && owner.name.rsplit_once('-').is_some_and(|(stem, _)| stem == workload.name());
        let number =
            children.as_ref().map_or(is_named_alike.then_some(None), |children| children.get(&owner.uid).copied())?;
        Some((owner.name, number))
    };

    let (mut revisions, mut reported, mut unconfirmed) = (BTreeMap::new(), BTreeSet::new(), Vec::new());
    let count = |pod: Pod| {
        let (name, number) = revision_of(&pod).filter(|_| pod.metadata.deletion_timestamp.is_none())?;
        let (newest, revision) =
            revisions.entry(name.clone()).or_insert_with(|| (None, Revision { name, number, ..Revision::default() }));
        *newest = pod.metadata.creation_timestamp.as_ref().map(|time| time.0).max(*newest);
        let name = pod.metadata.name.clone()?;
        unconfirmed.extend(Unconfirmed::of(&pod));
        match (HeldWorkload::from_pod(&pod).filter(HeldWorkload::is_held), Record::read_trusted(&pod.metadata)) {
            (Some(held), _) => {
                revision.held.push(name);
                revision.waiting_for.extend(held.waiting.iter().map(|waiting| message::gist(&waiting.message)));
                reported.extend(held.waiting.map(|waiting| waiting.message));
            }
            (None, Some(record)) if record.incomplete => revision.unconfirmed.push(name),
            (None, None) if !Needs::of(&pod.metadata, &pod.spec).is_empty() => revision.unchecked.push(name),
            (None, _) => revision.confirmed.push(name),
        }
        None::<()>
    };
    inspect::pods(api, namespace, "", count).await?;
    let mut revisions = Vec::from_iter(revisions.into_values());
    revisions.sort_by_key(|(newest, revision)| std::cmp::Reverse((revision.number, *newest)));
    Ok(PodsByRevision {
        revisions: revisions.into_iter().map(|(_, revision)| revision).collect(),
        reported,
        unconfirmed,
    })
}
