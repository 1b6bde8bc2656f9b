//! Other people's webhooks.

use crate::{Cluster, Namespace, Via, merged, reader, until};
use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use std::{
    net::{IpAddr, Ipv4Addr},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};
use tokio::{net::TcpListener, sync::watch};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, pki_types::PrivateKeyDer},
};

const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";

/// What an [`UpdateWebhook`] does with an update.
#[derive(Clone, Copy)]
pub enum Answer {
    Allow,
    /// Says nothing until it is given another answer, or the API server gives up and ignores it.
    Hang,
    Refuse(&'static str),
    /// Refuses with 429, and a `Retry-After` of this many seconds.
    Throttle(u8),
    /// Turns the new object into a JSON Patch.
    Mutate(fn(&Value) -> Value),
}

/// Which updates an [`UpdateWebhook`] is asked about.
#[derive(Clone, Copy)]
pub struct Intercept {
    /// `pods`, `jobs`, or the `/status` of either.
    pub resource: &'static str,
    /// How many webhooks the API server calls, one after another.
    pub webhooks: usize,
    pub timeout_seconds: u8,
}

impl Intercept {
    pub const PODS: Self = Self { resource: "pods", webhooks: 1, timeout_seconds: 10 };
    pub const POD_STATUS: Self = Self { resource: "pods/status", ..Self::PODS };
    pub const JOBS: Self = Self { resource: "jobs", ..Self::PODS };
}

/// Somebody else's webhook on updates. Once it is dropped it allows everything, so a failed test leaves no obstacle.
pub struct UpdateWebhook(Arc<State>);

struct State {
    answer: watch::Sender<Answer>,
    knocks: AtomicUsize,
    calls: AtomicUsize,
    ended: AtomicUsize,
}

impl UpdateWebhook {
    /// It also applies to the calls that hang now.
    pub fn set(&self, answer: Answer) {
        self.0.answer.send_replace(answer);
    }

    pub fn calls(&self) -> usize {
        self.0.calls.load(Ordering::Relaxed)
    }

    /// The calls that it has answered, or that the API server has given up on.
    pub fn ended_calls(&self) -> usize {
        self.0.ended.load(Ordering::Relaxed)
    }

