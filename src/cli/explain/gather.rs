//! Collects what there is to know about a workload. What the user may not read is left out, and is no error.

use super::{
    Cache, CacheState, Change, Confirmed, Explanation, InStore, Reference, State,
    advice::{self, Advisor},
    revisions::{self, PodsByRevision},
};
use crate::{
    cli::{connection::Session, output, target::Target, unconfirmed, unfollowed::UnfollowedOwners},
    cluster::{
        client::{api::parse, barrier::ReadBarrier},
        inspect,
    },
    gather::{Check, Checked, Checker, Depth},
    model::{
        DataRef, Facts, Finding, Needs, Reason, Record,
        hold::{steering, unconfirmed::Unconfirmed, workload::HeldWorkload},
        manifests::manifest::{Manifest, Template, WORKLOAD_KINDS},
        names,
        needs::Need,
        stale::placement::Placement,
        verdict::{decide::Verdict, evidence::Observed, finding::Cause, message},
        wire::pod::Pod,
    },
};
use anyhow::{Context, anyhow};

use k8s_openapi::api::authorization::v1::ResourceAttributes;
use std::{sync::Arc, time::Duration};

pub async fn gather(session: &Session, checker: &Checker, target: &Target) -> anyhow::Result<Explanation> {
    let Session { api, namespace, .. } = session;
    let manifest = inspect::workload(api, target.kind, namespace, &target.name)
        .await
        .with_context(|| format!("cannot read {target} in namespace {namespace}"))?;
    let template = manifest.template().map_err(|cause| anyhow!("{target}: {cause}"))?.context("it makes no Pods")?;
    let json = manifest.0.to_string();
    let (pod, workload): (Option<Pod>, _) = match target.kind.title {
        "Pod" => parse(json.as_bytes())
            .map(|pod| (HeldWorkload::from_pod(&pod), pod))
            .map(|(workload, pod)| (Some(pod), workload))?,
        "Job" => (None, HeldWorkload::from_job(&parse(json.as_bytes())?)),
        _ => (None, None),
    };
    let record = pod.as_ref().and_then(|pod| Record::read_trusted(&pod.metadata));
    let workload = workload.filter(HeldWorkload::is_held);
    let (origin, created) = workload
        .as_ref()
        .map_or_else(|| (manifest.origin(), None), |held| ((*held.origin).clone(), Some(held.created)));
    let after_refusal = workload.as_ref().and_then(|held| advice::after_refusal(held, &session.suggest));
    let mut pods = PodsByRevision {
        unconfirmed: Vec::from_iter(pod.as_ref().and_then(Unconfirmed::of)),
        ..PodsByRevision::default()
    };
    let (state, summary, reported) = match (workload, &pod) {
        (Some(workload), _) => {
            let summary = format!("held for {}", output::age(workload.age(api.clock.now())));
            (State::Held, summary, Vec::from_iter(workload.waiting.map(|waiting| waiting.message)))
        }
        (None, Some(_)) => pod_state(&template, record.as_ref()),
        (None, None) => workload_state(session, &manifest, &mut pods).await,
    };

    let (needs, placement) = (Needs::of(&template.meta, &template.spec), Placement::of(&template.spec));
    let defaults = checker.namespaces.defaults(namespace, ReadBarrier::now()).await.unwrap_or_default();
    let (needs, node) = (defaults.needs(&needs), template.spec.node());
    let check = Check {
        namespace,
        needs: &needs,
        placement: node.is_none().then_some(&placement),
        origin: &origin,
        created,
        barrier: ReadBarrier::now(),
        depth: Depth::Full,
        patience: Duration::from_secs(1),
        earlier: None,
        progress: None,
    };
    let Checked { verdict, pins, .. } = checker.check(check).await;
    let (mut findings, mut problems) = match verdict {
        Verdict::Hold { findings, .. } => (findings, Vec::new()),
        Verdict::Release(clearance) => (clearance.waived, clearance.stale.iter().map(ToString::to_string).collect()),
    };
    // What this user cannot read says nothing about what refgate can.
    findings.retain(|finding| !finding.is_failure());
    // These two depend on the installation's settings and on the moment, so only refgate's own word counts.
    let is_uncertain =
        |finding: &Finding| matches!(finding.cause, Cause::Unlisted(_)) || finding.reason() == Reason::ApplyInProgress;
    findings.retain(|finding| {
        !is_uncertain(finding) || reported.iter().any(|report| report.contains(&finding.to_string()))
    });
    problems.extend(findings.iter().filter(|finding| finding.data().is_none()).map(Finding::to_string));
    problems.extend(pod.as_ref().zip(record.as_ref()).and_then(|(pod, record)| steering::warning(pod, record)));
    problems.extend(template.warnings.clone());

    let mount_failed = match &pod {
        Some(pod) if node.is_some() => has_mount_errors(session, pod).await,
        _ => false,
    };
    let mut advisor = Advisor::new(session, hook(session, &manifest).await);
    let mut references = Vec::new();
    for need in &needs.objects {
        let own: Vec<&Finding> = findings.iter().filter(|finding| finding.data() == Some(&need.object)).collect();
        let pin = pins.get(&need.object);
        let mut reference = Reference {
            object: need.object.to_string(),
            used_by: used_by(need),
            stored: stored(pin),
            confirmed: record.as_ref().and_then(|record| confirmed(record, &need.object, pin)),
            caches: caches(checker, check, &need.object, pin).await,
            node_may_read: node_may_read(session, node.filter(|_| mount_failed), &need.object).await,
            problems: own.iter().map(|finding| finding.to_string()).collect(),
            next: Vec::new(),
        };
        reference.next = advisor.advise(need, &reference, pin.present().map(|facts| &**facts), &own).await;
        let mut owners = UnfollowedOwners::default();
        if let Some(facts) = pin.present() {
            owners.add(&checker.resources.catalog(), namespace, &need.object, &facts.owners);
        }
        reference.next.extend(owners.unfollowed(api).await.iter().map(ToString::to_string));
        references.push(reference);
    }
    let mut explanation = Explanation {
        kind: target.kind.title,
        namespace: namespace.clone(),
        name: target.name.clone(),
        state,
        summary,
        reported,
        expected_report: message::list(&findings),
        revisions: pods.revisions,
        unconfirmed: unconfirmed::group(pods.unconfirmed, &session.suggest),
        references,
        problems,
        next: Vec::new(),
    };
    explanation.next = advisor.conclude(&explanation, target, &findings);
    explanation.next.extend(after_refusal);
    Ok(explanation)
}

