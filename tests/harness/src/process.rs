use anyhow::{Context, Result, ensure};
use std::process::Stdio;
use tokio::{io::AsyncWriteExt, process::Command};

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn success(self) -> Result<String> {
        ensure!(self.code == Some(0), "exit code {:?}\n{}{}", self.code, self.stdout, self.stderr);
        Ok(self.stdout)
    }
}

pub async fn run(command: &mut Command, input: &[u8]) -> Result<Output> {
    let spawned =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn();
    let mut child = spawned.with_context(|| format!("cannot run {:?}", command.as_std().get_program()))?;
    let mut stdin = child.stdin.take().context("no standard input")?;
    // A program may exit without reading.
    let feed = async move { drop(stdin.write_all(input).await) };
    let (output, ()) = tokio::join!(child.wait_with_output(), feed);
    let output = output?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ok(Output { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) })
}
