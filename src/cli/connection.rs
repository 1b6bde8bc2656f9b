//! Finds the cluster as kubectl does.

use crate::{
    cluster::{Api, servers::discovery::Servers},
    confirm::Checker,
    model::{Policy, offline::catalog, text, wire::refs::is_object_name},
};
use anyhow::{Context, anyhow, bail};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use std::{path::PathBuf, time::Duration};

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
}

impl Connection {
    pub async fn config(&self) -> anyhow::Result<Config> {
        let file = self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let may_be_a_pod = self.kubeconfig.is_none()
            && self.context.is_none()
            && std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        let mut config = match file {
            Ok(file) => {
                let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
                Config::from_custom_kubeconfig(file, &options)
                    .await
                    .map_err(describe)
                    .context("cannot use the kubeconfig")?
            }
            Err(_) if may_be_a_pod => Config::incluster().context("cannot use the Pod's ServiceAccount")?,
            Err(error) => return Err(describe(error).context("cannot read the kubeconfig")),
        };
        config.default_namespace = self.namespace.clone().unwrap_or(config.default_namespace);
        if !is_object_name(&config.default_namespace) {
            bail!("{} is not a valid namespace", text::quote(&config.default_namespace));
        }
        Ok(config)
    }
}

/// What a command needs to talk to the cluster.
pub struct Session {
    pub api: Api,
    pub namespace: String,
    config: Config,
}

impl Session {
    pub async fn open(connection: &Connection) -> anyhow::Result<Self> {
        let config = connection.config().await?;
        // An exec plugin's failure would print its output, which may hold a credential.
        let api = Api::connect(config.clone())
            .map_err(|error| anyhow!("cannot make an API client: {}", first_line(&error)))?;
        Ok(Self { api, namespace: config.default_namespace.clone(), config })
    }

    /// The webhook's checker. An API server that does not answer at once is left out: from a laptop most do not.
    pub fn checker(&self) -> Checker {
        let servers = Servers::new(self.config.clone(), self.api.clone(), Duration::ZERO);
        Checker::new(self.api.clone(), servers, Policy::default(), catalog::assumed().listed)
    }
}

fn first_line(error: &impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().split(": Output {").next().unwrap_or_default().to_owned()
}

/// The first line only: a YAML error goes on to quote the file, with its credentials.
fn describe(error: KubeconfigError) -> anyhow::Error {
    anyhow!(first_line(&error))
}