fn pod_state(template: &Template, record: Option<&Record>) -> (State, String, Vec<String>) {
    let (state, summary) = match record {
        _ if names::skipped(&template.meta) => (State::Unchecked, "not checked: it has the label refgate.dev/skip"),
        Some(record) if record.incomplete => (State::Released, "released with something unconfirmed"),
        Some(record) if record.partial => {
            (State::Released, "confirmed on the API servers that refgate could find, and released")
        }
        Some(_) => (State::Released, "confirmed and released"),
        None if Needs::of(&template.meta, &template.spec).is_empty() => (State::Released, "nothing to confirm"),
        None => (State::Unchecked, "not checked by refgate"),
    };
    (state, summary.into(), Vec::new())
}

async fn workload_state(
    session: &Session,
    workload: &Manifest,
    pods: &mut PodsByRevision,
) -> (State, String, Vec<String>) {
    let Ok(found) = revisions::pods(session, workload).await else {
        return (State::Unchecked, "its Pods cannot be listed".into(), Vec::new());
    };
    *pods = found;
    match pods.revisions.iter().map(|revision| revision.held.len()).sum() {
        0 => (State::NotHeld, "no Pod is held".into(), Vec::new()),
        held => (State::Held, format!("{} held", output::count(held, "Pod")), pods.reported.iter().cloned().collect()),
    }
}

/// A Pod is a hook if its Job is.
async fn hook(session: &Session, manifest: &Manifest) -> Option<&'static str> {
    let owners = manifest.0["metadata"]["ownerReferences"].as_array();
    match owners.into_iter().flatten().find(|owner| owner["kind"] == "Job").and_then(|owner| owner["name"].as_str()) {
        Some(job) => {
            inspect::workload(&session.api, &WORKLOAD_KINDS[1], &session.namespace, job).await.ok()?.early_hook()
        }
        None => manifest.early_hook(),
    }
}

