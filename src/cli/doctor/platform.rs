//! How well refgate fits this cluster: its API servers, its admission policies and its autoscaler.

use super::{Installed, Replicas, Verdict, failed, ok, samples, warning, without_metrics};
use crate::{
    cli::output::count,
    cluster::{Api, Error, client::api::Path, read::nodes, write::gating},
    model::{Policy, needs::policy::StaleNodeAction, stale::placement::KARPENTER, text},
};

/// Of the replica that covers least.
pub(super) fn coverage(replicas: &Replicas) -> Verdict {
    let all = |series| Vec::from_iter(samples(replicas, series).flatten());
    let (Some(live), Some(covered)) = (
        all("refgate_apiservers{state=\"live\"}").into_iter().max(),
        all("refgate_apiservers{state=\"covered\"}").into_iter().min(),
    ) else {
        return without_metrics(replicas);
    };
    let servers = count(live as usize, "live API server");
    let detail = format!("refgate can probe {} of {servers}", covered.min(live));
    if all("refgate_apiserver_reachable").contains(&0) && covered < live {
        failed(
            format!("it is partial: {detail}"),
            "let refgate's Pods reach each address in: kubectl get endpointslice kubernetes -n default",
        )
    } else if live == 0 {
        warning(
            "it is partial: refgate cannot count the API servers",
            "let it list and watch the Leases in kube-system, as the chart does",
        )
    } else if covered < live || all("refgate_coverage_reduced").contains(&1) {
        let remedy = "a lag in the others' caches can go unnoticed; look for client affinity or a proxy that ends TLS, and in refgate's log";
        warning(format!("it is partial: {detail}"), remedy)
    } else {
        ok(detail)
    }
}

pub(super) async fn fallback(api: &Api, place: &Installed) -> Result<Verdict, Error> {
    let resources = gating::policy_resources(api).await?;
    let Some(bindings) = resources.first() else {
        return Ok(ok("there is no fallback policy: this cluster does not serve MutatingAdmissionPolicy".into()));
    };
    Ok(if gating::exists(api, Path::served(bindings, None), &place.name).await? {
        ok("while no replica answers, the fallback policy gates new Pods".into())
    } else {
        ok("it is off; to have new Pods wait while no replica answers, set fallbackPolicy.enabled".into())
    })
}

pub(super) async fn steering(api: &Api, policy: &Policy) -> Result<Verdict, Error> {
    if !matches!(policy.stale_nodes, StaleNodeAction::Avoid | StaleNodeAction::Steer) {
        return Ok(ok("Pods are not steered off stale nodes".into()));
    }
    let nodes = nodes::list(api).await?;
    let Some(label) = policy.node_label else {
        return Ok(if nodes.iter().any(|node| node.labels.contains_key(KARPENTER)) {
            warning(
                "Pods are steered off stale nodes by name, and Karpenter adds no node for such a Pod",
                "give each node a label with a value of its own, and name the label in the chart's gate.nodeLabel",
            )
        } else {
            ok("Pods are steered off stale nodes by name".into())
        });
    };
    let without =
        nodes::own_values(&nodes, label).into_iter().filter(|(_, value)| value.is_none()).map(|(name, _)| name);
    Ok(match text::some_of(without, 5, ", ") {
        none if none.is_empty() => ok(format!("Pods are steered off stale nodes by the label {label}")),
        without => warning(
            format!("these nodes have no value of their own for {label}, and are avoided by name: {without}"),
            "label them",
        ),
    })
}
