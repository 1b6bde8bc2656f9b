//! Finds the cluster as kubectl does: [`files`] merges the kubeconfigs, and [`target`] applies the flags to them.

mod files;
mod kuberc;
mod target;

use crate::{
    cli::suggest::Suggester,
    cluster::{Api, servers::discovery::Servers},
    gather::Checker,
    model::{needs::policy::parse_duration, text, wire::refs::is_object_name},
};
use anyhow::{anyhow, bail};
use kube::Config;
use std::{path::PathBuf, time::Duration};

// This must not derive `Debug`, because it holds a token.
#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Connection {
    /// Namespace [default: the context's]
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// Context of the kubeconfig to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// Kubeconfig to use [default: $KUBECONFIG, else ~/.kube/config, else the Pod's ServiceAccount]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Cluster of the kubeconfig to use [default: the context's]
    #[arg(long, global = true, value_name = "NAME")]
    cluster: Option<String>,
    /// User of the kubeconfig to use [default: the context's]
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,
    /// Address of the API server
    #[arg(short, long, global = true, value_name = "URL")]
    server: Option<String>,
    /// Bearer token for the API server
    #[arg(long, global = true, allow_hyphen_values = true)]
    token: Option<String>,
    /// User to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    as_user: Option<String>,
    /// Group to impersonate; may be repeated
    #[arg(long, global = true, value_name = "GROUP")]
    as_group: Vec<String>,
    /// Certificate of the authority that signed the API server's
    #[arg(long, global = true, value_name = "FILE")]
    certificate_authority: Option<String>,
    /// Name to expect in the API server's certificate
    #[arg(long, global = true, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// Do not check the API server's certificate, which is insecure
    #[arg(
        long,
        global = true,
        action = clap::ArgAction::Set,
        num_args = 0..=1,
        require_equals = true,
        default_value_t = false,
        default_missing_value = "true",
        hide_default_value = true,
        hide_possible_values = true,
        value_name = "BOOL"
    )]
    insecure_skip_tls_verify: bool,
    /// How long a command waits for one request; 0 is for ever [default: 5s to 40s, by the kind of request]
    #[arg(long, global = true, value_parser = parse_timeout, value_name = "DURATION")]
    request_timeout: Option<Duration>,
}

impl Connection {
    /// The flags that a suggested command needs, to reach the same cluster as the same user. The token is left out.
    fn flags_to_repeat(&self) -> Vec<String> {
        let kubeconfig = self.kubeconfig.as_ref().map(|path| path.display().to_string());
        let flags = [
            ("kubeconfig", &kubeconfig),
            ("context", &self.context),
            ("cluster", &self.cluster),
            ("user", &self.user),
            ("server", &self.server),
            ("certificate-authority", &self.certificate_authority),
            ("tls-server-name", &self.tls_server_name),
            ("as", &self.as_user),
        ];
        let flags = flags.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", given(value)?)));
        let groups = self.as_group.iter().map(|group| format!("--as-group={group}"));
        flags.chain(groups).chain(self.insecure_skip_tls_verify.then(|| "--insecure-skip-tls-verify".into())).collect()
    }

    pub async fn config(&self) -> anyhow::Result<Config> {
        let config = target::resolve(self, &files::load(self.kubeconfig.as_deref())?)?;
        if !is_object_name(&config.default_namespace) {
            bail!("{} is not a valid namespace", text::quote(&config.default_namespace));
        }
        if let Some(plugin) = config.auth_info.exec.as_ref().and_then(|exec| exec.command.as_deref()) {
            kuberc::permit(plugin)?;
        }
        Ok(config)
    }
}

/// What a command needs to talk to the cluster.
pub struct Session {
    pub api: Api,
    pub namespace: String,
    pub suggest: Suggester,
    config: Config,
}

impl Session {
    pub async fn open(connection: &Connection) -> anyhow::Result<Self> {
        let mut config = connection.config().await?;
        let deadline = connection.request_timeout.map(|limit| if limit.is_zero() { Duration::MAX } else { limit });
        // An auth provider's failure would print its output, which may hold a credential.
        let api = Api::log_in(&mut config, deadline)
            .map_err(|error| anyhow!("cannot make an API client: {}", first_line(&format!("{error:#}"))))?;
        let suggest = Suggester(connection.flags_to_repeat());
        Ok(Self { api, namespace: config.default_namespace.clone(), suggest, config })
    }

    /// The webhook's checker, with the installed settings. An API server that does not answer at once is left out: from a laptop most do not.
    pub async fn checker(&self) -> anyhow::Result<Checker> {
        let servers = Servers::new(self.config.clone(), self.api.clone(), Duration::ZERO);
        Ok(super::installation::settings(&self.api).await?.checker(self.api.clone(), servers))
    }
}

fn first_line(error: &impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().split(": Output {").next().unwrap_or_default().to_owned()
}

/// To kubectl, an empty flag or field is one that is not set.
fn given(value: &Option<String>) -> Option<&str> {
    value.as_deref().filter(|value| !value.is_empty())
}

/// kubectl takes a bare number as seconds.
fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    text.parse::<u32>().map(|seconds| Duration::from_secs(seconds.into())).or_else(|_| parse_duration(text))
}
