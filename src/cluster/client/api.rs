//! Requests with a deadline and a size limit, and errors that cannot hold a Secret's value.
//!
//! kube's typed calls have neither limit, retry for minutes, and quote a response that they cannot parse.

use crate::{
    cluster::client::{
        clock::Clock,
        link::Link,
        plugin::Plugin,
        short_watch,
        throttle::{self, Throttle},
    },
    model::{
        Version,
        needs::catalog::Served,
        text,
        wire::{Unparseable, meta::Meta},
    },
    telemetry::METRICS,
};
use bytes::Bytes;
use http::{HeaderValue, Method, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{fmt::Write, sync::Arc, time::Duration};
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};
use tower::{BoxError, ServiceBuilder};

pub const JSON: &str = "application/json";
pub const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
pub const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
pub const MERGE_PATCH: &str = "application/merge-patch+json";
pub const JSON_PATCH: &str = "application/json-patch+json";

/// A probe of a cache that is behind takes 3 s to say so.
const READ_DEADLINE: Duration = Duration::from_secs(5);
/// Other people's webhooks can make a write slow. The API server itself gives up on one after 34 s, so with this
/// deadline refgate never abandons a write that could still succeed.
const WRITE_DEADLINE: Duration = Duration::from_secs(40);
const PAGE_DEADLINE: Duration = Duration::from_secs(15);
/// An object is at most 1.5 MiB in etcd, and JSON's escapes can make that six times as large.
pub const OBJECT_BYTES: usize = 10 << 20;
/// The largest Secret takes this much. Larger answers are read two at a time.
const USUAL_BYTES: usize = 3 << 19;
const PAGE_BYTES: usize = 32 << 20;
const PAGE_ITEMS: usize = 200;
/// How often a command repeats a request that was refused with `Retry-After`, as in client-go.
const COMMAND_RETRIES: usize = 10;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach the API server: {0}")]
    Unreachable(String),
    #[error("the API server did not answer in time")]
    TimedOut,
    #[error("the API server answered {code}{}", message.as_ref().map(|text| format!(": {text}")).unwrap_or_default())]
    Refused { code: StatusCode, message: Option<String>, retry_after: Option<Duration> },
    /// A 404 for the resource as a whole, which says nothing about any object.
    #[error("the API server does not serve this resource")]
    NotServed,
    #[error("the API server's answer is too large")]
    TooLarge,
    #[error("refgate has no room for more keys of this namespace's Secrets and ConfigMaps")]
    NoRoom,
    #[error("the API server's answer is {0}")]
    Unparseable(String),
}

impl Error {
    pub fn is(&self, status: StatusCode) -> bool {
        matches!(self, Error::Refused { code, .. } if *code == status)
    }

    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Error::Refused { retry_after, .. } => *retry_after,
            _ => None,
        }
    }

    pub fn is_unanswered(&self) -> bool {
        matches!(self, Error::Unreachable(_) | Error::TimedOut)
    }

    /// Whether the API does not know the caller, or does not let it.
    pub fn is_denial(&self) -> bool {
        self.is(StatusCode::UNAUTHORIZED) || self.is(StatusCode::FORBIDDEN)
    }

    /// Whether the API itself is out of order. Any other refusal shows that it works for others.
    pub fn is_outage(&self) -> bool {
        self.is_unanswered() || matches!(self, Error::Refused { code, .. } if code.is_server_error())
    }

    pub(in crate::cluster) fn without_version() -> Self {
        Error::Unparseable("without a resourceVersion".into())
    }

    pub(in crate::cluster) fn unreachable(error: &(dyn std::error::Error + 'static)) -> Self {
        let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        Error::Unreachable(text::printable(&text::shorten(&root.to_string(), 512)))
    }
}

impl From<Unparseable> for Error {
    fn from(error: Unparseable) -> Self {
        Error::Unparseable(error.to_string())
    }
}

pub fn parse<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, Error> {
    Ok(serde_json::from_slice(json).map_err(Unparseable::from)?)
}

