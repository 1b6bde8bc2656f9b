//! `refgate release`. It does the controller's patch itself, so it works while refgate is not running.

use super::{connection::Session, output, target};
use crate::{
    cluster::{
        Api,
        write::{
            events::EventDraft,
            tls,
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
use std::time::Duration;

const EXAMPLES: &str = "Examples:
  refgate release pod/web-0            let one Pod go
  refgate release job/migrate          resume the Job if refgate suspended it, and let its Pods go
  refgate release --all -n shop --dry-run
  refgate release --all --stop-gating  what helm uninstall does first";

/// API servers take a moment to drop a webhook, and a Pod that it has gated takes a moment to be stored.
const LAST_ARRIVALS: Duration = Duration::from_secs(3);
const ATTEMPTS: usize = 5;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// pod/NAME or job/NAME
    #[arg(required_unless_present = "all", conflicts_with = "all", value_name = "KIND/NAME")]
    targets: Vec<String>,
    /// Everything that is held, in every namespace unless -n names one
    #[arg(long)]
    all: bool,
    /// With --all: every namespace, even if -n names one
    #[arg(short = 'A', long, conflicts_with = "targets")]
    all_namespaces: bool,
    /// With --all: first delete this MutatingWebhookConfiguration, so that nothing new is held
    #[arg(long, value_name = "NAME", num_args = 0..=1, default_missing_value = "refgate", require_equals = true, conflicts_with = "targets")]
    stop_gating: Option<String>,
    /// Have the API check each release, and change nothing
    #[arg(long, value_name = "MODE", num_args = 0..=1, default_missing_value = "server", require_equals = true, value_parser = ["server", "client"], hide_possible_values = true)]
    dry_run: Option<String>,
}

pub async fn run(options: Options, session: Session, typed_namespace: Option<&str>) -> anyhow::Result<()> {
    let (api, dry_run) = (&session.api, options.dry_run.is_some());
    if !options.all {
        return release_all(api, named(&session, &options.targets).await?, dry_run).await;
    }
    let namespace = typed_namespace.filter(|_| !options.all_namespaces);
    if let Some(name) = &options.stop_gating {
        ensure!(namespace.is_none(), "--stop-gating affects every namespace, so it does not go with -n");
        let existed =
            tls::delete_configuration(api, name, dry_run).await.context("cannot delete the webhook configuration")?;
        let what = if existed { "deleted" } else { "does not exist" };
        output::print(&format!(
            "mutatingwebhookconfiguration/{} {what}{}\n",
            output::paint(output::PLAIN, name),
            suffix(dry_run)
        ))?;
        if !dry_run {
            tokio::time::sleep(LAST_ARRIVALS).await;
        }
    }
    // After gating has stopped, a second sweep finds what was stored during the first.
    for sweep in 0..if options.stop_gating.is_some() && !dry_run { 2 } else { 1 } {
        let mut held = workloads::list_held(api, HeldKind::Job, namespace).await.context("cannot list Jobs")?;
        held.extend(workloads::list_held(api, HeldKind::Pod, namespace).await.context("cannot list Pods")?);
        if held.is_empty() && sweep == 0 {
            output::print("Nothing is held.\n")?;
        }
        release_all(api, held, dry_run).await?;
    }
    Ok(())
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
    for attempt in 1.. {
        match workloads::release(api, &workload, None, dry_run).await {
            Ok(_) => break,
            Err(ReleaseError::Api(error)) if error.is(StatusCode::FORBIDDEN) => return Err(error.into()),
            Err(error) if attempt == ATTEMPTS => return Err(error),
            Err(_) => match workloads::refresh(api, &workload.id).await?.filter(HeldWorkload::is_held) {
                Some(current) => workload = current,
                None => return Ok(false),
            },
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
