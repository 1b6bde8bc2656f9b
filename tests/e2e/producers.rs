//! Waiting for the controller that writes a Secret or ConfigMap.

use crate::support::*;
use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use harness::{
    Cluster, Kind, Namespace, Producer, Via, condition, deployment, is_gated, keeper, parked, reader, throughout, until,
};
use serde_json::{Value, json};
use std::time::Duration;
use tokio::sync::OnceCell;

tests! {
    Api:
        every_kind_holds_while_it_is_pending_or_failed_and_releases_once_it_has_synced,
        the_warning_the_event_and_the_commands_name_the_producer_and_never_quote_it,
        every_external_secret_that_merges_into_a_secret_is_waited_for,
        a_bare_pod_stalls_unless_told_to_go_and_one_made_after_the_timeout_is_not_held,
        an_early_hook_waits_for_a_failed_producer_for_the_grace_period,
        an_old_revision_waits_for_a_pending_producer_for_the_grace_period,
        a_renewal_and_a_failed_routine_refresh_hold_nothing,
        a_producer_that_will_never_write_holds_nothing,
        garbage_in_a_producer_is_never_quoted_and_ends_no_watch,
        constant_edits_starve_nothing;
    Nodes:
        containers_read_the_new_value_where_a_plain_namespace_gives_them_the_old,
        an_optional_secret_whose_producer_is_new_is_waited_for,
        a_failed_producer_stalls_its_rollout_while_old_pods_are_replaced_and_scaled_up;
}

pub const PENDING: &str = "which has not synced its latest change yet";
pub const FAILED: &str = "which has failed to sync its latest change";

/// Installs every kind of producer, unless an earlier call has.
pub async fn install(cluster: &Cluster) -> Result<()> {
    static INSTALLED: OnceCell<()> = OnceCell::const_new();
    INSTALLED.get_or_try_init(|| cluster.install_producers()).await.copied()
}

/// A gated namespace, in a cluster where refgate follows every kind of producer.
pub async fn covered(cluster: &Cluster) -> Result<Namespace> {
    install(cluster).await?;
    cluster.gated().await
}

/// Like `held_for`, and checks the reason that comes with the message.
pub async fn held_as(ns: &Namespace, name: &str, reason: &str, words: &str) -> Result<String> {
    ns.await_pod(name, &format!("a hold as {reason} for {words:?}"), |pod| {
        let (found, message) = (&condition(pod)["reason"], text(&condition(pod)["message"]));
        (is_gated(pod) && found == reason && message.contains(words)).then(|| message.to_owned())
    })
    .await
}

/// Waits until the Pod is either released or reported as held.
pub async fn judged(ns: &Namespace, name: &str) -> Result<Value> {
    ns.await_pod(name, "a verdict", |pod| (!is_gated(pod) || !condition(pod).is_null()).then(|| pod.clone())).await
}

/// Fails if the Pod had to wait. It may have been gated, if the controller's first look was enough.
pub async fn never_held(ns: &Namespace, name: &str) -> Result<()> {
    let pod = judged(ns, name).await?;
    ensure!(condition(&pod).is_null(), "{name} has the condition {}", condition(&pod));
    Ok(())
}

/// Waits for a release that has no Warning, and whose record has this version of the Secret or ConfigMap.
pub async fn confirmed_with(ns: &Namespace, name: &str, target: &Value) -> Result<()> {
    let is_over = |pod: &Value| !is_gated(pod) && condition(pod)["status"] != "False";
    let pod = ns.await_pod(name, "a release", |pod| is_over(pod).then(|| pod.clone())).await?;
    let closed = condition(&pod);
    ensure!(closed.is_null() || closed["reason"] == "Confirmed", "{name} has the condition {closed}");
    let key = format!("{}/{}", text(&target["kind"]).to_lowercase(), text(&target["metadata"]["name"]));
    let record = record(&pod)?;
    ensure!(record["objects"][&key] == pin(target), "{name} has the record {record}, and {key} is {}", pin(target));
    // The scheduler warns about every parked Pod, and a wait for a failed producer is a Warning while it lasts.
    let is_ours =
        |event: &Value| event["type"] == "Warning" && !["FailedScheduling", "Held"].contains(&text(&event["reason"]));
    let events = ns.events(text(&pod["metadata"]["name"])).await?;
    ensure!(!events.iter().any(is_ours), "{name} has the Events {}", json!(events));
    Ok(())
}