/// Turns "not found" into `None`.
pub fn optional<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.is(StatusCode::NOT_FOUND) => Ok(None),
        other => other.map(Some),
    }
}

/// A URL path and query. Everything but the prefix is percent-encoded, so users' text stays one component.
#[derive(Clone, Debug)]
pub struct Path {
    text: String,
    namespace: Option<String>,
    /// The API's messages about a Secret can quote its data, so they are not passed on.
    is_secret: bool,
}

impl Path {
    /// `prefix` is a group and version, such as `/api/v1`. Without a namespace it is every namespace, or none.
    pub fn new(prefix: &'static str, namespace: Option<&str>, plural: &str) -> Self {
        Self::root(prefix).within(namespace, plural)
    }

    pub fn core(namespace: Option<&str>, plural: &str) -> Self {
        Self::new("/api/v1", namespace, plural)
    }

    /// A resource that discovery has told of.
    pub fn served(Served { of, version, .. }: &Served, namespace: Option<&str>) -> Self {
        let group = if of.group.is_empty() { Self::root("/api") } else { Self::root("/apis").join(&of.group) };
        group.join(version).within(namespace.filter(|_| of.namespaced), &of.plural)
    }

    pub fn root(prefix: &'static str) -> Self {
        Self { text: prefix.into(), namespace: None, is_secret: false }
    }

    fn within(self, namespace: Option<&str>, plural: &str) -> Self {
        let root = Self { is_secret: plural == "secrets", namespace: namespace.map(Into::into), ..self };
        namespace.map_or(root.clone(), |namespace| root.join("namespaces").join(namespace)).join(plural)
    }

    pub fn webhook_configurations() -> Self {
        Self::new("/apis/admissionregistration.k8s.io/v1", None, "mutatingwebhookconfigurations")
    }

    pub fn deployment(namespace: &str, name: &str) -> Self {
        Self::new("/apis/apps/v1", Some(namespace), "deployments").join(name)
    }

    /// The last component of the path to a collection.
    pub fn resource(&self) -> &str {
        self.text.split('?').next().and_then(|path| path.rsplit('/').next()).unwrap_or_default()
    }

    pub fn join(mut self, component: &str) -> Self {
        self.text.push('/');
        self.push_encoded(component)
    }

    pub fn query(mut self, name: &'static str, value: impl ToString) -> Self {
        let separator = if self.text.contains('?') { "&" } else { "?" };
        self.text.extend([separator, name, "="]);
        self.push_encoded(&value.to_string())
    }

    pub fn named(self, name: &str) -> Self {
        self.query("fieldSelector", format_args!("metadata.name={name}"))
    }

    fn push_encoded(mut self, text: &str) -> Self {
        for byte in text.bytes() {
            if byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte) {
                self.text.push(byte.into());
            } else {
                let _ = write!(self.text, "%{byte:02X}");
            }
        }
        self
    }
}

#[derive(Clone)]
pub struct Call {
    /// A metric label.
    operation: &'static str,
    method: Method,
    path: Path,
    accept: &'static str,
    body: Option<(&'static str, Bytes)>,
    etag: Option<HeaderValue>,
    deadline: Duration,
    limit: usize,
}

impl Call {
    pub fn get(operation: &'static str, path: Path) -> Self {
        Self {
            operation,
            method: Method::GET,
            path,
            accept: JSON,
            body: None,
            etag: None,

            deadline: READ_DEADLINE,
            limit: OBJECT_BYTES,
        }
    }

    pub fn post(operation: &'static str, path: Path, body: &impl Serialize) -> Self {
        Self::write(operation, Method::POST, path, JSON, body)
    }

    pub fn write(
        operation: &'static str,
        method: Method,
        path: Path,
        content_type: &'static str,
        body: &impl Serialize,
    ) -> Self {
        let body = Some((content_type, serde_json::to_vec(body).unwrap_or_default().into()));
        Self { method, body, deadline: WRITE_DEADLINE, ..Self::get(operation, path) }
    }

    pub fn accept(self, accept: &'static str) -> Self {
        Self { accept, ..self }
    }

