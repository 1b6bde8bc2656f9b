//! Chooses the cluster, the user and the namespace from the merged kubeconfig and the flags, as kubectl does.
//!
//! Where kubectl would guess, by trying `localhost:8080` or by passing over a cluster that is not defined, this fails.

use super::{Connection, first_line, given};
use crate::model::text::quote;
use anyhow::{Context as _, anyhow, bail, ensure};
use http::HeaderValue;
use kube::{
    Config,
    config::{AuthInfo, Cluster, Context, Kubeconfig, NamedAuthInfo, NamedCluster, NamedContext},
};
use std::{env, net::IpAddr};

pub fn resolve(flags: &Connection, file: &Kubeconfig) -> anyhow::Result<Config> {
    let context = match given(&flags.context).or(given(&file.current_context)) {
        Some(name) => {
            let found = file.contexts.iter().find(|context| context.name == name);
            found.with_context(|| missing("context", name))?.context.clone().unwrap_or_default()
        }
        None => Context::default(),
    };
    let (cluster, user) = (cluster(flags, file, &context)?, user(flags, file, &context)?);
    let mut config = match given(&cluster.server) {
        Some(_) => from_parts(cluster, user)?,
        None => from_service_account(flags, &user)?,
    };
    if let Some(namespace) = flags.namespace.as_deref().or(given(&context.namespace)) {
        config.default_namespace = namespace.into();
    }
    Ok(config)
}

fn missing(kind: &str, name: &str) -> String {
    format!("the kubeconfig has no {kind} named {}", quote(name))
}

fn cluster(flags: &Connection, file: &Kubeconfig, context: &Context) -> anyhow::Result<Cluster> {
    let name = given(&flags.cluster).unwrap_or(&context.cluster);
    let mut cluster = match file.clusters.iter().find(|cluster| cluster.name == name) {
        Some(found) => found.cluster.clone().unwrap_or_default(),
        None if name.is_empty() || (given(&flags.cluster).is_none() && given(&flags.server).is_some()) => {
            Cluster::default()
        }
        None => bail!(missing("cluster", name)),
    };
    // The name in the file belongs to the server in the file.
    if given(&flags.server).or(given(&flags.tls_server_name)).is_some() {
        cluster.tls_server_name = given(&flags.tls_server_name).map(Into::into);
    }
    cluster.server = given(&flags.server).map(Into::into).or(cluster.server);
    if flags.insecure_skip_tls_verify || given(&flags.certificate_authority).is_some() {
        cluster.insecure_skip_tls_verify = Some(flags.insecure_skip_tls_verify);
        cluster.certificate_authority = given(&flags.certificate_authority).map(Into::into);
        cluster.certificate_authority_data = None;
    }
    Ok(cluster)
}

fn user(flags: &Connection, file: &Kubeconfig, context: &Context) -> anyhow::Result<AuthInfo> {
    let name = given(&flags.user).or(given(&context.user)).unwrap_or_default();
    let mut user = match file.auth_infos.iter().find(|user| user.name == name) {
        Some(found) => found.auth_info.clone().unwrap_or_default(),
        None if given(&flags.user).is_some() => bail!(missing("user", name)),
        None => AuthInfo::default(),
    };
    if let Some(token) = given(&flags.token) {
        ensure!(
            HeaderValue::from_str(token).is_ok(),
            "--token has a character that cannot be sent, such as a line break"
        );
        user.token = Some(token.to_owned().into());
        // kube would prefer some of these to the token.
        (user.token_file, user.auth_provider, user.username, user.password) = Default::default();
    }
    // A plugin is the last resort.
    let has_password = user.username.is_some() && user.password.is_some();
    if has_password || user.token.is_some() || user.token_file.is_some() || user.auth_provider.is_some() {
        user.exec = None;
    }
    user.impersonate = given(&flags.as_user).or(given(&user.impersonate)).map(Into::into);
    if !flags.as_group.is_empty() {
        ensure!(user.impersonate.is_some(), "--as-group needs --as");
        user.impersonate_groups = Some(flags.as_group.clone());
    }
    Ok(user)
}

fn from_parts(mut cluster: Cluster, mut user: AuthInfo) -> anyhow::Result<Config> {
    let server = cluster.server.get_or_insert_default();
    if !server.contains("://") {
        server.insert_str(0, "http://");
    }
    // kubectl sends no credentials without TLS.
    if !server.to_ascii_lowercase().starts_with("https://") {
        let AuthInfo { impersonate, impersonate_uid, impersonate_groups, impersonate_user_extra, .. } = user;
        user = AuthInfo {
            impersonate,
            impersonate_uid,
            impersonate_groups,
            impersonate_user_extra,
            ..AuthInfo::default()
        };
    }
    let (name, has_own_proxy) = (|| String::from("chosen"), given(&cluster.proxy_url).is_some());
    let context = Context { cluster: name(), user: Some(name()), ..Context::default() };
    let chosen = Kubeconfig {
        clusters: vec![NamedCluster { name: name(), cluster: Some(cluster), ..NamedCluster::default() }],
        auth_infos: vec![NamedAuthInfo { name: name(), auth_info: Some(user), ..NamedAuthInfo::default() }],
        contexts: vec![NamedContext { name: name(), context: Some(context), ..NamedContext::default() }],
        current_context: Some(name()),
        ..Kubeconfig::default()
    };
    let mut config =
        Config::try_from(chosen).map_err(|error| anyhow!("cannot use the kubeconfig: {}", first_line(&error)))?;
    // kubectl does not use HTTPS_PROXY for this machine's own address, which to a proxy means another machine.
    let host = config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
    if !has_own_proxy && (host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())) {
        config.proxy_url = None;
    }
    Ok(config)
}

/// For when nothing names a server.
fn from_service_account(flags: &Connection, user: &AuthInfo) -> anyhow::Result<Config> {
    const NO_CLUSTER: &str = "no cluster is chosen: there is no kubeconfig with a current context, and no --server";
    let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
    ensure!(variable("KUBERNETES_SERVICE_HOST").and(variable("KUBERNETES_SERVICE_PORT")).is_some(), NO_CLUSTER);
    ensure!(
        user.impersonate.is_none() && flags.request_timeout.is_none_or(|timeout| timeout.is_zero()),
        "{NO_CLUSTER}. As with kubectl, the Pod's ServiceAccount is not used together with --as or --request-timeout"
    );
    let mut config = Config::incluster().map_err(|error| anyhow!("cannot use the Pod's ServiceAccount: {error}"))?;
    if let Some(namespace) = variable("POD_NAMESPACE") {
        config.default_namespace = namespace;
    }
    if given(&flags.token).is_some() {
        config.auth_info.token = user.token.clone();
        config.auth_info.token_file = None;
    }
    if let Some(file) = given(&flags.certificate_authority) {
        let server = Some(config.cluster_url.to_string());
        let cluster = Cluster { server, certificate_authority: Some(file.into()), ..Cluster::default() };
        config.root_cert = from_parts(cluster, AuthInfo::default())?.root_cert;
        config.root_cert_file = None;
    }
    Ok(config)
}
