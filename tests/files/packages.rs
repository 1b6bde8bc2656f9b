//! The parts of `deploy/dist` that need neither an optimised build nor a container engine.

use crate::support::*;
use anyhow::{Context, Result};
use harness::{CHART, run};
use serde_json::Value;
use std::path::Path;
use tokio::process::Command;

const VERSION: &str = env!("CARGO_PKG_VERSION");

async fn dist(into: &Path, arguments: &[&str]) -> Result<String> {
    let helm = helm()?;
    let tools = Path::new(helm.as_std().get_program()).parent().context("helm has no directory")?;
    let path = format!("{}:{}", tools.display(), std::env::var("PATH")?);
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/dist"));
    command.env("PATH", path).env("DIST", into).env("REPOSITORY", "Example/refgate");
    run(command.args(arguments), b"").await?.success()
}

#[tokio::test]
async fn the_packaged_chart_renders_outside_the_checkout_as_the_source_does() -> Result<()> {
    let outside = tempfile::tempdir()?;
    dist(outside.path(), &["chart"]).await?;
    let render = async |arguments: &[&str]| {
        let mut helm = helm()?;
        helm.current_dir(outside.path()).args(["template", "refgate", "-n", "system", "--kube-version", "1.34.0"]);
        run(helm.args(arguments), b"").await?.success()
    };
    let source = render(&[CHART, "--set", "image.repository=ghcr.io/example/refgate"]).await?;
    assert_eq!(render(&[&format!("refgate-{VERSION}.tgz")]).await?, source);
    // Some of the chart's files are read only with values that are not the default.
    let script = format!("tar -xzf refgate-{VERSION}.tgz && diff -r -x Chart.yaml -x values.yaml refgate '{CHART}'");
    run(Command::new("sh").current_dir(outside.path()).args(["-c", &script]), b"").await?.success().map(drop)
}

#[tokio::test]
async fn the_krew_manifest_describes_each_archive() -> Result<()> {
    let outside = tempfile::tempdir()?;
    let program = outside.path().join("program");
    std::fs::write(&program, "a stand-in, because compressing the real one is slow")?;
    for (os, arch) in [("linux", "arm64"), ("windows", "amd64")] {
        dist(outside.path(), &["archive", &program.to_string_lossy(), os, arch]).await?;
    }
    dist(outside.path(), &["krew"]).await?;
    let manifest: Value = serde_saphyr::from_str(&std::fs::read_to_string(outside.path().join("refgate.yaml"))?)?;
    assert_eq!(manifest["spec"]["version"], format!("v{VERSION}"));
    let platforms = manifest["spec"]["platforms"].as_array().context("no platforms")?;
    assert_eq!(platforms.iter().map(|it| text(&it["bin"])).collect::<Vec<_>>(), ["refgate", "refgate.exe"]);
    for platform in platforms {
        let labels = &platform["selector"]["matchLabels"];
        let file = format!("refgate-{VERSION}-{}-{}.tar.gz", text(&labels["os"]), text(&labels["arch"]));
        assert_eq!(platform["uri"], format!("https://github.com/Example/refgate/releases/download/v{VERSION}/{file}"));
        let script = format!("sha256sum {file} && tar -tzf {file}");
        let said = run(Command::new("sh").current_dir(outside.path()).args(["-c", &script]), b"").await?.success()?;
        assert_eq!(said, format!("{}  {file}\n{}\nLICENSE\n", text(&platform["sha256"]), text(&platform["bin"])));
    }
    Ok(())
}