    /// The answer is then a refusal with 304, unless there is something new.
    pub fn unless(self, etag: Option<HeaderValue>) -> Self {
        Self { etag, ..self }
    }

    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }
}

#[derive(Deserialize)]
pub struct Metadata {
    #[serde(with = "Meta")]
    pub metadata: ObjectMeta,
}

#[derive(Deserialize)]
pub struct List<T> {
    pub metadata: ListMeta,
    pub items: Option<Vec<T>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListMeta {
    #[serde(default)]
    pub resource_version: String,
    #[serde(default, rename = "continue")]
    pub next: String,
}

/// When the API last did each. Its watchers are told of a request that is denied or that finds no server.
#[derive(Clone, Copy, Default)]
pub struct Contact {
    pub answered: Option<Instant>,
    pub refused: Option<Instant>,
    pub broke_a_watch: Option<Instant>,
}

#[derive(Clone)]
pub struct Api {
    client: Client,
    pub clock: Clock,
    pub throttle: Throttle,
    pub contact: watch::Sender<Contact>,
    /// Where this is set, every request goes over it.
    link: Option<Link>,
    plugin: Option<Arc<Plugin>>,
    retries: usize,
    deadline: Option<Duration>,
}

impl Api {
    /// For a command. It leaves a `config` that has no credential plugin, for [`Api::connect_too`]. A `deadline` takes the
    /// place of each call's own.
    ///
    /// A command waits, and tries again, when the server asks for that. The webhook has no time to, and the controller has
    /// a back-off of its own.
    pub fn log_in(config: &mut Config, deadline: Option<Duration>) -> anyhow::Result<Self> {
        let plugin = Plugin::take_from(&mut config.auth_info)?.map(Arc::new);
        Ok(Self { deadline, retries: COMMAND_RETRIES, ..Self::connect(config.clone())?.with_plugin(plugin) })
    }

    /// A client for another address, which shares this one's credential plugin.
    pub(in crate::cluster) fn connect_too(&self, config: Config) -> Result<Self, kube::Error> {
        Ok(Self::connect(config)?.with_plugin(self.plugin.clone()))
    }

    fn with_plugin(self, plugin: Option<Arc<Plugin>>) -> Self {
        let Some(plugin) = plugin else { return self };
        Self { client: plugin.clone().authorize(self.client), plugin: Some(plugin), ..self }
    }

    pub fn connect(mut config: Config) -> Result<Self, kube::Error> {
        config.default_retry = false;
        if config.proxy_url.is_some() {
            return Ok(Self::new(config.try_into()?));
        }
        // kube's own connector sets none of these. They find a connection that has died in about 10 s.
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(READ_DEADLINE));
        tcp.set_keepalive(Some(Duration::from_secs(4)));
        tcp.set_keepalive_interval(Some(Duration::from_secs(2)));
        tcp.set_keepalive_retries(Some(3));
        let https = config.rustls_https_connector_with_connector(tcp)?;
        let mut pool = legacy::Client::builder(TokioExecutor::new());
        let pool = pool.pool_timer(TokioTimer::new()).pool_max_idle_per_host(64).build::<_, Body>(https);
        let send = move |mut request: http::Request<Body>| {
            let (pool, link) = (pool.clone(), request.extensions_mut().remove::<Link>());
            async move {
                let is_watch = short_watch::is_watch(request.uri());
                let response = match link {
                    Some(link) => link.send(request).await?,
                    None => pool.request(request).await?,
                };
                Ok::<_, BoxError>(short_watch::guard(response, is_watch))
            }
        };
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .service_fn(send);
        Ok(Self::new(Client::new(service, config.default_namespace)))
    }

    fn new(client: Client) -> Self {
        let clock = Clock::starting_at(Timestamp::now());
        Self {
            client,
            clock,
            throttle: Throttle::default(),
            contact: watch::Sender::default(),
            link: None,
            plugin: None,
            retries: 0,
            deadline: None,
        }
    }

    /// The same credentials, over one connection.
    pub(in crate::cluster) fn over(&self, link: Link) -> Self {
        Self { link: Some(link), ..self.clone() }
    }

