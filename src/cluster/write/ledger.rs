//! The ledger: a ConfigMap in refgate's namespace that keeps the evidence about stale nodes over a restart.
//!
//! It has one key for each name that there is something to remember about. Every replica sees the same events, and
//! writes only the keys that its own view has changed, so none needs to lead.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, MERGE_PATCH, METADATA, Path},
            retry::Retry,
            watch,
        },
        read::holders::{Holders, Name},
    },
    model::stale::history::{History, Uid},
};
use futures::{StreamExt, stream};
use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};
use tokio::time::{Instant, interval_at, sleep};
use tracing::warn;

const FORMAT: u32 = 1;
/// A ConfigMap holds 1 MiB. Entries that mark no node only spare Pods a doubt, so they get a smaller share.
const MOST_BYTES: usize = 900 << 10;
const MOST_BYTES_UNMARKED: usize = 256 << 10;
/// Changes that come within this time are written together.
const WRITE_PAUSE: Duration = Duration::from_millis(250);
/// How often everything is compared, which removes what no replica knows of and repairs a ledger that was emptied.
const COMPARE_EVERY: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct Entry {
    v: u32,
    namespace: String,
    object: String,
    history: History,
}

/// The ConfigMap's data.
#[derive(Default, Deserialize)]
struct Contents {
    #[serde(default)]
    data: BTreeMap<String, String>,
}

impl Contents {
    /// Entries of a later format are passed over, and left as they are.
    fn histories(&self) -> BTreeMap<Name, History> {
        let entries = self.data.values().filter_map(|json| serde_json::from_str::<Entry>(json).ok());
        let named = |entry: Entry| Some(((entry.namespace, entry.object.parse().ok()?), entry.history));
        entries.filter(|entry| entry.v == FORMAT).filter_map(named).collect()
    }

    /// The merge patch that stores these histories, and how many of them there was no room for.
    fn changes(&self, wanted: Vec<(Name, Option<History>)>) -> (BTreeMap<String, Option<String>>, usize) {
        let mut bytes: usize = self.data.iter().map(|(key, value)| key.len() + value.len()).sum();
        let (mut changes, mut left_out) = (BTreeMap::new(), 0);
        for ((namespace, data), history) in wanted {
            // A namespace and a name together can be longer than a key may be.
            let key = Uid::of(&format!("{namespace}/{data}")).to_string();
            let room = if history.as_ref().is_some_and(|history| history.marks.is_empty()) {
                MOST_BYTES_UNMARKED
            } else {
                MOST_BYTES
            };
            let entry = history.map(|history| Entry { v: FORMAT, namespace, object: data.to_string(), history });
            let (old, new) = (self.data.get(&key), entry.and_then(|entry| serde_json::to_string(&entry).ok()));
            let [before, after] = [old, new.as_ref()].map(|value| value.map_or(0, |value| key.len() + value.len()));
            if after > before && bytes + after - before > room {
                left_out += 1;
            } else if old != new.as_ref() {
                bytes = bytes + after - before;
                changes.insert(key, new);
            }
        }
        (changes, left_out)
    }
}

pub struct Ledger {
    pub api: Api,
    pub holders: Arc<Holders>,
    pub namespace: String,
    pub name: String,
}

