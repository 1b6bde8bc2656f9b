//! Whether refgate can read and write what it has to.

use super::{Installed, Replicas, Verdict, failed, ok, samples, warning, without_metrics};
use crate::{
    cli::unfollowed::UnfollowedOwners,
    cluster::{Api, Error, follow::grants::ESSENTIAL, inspect, read::served::Discovery},
    model::{needs::catalog::Catalog, rollout::declared::Declared, text},
};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::authorization::v1::ResourceAttributes;

/// `within` has the namespaces to ask about, where refgate has no access to the whole cluster.
pub(super) async fn permissions(
    api: &Api,
    Installed { namespace, name }: &Installed,
    within: Option<Vec<&str>>,
) -> Result<Verdict, Error> {
    /// The chart grants these only where it steers Pods.
    const FOR_STALE_NODES: [&str; 4] =
        ["list nodes", "watch nodes", "get persistentvolumeclaims", "get persistentvolumes"];
    const EVERYWHERE: [(&str, &str, &str); 5] = [
        ("", "nodes", "list watch"),
        ("", "persistentvolumes", "get"),
        ("", "namespaces", "get list watch"),
        ("discovery.k8s.io", "endpointslices", "list watch"),
        ("coordination.k8s.io", "leases", "list watch"),
    ];
    const IN_EACH: [(&str, &str, &str); 11] = [
        ("", "persistentvolumeclaims", "get"),
        ("", "pods/status", "patch"),
        ("batch", "jobs/status", "patch"),
        ("", "events", "create get patch"),
        ("apps", "deployments", "get list watch"),
        ("apps", "replicasets", "get list watch"),
        ("apps", "statefulsets", "get list watch"),
        ("apps", "daemonsets", "get list watch"),
        ("apps", "controllerrevisions", "get list"),
        ("batch", "cronjobs", "get"),
        ("", "pods", "delete"),
    ];
    let (user, group) =
        (format!("system:serviceaccount:{namespace}:{name}"), format!("system:serviceaccounts:{namespace}"));
    let places = within.map_or(vec![None], |names| names.into_iter().map(Some).collect());
    let in_each = places.into_iter().flat_map(|place| ESSENTIAL.iter().chain(&IN_EACH).map(move |rule| (place, rule)));
    let rules = in_each.chain(EVERYWHERE.iter().map(|rule| (None, rule)));
    let actions =
        rules.flat_map(|(place, (group, path, verbs))| verbs.split(' ').map(move |verb| (place, *group, *path, verb)));
    let ask = async |(place, api_group, path, verb): (Option<&str>, &str, &str, &str)| {
        let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
        let [api_group, resource, subresource, action] =
            [api_group, resource, subresource, verb].map(|text| Some(text.to_owned()));
        let action = ResourceAttributes {
            namespace: place.map(Into::into),
            group: api_group,
            resource,
            subresource,
            verb: action,
            ..ResourceAttributes::default()
        };
        let may = inspect::may(api, &user, &["system:serviceaccounts", &group, "system:authenticated"], action).await?;
        Ok::<_, Error>(
            (!may).then(|| format!("{verb} {path}{}", place.map(|name| format!(" in {name}")).unwrap_or_default())),
        )
    };
    let answers: Vec<_> = stream::iter(actions).map(ask).buffered(16).try_collect().await?;
    let missing = Vec::from_iter(answers.into_iter().flatten());
    Ok(match missing.as_slice() {
        [] => ok("its ServiceAccount has what it needs".into()),
        _ if missing.iter().all(|action| FOR_STALE_NODES.iter().any(|optional| action.starts_with(optional))) => {
            warning(
                format!("its ServiceAccount may not {}", missing.join(", ")),
                "nothing, unless gate.staleNodes is avoid or steer; then restore its roles with helm upgrade",
            )
        }
        _ => failed(
            format!("its ServiceAccount may not {}", text::some_of(missing, 6, ", ")),
            "restore its roles and their bindings with helm upgrade",
        ),
    })
}

pub(super) async fn producers(api: &Api, declared: Declared, replicas: &Replicas) -> Result<Verdict, Error> {
    const METRIC: &str = "refgate_producer_covered";
    match samples(replicas, METRIC).map(|kinds| kinds.len()).max() {
        None => return Ok(without_metrics(replicas)),
        Some(0) => return Ok(ok("none is waited for: rollouts.waitForProducers is false".into())),
        Some(_) => {}
    }
    let served = Discovery::new(declared.iter().map(|kind| kind.of.clone()).collect()).ask(api).await?;
    let (mut covered, mut unreadable, mut absent) = (Vec::new(), Vec::new(), Vec::new());
    for producer in declared.iter() {
        let series = format!("{METRIC}{{producer=\"{}\"}}", producer.title);
        if !served.iter().any(|served| served.of == producer.of) {
            absent.push(producer.title.as_str());
        } else if samples(replicas, &series).all(|values| values == [1]) {
            covered.push(producer.title.as_str());
        } else {
            unreadable.push(producer.title.as_str());
        }
    }
    let mut detail = format!("covered: {}", if covered.is_empty() { "none".into() } else { covered.join(", ") });
    for (title, kinds) in [("installed, but refgate cannot read", &unreadable), ("not installed", &absent)] {
        if !kinds.is_empty() {
            detail += &format!("; {title}: {}", kinds.join(", "));
        }
    }
    let remedy = "Pods do not wait for those; restore its roles with helm upgrade, or look in refgate's log";
    Ok(if unreadable.is_empty() { ok(detail) } else { warning(detail, remedy) })
}

pub(super) async fn owners(api: &Api, catalog: &Catalog, namespaces: Vec<&str>) -> Result<Verdict, Error> {
    let mut owners = UnfollowedOwners::default();
    for namespace in namespaces {
        for (secret, its_owners) in inspect::owned_secrets(api, namespace).await? {
            owners.add(catalog, namespace, &secret, &its_owners);
        }
    }
    let unfollowed = owners.unfollowed(api).await;
    if unfollowed.is_empty() {
        return Ok(ok("refgate follows every custom resource that owns a Secret".into()));
    }
    let each = unfollowed.iter().map(|it| format!("{}, which owns {}", it.resource, it.owns));
    let lines = unfollowed.iter().map(|it| &it.declaration);
    Ok(warning(
        format!("Pods do not wait for {}", text::some_of(each, 10, "; ")),
        format!("add to the chart's values: {}", text::some_of(lines, 10, "; ")),
    ))
}