/// Waits for a release with a Warning of this reason, and returns its message.
pub async fn let_go(ns: &Namespace, name: &str, reason: &str) -> Result<String> {
    let event = ns.event(name, reason).await?;
    ensure!(event["type"] == "Warning", "the Event {reason} of {name} is {}", event["type"]);
    ns.released(name).await?;
    Ok(text(&event["message"]).into())
}

/// Creates a Pod whose wait is over already, and checks that it goes at once, with the label.
pub async fn goes_unconfirmed(ns: &Namespace, name: &str, annotations: Value, spec: Value) -> Result<()> {
    next_second().await?;
    next_second().await?;
    ns.annotated_pod(name, annotations, spec).await?;
    unconfirmed_at_once(ns, name).await
}

pub async fn unconfirmed_at_once(ns: &Namespace, name: &str) -> Result<()> {
    let pod = judged(ns, name).await?;
    ensure!(
        is_unconfirmed(&pod) && condition(&pod)["status"] != "False",
        "{name} has the condition {}",
        condition(&pod)
    );
    until("a Warning", async || {
        let events = ns.events(name).await?;
        Ok(events
            .iter()
            .any(|event| event["source"]["component"] == "refgate" && event["type"] == "Warning")
            .then_some(()))
    })
    .await
}

/// Fails if `marked` is in anything that refgate has written about this namespace.
pub async fn never_said(cluster: &Cluster, ns: &Namespace, marked: &str) -> Result<()> {
    let places = [
        ("Pods", json!(ns.list("pods").await?).to_string()),
        ("Events", json!(ns.list("events").await?).to_string()),
        ("logs", cluster.refgate_logs().await?),
    ];
    for (place, said) in places {
        ensure!(!said.contains(marked), "the {place} have {marked:?}");
    }
    Ok(())
}

/// Deletes the Pod of an old revision once the Deployment has moved on, and returns the name of its replacement.
pub async fn evict(ns: &Namespace, revision: u32) -> Result<String> {
    until("the Deployment to move on", async || {
        let annotations = &ns.get("deployments", "web").await?["metadata"]["annotations"];
        Ok((text(&annotations["deployment.kubernetes.io/revision"]).parse::<u32>()? > revision).then_some(()))
    })
    .await?;
    let old = ns.pod_of(revision).await?;
    ns.delete("pods", &old).await?;
    ns.another_pod_of(revision, &[&old]).await
}

pub async fn prints(ns: &Namespace, name: &str) -> Result<String> {
    printed(ns, &ns.running(name).await?).await
}

/// Plays every kind at once, each with a producer of its own that has synced the value "old".
async fn for_every_kind(ns: &Namespace, play: impl AsyncFn(&Producer) -> Result<()>) -> Result<()> {
    let one = async |kind: Kind| {
        let target = format!("{}-{}", ns.name, kind.plural());
        play(&Producer::synced(kind, ns, &target, "old").await?).await.with_context(|| kind.name())
    };
    all_of(join_all(Kind::ALL.map(one)).await.into_iter().map(|outcome| ("a kind", outcome)))
}

async fn every_kind_holds_while_it_is_pending_or_failed_and_releases_once_it_has_synced(
    cluster: &Cluster,
) -> Result<()> {
    let ns = covered(cluster).await?;
    for_every_kind(&ns, async |producer| {
        let (kind, name) = (producer.kind, &producer.kind.plural());
        left_alone(&ns, &format!("early-{name}"), producer.parked()).await.context("with a synced producer")?;

        let object = producer.apply("new").await?;
        ensure!(is_gated(&ns.pod(name, producer.parked()).await?), "a pending producer does not gate the Pod");
        let (target, source) = (&producer.target, &producer.name);
        let subject = format!("{} \"{target}\" is written by {kind:?} \"{source}\"", producer.target_kind());
        let message = held_as(&ns, name, "ProducerPending", &format!("{subject}, {PENDING}")).await?;
        ensure!(message.contains(&format!(" {}/{source}", kind.resource())), "no command is in: {message}");

        producer.fail().await?;
        held_as(&ns, name, "ProducerFailed", &format!("{subject}, {FAILED}")).await?;

        // Only the status can tell that a write of the target is the one that was asked for. Vault's cannot, because it
        // reports a failed refresh in the same way.
        let written = producer.write_target(&object).await?;
        if !kind.name().starts_with("Vault") {
            ns.stays_held(name).await?;
        }
        producer.report(&object, true).await?;
        confirmed_with(&ns, name, &written).await
    })
    .await?;
    never_said(cluster, &ns, Producer::MESSAGE).await
}

