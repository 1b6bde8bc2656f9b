//! Walks docs/guide.md and docs/held-pod.md as a new user would, with every command as it is printed.

use crate::{chart, support::*};
use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use harness::{BUSYBOX, Cluster, Namespace, Output, SYSTEM, is_gated, merged, run, until};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use std::{
    collections::VecDeque,
    env, fs,
    os::unix::fs::symlink,
    panic::{AssertUnwindSafe, resume_unwind},
    path::{Path, PathBuf},
};

tests! {
    Alone:
        a_new_user_gets_from_a_scan_to_enforcing_and_back_out;
}

const NAMESPACES: [&str; 2] = ["shop", "billing"];

/// The shell blocks of a page that have not been run yet, each with the heading that it is under.
struct Page<'a> {
    cluster: &'a Cluster,
    directory: &'a Path,
    blocks: VecDeque<(String, String)>,
}

impl<'a> Page<'a> {
    fn open(cluster: &'a Cluster, directory: &'a Path, path: &str) -> Result<Self> {
        let mut blocks = VecDeque::new();
        for section in repository_file(path)?.split("\n## ") {
            let heading = section.lines().next().unwrap_or_default();
            let scripts = section.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix("sh\n"));
            blocks.extend(scripts.map(|script| (heading.to_owned(), script.to_owned())));
        }
        Ok(Self { cluster, directory, blocks })
    }

    /// Runs the next block, and leaves it to be run again.
    async fn attempt(&self, heading: &str) -> Result<Output> {
        let (under, script) = self.blocks.front().context("the page has no more blocks")?;
        ensure!(under.ends_with(heading), "the next block is under {under:?}, and not {heading:?}");
        let path = format!("{}:{}", self.directory.join("bin").display(), env::var("PATH")?);
        let mut shell = self.cluster.command("sh");
        let output = run(shell.current_dir(self.directory).env("PATH", path).args(["-ec", script]), b"").await?;
        // What the pages' examples of output are taken from.
        let transcript = self.cluster.options.logs.join("guide.log");
        let before = fs::read_to_string(&transcript).unwrap_or_default();
        fs::write(
            transcript,
            format!("{before}# {}\n{script}\n{}{}\n", Timestamp::now(), output.stdout, output.stderr),
        )?;
        Ok(output)
    }

    /// Runs the next block, which must end with this exit code, and returns all that it printed.
    async fn next(&mut self, heading: &str, code: i32) -> Result<String> {
        let output = self.attempt(heading).await?;
        let script = self.blocks.pop_front().unwrap_or_default().1;
        ensure!(output.code == Some(code), "{script}{output:?}");
        Ok(output.stdout + &output.stderr)
    }

    /// Runs the next block, which must change nothing, until it prints all of this.
    async fn next_until(&mut self, heading: &str, parts: &[&str]) -> Result<String> {
        let said = until(&format!("{heading:?} to print {parts:?}"), async || {
            let said = self.attempt(heading).await?.success()?;
            ensure!(parts.iter().all(|part| said.contains(part)), "{said}");
            Ok(Some(said))
        })
        .await?;
        self.blocks.pop_front();
        Ok(said)
    }

    fn finish(self) -> Result<()> {
        ensure!(self.blocks.is_empty(), "these blocks were not run: {:?}", self.blocks);
        Ok(())
    }
}

/// A directory with the chart, the values file that the guide names, and the three commands in `bin`.
fn workplace(cluster: &Cluster) -> Result<PathBuf> {
    // Beside the image, these keep the answers from depending on how busy this machine is, and save time.
    let values = json!({
        "image": {"repository": "example.test/refgate", "tag": "test"},
        "webhook": {"budget": "2s", "timeoutSeconds": 10},
        "extraArgs": ["--shutdown-delay=0s", "--resync=0"],
    });
    let directory = cluster.write("guide/refgate-values.yaml", values.to_string())?.with_file_name("");
    symlink(concat!(env!("CARGO_MANIFEST_DIR"), "/deploy"), directory.join("deploy"))?;
    fs::create_dir(directory.join("bin"))?;
    symlink(cluster.kubectl()?.as_std().get_program(), directory.join("bin/kubectl"))?;
    symlink(cluster.helm()?.as_std().get_program(), directory.join("bin/helm"))?;
    symlink(&cluster.options.binary, directory.join("bin/refgate"))?;
    Ok(directory)
}

