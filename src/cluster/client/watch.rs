//! Watches that never end, and that say when they may have missed something.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, List, METADATA_LIST, OBJECT_BYTES, Path},
            retry::Retry,
        },
    },
    model::Version,
    telemetry::METRICS,
};
use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt, stream};
use http_body_util::BodyExt;
use kube::{Resource, client::Body};
use kube_runtime::watcher::{self, watcher};
use parking_lot::Mutex;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use std::{collections::BTreeMap, fmt::Debug, sync::Arc, time::Duration};
use tokio::time::{Instant, timeout};
use tracing::warn;

pub use kube_runtime::watcher::Event;

/// The server ends each watch after this long, so silence for 5 s more means that the connection is dead.
const WATCH_SECONDS: u32 = 25;
const SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 5);

pub(in crate::cluster) fn config() -> watcher::Config {
    // kube holds a whole page in memory, both as text and parsed.
    watcher::Config::default().timeout(WATCH_SECONDS).page_size(50)
}

/// kube's watcher, with a deadline on its lists and a back-off that also grows while listing fails.
pub(in crate::cluster) fn objects<K>(api: kube::Api<K>, config: watcher::Config) -> impl Stream<Item = Event<K>> + Send
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let start = move || watcher(api.clone(), config.clone()).boxed();
    let state = (start(), start, Retry::default(), Instant::now(), false);
    let mut relists = Relists::new(K::plural(&()).into_owned());
    stream::unfold(state, async |(mut events, start, mut retry, mut failed, mut listing)| {
        loop {
            let next = if listing { timeout(SILENCE, events.next()).await.ok().flatten() } else { events.next().await };
            let error = match next {
                Some(Ok(event)) => {
                    listing = matches!(event, Event::Init | Event::InitApply(_));
                    return Some((event, (events, start, retry, failed, listing)));
                }
                Some(Err(error)) => error.to_string(),
                None => {
                    events = start();
                    Error::TimedOut.to_string()
                }
            };
            warn!(resource = %K::plural(&()), error, "a watch failed, and will be tried again");
            back_off(&mut retry, &mut failed, None).await;
        }
    })
    .inspect(move |event| {
        if matches!(event, Event::InitDone) {
            relists.count();
        }
    })
}

/// Counts the times that a watch had to start afresh. Its first start is not one of them.
struct Relists {
    resource: String,
    has_started: bool,
}

impl Relists {
    fn new(resource: String) -> Self {
        Self { resource, has_started: false }
    }

    fn count(&mut self) {
        let again = std::mem::replace(&mut self.has_started, true);
        METRICS.watch_relists.get_or_create(&[("resource", self.resource.clone())]).inc_by(again.into());
    }
}

/// The delay starts afresh after a quiet spell, since a watch that works may have nothing to deliver.
async fn back_off(retry: &mut Retry, failed: &mut Instant, at_least: Option<Duration>) {
    if failed.elapsed() > SILENCE {
        retry.reset();
    }
    tokio::time::sleep(retry.next_delay().max(at_least.unwrap_or_default())).await;
    *failed = Instant::now();
}

/// All of a small set of objects, again after each change.
pub(in crate::cluster) fn snapshots<K>(api: kube::Api<K>, config: watcher::Config) -> impl Stream<Item = Vec<K>> + Send
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut all = BTreeMap::new();
    objects(api, config).filter_map(move |event| {
        let complete = !matches!(event, Event::Init | Event::InitApply(_));
        match event {
            Event::Init => all.clear(),
            Event::InitApply(object) | Event::Apply(object) => drop(all.insert(object.meta().name.clone(), object)),
            Event::Delete(object) => drop(all.remove(&object.meta().name)),
            Event::InitDone => {}
        }
        std::future::ready(complete.then(|| all.values().cloned().collect()))
    })
}

pub enum Change {
    /// Changes up to this version may have been missed. This is also the first item.
    Gap(Option<Version>),
    Object(Object),
}

pub struct Object {
    pub namespace: String,
    pub name: String,
    pub version: Option<Version>,
    pub deleted: bool,
    pub json: Bytes,
}

/// How far a watch has got. It is empty before the first item, and whenever the next one is going to be a gap.
pub type Bookmark = Arc<Mutex<Option<String>>>;

/// Changes from now on. Unlike kube's watcher it never lists, so it costs the same however many objects there are.
pub(in crate::cluster) fn changes(
    api: Api,
    path: Path,
    selector: Option<String>,
    accept: &'static str,
) -> impl Stream<Item = Change> + Send {
    try_changes(api, path.clone(), selector, accept, Bookmark::default()).filter_map(move |change| {
        let logged = change.inspect_err(|error| warn!(?path, %error, "a watch failed, and will be tried again"));
        std::future::ready(logged.ok())
    })
}

