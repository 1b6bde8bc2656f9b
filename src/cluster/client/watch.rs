//! Watches that never end. They only wake things up: no decision rests on what they have not delivered.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, List, METADATA_LIST, OBJECT_BYTES, Path},
            retry::Retry,
        },
    },
    model::{Kind, Version},
};
use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt, stream};
use http_body_util::BodyExt;
use kube::{Resource, client::Body};
use kube_runtime::watcher::{self, watcher};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use std::{collections::BTreeMap, fmt::Debug, time::Duration};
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
            back_off(&mut retry, &mut failed).await;
        }
    })
}

/// The delay starts afresh after a quiet spell, since a watch that works may have nothing to deliver.
async fn back_off(retry: &mut Retry, failed: &mut Instant) {
    if failed.elapsed() > SILENCE {
        retry.reset();
    }
    retry.wait().await;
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
    /// Changes up to now may have been missed. This is also the first item.
    Gap,
    Object {
        namespace: String,
        name: String,
        version: Option<Version>,
        /// The JSON of the object, if it was deleted.
        deleted: Option<Bytes>,
    },
}

/// Changes from now on. Unlike kube's watcher it never lists, so it costs the same however many objects there are.
pub(in crate::cluster) fn changes(
    api: Api,
    path: Path,
    selector: Option<String>,
    accept: &'static str,
) -> impl Stream<Item = Change> + Send {
    let follower = Follower { api, path, selector, accept, version: None, body: None, buffer: BytesMut::new() };
    stream::unfold((follower, Retry::default(), Instant::now()), async |(mut follower, mut retry, mut failed)| {
        loop {
            match follower.step().await {
                Ok(Some(change)) => return Some((change, (follower, retry, failed))),
                Ok(None) => {}
                Err(error) => {
                    warn!(path = ?follower.path, %error, "a watch failed, and will be tried again");
                    follower.body = None;
                    if matches!(error, Error::TooLarge | Error::Unparseable(_)) || error.is(http::StatusCode::GONE) {
                        follower.version = None;
                    }
                    back_off(&mut retry, &mut failed).await;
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
    version: Option<String>,
    body: Option<Body>,
    buffer: BytesMut,
}

impl Follower {
    async fn step(&mut self) -> Result<Option<Change>, Error> {
        let Some(version) = &self.version else {
            // Any answer has the cache's position, so ask for one name. RBAC may allow only the one that is watched.
            let watched = self.selector.as_deref().and_then(|selector| selector.strip_prefix("metadata.name="));
            let path = self.path.clone().named(watched.unwrap_or("refgate-no-such-object")).query("resourceVersion", 0);
            let list: List<serde::de::IgnoredAny> =
                self.api.json(Call::get("start_watch", path).accept(METADATA_LIST)).await?;
            self.version = Some(list.metadata.resource_version);
            return Ok(Some(Change::Gap));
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
        struct Object {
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
        if kind == "ERROR" {
            return Err(Error::Refused { code: http::StatusCode::GONE, message: None });
        }
        let json = object.get().as_bytes();
        let Meta { namespace, name, resource_version } = api::parse::<Object>(json)?.metadata;
        let version = resource_version.parse().ok();
        self.version = Some(resource_version);
        let deleted = (kind == "DELETED").then(|| line.slice_ref(json));
        Ok((kind != "BOOKMARK").then_some(Change::Object { namespace, name, version, deleted }))
    }
}

/// Changes to every Secret, or to every ConfigMap.
pub fn object_changes(api: &Api, kind: Kind) -> impl Stream<Item = Change> + Send + use<> {
    changes(api.clone(), Path::core(None, kind.plural()), None, api::METADATA)
}
