//! `refgate doctor`. With `failurePolicy: Ignore` a broken webhook looks just like a quiet one, so this tries it.

mod access;
mod namespaces;
mod platform;

use super::{
    connection::Session,
    installation::{self, Installed},
    output::{self, BAD, CAUTION, GOOD, Output, PLAIN, paint},
    self_test, unconfirmed,
};
use crate::{
    certificates::pem,
    cluster::{
        Api, Error,
        inspect::{self, Labelled},
        write::workloads,
    },
    model::text,
};
use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::admissionregistration::v1::WebhookClientConfig;
use serde::Serialize;

const EXAMPLES: &str = "Examples:
  refgate doctor                       exits with 1 if a check fails
  refgate doctor -n shop               try the dry-run Pod in this namespace";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Diagnosis {
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    result: Verdict,
}

#[derive(Serialize)]
struct Verdict {
    status: Status,
    detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Failed,
}

fn ok(detail: String) -> Verdict {
    Verdict { status: Status::Ok, detail, remedy: None }
}

fn warning(detail: impl Into<String>, remedy: impl Into<String>) -> Verdict {
    Verdict { status: Status::Warning, detail: detail.into(), remedy: Some(remedy.into()) }
}

fn failed(detail: impl Into<String>, remedy: impl Into<String>) -> Verdict {
    Verdict { status: Status::Failed, ..warning(detail, remedy) }
}

fn unchecked(error: impl std::fmt::Display) -> Verdict {
    warning(format!("not checked: {error}"), "if that is a refusal, run this as a cluster administrator")
}

type Replicas = [(String, Result<String, Error>)];

