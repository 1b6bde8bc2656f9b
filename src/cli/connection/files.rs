//! Reads and merges kubeconfig files by kubectl's rules. kube's own differ, and can end at another cluster.

use super::first_line;
use crate::model::text::quote;
use anyhow::{Context, anyhow, bail};
use kube::config::{Kubeconfig, KubeconfigError};
use std::{
    collections::HashSet,
    env,
    io::ErrorKind,
    path::{Path, PathBuf},
};

/// The first file to set a name or the current context wins. A file may be missing, unless `--kubeconfig` names it.
pub fn load(explicit: Option<&Path>) -> anyhow::Result<Kubeconfig> {
    let paths: Vec<PathBuf> = match (explicit, env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
        (Some(path), _) => vec![path.into()],
        (None, Some(list)) => env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect(),
        (None, None) => Vec::from_iter(env::home_dir().map(|home| home.join(".kube").join("config"))),
    };
    let mut merged = Kubeconfig::default();
    for path in paths {
        let file = match Kubeconfig::read_from(&path) {
            Err(KubeconfigError::ReadConfig(error, _)) if error.kind() == ErrorKind::NotFound && explicit.is_none() => {
                continue;
            }
            read => read.map_err(describe).and_then(as_kubectl_reads),
        };
        merged = merged.merge(file.with_context(|| format!("cannot read the kubeconfig {}", path.display()))?)?;
    }
    Ok(merged)
}

fn as_kubectl_reads(mut file: Kubeconfig) -> anyhow::Result<Kubeconfig> {
    let names = (file.clusters.iter().map(|it| ("cluster", &it.name)))
        .chain(file.auth_infos.iter().map(|it| ("user", &it.name)))
        .chain(file.contexts.iter().map(|it| ("context", &it.name)));
    let mut seen = HashSet::new();
    for (kind, name) in names {
        if !seen.insert((kind, name)) {
            bail!("it has more than one {kind} named {}", quote(name));
        }
    }
    file.current_context.take_if(|name| name.is_empty());
    Ok(Kubeconfig { kind: None, api_version: None, ..file })
}

fn describe(error: KubeconfigError) -> anyhow::Error {
    match error {
        KubeconfigError::ReadConfig(error, _) => error.into(),
        // The parser's own message quotes the file, with its credentials.
        KubeconfigError::Parse(error) => {
            anyhow!(
                "it is malformed{}",
                error.location().map(|at| format!(" at line {}", at.line())).unwrap_or_default()
            )
        }
        other => anyhow!(first_line(&other)),
    }
}
