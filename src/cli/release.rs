//! `refgate release`. It does the controller's patch itself, so it works while refgate is not running.

use super::{connection::Session, installation::Installed, output, target};
use crate::{
    cluster::{
        Api, Error,
        client::{api::Path, retry::Retry},
        write::{
            events::EventDraft,
            gating,
            workloads::{self, Condition, ReleaseError},
        },
    },
    model::hold::{
        ending::How,
        workload::{HeldKind, HeldWorkload, Identity},
    },
};
use anyhow::{Context, bail, ensure};
use futures::{StreamExt, stream};
use http::StatusCode;
use std::{collections::BTreeSet, io::IsTerminal, time::Duration};

const EXAMPLES: &str = "Examples:
  refgate release pod/web-0            let one Pod go
  refgate release job/migrate          resume the Job if refgate suspended it, and let its Pods go
  refgate release --all -n shop --dry-run
  refgate release --all -A             everything that is held, in every namespace
  refgate release --all --stop-gating  what helm uninstall does first";

/// API servers take a moment to drop a webhook, and a Pod that it has gated takes a moment to be stored.
const LAST_ARRIVALS: Duration = Duration::from_secs(3);
const ATTEMPTS: usize = 5;
const SUSPEND_FIRST: &str = "Suspend the sync of refgate first";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// pod/NAME or job/NAME
    #[arg(required_unless_present = "all", conflicts_with = "all", value_name = "KIND/NAME")]
    targets: Vec<String>,
    /// Everything that is held, in every namespace unless -n names one; a terminal is asked first, unless there is -A
    #[arg(long)]
    all: bool,
    /// With --all: every namespace, even if -n names one
    #[arg(short = 'A', long, conflicts_with = "targets")]
    all_namespaces: bool,
    /// With --all: first delete the fallback policy and the webhook configuration, so that nothing new is held [default NAME: the installed one]
    #[arg(long, value_name = "NAME", require_equals = true, conflicts_with = "targets")]
    stop_gating: Option<Option<String>>,
    /// Have the API check each release, and change nothing
    #[arg(long, value_name = "MODE", num_args = 0..=1, default_missing_value = "server", require_equals = true, value_parser = ["server", "client", "none"], hide_possible_values = true)]
    dry_run: Option<String>,
}

pub async fn run(options: Options, session: Session, typed_namespace: Option<&str>) -> anyhow::Result<()> {
    let (api, dry_run) = (&session.api, options.dry_run.is_some_and(|mode| mode != "none"));
    if !options.all {
        return release_all(api, named(&session, &options.targets).await?, dry_run).await;
    }
    let namespace = typed_namespace.filter(|_| !options.all_namespaces);
    if let Some(name) = options.stop_gating {
        ensure!(namespace.is_none(), "--stop-gating affects every namespace, so it does not go with -n");
        let name = &match name {
            Some(name) => name,
            None => Installed::find(api).await.name,
        };
        if gating::is_synced(api, name).await.unwrap_or(false) {
            output::complain(
                "warning",
                &format!("Argo CD or Flux manages the webhook configuration, and may bring it back. {SUSPEND_FIRST}"),
            );
        }
        stop_gating(api, name, dry_run).await?;
        sweep(api, async || held_in(api, None).await, dry_run).await?;
        let is_back = !dry_run && gating::exists(api, Path::webhook_configurations(), name).await.unwrap_or(false);
        ensure!(!is_back, "the webhook configuration has come back, so Pods are gated again. {SUSPEND_FIRST}");
        return Ok(());
    }
    let held = held_in(api, namespace).await?;
    if held.is_empty() {
        output::print("Nothing is held.\n")?;
    } else if namespace.is_none() && !options.all_namespaces {
        confirm(&held, dry_run)?;
    }
    release_all(api, held, dry_run).await
}

/// In kubectl `--all` stays in one namespace, so someone may not expect this, and a gate cannot be put back.
fn confirm(held: &[HeldWorkload], dry_run: bool) -> anyhow::Result<()> {
    let namespaces = BTreeSet::from_iter(held.iter().map(|workload| &workload.id.namespace));
    let namespaces = crate::model::text::some_of(namespaces, 20, ", ");
    output::complain(
        "warning",
        &format!("--all without -n covers every namespace: {} held in {namespaces}", held.len()),
    );
    if !dry_run && std::io::stdin().is_terminal() {
        eprint!("Release them all? [y/N] ");
        let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was released");
    }
    Ok(())
}

/// The policy goes first. With the webhook gone it would gate every Pod, and nothing would release them.
pub async fn stop_gating(api: &Api, name: &str, dry_run: bool) -> anyhow::Result<()> {
    let say = |kind: &str, what: &str| {
        output::print(&format!("{kind}/{} {what}{}\n", output::paint(output::PLAIN, name), suffix(dry_run)))
    };
    for served in gating::policy_resources(api).await.context("cannot find out whether there is a fallback policy")? {
        let kind = served.kind.to_lowercase();
        match gating::delete(api, Path::served(&served, None), name, dry_run).await {
            Ok(true) => drop(say(&kind, "deleted")?),
            Ok(false) => {}
            // Someone who could always stop gating must not need new rights on a cluster that has no such policy.
            Err(error)
                if error.is(StatusCode::FORBIDDEN)
                    && !gating::exists(api, Path::served(&served, None), name).await.unwrap_or(false) =>
            {
                output::complain(
                    "warning",
                    &format!("you may not delete {kind}/{name}; if it exists, it goes on gating new Pods"),
                )
            }
            Err(error) => return Err(error).context("cannot delete the fallback policy"),
        }
    }
    let existed = gating::delete(api, Path::webhook_configurations(), name, dry_run)
        .await
        .context("cannot delete the webhook configuration")?;
    say("mutatingwebhookconfiguration", if existed { "deleted" } else { "does not exist" })?;
    Ok(())
}