pub async fn run(options: Options, session: Session, typed_namespace: Option<&str>) -> anyhow::Result<bool> {
    let api = &session.api;
    let mut checks = Vec::new();
    let mut add = |name, result| checks.push(Check { name, result });
    let installations = match inspect::installations(api).await {
        Err(error) if error.is(http::StatusCode::FORBIDDEN) => Err(error),
        other => Ok(other.context("cannot list webhook configurations")?),
    };
    let webhook = installations.as_deref().ok().and_then(installation::webhook);
    let place = webhook.and_then(Installed::of);
    let checker = session.checker().await?;
    let listed = checker.namespaces.grants.as_ref().map(|grants| &grants.listed);
    let mut labelled = inspect::labelled_namespaces(api).await;
    let opted_in = labelled
        .as_mut()
        .map_or_else(unchecked, |labelled| namespaces::labels(labelled, place.as_ref(), listed, &session.suggest));
    add(
        "installation",
        match (installations.as_deref(), webhook) {
            (Err(error), _) => unchecked(error),
            (_, None) => failed(
                "there is no webhook configuration, so nothing is gated",
                "install the chart, or restore it with helm upgrade",
            ),
            (Ok([_]), Some(webhook)) => {
                ok(format!("failurePolicy is {}", webhook.failure_policy.as_deref().unwrap_or("Fail")))
            }
            (Ok(all), _) => warning(
                format!("refgate is installed {} times", all.len()),
                "uninstall all but one: each releases every held Pod",
            ),
        },
    );
    if let Some((place, webhook)) = place.as_ref().zip(webhook) {
        let replicas = inspect::replicas(api, &place.namespace, &place.name).await;
        add("replicas", replicas.as_ref().map_or_else(unchecked, |all| readiness(place, &all.ready, &all.unready)));
        let replicas = replicas.unwrap_or_default().ready;
        add("certificate", certificate(place, &webhook.client_config, &replicas));
        let opted_in = labelled.iter().flatten().map(|labelled| labelled.name.as_str());
        let within = listed.map(|_| opted_in.collect());
        add("permissions", access::permissions(api, place, within).await.unwrap_or_else(unchecked));
        add("coverage", platform::coverage(&replicas));
        add(
            "producers",
            access::producers(api, checker.resources.catalog().producers, &replicas).await.unwrap_or_else(unchecked),
        );
        add("fallback", platform::fallback(api, place).await.unwrap_or_else(unchecked));
        add("steering", platform::steering(api, &checker.install).await.unwrap_or_else(unchecked));
        if let Some(listed) = listed {
            add("unlisted", namespaces::stranded(&session, listed).await.unwrap_or_else(unchecked));
        }
    }
    add("namespaces", opted_in);
    add("defaults", labelled.as_deref().map_or_else(unchecked, namespaces::defaults));
    add("unconfirmed", unconfirmed(&session, typed_namespace).await.unwrap_or_else(unchecked));
    let assumed = || Labelled { name: session.namespace.clone(), mode: "true".into(), ..Labelled::default() };
    let labelled = labelled.unwrap_or_else(|_| vec![assumed()]);
    let eligible = labelled.iter().filter(|labelled| typed_namespace.is_none_or(|typed| typed == labelled.name));
    // Discovery knows the kinds of the declared resources, which their names only suggest.
    let _ = checker.resources.discover().await;
    let names = eligible.clone().map(|labelled| labelled.name.as_str()).collect();
    add("owners", access::owners(api, &checker.resources.catalog(), names).await.unwrap_or_else(unchecked));
    let chosen = eligible.max_by_key(|labelled| (labelled.name == session.namespace, labelled.mode == "true"));
    add(
        "dry run",
        match chosen {
            Some(Labelled { name, mode, .. }) => dry_run(api, name, mode == "audit").await,
            None if typed_namespace.zip(listed).is_some_and(|(typed, listed)| !listed.contains(typed)) => failed(
                format!("{} is not in rbac.namespaces, so nothing there is gated", session.namespace),
                "add it to that value of the chart",
            ),
            None if typed_namespace.is_some() => failed(
                format!("{} has not opted in, so nothing there is gated", session.namespace),
                session.suggest.label(&session.namespace, "true"),
            ),
            None => warning("not tried: it needs a namespace that has opted in", "label one, or run helm test"),
        },
    );

    let diagnosis = Diagnosis { checks };
    output::print(&options.output.render(&diagnosis, |_| diagnosis.checks.iter().map(line).collect())?)?;
    Ok(diagnosis.checks.iter().all(|check| check.result.status != Status::Failed))
}

async fn unconfirmed(Session { api, suggest, .. }: &Session, namespace: Option<&str>) -> Result<Verdict, Error> {
    let groups = unconfirmed::group(workloads::unconfirmed_pods(api, namespace).await?, suggest);
    let Some(first) = groups.first() else { return Ok(ok("no Pod has started with something unmet".into())) };
    let each = groups.iter().map(|group| format!("{} in {} {}", group.workload, group.namespace, group.message));
    let remedy = format!("put that right, and then restart each, as with: {}", first.restart);
    Ok(warning(text::some_of(each, 5, "; "), remedy))
}

fn line(Check { name, result }: &Check) -> String {
    let status = match result.status {
        Status::Ok => paint(GOOD, "ok     "),
        Status::Warning => paint(CAUTION, "warning"),
        Status::Failed => paint(BAD, "FAILED "),
    };
    let remedy = result.remedy.as_ref().map(|remedy| format!("{:24}remedy: {}\n", "", paint(PLAIN, remedy)));
    format!("{status}  {name:13}  {}\n{}", paint(PLAIN, &result.detail), remedy.unwrap_or_default())
}

fn logs(Installed { namespace, name }: &Installed) -> String {
    format!("kubectl logs -n {namespace} deployment/{name}")
}

