//! Whether refgate can read and write what it has to.

use super::{Place, Replicas, Verdict, failed, ok, samples, warning, without_metrics};
use crate::{
    cluster::{
        Api, Error,
        read::{catalog::Discovery, inspect},
    },
    model::{
        check::producer_kinds::{PRODUCERS, ProducerKind},
        text,
    },
};
use k8s_openapi::api::authorization::v1::ResourceAttributes;

pub(super) async fn permissions(api: &Api, Place { namespace, name }: &Place) -> Result<Verdict, Error> {
    /// The chart grants these only with `gate.staleNodes: avoid`.
    const FOR_STALE_NODES: [&str; 3] = ["list nodes", "get persistentvolumeclaims", "get persistentvolumes"];
    const NEEDED: [(&str, &str, &str); 17] = [
        ("", "nodes", "list"),
        ("", "persistentvolumeclaims", "get"),
        ("", "persistentvolumes", "get"),
        ("", "secrets", "get list watch"),
        ("", "configmaps", "get list watch"),
        ("", "pods", "get list watch patch"),
        ("", "pods/status", "patch"),
        ("batch", "jobs", "get list watch patch"),
        ("batch", "jobs/status", "patch"),
        ("", "events", "create get patch"),
        ("", "namespaces", "get list watch"),
        ("apps", "deployments", "get list watch"),
        ("apps", "replicasets", "get"),
        ("apps", "statefulsets", "get"),
        ("apps", "daemonsets", "get"),
        ("apps", "controllerrevisions", "get"),
        ("discovery.k8s.io", "endpointslices", "list watch"),
    ];
    let (user, group) =
        (format!("system:serviceaccount:{namespace}:{name}"), format!("system:serviceaccounts:{namespace}"));
    let mut missing = Vec::new();
    for (api_group, path, verb) in
        NEEDED.iter().flat_map(|(group, path, verbs)| verbs.split(' ').map(move |verb| (*group, *path, verb)))
    {
        let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
        let [api_group, resource, subresource, action] =
            [api_group, resource, subresource, verb].map(|text| Some(text.to_owned()));
        let action = ResourceAttributes {
            group: api_group,
            resource,
            subresource,
            verb: action,
            ..ResourceAttributes::default()
        };
        if !inspect::may(api, &user, &["system:serviceaccounts", &group, "system:authenticated"], action).await? {
            missing.push(format!("{verb} {path}"));
        }
    }
    Ok(match missing.as_slice() {
        [] => ok("its ServiceAccount has what it needs".into()),
        _ if missing.iter().all(|action| FOR_STALE_NODES.contains(&action.as_str())) => warning(
            format!("its ServiceAccount may not {}", missing.join(", ")),
            "nothing, unless gate.staleNodes is avoid; then restore the ClusterRole with helm upgrade",
        ),
        _ => failed(
            format!("its ServiceAccount may not {}", text::some_of(missing, 6, ", ")),
            "restore the ClusterRole and its binding with helm upgrade",
        ),
    })
}

pub(super) async fn producers(api: &Api, replicas: &Replicas) -> Result<Verdict, Error> {
    const METRIC: &str = "refgate_producer_covered";
    match samples(replicas, METRIC).map(|kinds| kinds.len()).max() {
        None => return Ok(without_metrics(replicas)),
        Some(0) => return Ok(ok("none is waited for: rollouts.waitForProducers is false".into())),
        Some(_) => {}
    }
    let served = Discovery::new(PRODUCERS.iter().map(ProducerKind::resource_type).collect()).ask(api).await?;
    let (mut covered, mut unreadable, mut absent) = (Vec::new(), Vec::new(), Vec::new());
    for producer in &PRODUCERS {
        let series = format!("{METRIC}{{producer=\"{}\"}}", producer.kind);
        if !served.iter().any(|served| served.of == producer.resource_type()) {
            absent.push(producer.kind);
        } else if samples(replicas, &series).all(|values| values == [1]) {
            covered.push(producer.kind);
        } else {
            unreadable.push(producer.kind);
        }
    }
    let mut detail = format!("covered: {}", if covered.is_empty() { "none".into() } else { covered.join(", ") });
    for (title, kinds) in [("installed, but refgate cannot read", &unreadable), ("not installed", &absent)] {
        if !kinds.is_empty() {
            detail += &format!("; {title}: {}", kinds.join(", "));
        }
    }
    let remedy = "Pods do not wait for those; restore the ClusterRole with helm upgrade, or look in refgate's log";
    Ok(if unreadable.is_empty() { ok(detail) } else { warning(detail, remedy) })
}