    /// False once the connection of [`Api::over`] has ended.
    pub(in crate::cluster) fn is_open(&self) -> bool {
        self.link.as_ref().is_none_or(Link::is_open)
    }

    pub(in crate::cluster) fn client(&self) -> Client {
        self.client.clone()
    }

    /// A successful response whose body has not been read. The caller sets the limits.
    pub(in crate::cluster) async fn open(&self, call: Call) -> Result<Response<Body>, Error> {
        let about_secrets = call.path.is_secret;
        let mut request = http::Request::builder().method(call.method).uri(call.path.text);
        request = request
            .header(header::ACCEPT, call.accept)
            .header(header::USER_AGENT, concat!("refgate/", env!("CARGO_PKG_VERSION")));
        if let Some(link) = &self.link {
            request = request.extension(link.clone());
        }
        if let Some(etag) = call.etag {
            request = request.header(header::IF_NONE_MATCH, etag);
        }
        if let Some((content_type, _)) = call.body {
            request = request.header(header::CONTENT_TYPE, content_type);
        }
        let request = request
            .body(call.body.map_or(Body::empty(), |(_, body)| body.into()))
            .map_err(|error| Error::unreachable(&error))?;
        let sent = Instant::now();
        let response = self.client.send(request).await.inspect_err(|_| self.contact.send_modify(|_| {}));
        let response = response.map_err(|error| Error::unreachable(&error))?;
        self.contact.send_if_modified(|contact| {
            contact.answered = Some(Instant::now());
            false
        });
        if let Some(date) =
            response.headers().get(header::DATE).and_then(|date| DateTimeParser::new().parse_timestamp(date).ok())
        {
            self.clock.correct(date, sent);
        }
        let code = response.status();
        if code.is_success() {
            return Ok(response);
        }
        let retry_after = throttle::retry_after(code, response.headers());
        if let Some((namespace, delay)) = call.path.namespace.zip(retry_after) {
            self.throttle.note(namespace, delay);
        }
        let body = collect(response.into_body(), OBJECT_BYTES).await.unwrap_or_default();
        let error = refusal(code, &body, about_secrets, retry_after);
        if error.is_denial() {
            self.contact.send_modify(|contact| contact.refused = Some(Instant::now()));
        }
        Err(error)
    }

    pub async fn respond(&self, call: Call) -> Result<Response<Bytes>, Error> {
        for _ in 0..self.retries {
            let result = self.attempt(call.clone()).await;
            match result.as_ref().err().and_then(Error::retry_after) {
                Some(delay) => tokio::time::sleep(delay).await,
                None => return result,
            }
        }
        self.attempt(call).await
    }

    async fn attempt(&self, call: Call) -> Result<Response<Bytes>, Error> {
        let (operation, deadline, limit) = (call.operation, self.deadline.unwrap_or(call.deadline), call.limit);
        let exchange = async {
            let (head, body) = self.open(call).await?.into_parts();
            Ok(Response::from_parts(head, collect(body, limit).await?))
        };
        let result = tokio::time::timeout(deadline, exchange).await.unwrap_or(Err(Error::TimedOut));
        let outcome = match &result {
            Ok(_) => "ok",
            Err(error) if error.is(StatusCode::NOT_MODIFIED) => "ok",
            Err(error) if error.is(StatusCode::NOT_FOUND) => "not_found",
            Err(error) if error.is(StatusCode::CONFLICT) => "conflict",
            Err(error) if error.is_unanswered() => "unanswered",
            Err(_) => "error",
        };
        METRICS.api_requests.get_or_create(&[("operation", operation), ("outcome", outcome)]).inc();
        result
    }

    pub async fn send(&self, call: Call) -> Result<Bytes, Error> {
        self.respond(call).await.map(Response::into_body)
    }

    pub async fn json<T: DeserializeOwned>(&self, call: Call) -> Result<T, Error> {
        parse(&self.send(call).await?)
    }