    pub async fn await_calls(&self, count: usize) -> Result<()> {
        until(&format!("{count} calls of the other webhook"), async || Ok((self.calls() >= count).then_some(()))).await
    }
}

impl Drop for UpdateWebhook {
    fn drop(&mut self) {
        self.set(Answer::Allow);
    }
}

impl State {
    async fn review(self: Arc<Self>, request: Value) -> Result<Value> {
        /// A call that the API server gives up on is dropped half-way.
        struct CountOnDrop<'a>(&'a AtomicUsize);
        impl Drop for CountOnDrop<'_> {
            fn drop(&mut self) {
                self.0.fetch_add(1, Ordering::Relaxed);
            }
        }
        if request["resource"]["resource"] == "serviceaccounts" {
            self.knocks.fetch_add(1, Ordering::Relaxed);
            return Ok(json!({}));
        }
        self.calls.fetch_add(1, Ordering::Relaxed);
        let _ends = CountOnDrop(&self.ended);
        let answer = *self.answer.subscribe().wait_for(|answer| !matches!(answer, Answer::Hang)).await?;
        match answer {
            Answer::Allow | Answer::Hang => Ok(json!({})),
            Answer::Refuse(message) => Ok(json!({"allowed": false, "status": {"code": 403, "message": message}})),
            Answer::Throttle(seconds) => {
                Ok(json!({"allowed": false, "status": {"code": 429, "details": {"retryAfterSeconds": seconds}}}))
            }
            Answer::Mutate(patch) => patching(&patch(&request["object"])),
        }
    }
}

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
        let called = Arc::new(AtomicBool::new(false));
        let seen = called.clone();
        let client_config = serve_patches(Ipv4Addr::LOCALHOST.into(), move |pod| {
            seen.store(true, Ordering::Relaxed);
            patch(pod)
        });
        self.register_webhook(namespace, client_config.await?).await?;
        until("the other webhook to be called", async || {
            namespace.dry_run(json!({"spec": reader("s", Via::Env)})).await?;
            Ok(called.load(Ordering::Relaxed).then_some(()))
        })
        .await
    }

    /// Has the API servers send a namespace's new Pods to a webhook. They take a moment to begin.
    pub async fn register_webhook(&self, namespace: &Namespace, client_config: Value) -> Result<()> {
        let webhook = json!({
            "name": "other.example.test",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "reinvocationPolicy": "IfNeeded",
            "clientConfig": client_config,
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
        });
        let configuration = json!({"metadata": {"name": format!("zz-{}", namespace.name)}, "webhooks": [webhook]});
        self.api.post(CONFIGURATIONS, configuration).await.map(drop)
    }

    /// Returns once the API servers call it. Its `failurePolicy` is `Ignore`.
    pub async fn intercept(&self, namespaces: &[&Namespace], what: Intercept, answer: Answer) -> Result<UpdateWebhook> {
        let first = namespaces.first().context("no namespace")?;
        let (knocks, calls, ended) = Default::default();
        let state = Arc::new(State { answer: watch::Sender::new(answer), knocks, calls, ended });
        let served = state.clone();
        let client = serve(Ipv4Addr::LOCALHOST.into(), move |request| served.clone().review(request)).await?;
        let names: Vec<_> = namespaces.iter().map(|namespace| &namespace.name).collect();
        // An update of a ServiceAccount shows that a server calls the webhook, and touches nothing of the test's.
        let resources = [what.resource, "serviceaccounts"];
        let webhook = |index| {
            json!({
                "name": format!("other-{index}.example.test"),
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "failurePolicy": "Ignore",
                "timeoutSeconds": what.timeout_seconds,
                "clientConfig": client,
                "rules": [{"apiGroups": ["", "batch"], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": resources}],
                "namespaceSelector": {"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "In", "values": names}]},
            })
        };
        let webhooks: Vec<_> = (0..what.webhooks).map(webhook).collect();
        self.api.post(CONFIGURATIONS, json!({"metadata": {"generateName": "updates-"}, "webhooks": webhooks})).await?;
        let knock = first.path("serviceaccounts", "default") + "?dryRun=All";
        for server in (0..=usize::from(self.has_nodes())).map(|index| self.server(index)) {
            let before = state.knocks.load(Ordering::Relaxed);
            until("the other webhook to be called", async || {
                server.patch(&knock, json!({"metadata": {"labels": {"knock": "true"}}})).await?;
                Ok((state.knocks.load(Ordering::Relaxed) > before).then_some(()))
            })
            .await?;
        }
        Ok(UpdateWebhook(state))
    }
}

/// Serves `patch`, which turns a new object into a JSON Patch. Returns the webhook's `clientConfig`.
pub async fn serve_patches<F: Future<Output = Result<Value>> + Send>(
    ip: IpAddr,
    patch: impl Fn(Value) -> F + Clone + Send + Sync + 'static,
) -> Result<Value> {
    let review = move |mut request: Value| {
        let patch = patch.clone();
        async move { patching(&patch(request["object"].take()).await?) }
    };
    serve(ip, review).await
}

/// Serves `review`, which turns a request into fields of its response. Returns the webhook's `clientConfig`.
async fn serve<F: Future<Output = Result<Value>> + Send>(
    ip: IpAddr,
    review: impl Fn(Value) -> F + Clone + Send + Sync + 'static,
) -> Result<Value> {
    let identity = rcgen::generate_simple_self_signed([ip.to_string()])?;
    let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
    let config =
        ServerConfig::builder_with_provider(crate::client::provider()).with_safe_default_protocol_versions()?;
    let config = config.with_no_client_auth().with_single_cert(vec![identity.cert.der().clone()], key)?;
    let (acceptor, listener) = (TlsAcceptor::from(Arc::new(config)), TcpListener::bind((ip, 0)).await?);
    let client = json!({"url": format!("https://{}", listener.local_addr()?), "caBundle": bytes(identity.cert.pem())});
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (acceptor, review) = (acceptor.clone(), review.clone());
            tokio::spawn(async move {
                stream.set_nodelay(true)?;
                let service = service_fn(|request| respond(request, review.clone()));
                let stream = TokioIo::new(acceptor.accept(stream).await?);
                anyhow::Ok(http1::Builder::new().serve_connection(stream, service).await?)
            });
        }
    });
    Ok(client)
}

/// Go reads a byte string from an array of numbers as well as from base64.
fn bytes(text: String) -> Value {
    json!(text.into_bytes())
}

/// The fields of a response that applies this JSON Patch.
fn patching(patch: &Value) -> Result<Value> {
    Ok(if patch.as_array().context("a patch is an array")?.is_empty() {
        json!({})
    } else {
        json!({"patchType": "JSONPatch", "patch": bytes(patch.to_string())})
    })
}

async fn respond<F: Future<Output = Result<Value>>>(
    request: http::Request<Incoming>,
    review: impl Fn(Value) -> F,
) -> Result<http::Response<Full<Bytes>>> {
    let mut body: Value = serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
    let allowed = json!({"uid": body["request"]["uid"], "allowed": true});
    let response = merged(allowed, review(body["request"].take()).await?);
    let body =
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}).to_string();
    Ok(http::Response::builder().header("content-type", "application/json").body(Full::new(body.into()))?)
}