/// The Deployment `web`, which prints its password. Each release but the first needs one more Secret.
fn web(needs: Option<&str>) -> Value {
    let container = json!({
        "name": "app",
        "image": BUSYBOX,
        "command": ["sh", "-c", "echo $DB_PASSWORD; exec sleep 9999"],
        "env": [{"name": "DB_PASSWORD", "valueFrom": {"secretKeyRef": {"name": "db", "key": "password"}}}],
        "envFrom": Vec::from_iter(needs.map(|name| json!({"secretRef": {"name": name}}))),
    });
    let labels = json!({"app": "web"});
    let pod = json!({"terminationGracePeriodSeconds": 0, "containers": [container]});
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    })
}

/// Applies a release of `web` that needs a Secret which does not exist, and returns the name of its held Pod.
async fn stall(cluster: &Cluster, shop: &Namespace, secret: &str) -> Result<String> {
    let manifest = web(Some(secret)).to_string();
    run(cluster.kubectl()?.args(["apply", "-n", &shop.name, "-f", "-"]), manifest.as_bytes()).await?.success()?;
    let is_new = |pod: &Value| pod["spec"]["containers"][0]["envFrom"][0]["secretRef"]["name"] == secret;
    let name = |pod: &Value| (is_new(pod) && is_gated(pod)).then(|| text(&pod["metadata"]["name"]).to_owned());
    shop.await_pod("web", "a held Pod", name).await
}

/// In `shop` a Deployment has lost the race, and in `billing` a CronJob lacks its Secret.
async fn set_the_scene(cluster: &Cluster) -> Result<[Namespace; 2]> {
    let [shop, billing] = NAMESPACES.map(|name| Namespace { name: name.into(), api: cluster.api.clone() });
    for name in NAMESPACES {
        cluster.api.post("/api/v1/namespaces", json!({"metadata": {"name": name}})).await?;
    }
    let container =
        json!({"name": "report", "image": BUSYBOX, "command": ["true"], "envFrom": [{"secretRef": {"name": "smtp"}}]});
    let job = json!({"spec": {"template": {"spec": {"restartPolicy": "Never", "containers": [container]}}}});
    billing.create("cronjobs", "report", json!({"spec": {"schedule": "0 0 29 2 *", "jobTemplate": job}})).await?;
    let db = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "db"}});
    let db = |value: &str| merged(db.clone(), json!({"data": {"password": k8s_openapi::ByteString(value.into())}}));
    shop.apply("rotator", &db("old")).await?;
    shop.create("deployments", "web", web(None)).await?;
    all_print(&shop, 1, "old").await?;
    next_second().await?;
    shop.apply("rotator", &db("new")).await?;
    Ok([shop, billing])
}

/// Moves every time in the stored report of audit mode two days back.
async fn let_two_days_pass(cluster: &Cluster) -> Result<()> {
    let stored = cluster.system().get("configmaps", "refgate-audit").await?;
    let earlier = |word: &str| match word.parse::<Timestamp>() {
        Ok(time) => (time - SignedDuration::from_hours(48)).to_string(),
        Err(_) => word.to_owned(),
    };
    let report = Vec::from_iter(text(&stored["data"]["report-1.json"]).split('"').map(earlier)).join("\"");
    cluster.system().patch("configmaps", "refgate-audit", json!({"data": {"report-1.json": report}})).await.map(drop)
}