/// Releases everything where gating has just stopped. A second round finds what was being stored during the first.
pub async fn sweep(
    api: &Api,
    held: impl AsyncFn() -> anyhow::Result<Vec<HeldWorkload>>,
    dry_run: bool,
) -> anyhow::Result<()> {
    let last_arrivals = tokio::time::sleep(LAST_ARRIVALS);
    let first = held().await?;
    if first.is_empty() {
        output::print("Nothing is held.\n")?;
    }
    let released = release_all(api, first, dry_run).await;
    if dry_run {
        return released;
    }
    last_arrivals.await;
    release_all(api, held().await?, false).await
}

/// No namespaces stand for all.
pub async fn held_within(api: &Api, namespaces: &[String]) -> anyhow::Result<Vec<HeldWorkload>> {
    let mut held = if namespaces.is_empty() { held_in(api, None).await? } else { Vec::new() };
    for namespace in namespaces {
        match held_in(api, Some(namespace)).await {
            // The namespace may have been deleted, and its Role with it.
            Err(error) if error.downcast_ref().is_some_and(|error: &Error| error.is(StatusCode::FORBIDDEN)) => {
                output::complain(
                    "warning",
                    &format!("refgate has no access to {namespace}, so it releases nothing there"),
                );
            }
            found => held.extend(found?),
        }
    }
    Ok(held)
}

pub async fn held_in(api: &Api, namespace: Option<&str>) -> anyhow::Result<Vec<HeldWorkload>> {
    let mut held = workloads::list_held(api, HeldKind::Job, namespace).await.context("cannot list Jobs")?;
    held.extend(workloads::list_held(api, HeldKind::Pod, namespace).await.context("cannot list Pods")?);
    Ok(held)
}

async fn named(session: &Session, words: &[String]) -> anyhow::Result<Vec<HeldWorkload>> {
    let (api, namespace) = (&session.api, session.namespace.as_str());
    let mut held = Vec::new();
    for target in target::parse(words)? {
        let kind = match target.kind.title {
            "Pod" => HeldKind::Pod,
            "Job" => HeldKind::Job,
            _ => {
                bail!("cannot release {target}: only Pods and Jobs are held. Name its Pods, which refgate status lists")
            }
        };
        let itself = workloads::get(api, kind, namespace, &target.name)
            .await
            .with_context(|| format!("cannot read {target}"))?;
        let mut found = Vec::from_iter(itself.filter(HeldWorkload::is_held));
        if kind == HeldKind::Job {
            let pods = workloads::list_held(api, HeldKind::Pod, Some(namespace)).await.context("cannot list Pods")?;
            found.extend(pods.into_iter().filter(|pod| pod.job().is_some_and(|job| job.name == target.name)));
        }
        if found.is_empty() {
            output::print(&format!("{target} is not held\n"))?;
        }
        held.extend(found);
    }
    Ok(held)
}

fn suffix(dry_run: bool) -> &'static str {
    if dry_run { " (dry run)" } else { "" }
}

/// One that fails does not stop the others.
async fn release_all(api: &Api, held: Vec<HeldWorkload>, dry_run: bool) -> anyhow::Result<()> {
    let attempt = async |workload: HeldWorkload| (workload.id.clone(), release(api, workload, dry_run).await);
    let (mut results, mut failures) = (stream::iter(held).map(attempt).buffered(16), 0);
    while let Some((Identity { kind, namespace, name, .. }, result)) = results.next().await {
        let what = format!("{}/{name} in {namespace}", kind.title().to_lowercase());
        match result {
            Ok(true) => drop(output::print(&format!("{what} released{}\n", suffix(dry_run)))?),
            Ok(false) => drop(output::print(&format!("{what} is no longer held\n"))?),
            Err(error) => {
                failures += 1;
                output::complain("error", &format!("cannot release {what}: {error}"));
            }
        }
    }
    ensure!(failures == 0, "{failures} could not be released");
    Ok(())
}

async fn release(api: &Api, mut workload: HeldWorkload, dry_run: bool) -> Result<bool, ReleaseError> {
    let mut retry = Retry::default();
    for attempt in 1.. {
        match workloads::release(api, &workload, None, dry_run).await {
            Ok(_) => break,
            Err(ReleaseError::Api(error)) if error.is(StatusCode::FORBIDDEN) => return Err(error.into()),
            Err(error) if attempt == ATTEMPTS => return Err(error),
            Err(_) => retry.wait().await,
        }
        match workloads::refresh(api, &workload.id).await?.filter(HeldWorkload::is_held) {
            Some(current) => workload = current,
            None => return Ok(false),
        }
    }
    if !dry_run {
        let (reason, message) = (How::ByHand.reason(), "Released unchecked, with refgate release");
        if let Err(error) = EventDraft::new(&workload.id, true, reason, message.into()).record(api).await {
            output::complain("warning", &format!("cannot record an Event for {}: {error}", workload.id.name));
        }
        // Most users may not write a status. The controller then closes the condition.
        let _ = workloads::set_condition(
            api,
            &workload.id,
            None,
            Condition { ready: true, reason, message, transition: true },
        )
        .await;
    }
    Ok(true)
}
