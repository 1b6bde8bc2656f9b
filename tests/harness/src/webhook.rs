//! Somebody else's mutating webhook, on loopback.

use crate::{Cluster, Namespace, Via, reader, until};
use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};
use tokio::net::TcpListener;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, pki_types::PrivateKeyDer},
};

impl Cluster {
    /// Has `patch` turn each new Pod in a namespace into a JSON Patch. It runs after refgate, and again if need be.
    pub async fn add_webhook(&self, namespace: &Namespace, patch: fn(&Value) -> Value) -> Result<()> {
        self.add_async_webhook(namespace, move |pod| std::future::ready(Ok(patch(&pod)))).await
    }

    pub async fn add_async_webhook<F: Future<Output = Result<Value>> + Send>(
        &self,
        namespace: &Namespace,
        patch: impl Fn(Value) -> F + Clone + Send + Sync + 'static,
    ) -> Result<()> {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
        let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
        let config =
            ServerConfig::builder_with_provider(crate::client::provider()).with_safe_default_protocol_versions()?;
        let acceptor = TlsAcceptor::from(Arc::new(
            config.with_no_client_auth().with_single_cert(vec![identity.cert.der().clone()], key)?,
        ));
        let (listener, called) = (TcpListener::bind("127.0.0.1:0").await?, Arc::new(AtomicBool::new(false)));
        let webhook = json!({
            "name": "other.example.test",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "reinvocationPolicy": "IfNeeded",
            "clientConfig": {"url": format!("https://{}", listener.local_addr()?), "caBundle": bytes(identity.cert.pem())},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
        });
        let seen = called.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (acceptor, seen, patch) = (acceptor.clone(), seen.clone(), patch.clone());
                tokio::spawn(async move {
                    stream.set_nodelay(true)?;
                    let service = service_fn(|request| {
                        seen.store(true, Ordering::Relaxed);
                        answer(request, patch.clone())
                    });
                    anyhow::Ok(
                        http1::Builder::new()
                            .serve_connection(TokioIo::new(acceptor.accept(stream).await?), service)
                            .await?,
                    )
                });
            }
        });
        let configuration = json!({"metadata": {"name": format!("zz-{}", namespace.name)}, "webhooks": [webhook]});
        self.api.post("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations", configuration).await?;
        until("the other webhook to be called", async || {
            namespace.dry_run(json!({"spec": reader("s", Via::Env)})).await?;
            Ok(called.load(Ordering::Relaxed).then_some(()))
        })
        .await
    }
}

/// Go reads a byte string from an array of numbers as well as from base64.
fn bytes(text: String) -> Value {
    json!(text.into_bytes())
}

async fn answer<F: Future<Output = Result<Value>>>(
    request: http::Request<Incoming>,
    patch: impl Fn(Value) -> F,
) -> Result<http::Response<Full<Bytes>>> {
    let mut review: Value = serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
    let mut response = json!({"uid": review["request"]["uid"], "allowed": true});
    let patch = patch(review["request"]["object"].take()).await?;
    if !patch.as_array().context("a patch is an array")?.is_empty() {
        response["patchType"] = json!("JSONPatch");
        response["patch"] = bytes(patch.to_string());
    }
    let body =
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}).to_string();
    Ok(http::Response::builder().header("content-type", "application/json").body(Full::new(body.into()))?)
}