async fn a_new_user_gets_from_a_scan_to_enforcing_and_back_out(cluster: &Cluster) -> Result<()> {
    let outcome = AssertUnwindSafe(walk_the_guide(cluster)).catch_unwind().await;
    for name in NAMESPACES {
        cluster.api.delete(&format!("/api/v1/namespaces/{name}")).await?;
    }
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

async fn walk_the_guide(cluster: &Cluster) -> Result<()> {
    let ([shop, billing], ()) = tokio::try_join!(set_the_scene(cluster), chart::uninstall(cluster))?;
    let directory = workplace(cluster)?;
    let mut guide = Page::open(cluster, &directory, "docs/guide.md")?;

    let found = [
        "cronjob/report in billing\n  would be held (certain): Secret \"smtp\" does not exist",
        "deployment/web in shop\n  old value (likely): Secret \"db\" was rewritten by \"rotator\"",
        "which looks like a lost race",
        "next: kubectl rollout restart deployment/web -n shop",
    ];
    assert_has(guide.next("Scan", 1).await?, &found);
    assert_has(guide.next("Install", 0).await?, &[SYSTEM, "Succeeded"]);

    guide.next("Audit", 0).await?;
    assert_has(guide.next("Audit", 0).await?, &["successfully rolled out", "would wait (audit)"]);
    all_print(&shop, 1, "new").await?;
    let report = ["job/report-now", "ObjectMissing", "Secret \"smtp\" does not exist", "Safe to enforce: shop\n"];
    guide.next_until("Audit", &report).await?;
    assert!(!billing.list("pods").await?.iter().any(is_gated));

    assert_has(guide.next("Enforce one namespace", 0).await?, &["a Pod in shop is gated"]);
    assert_has(guide.next("Enforce one namespace", 0).await?, &["rolled out", "Nothing is held in namespace shop"]);
    shop.await_pod("web", "a confirmed Pod", |pod| record(pod).ok()).await?;

    let developer = be_the_developer(Page::open(cluster, &directory, "docs/held-pod.md")?, &shop);
    let widen = async {
        guide.next("Widen", 0).await?;
        let_two_days_pass(cluster).await?;
        shell(cluster, &billing, "kubectl create job report-later --from=cronjob/report").await?.success()?;
        guide.next_until("Widen", &["Nothing would have been held", "Safe to enforce: billing\n"]).await?;
        guide.next("Widen", 0).await?;
        await_gating(&billing, true).await
    };
    side_by_side![developer, widen]?;

    let held = stall(cluster, &shop, "last").await?;
    hold(&billing, "waits").await?;
    assert_has(guide.next("Back out", 0).await?, &[&format!("pod/{held} in shop released")]);
    await_gating(&shop, false).await?;
    assert!(is_gated(&billing.get("pods", "waits").await?));
    guide.next("Back out", 0).await?;
    assert!(!is_gated(&billing.get("pods", "waits").await?));
    let labelled = cluster.api.list("/api/v1/namespaces?labelSelector=refgate.dev/enabled").await?;
    assert!(!labelled.iter().any(|namespace| NAMESPACES.contains(&text(&namespace["metadata"]["name"]))));
    chart::await_no_traces(cluster).await?;
    guide.finish()
}

async fn be_the_developer(mut page: Page<'_>, shop: &Namespace) -> Result<()> {
    let cluster = page.cluster;
    let held = stall(cluster, shop, "payments").await?;
    shop.event("web", "PodsHeld").await?;
    let event =
        "refgate holds its new Pods: Secret \"payments\" does not exist. Run: refgate explain deployment/web -n shop";
    assert_has(page.next("Find out why", 0).await?, &["SchedulingGated", "Running", "Warning  PodsHeld", event]);
    assert_has(page.next("Find out why", 0).await?, &["revision", &held, "secret/payments", "next"]);
    page.next("Fix the cause", 0).await?;
    assert_eq!(shop.get("pods", &held).await?["status"]["phase"], "Running");

    stall(cluster, shop, "wrong").await?;
    page.next("Roll back", 0).await?;
    all_print(shop, 1, "new").await?;

    let held = stall(cluster, shop, "absent").await?;
    page.next("Let the Pod go unchecked", 0).await?;
    shop.released(&held).await?;

    fs::write(page.directory.join("web.yaml"), web(Some("paymnets")).to_string())?;
    assert_has(page.next("Catch it earlier", 1).await?, &["Secret \"paymnets\" does not exist"]);
    // On a busy machine a review can run out of time, and then says nothing.
    let apply = format!("kubectl apply --dry-run=server -f {}", page.directory.join("web.yaml").display());
    until("a warning", async || Ok(shell(cluster, shop, &apply).await?.stderr.contains("paymnets").then_some(())))
        .await?;
    page.finish()
}