async fn the_warning_the_event_and_the_commands_name_the_producer_and_never_quote_it(cluster: &Cluster) -> Result<()> {
    let (ns, audited) = (covered(cluster).await?, cluster.namespace(json!({"refgate.dev/enabled": "audit"})).await?);
    let sentence = |state| format!(r#"Secret "s" is written by ExternalSecret "s-source", {state}"#);

    let watched = Producer::synced(Kind::ExternalSecret, &audited, "s", "old").await?;
    watched.apply("new").await?;
    let response = audited.submit("pods", "p", json!({"spec": watched.parked()})).await?;
    assert_has(response.warnings.concat(), &["would wait (audit)", &sentence(PENDING)]);
    assert!(!is_gated(&response.json()?));

    // The Secret is missing too, but the producer is the more useful thing to name.
    let producer = Producer::new(Kind::ExternalSecret, &ns, "s");
    producer.apply("new").await?;
    ns.pod("p", producer.parked()).await?;
    let see = format!("See: kubectl describe -n {} externalsecrets.external-secrets.io/s-source", ns.name);
    held_as(&ns, "p", "ProducerPending", &format!("{}. {see}", sentence(PENDING))).await?;
    producer.fail().await?;
    held_as(&ns, "p", "ProducerFailed", &format!("{}. {see}", sentence(FAILED))).await?;

    let event = until("an Event about the failure", async || {
        Ok(ns.events("p").await?.iter().map(|event| text(&event["message"]).to_owned()).find(|it| it.contains(FAILED)))
    });
    let refgate = async |command| cluster.refgate(&format!("{command} -n {}", ns.name)).await?.success();
    let status = refgate("status -o wide").await?;
    assert_has(&status, &["ProducerFailed"]);
    let warning = ns.dry_run(json!({"spec": producer.parked()})).await?.warnings.concat();
    for said in [event.await?, status, warning, refgate("explain p").await?] {
        assert_has(&said, &[&sentence(FAILED)]);
        assert!(!said.contains(Producer::MESSAGE), "{said}");
    }
    shell(cluster, &ns, see.trim_start_matches("See: ")).await?.success()?;
    confirmed_with(&ns, "p", &producer.sync().await?).await?;
    never_said(cluster, &ns, Producer::MESSAGE).await
}

async fn every_external_secret_that_merges_into_a_secret_is_waited_for(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    ns.secret("s", "old").await?;
    let producers =
        ["a", "b"].map(|name| Producer { name: name.into(), ..Producer::new(Kind::ExternalSecret, &ns, "s") });
    for producer in &producers {
        let merging = json!({"spec": {"target": {"creationPolicy": "Merge"}}});
        producer.sync_from(&producer.apply_with("old", merging.clone()).await?).await?;
        producer.apply_with("new", merging).await?;
    }
    ns.pod("p", parked("s", Via::Env)).await?;
    ns.held_for("p", PENDING).await?;
    producers[0].sync().await?;
    ns.held_for("p", r#"ExternalSecret "b""#).await?;
    ns.stays_held("p").await?;
    confirmed_with(&ns, "p", &producers[1].sync().await?).await
}

async fn a_bare_pod_stalls_unless_told_to_go_and_one_made_after_the_timeout_is_not_held(
    cluster: &Cluster,
) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = Producer::synced(Kind::SealedSecret, &ns, "s", "old").await?;
    producer.apply("new").await?;
    ns.annotated_pod("first", json!({TIMEOUT: "8s", ON_TIMEOUT: "release"}), producer.parked()).await?;
    ns.annotated_pod("patient", json!({TIMEOUT: "8s"}), producer.parked()).await?;
    assert_has(let_go(&ns, "first", "TimedOut").await?, &[r#"SealedSecret "s""#]);
    goes_unconfirmed(&ns, "later", json!({TIMEOUT: "8s"}), producer.parked()).await?;
    assert!(is_gated(&ns.get("pods", "patient").await?));
    let written = producer.sync().await?;
    assert_eq!(record(&ns.released("patient").await?)?["objects"]["secret/s"], pin(&written));
    Ok(())
}

async fn an_early_hook_waits_for_a_failed_producer_for_the_grace_period(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = Producer::synced(Kind::ExternalSecret, &ns, "s", "old").await?;
    producer.apply("new").await?;
    producer.fail().await?;
    ns.annotated_pod("hook", json!({"helm.sh/hook": "pre-upgrade"}), producer.parked()).await?;
    ns.job("job", json!({}), producer.parked()).await?.json()?;
    assert_has(let_go(&ns, "hook", "GraceExpired").await?, &[FAILED]);
    // A Job that waits is no outage, so it stalls.
    held_as(&ns, "job", "ProducerFailed", FAILED).await.map(drop)
}

async fn an_old_revision_waits_for_a_pending_producer_for_the_grace_period(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = Producer::synced(Kind::ExternalSecret, &ns, "s", "old").await?;
    ns.apply("test", &deployment(1, producer.parked())).await?;
    never_held(&ns, &ns.pod_of(1).await?).await?;
    producer.apply("new").await?;
    ns.apply("test", &deployment(2, producer.parked())).await?;
    let new = ns.pod_of(2).await?;
    assert_has(let_go(&ns, &evict(&ns, 1).await?, "GraceExpired").await?, &[PENDING]);
    held_as(&ns, &new, "ProducerPending", PENDING).await?;
    confirmed_with(&ns, &new, &producer.sync().await?).await
}

async fn a_renewal_and_a_failed_routine_refresh_hold_nothing(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let refreshed = Producer::synced(Kind::ExternalSecret, &ns, "refreshed", "old").await?;
    refreshed.fail().await?;
    ns.pod("refresh", refreshed.parked()).await?;
    never_held(&ns, "refresh").await?;

    let certificate = Producer::synced(Kind::Certificate, &ns, "tls", "old").await?;
    let state =
        |name, status, reason| json!({"type": name, "status": status, "reason": reason, "observedGeneration": 1});
    let ready = state("Ready", "True", "Ready");
    let failed_at = certificate.get().await?["metadata"]["creationTimestamp"].take();
    for (name, status) in [
        ("renewing", json!({"conditions": [ready, state("Issuing", "True", "Renewing")]})),
        (
            "unrenewed",
            json!({"conditions": [ready, state("Issuing", "False", "Failed")], "lastFailureTime": failed_at}),
        ),
        ("expired", json!({"conditions": [state("Ready", "False", "Expired")]})),
    ] {
        certificate.set_status(status).await?;
        ns.pod(name, certificate.parked()).await?;
        never_held(&ns, name).await?;
    }

    // Both are being followed: a real change does hold.
    for producer in [refreshed, certificate] {
        producer.apply("new").await?;
        assert!(is_gated(&ns.pod(&producer.target, producer.parked()).await?), "{:?}", producer.kind);
    }
    Ok(())
}

async fn a_producer_that_will_never_write_holds_nothing(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let elsewhere = json!({"matchLabels": {"kubernetes.io/metadata.name": "elsewhere"}});
    let temporary = json!({"cert-manager.io/issue-temporary-certificate": "true"});
    let cases = [
        ("none", Kind::ExternalSecret, json!({"spec": {"target": {"creationPolicy": "None"}}})),
        ("immutable", Kind::ExternalSecret, json!({"spec": {"target": {"immutable": true}}})),
        ("once", Kind::ExternalSecret, json!({"spec": {"refreshPolicy": "CreatedOnce"}})),
        ("zero", Kind::ExternalSecret, json!({"spec": {"refreshInterval": "0s"}})),
        ("temporary", Kind::Certificate, json!({"metadata": {"annotations": temporary}})),
        (&ns.name, Kind::Bundle, json!({"spec": {"target": {"namespaceSelector": elsewhere}}})),
    ];
    for (name, kind, more) in cases {
        let producer = Producer::synced(kind, &ns, name, "old").await?;
        producer.apply("new").await?;
        // The same change holds a Pod until the producer is told never to write it.
        producer.await_noticed().await?;
        producer.apply_with("new", more).await?;
        ns.pod(name, producer.parked()).await?;
        never_held(&ns, name).await?;
    }

    let leaving = Producer::synced(Kind::SealedSecret, &ns, "leaving", "old").await?;
    leaving.apply_with("new", json!({"metadata": {"finalizers": ["example.com/slow"]}})).await?;
    ns.pod("leaving", leaving.parked()).await?;
    ns.held_for("leaving", PENDING).await?;
    ns.api.delete(&leaving.path()).await?;
    confirmed_with(&ns, "leaving", &ns.get("secrets", "leaving").await?).await?;

    let uncreated = Producer::new(Kind::VaultStaticSecret, &ns, "uncreated");
    uncreated.apply("new").await?;
    uncreated.await_noticed().await?;
    uncreated.apply_with("new", json!({"spec": {"destination": {"create": false}}})).await?;
    ns.pod("uncreated", parked("uncreated", Via::OptionalVolume)).await?;
    never_held(&ns, "uncreated").await?;

    let rightful = Producer::synced(Kind::Certificate, &ns, "shared", "old").await?;
    Producer { name: "rival".into(), ..rightful.clone() }.apply("new").await?;
    // The rival reaches refgate by a watch, so one look could come too soon to show anything.
    stays("a Certificate whose Secret is another's holds nothing", async || {
        let response = until("a verdict", async || {
            let response = ns.dry_run(json!({"spec": rightful.parked()})).await?;
            Ok((!ran_out_of_time(&response.warnings)).then_some(response))
        });
        Ok(!is_gated(&response.await?.json()?))
    })
    .await
}

async fn garbage_in_a_producer_is_never_quoted_and_ends_no_watch(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let status = json!({
        "syncedResourceVersion": {"a": Producer::MESSAGE},
        "refreshTime": 7,
        "observedGeneration": Producer::MESSAGE,
        "lastGeneration": -1.5,
        "lastFailureTime": [],
        "valid": "perhaps",
        "conditions": [7, null, {"type": ["Ready"], "status": true}, {"type": "Synced", "observedGeneration": "x"}],
    });
    let spec = json!({"target": 7, "destination": [Producer::MESSAGE], "secretName": {}, "refreshInterval": false});
    for_every_kind(&ns, async |producer| {
        let starts = async |case: &str| {
            let name = format!("{case}-{}", producer.kind.plural());
            ns.annotated_pod(&name, json!({TIMEOUT: "2s", ON_TIMEOUT: "release"}), producer.parked()).await?;
            ns.released(&name).await.map(drop)
        };
        producer.apply("new").await?;
        producer.await_noticed().await?;
        producer.set_status(status.clone()).await?;
        starts("status").await?;
        producer.apply("newer").await?;
        producer.set_status(json!({"conditions": Producer::MESSAGE, "syncedResourceVersion": "9".repeat(50)})).await?;
        starts("conditions").await?;
        ns.api.patch(&producer.path(), json!({"spec": spec})).await?;
        starts("spec").await?;
        // The garbage has not put refgate off the kind.
        ns.api.patch(&producer.path(), json!({"spec": null})).await?;
        producer.set_status(Value::Null).await?;
        producer.sync_from(&producer.apply("newest").await?).await?;
        producer.apply("last").await?;
        producer.await_noticed().await
    })
    .await?;
    never_said(cluster, &ns, Producer::MESSAGE).await
}

async fn constant_edits_starve_nothing(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = Producer::synced(Kind::ExternalSecret, &ns, "s", "old").await?;
    let mut seen = producer.apply("new").await?;
    ns.pod("p", producer.parked()).await?;
    ns.held_for("p", PENDING).await?;
    // Each edit comes before the sync of the one before it, so the producer is never up to date.
    until("a release", async || {
        let next = producer.apply(&format!("after-{}", seen["metadata"]["generation"])).await?;
        producer.sync_from(&std::mem::replace(&mut seen, next)).await?;
        Ok((!is_gated(&ns.get("pods", "p").await?)).then_some(()))
    })
    .await?;
    assert_eq!(ns.event("p", "Confirmed").await?["type"], "Normal");
    Ok(())
}

async fn containers_read_the_new_value_where_a_plain_namespace_gives_them_the_old(cluster: &Cluster) -> Result<()> {
    let (gated, plain) = (covered(cluster).await?, cluster.plain().await?);
    let play = async |kind| {
        let name = &Kind::plural(kind);
        let release = async |ns: &Namespace| {
            let producer = Producer::synced(kind, ns, &format!("{}-{name}", ns.name), "old").await?;
            producer.apply("new").await?;
            ns.job(name, json!({}), producer.reader()).await?.json()?;
            anyhow::Ok(producer)
        };
        let (_, producer) = (release(&plain).await?, release(&gated).await?);
        assert_eq!(plain.saw(name).await?, "old");
        gated.held_for(name, PENDING).await?;
        producer.sync().await?;
        assert_eq!(gated.saw(name).await?, "new");
        Ok(())
    };
    let (secret, config_map) = (play(Kind::SealedSecret), play(Kind::Bundle));
    side_by_side![secret, config_map]
}

async fn an_optional_secret_whose_producer_is_new_is_waited_for(cluster: &Cluster) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = Producer::new(Kind::ExternalSecret, &ns, "s");
    producer.apply("new").await?;
    // With no Secret to lead to it, the producer is known only once a watch has delivered it.
    producer.await_noticed().await?;
    ns.job("j", json!({}), reader("s", Via::OptionalVolume)).await?.json()?;
    held_as(&ns, "j", "ProducerPending", PENDING).await?;
    producer.sync().await?;
    assert_eq!(ns.saw("j").await?, "new");
    Ok(())
}

async fn a_failed_producer_stalls_its_rollout_while_old_pods_are_replaced_and_scaled_up(
    cluster: &Cluster,
) -> Result<()> {
    let ns = covered(cluster).await?;
    let producer = Producer::synced(Kind::ExternalSecret, &ns, "s", "old").await?;
    ns.apply("argocd-controller", &deployment(1, keeper("s"))).await?;
    let first = ns.pod_of(1).await?;
    assert_eq!(prints(&ns, &first).await?, "old");
    let available = async |count: u64| {
        until("available replicas", async || {
            Ok((ns.get("deployments", "web").await?["status"]["availableReplicas"] == count).then_some(()))
        })
        .await
    };
    available(1).await?;

    producer.apply_as("argocd-controller", "new").await?;
    producer.fail().await?;
    ns.apply("argocd-controller", &deployment(2, keeper("s"))).await?;
    let stalled = ns.pod_of(2).await?;
    held_as(&ns, &stalled, "ProducerFailed", FAILED).await?;
    // It outlasts the grace period, which is all that a Deployment with nothing available would get.
    throughout(Duration::from_secs(11), "the rollout is stalled", async || {
        Ok(is_gated(&ns.get("pods", &stalled).await?))
    })
    .await?;

    // For a moment nothing is available.
    ns.delete("pods", &first).await?;
    let replacement = ns.another_pod_of(1, &[&first]).await?;
    unconfirmed_at_once(&ns, &replacement).await?;
    assert_eq!(prints(&ns, &replacement).await?, "old");
    available(1).await?;

    // The Deployment shares the new replicas out between its two revisions.
    ns.api.patch(&(ns.path("deployments", "web") + "/scale"), json!({"spec": {"replicas": 3}})).await?;
    let added = ns.another_pod_of(1, &[&first, &replacement]).await?;
    unconfirmed_at_once(&ns, &added).await?;
    assert_eq!(prints(&ns, &added).await?, "old");

    assert!(is_gated(&ns.get("pods", &stalled).await?));
    producer.sync().await?;
    assert_eq!(prints(&ns, &stalled).await?, "new");
    ns.delete("deployments", "web").await.map(drop)
}