    /// A consistent list, a page at a time, of which only what `keep` returns stays in memory.
    pub async fn list<T: DeserializeOwned, U>(
        &self,
        operation: &'static str,
        path: Path,
        accept: &'static str,
        keep: impl FnMut(T) -> Option<U>,
    ) -> Result<Vec<U>, Error> {
        Ok(self.list_with_version(operation, path, accept, keep).await?.0)
    }

    pub async fn list_with_version<T: DeserializeOwned, U>(
        &self,
        operation: &'static str,
        path: Path,
        accept: &'static str,
        mut keep: impl FnMut(T) -> Option<U>,
    ) -> Result<(Vec<U>, Option<Version>), Error> {
        let (mut kept, mut next, mut size) = (Vec::new(), String::new(), PAGE_ITEMS);
        loop {
            let path = path.clone().query("limit", size).query("continue", &next);
            let call = Call::get(operation, path).accept(accept).deadline(PAGE_DEADLINE).limit(PAGE_BYTES);
            let page = match self.send(call).await {
                Err(Error::TooLarge) if size > 1 => {
                    size = size.div_ceil(8);
                    continue;
                }
                other => other?,
            };
            let list: List<&serde_json::value::RawValue> = parse(&page)?;
            for item in list.items.into_iter().flatten() {
                kept.extend(keep(parse(item.get().as_bytes())?));
            }
            next = list.metadata.next;
            if next.is_empty() {
                return Ok((kept, list.metadata.resource_version.parse().ok()));
            }
        }
    }
}

fn refusal(code: StatusCode, body: &[u8], about_secrets: bool, retry_after: Option<Duration>) -> Error {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Status {
        message: Option<String>,
        details: Details,
    }
    #[derive(Default, Deserialize)]
    struct Details {
        name: Option<String>,
    }
    let Status { message, details } = parse(body).unwrap_or_default();
    // A webhook can refuse a write with any code, and its text is worth keeping.
    let is_generic =
        message.as_ref().is_none_or(|text| text.starts_with("the server could not find the requested resource"));
    if code == StatusCode::NOT_FOUND && details.name.is_none() && is_generic {
        return Error::NotServed;
    }
    let message = message.filter(|_| !about_secrets).map(|message| text::printable(&text::shorten(&message, 1024)));
    Error::Refused { code, message, retry_after }
}

async fn collect(mut body: Body, limit: usize) -> Result<Bytes, Error> {
    static LARGE_ANSWERS: Semaphore = Semaphore::const_new(2);
    let (mut parts, mut length, mut turn) = (Vec::new(), 0, None);
    while let Some(frame) = body.frame().await {
        let part = frame.map_err(|error| Error::unreachable(&error))?.into_data().unwrap_or_default();
        length += part.len();
        if length > limit {
            return Err(Error::TooLarge);
        }
        if length > USUAL_BYTES && turn.is_none() {
            turn = Some(LARGE_ANSWERS.acquire().await);
        }
        parts.push(part);
    }
    Ok(if let [only] = &parts[..] { only.clone() } else { parts.concat().into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_text_stays_one_component() {
        let path = Path::core(Some("a/b"), "pods").join("x?watch=1#").named("y&z");
        assert_eq!(path.text, "/api/v1/namespaces/a%2Fb/pods/x%3Fwatch%3D1%23?fieldSelector=metadata.name%3Dy%26z");
    }

    #[test]
    fn only_the_resource_says_whether_a_path_is_about_secrets() {
        assert!(Path::core(Some("shop"), "secrets").join("db").is_secret);
        assert!(!Path::core(Some("secrets-prod"), "pods").join("secrets").is_secret);
    }

    #[test]
    fn a_resource_that_is_not_served_is_not_an_absent_object() {
        let read = |body: &str| optional::<()>(Err(refusal(StatusCode::NOT_FOUND, body.as_bytes(), false, None)));
        assert!(matches!(read(r#"{"message": "jobs \"a\" not found", "details": {"name": "a"}}"#), Ok(None)));
        for body in
            ["404 page not found", r#"{"message": "the server could not find the requested resource", "details": {}}"#]
        {
            assert!(matches!(read(body), Err(Error::NotServed)), "{body}");
        }
    }
}