impl Ledger {
    /// Runs for ever. `leaving` ends when this replica is told to stop.
    pub async fn run(self, leaving: impl Future<Output = ()>) {
        let collection = Path::core(Some(&self.namespace), "configmaps");
        let (path, selector) = (collection.clone().join(&self.name), format!("metadata.name={}", self.name));
        let changes = watch::changes(self.api.clone(), collection, Some(selector), METADATA);
        let (mut contents, mut retry) = (Contents::default(), Retry::default());
        // A watch that is refused reports nothing, so the first read does not wait for it.
        let mut changes = stream::once(async {}).chain(changes.map(drop)).boxed();
        let mut comparisons = interval_at(Instant::now() + COMPARE_EVERY, COMPARE_EVERY);
        let (mut leaving, mut is_leaving) = (std::pin::pin!(leaving), false);
        loop {
            tokio::select! {
                biased;
                () = &mut leaving, if !is_leaving => {
                    is_leaving = true;
                    self.holders.to_store.extend(self.holders.names());
                }
                _ = changes.next() => {
                    contents = self.read(&path).await;
                    self.holders.import(contents.histories());
                }
                _ = comparisons.tick() => {
                    self.holders.to_store.extend(contents.histories().into_keys().chain(self.holders.names()));
                }
                names = self.holders.to_store.take() => match self.write(&path, &mut contents, &names, is_leaving).await {
                    Ok(()) => retry.reset(),
                    Err(error) => {
                        warn!(ledger = self.name, %error, "cannot store the evidence about stale nodes; a restart would lose it");
                        // Where it does not exist, the next comparison is soon enough to try again.
                        if !error.is(http::StatusCode::NOT_FOUND) {
                            self.holders.to_store.extend(names);
                        }
                        retry.wait().await;
                    }
                },
            }
        }
    }

    async fn read(&self, path: &Path) -> Contents {
        let mut retry = Retry::default();
        loop {
            match api::optional(self.api.json(Call::get("ledger", path.clone())).await) {
                Ok(contents) => return contents.unwrap_or_default(),
                Err(error) => {
                    warn!(ledger = self.name, %error, "cannot read the ledger, and will try again");
                    self.holders.ledger_failed(error);
                }
            }
            retry.wait().await;
        }
    }

    async fn write(
        &self,
        path: &Path,
        contents: &mut Contents,
        names: &BTreeSet<Name>,
        leaving: bool,
    ) -> Result<(), Error> {
        let wanted = |name: &Name| {
            let history = if self.holders.has_let_go(&name.0) { None } else { self.holders.export(name, leaving)? };
            Some((name.clone(), history))
        };
        let (changes, left_out) = contents.changes(names.iter().filter_map(wanted).collect());
        if left_out > 0 {
            warn!(
                ledger = self.name,
                left_out, "the ledger is full; a restart would lose some evidence about stale nodes"
            );
        }
        if !changes.is_empty() {
            *contents = self
                .api
                .json(Call::write("ledger", Method::PATCH, path.clone(), MERGE_PATCH, &json!({"data": changes})))
                .await?;
            sleep(WRITE_PAUSE).await;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        stale::history::Mark,
        testing::{at, secret},
    };

    const STORED: &str = concat!(
        r#"{"v":1,"namespace":"shop","object":"secret/db","history":{"latest":{"object":{"uid":7,"version":"12","#,
        r#""created":"2026-01-01T00:00:00Z","immutable":true}},"marks":{"n":{"certain":true,"through":"2025-01-01T00:00:00Z"}},"#,
        r#""lingering":{"9":{"node":"n","until":"2026-01-01T00:01:00Z"}}}}"#,
    );

    #[test]
    fn format_1_is_read_whole_and_a_later_format_is_left_alone() {
        let contents = Contents {
            data: [("a".into(), STORED.into()), ("b".into(), STORED.replace(r#""v":1"#, r#""v":2"#))].into(),
        };
        let histories = Vec::from_iter(contents.histories().into_iter().map(|(name, history)| (name, Some(history))));
        let (changes, _) = Contents::default().changes(histories);
        assert_eq!(Vec::from_iter(changes.into_values().flatten()), [STORED]);
    }

    #[test]
    fn a_full_ledger_takes_marks_before_anything_else_and_never_outgrows_a_config_map() {
        let contents = Contents { data: [("filler".into(), "x".repeat(MOST_BYTES - 300))].into() };
        let unmarked = History { latest: Some(crate::model::stale::history::Stored::Nothing), ..History::default() };
        let mut marked = unmarked.clone();
        marked.mark("n", Mark { certain: true, through: at(0) });
        let wanted = [("a", unmarked), ("b", marked.clone()), ("c", marked)]
            .map(|(name, history)| (("n".into(), secret(name)), Some(history)));
        let (changes, left_out) = contents.changes(wanted.into());
        assert!(left_out == 2 && changes.values().flatten().all(|entry| entry.contains("secret/b")), "{changes:?}");
    }
}
