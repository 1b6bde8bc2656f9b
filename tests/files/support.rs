use anyhow::Result;
use harness::tools::Tool;
use parking_lot::Mutex;
use serde_json::Value;
use std::path::Path;
use tokio::process::Command;

pub fn tool(tool: Tool, program: &str) -> Result<Command> {
    // The first test that needs a tool fetches it.
    static FETCHING: Mutex<()> = Mutex::new(());
    let _turn = FETCHING.lock();
    let mut command = Command::new(tool.program(program)?);
    command.env("KUBECONFIG", "/dev/null");
    Ok(command)
}

pub fn helm() -> Result<Command> {
    tool(Tool::helm(), "helm")
}

pub fn repository_file(path: &str) -> Result<String> {
    Ok(std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path))?)
}

#[track_caller]
pub fn assert_has(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "not all of {parts:?} are in:\n{text}");
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
