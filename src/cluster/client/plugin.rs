//! Runs a kubeconfig's credential plugin once, and again only when its token expires.
//!
//! kube would run it twice for each client, and there is a client for each API server. A plugin may ask for a touch of
//! a key each time.

use anyhow::{Context, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderValue, Request, header::AUTHORIZATION};
use jiff::{SignedDuration, Timestamp};
use kube::{
    Client,
    client::Body,
    config::{AuthInfo, ExecConfig, ExecInteractiveMode},
};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use std::{
    io::{IsTerminal, stdin},
    process::{Command, Stdio},
    sync::Arc,
};

/// So that a token does not expire on its way.
const EARLY: SignedDuration = SignedDuration::from_secs(10);

pub struct Plugin {
    exec: ExecConfig,
    credential: Mutex<Credential>,
}

// This must not derive `Debug`, because it holds a token or a key.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Credential {
    token: Option<String>,
    expiration_timestamp: Option<Timestamp>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
}

impl Plugin {
    /// Takes the plugin out of `user`, and puts in the certificate if it gives one.
    pub fn take_from(user: &mut AuthInfo) -> anyhow::Result<Option<Self>> {
        let Some(exec) = user.exec.take() else { return Ok(None) };
        let credential = run(&exec)?;
        if let (Some(certificate), Some(key)) = (&credential.client_certificate_data, &credential.client_key_data) {
            user.client_certificate_data = Some(BASE64_STANDARD.encode(certificate));
            user.client_key_data = Some(BASE64_STANDARD.encode(key).into());
        }
        Ok(Some(Self { exec, credential: Mutex::new(credential) }))
    }

    /// A client that adds the token to each request.
    pub fn authorize(self: Arc<Self>, client: Client) -> Client {
        let namespace = client.default_namespace().to_owned();
        let send = move |mut request: Request<Body>| {
            let (plugin, client) = (self.clone(), client.clone());
            async move {
                if let Some(token) = plugin.authorization().map_err(|error| format!("{error:#}"))? {
                    request.headers_mut().insert(AUTHORIZATION, token);
                }
                Ok::<_, tower::BoxError>(client.send(request).await?)
            }
        };
        Client::new(tower::service_fn(send), namespace)
    }

    fn authorization(&self) -> anyhow::Result<Option<HeaderValue>> {
        let mut credential = self.credential.lock();
        let has_expired = credential.expiration_timestamp.is_some_and(|time| time < Timestamp::now() + EARLY);
        if has_expired && credential.token.is_some() {
            *credential = run(&self.exec)?;
        }
        let Some(token) = &credential.token else { return Ok(None) };
        let mut header =
            HeaderValue::try_from(format!("Bearer {token}")).context("the plugin's token cannot be sent")?;
        header.set_sensitive(true);
        Ok(Some(header))
    }
}

/// No error quotes the plugin's output, which may hold a credential.
fn run(exec: &ExecConfig) -> anyhow::Result<Credential> {
    #[derive(Deserialize)]
    struct Answer {
        status: Credential,
    }
    let program = exec.command.as_deref().context("the kubeconfig's credential plugin has no command")?;
    // Where the input is a pipe, it may be the manifests of `check`.
    let is_interactive = exec.interactive_mode != Some(ExecInteractiveMode::Never) && stdin().is_terminal();
    let cluster = exec.cluster.as_ref().filter(|_| exec.provide_cluster_info);
    let spec = json!({"interactive": is_interactive, "cluster": cluster});
    let info = json!({"apiVersion": exec.api_version, "kind": "ExecCredential", "spec": spec});

    let mut command = Command::new(program);
    command.args(exec.args.iter().flatten());
    command.envs(exec.env.iter().flatten().filter_map(|variable| variable.get("name").zip(variable.get("value"))));
    command.env("KUBERNETES_EXEC_INFO", info.to_string());
    command.stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() }).stderr(Stdio::inherit());
    let output = command.output().with_context(|| format!("cannot run the credential plugin {program}"))?;
    ensure!(output.status.success(), "the credential plugin {program} has failed, with {}", output.status);
    // client-go takes YAML too.
    match serde_saphyr::from_slice::<Answer>(&output.stdout) {
        Ok(Answer { status }) if status.token.is_some() || status.client_key_data.is_some() => Ok(status),
        _ => bail!("the credential plugin {program} has printed no ExecCredential with a token or a key"),
    }
}
