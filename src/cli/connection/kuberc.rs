//! The user's policy for credential plugins, which kubectl reads from its `kuberc` file.

use crate::model::text::quote;
use anyhow::{Context, anyhow, bail};
use serde::Deserialize;
use std::{env, fs, io::ErrorKind, path::PathBuf};

#[derive(Deserialize)]
struct Preference {
    #[serde(rename = "credentialPluginPolicy")]
    policy: Option<String>,
    #[serde(rename = "credentialPluginAllowlist")]
    allowlist: Option<Vec<Allowed>>,
}

#[derive(Deserialize)]
struct Allowed {
    #[serde(alias = "name")]
    command: String,
}

/// Fails unless the policy lets this plugin run.
pub fn permit(plugin: &str) -> anyhow::Result<()> {
    let named = env::var_os("KUBERC").filter(|path| !path.is_empty()).map(PathBuf::from);
    let is_off = named == Some("off".into()) || env::var_os("KUBECTL_KUBERC").is_some_and(|value| value == "false");
    let path = named.clone().or_else(|| Some(env::home_dir()?.join(".kube").join("kuberc")));
    let Some(path) = path.filter(|_| !is_off) else { return Ok(()) };
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound && named.is_none() => return Ok(()),
        read => read.with_context(|| format!("cannot read the kuberc {}", path.display()))?,
    };
    let preferences: Vec<Preference> = serde_saphyr::from_multiple(&encoding_rs::UTF_8.decode(&bytes).0)
        .map_err(|error| anyhow!("the kuberc {} is malformed: {}", path.display(), error.without_snippet()))?;
    for preference in preferences {
        preference.permit(plugin).with_context(|| {
            format!("the kuberc {} does not allow the credential plugin {}", path.display(), quote(plugin))
        })?;
    }
    Ok(())
}

impl Preference {
    fn permit(&self, plugin: &str) -> anyhow::Result<()> {
        match (self.policy.as_deref().unwrap_or("AllowAll"), &self.allowlist) {
            ("AllowAll" | "", None) => Ok(()),
            ("Allowlist", Some(list)) if list.iter().any(|allowed| is_same_program(&allowed.command, plugin)) => Ok(()),
            ("Allowlist", _) => bail!("it is not in credentialPluginAllowlist"),
            ("DenyAll", _) => bail!("credentialPluginPolicy is DenyAll"),
            ("AllowAll" | "", Some(_)) => bail!("credentialPluginAllowlist needs credentialPluginPolicy: Allowlist"),
            (other, _) => bail!("credentialPluginPolicy is {}, and not AllowAll, DenyAll or Allowlist", quote(other)),
        }
    }
}

fn is_same_program(one: &str, other: &str) -> bool {
    one == other || matches!((which::which(one), which::which(other)), (Ok(one), Ok(other)) if one == other)
}