async fn has_mount_errors(session: &Session, pod: &Pod) -> bool {
    if pod.status.phase != "Pending" {
        return false;
    }
    let mut reasons =
        pod.status.containers().filter_map(|container| container.state.waiting.as_ref()?.reason.as_deref());
    let events =
        inspect::events(&session.api, &session.namespace, pod.metadata.uid.as_deref().unwrap_or_default()).await;
    events.iter().flatten().any(|event| event.reason.as_deref() == Some("FailedMount"))
        || reasons.any(|reason| reason == "CreateContainerConfigError")
}

async fn node_may_read(session: &Session, node: Option<&str>, object: &DataRef) -> Option<bool> {
    let [namespace, resource, name, verb] =
        [&session.namespace, object.kind.plural(), &object.name, "get"].map(|text| Some(text.to_owned()));
    let action = ResourceAttributes { namespace, resource, name, verb, ..ResourceAttributes::default() };
    inspect::may(&session.api, &format!("system:node:{}", node?), &["system:nodes", "system:authenticated"], action)
        .await
        .ok()
}

fn used_by(need: &Need) -> Vec<String> {
    let describe = |used: &crate::model::needs::references::Use| {
        let key = used.key.as_ref().map(|key| format!(", key {}", crate::model::text::quote(key)));
        format!("{}{}{}", used.place, key.unwrap_or_default(), if used.hold.is_none() { " (optional)" } else { "" })
    };
    need.uses
        .iter()
        .map(describe)
        .chain(need.expected.iter().map(|_| format!("the annotation {}", names::WAIT_FOR)))
        .collect()
}

type Read = Observed<Arc<Facts>>;

fn stored(read: &Read) -> InStore {
    match read {
        Observed::Present(facts) => {
            InStore::Present { uid: facts.uid.clone(), rv: facts.version.clone(), immutable: facts.immutable }
        }
        Observed::Absent => InStore::Absent,
        Observed::Failed(error) => InStore::Unreadable { error: error.clone() },
        Observed::NotAsked => InStore::Unreadable { error: "it was not asked for".into() },
    }
}

fn confirmed(record: &Record, object: &DataRef, read: &Read) -> Option<Confirmed> {
    let pin = record.objects.get(&object.to_string())?.clone();
    let since = match (&pin, read) {
        (_, Observed::NotAsked | Observed::Failed(_)) => Change::Unknown,
        (None, Observed::Absent) => Change::Unchanged,
        (None, Observed::Present(_)) => Change::Created,
        (Some(_), Observed::Absent) => Change::Deleted,
        (Some(pin), Observed::Present(facts)) if pin.uid != facts.uid => Change::Recreated,
        (Some(pin), Observed::Present(facts)) if pin.rv != facts.version => Change::Updated,
        (Some(_), Observed::Present(_)) => Change::Unchanged,
    };
    Some(Confirmed { pin, since })
}

async fn caches(checker: &Checker, check: Check<'_>, object: &DataRef, read: &Read) -> Vec<Cache> {
    if matches!(read, Observed::NotAsked | Observed::Failed(_)) || !object.can_exist() {
        return Vec::new();
    }
    let mut caches = Vec::new();
    for server in checker.servers.to_probe().unwrap_or_default().0 {
        let view = server.view(check.namespace, object, ReadBarrier::now()).await;
        let state = match (&view, read.present()) {
            (Err(_), _) => CacheState::Unknown,
            (Ok(view), Some(facts)) if view.position < facts.version => CacheState::Behind,
            (Ok(view), None) if view.object.is_some() => CacheState::Behind,
            (Ok(_), _) => CacheState::Current,
        };
        caches.push(Cache {
            server: server.name.clone(),
            state,
            rv: view.ok().and_then(|view| view.object).map(|seen| seen.resource_version),
        });
    }
    let left_out = checker.servers.listed().into_iter().filter(|server| checker.servers.is_left_out(server));
    caches.extend(left_out.map(|server| Cache { server: server.name.clone(), state: CacheState::Unknown, rv: None }));
    caches
}