/// The same, for a caller that makes something of the errors. It goes on after one. It keeps the bookmark up to date.
pub(in crate::cluster) fn try_changes(
    api: Api,
    path: Path,
    selector: Option<String>,
    accept: &'static str,
    version: Bookmark,
) -> impl Stream<Item = Result<Change, Error>> + Send {
    let relists = Relists::new(path.resource().into());
    let follower = Follower { api, path, selector, accept, relists, version, body: None, buffer: BytesMut::new() };
    stream::unfold((follower, Retry::default(), Instant::now()), async |(mut follower, mut retry, mut failed)| {
        loop {
            match follower.step().await {
                Ok(Some(change)) => return Some((Ok(change), (follower, retry, failed))),
                Ok(None) => {}
                Err(error) => {
                    follower.body = None;
                    follower.api.contact.send_if_modified(|contact| {
                        contact.broke_a_watch = Some(Instant::now());
                        false
                    });
                    // The version has expired, or the server has never reached it, as after a restore of etcd.
                    let is_unusable = error.is(http::StatusCode::GONE) || error.is(http::StatusCode::GATEWAY_TIMEOUT);
                    if is_unusable || matches!(error, Error::TooLarge | Error::Unparseable(_)) {
                        *follower.version.lock() = None;
                    }
                    back_off(&mut retry, &mut failed, error.retry_after()).await;
                    return Some((Err(error), (follower, retry, failed)));
                }
            }
        }
    })
}

struct Follower {
    api: Api,
    path: Path,
    selector: Option<String>,
    accept: &'static str,
    relists: Relists,
    version: Bookmark,
    body: Option<Body>,
    buffer: BytesMut,
}

impl Follower {
    async fn step(&mut self) -> Result<Option<Change>, Error> {
        let version = self.version.lock().clone();
        let Some(version) = version else {
            // Any answer has the cache's position, so ask for one name. RBAC may allow only the one that is watched.
            let watched = self.selector.as_deref().and_then(|selector| selector.strip_prefix("metadata.name="));
            let path = self.path.clone().named(watched.unwrap_or("refgate-no-such-object")).query("resourceVersion", 0);
            let list: List<serde::de::IgnoredAny> =
                self.api.json(Call::get("start_watch", path).accept(METADATA_LIST)).await?;
            self.relists.count();
            return Ok(Some(Change::Gap(self.version.lock().insert(list.metadata.resource_version).parse().ok())));
        };
        let Some(body) = &mut self.body else {
            let path = self.path.clone().query("watch", true).query("allowWatchBookmarks", true);
            let path = path.query("timeoutSeconds", WATCH_SECONDS).query("resourceVersion", version);
            let call = Call::get("watch", path.query("fieldSelector", self.selector.as_deref().unwrap_or_default()));
            let response =
                timeout(SILENCE, self.api.open(call.accept(self.accept))).await.map_err(|_| Error::TimedOut)??;
            self.body = Some(response.into_body());
            self.buffer = BytesMut::new();
            return Ok(None);
        };
        let mut searched = 0;
        loop {
            if let Some(end) = self.buffer[searched..].iter().position(|byte| *byte == b'\n') {
                let line = self.buffer.split_to(searched + end + 1).freeze();
                return self.event(line);
            }
            searched = self.buffer.len();
            if searched > OBJECT_BYTES {
                return Err(Error::TooLarge);
            }
            let Some(frame) = timeout(SILENCE, body.frame()).await.map_err(|_| Error::TimedOut)? else {
                self.body = None;
                return Ok(None);
            };
            self.buffer.extend(frame.map_err(|error| Error::unreachable(&error))?.into_data());
        }
    }

    fn event(&mut self, line: Bytes) -> Result<Option<Change>, Error> {
        #[derive(Deserialize)]
        struct Line<'a> {
            r#type: &'a str,
            #[serde(borrow)]
            object: &'a RawValue,
        }
        #[derive(Deserialize)]
        struct Described {
            metadata: Meta,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Meta {
            namespace: String,
            name: String,
            resource_version: String,
        }
        let Line { r#type: kind, object } = api::parse(&line)?;
        let json = object.get().as_bytes();
        if kind == "ERROR" {
            #[derive(Deserialize)]
            struct Status {
                code: u16,
            }
            let code = http::StatusCode::from_u16(api::parse::<Status>(json)?.code);
            return Err(Error::Refused {
                code: code.unwrap_or(http::StatusCode::INTERNAL_SERVER_ERROR),
                message: None,
                retry_after: None,
            });
        }
        let Meta { namespace, name, resource_version } = api::parse::<Described>(json)?.metadata;
        let version = resource_version.parse().ok();
        *self.version.lock() = Some(resource_version);
        let (deleted, json) = (kind == "DELETED", line.slice_ref(json));
        Ok((kind != "BOOKMARK").then_some(Change::Object(Object { namespace, name, version, deleted, json })))
    }
}