fn readiness(place: &Installed, replicas: &Replicas, unready: &Replicas) -> Verdict {
    let impaired =
        [replicas, unready].into_iter().flat_map(|some| samples(some, "refgate_impaired")).flatten().sum::<i64>();
    match replicas.len() {
        _ if impaired > 0 => failed(
            format!("{impaired} cannot work, because the API refuses them or is out of their reach"),
            format!("see why: {}; after a new ServiceAccount, restart the Deployment", logs(place)),
        ),
        0 => failed(
            "none is ready, so nothing is released",
            format!("see why: kubectl get pods -n {}; {}", place.namespace, logs(place)),
        ),
        1 => warning(
            "only 1 is ready, so its restart is an outage",
            "set replicaCount to 2, or see why the others are not ready",
        ),
        ready => ok(format!("{ready} are ready")),
    }
}

/// The values of one metric, from each replica that could be read.
fn samples<'a>(replicas: &'a Replicas, metric: &'a str) -> impl Iterator<Item = Vec<i64>> + 'a {
    let value = move |line: &str| {
        line.strip_prefix(metric).filter(|rest| rest.starts_with([' ', '{']))?.rsplit(' ').next()?.parse().ok()
    };
    replicas
        .iter()
        .filter_map(|(_, metrics)| metrics.as_ref().ok())
        .map(move |metrics| metrics.lines().filter_map(value).collect())
}

fn without_metrics(replicas: &Replicas) -> Verdict {
    let error = replicas.iter().find_map(|(_, metrics)| metrics.as_ref().err());
    error.map_or_else(|| warning("not checked: no replica is ready", "see above"), unchecked)
}

fn certificate(place: &Installed, client: &WebhookClientConfig, replicas: &Replicas) -> Verdict {
    let remedy = format!("a running replica repairs and renews its own; see why it has not: {}", logs(place));
    let authorities = pem::certificates(client.ca_bundle.as_ref().map_or(&[], |bundle| &bundle.0));
    let Some(trusted_until) = authorities.iter().filter_map(|der| Some(pem::validity(der)?.1)).max() else {
        return failed("the caBundle holds no certificate", remedy);
    };
    let served = samples(replicas, "refgate_certificate_expiry_timestamp_seconds")
        .flatten()
        .filter_map(|at| Timestamp::from_second(at).ok());
    let expiry = served.fold(trusted_until, Timestamp::min);
    match expiry.duration_since(Timestamp::now()) {
        left if left.is_negative() => failed(format!("it expired at {expiry}"), remedy),
        left if left < SignedDuration::from_hours(7 * 24) => warning(format!("it expires at {expiry}"), remedy),
        _ => ok(format!("valid until {expiry}")),
    }
}

async fn dry_run(api: &Api, namespace: &str, audit: bool) -> Verdict {
    const REMEDY: &str = "if the checks above pass, let the control plane reach the replicas' webhook port; see the chart's webhook.port and hostNetwork";
    match inspect::create(api, namespace, "pods", &self_test::canary(&self_test::canary_name()), true).await {
        Ok((_, warnings)) if audit && self_test::is_reviewed(&warnings) => {
            ok(format!("the API server reaches the webhook: a Pod in {namespace} is audited"))
        }
        Ok((pod, warnings)) if self_test::is_reviewed(&warnings) => {
            if self_test::is_gated(&pod) {
                ok(format!("the API server reaches the webhook: a Pod in {namespace} is gated"))
            } else {
                failed(
                    format!("a Pod in {namespace} is reviewed, but not gated"),
                    "see the permissions and the defaults above",
                )
            }
        }
        Ok((pod, _)) if self_test::is_gated(&pod) => failed(
            format!(
                "a Pod in {namespace} is gated only by the fallback policy: the API server does not reach the webhook"
            ),
            REMEDY,
        ),
        Ok(_) => failed(
            format!("a Pod in {namespace} is created unchecked: the API server does not reach the webhook"),
            REMEDY,
        ),
        Err(error) if error.to_string().contains("pods.refgate.dev") => failed(error.to_string(), REMEDY),
        Err(error) => {
            warning(format!("not tried: {error}"), "name an opted-in namespace in which you may create Pods, with -n")
        }
    }
}
