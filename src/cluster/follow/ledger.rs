//! The ledger: a ConfigMap in refgate's namespace that keeps the evidence about stale nodes over a restart.
//!
//! It has one key for each name that there is something to remember about. Every replica sees the same events, and
//! writes only the keys that its own view has changed, so none needs to lead.
//!
//! A namespace whose marks do not all fit gets a key that says so, and a new replica then doubts its nodes.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{self, Call, MERGE_PATCH, METADATA, Path},
            retry::Retry,
            room::Room,
            watch,
        },
        follow::holders::{Holders, NamespacedRef},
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
const OVERFLOW_PREFIX: &str = "overflow.";
const OVERFLOW: &str = r#"{"v":1}"#;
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
    fn histories(&self) -> BTreeMap<NamespacedRef, History> {
        let entries = self.data.values().filter_map(|json| serde_json::from_str::<Entry>(json).ok());
        let named = |entry: Entry| Some(((entry.namespace, entry.object.parse().ok()?), entry.history));
        entries.filter(|entry| entry.v == FORMAT).filter_map(named).collect()
    }

    fn overflowed(&self) -> BTreeSet<String> {
        self.data.keys().filter_map(|key| key.strip_prefix(OVERFLOW_PREFIX)).map(String::from).collect()
    }

    /// The merge patch that stores these histories, and the names whose marks there was no room for.
    fn changes(
        &self,
        wanted: Vec<(NamespacedRef, Option<History>)>,
    ) -> (BTreeMap<String, Option<String>>, BTreeSet<NamespacedRef>) {
        let mut differing = Vec::new();
        for ((namespace, data), history) in wanted {
            // A namespace and a name together can be longer than a key may be.
            let key = Uid::of(&format!("{namespace}/{data}")).to_string();
            let entry = history.map(|history| Entry {
                v: FORMAT,
                namespace: namespace.clone(),
                object: data.to_string(),
                history,
            });
            let new = entry.as_ref().and_then(|entry| serde_json::to_string(entry).ok());
            if self.data.get(&key) != new.as_ref() {
                let size = new.as_ref().map(|json| Size::of(&key, json, entry.as_ref())).unwrap_or_default();
                differing.push(((namespace, data), key, new, size));
            }
        }
        // Most news changes no entry, and what follows parses them all.
        if differing.is_empty() {
            return Default::default();
        }

        let (mut all, mut unmarked) = (Room::of(MOST_BYTES), Room::of(MOST_BYTES_UNMARKED));
        let mut sizes = BTreeMap::new();
        for (key, json) in &self.data {
            let entry = serde_json::from_str::<Entry>(json).ok();
            let size = Size::of(key, json, entry.as_ref());
            let namespace = entry.as_ref().map_or("", |entry| &entry.namespace);
            all.resize(namespace, 0, size.all);
            unmarked.resize(namespace, 0, size.unmarked);
            sizes.insert(key, size);
        }
        let (mut changes, mut left_out) = (BTreeMap::new(), BTreeSet::new());
        for ((namespace, data), key, new, after) in differing {
            let before = sizes.get(&key).copied().unwrap_or_default();
            // An entry that loses its last mark has to be written, or the mark would come back.
            let fits = after.all <= before.all
                || (all.allows(&namespace, before.all, after.all)
                    && unmarked.allows(&namespace, before.unmarked, after.unmarked));
            if !fits {
                left_out.extend((after.unmarked == 0).then_some((namespace, data)));
            } else {
                all.resize(&namespace, before.all, after.all);
                unmarked.resize(&namespace, before.unmarked, after.unmarked);
                changes.insert(key, new);
            }
        }
        (changes, left_out)
    }
}

#[derive(Clone, Copy, Default)]
struct Size {
    all: usize,
    /// The same for an entry that marks no node, and otherwise 0.
    unmarked: usize,
}

impl Size {
    fn of(key: &str, json: &str, entry: Option<&Entry>) -> Self {
        let all = key.len() + json.len();
        Self { all, unmarked: if entry.is_some_and(|entry| entry.history.marks.is_empty()) { all } else { 0 } }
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
        // The namespaces that the next write has every name of.
        let mut compared = BTreeSet::new();
        loop {
            tokio::select! {
                biased;
                () = &mut leaving, if !is_leaving => {
                    is_leaving = true;
                    self.holders.to_store.extend(self.holders.names());
                }
                _ = changes.next() => {
                    contents = self.read(&path).await;
                    self.holders.import(contents.histories(), contents.overflowed());
                }
                _ = comparisons.tick() => {
                    compared = contents.overflowed().into_iter().filter(|name| self.holders.knows_all_of(name)).collect();
                    self.holders.to_store.extend(contents.histories().into_keys().chain(self.holders.names()));
                }
                names = self.holders.to_store.take() => match self.write(&path, &mut contents, &names, std::mem::take(&mut compared), is_leaving).await {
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
        names: &BTreeSet<NamespacedRef>,
        compared: BTreeSet<String>,
        leaving: bool,
    ) -> Result<(), Error> {
        let wanted = |name: &NamespacedRef| {
            let history = if self.holders.has_let_go(&name.0) { None } else { self.holders.export(name, leaving)? };
            Some((name.clone(), history))
        };
        let (mut changes, left_out) = contents.changes(names.iter().filter_map(wanted).collect());
        let overflowing = BTreeSet::from_iter(left_out.into_iter().map(|(namespace, _)| namespace));
        for namespace in overflowing.difference(&contents.overflowed()) {
            warn!(
                ledger = self.name,
                namespace, "the ledger has no room; after a restart this namespace's nodes are in doubt"
            );
            changes.insert(format!("{OVERFLOW_PREFIX}{namespace}"), Some(OVERFLOW.into()));
        }
        changes
            .extend(compared.difference(&overflowing).map(|namespace| (format!("{OVERFLOW_PREFIX}{namespace}"), None)));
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
        testing::{at, from, secret, stored_in_format_1},
    };

    #[test]
    fn format_1_is_read_whole_and_a_later_format_is_left_alone() {
        let mut contents: Contents = from(stored_in_format_1("configmap-refgate-ledger"));
        let stored = contents.data.clone();
        let later = stored.values().next().unwrap().replace(r#""v":1"#, r#""v":2"#).replace("secret/s", "secret/t");
        contents.data.insert("later".into(), later);
        let histories = Vec::from_iter(contents.histories().into_iter().map(|(name, history)| (name, Some(history))));
        let (changes, _) = Contents::default().changes(histories);
        assert_eq!(BTreeMap::from_iter(changes.into_iter().map(|(key, json)| (key, json.unwrap()))), stored);
    }

    /// Stores as many of 10,000 entries as fit, and returns how many did, and how many were reported as left out.
    fn fill(contents: &mut Contents, namespace: &str, is_marked: bool) -> (usize, usize) {
        let mut history = History { latest: Some(crate::model::stale::history::Stored::Nothing), ..History::default() };
        if is_marked {
            history.marks.insert("n".into(), Mark { certain: true, through: at(0) });
        }
        let entry = |index| ((namespace.into(), secret(&format!("{is_marked}{index}"))), Some(history.clone()));
        let (changes, left_out) = contents.changes((0..10_000).map(entry).collect());
        let stored = changes.len();
        contents.data.extend(changes.into_iter().filter_map(|(key, json)| Some((key, json?))));
        (stored, left_out.len())
    }

    #[test]
    fn one_namespace_leaves_room_for_the_others_and_marks_that_do_not_fit_are_reported() {
        let mut contents = Contents::default();
        for (namespace, is_marked) in [("greedy", false), ("greedy", true), ("other", false), ("other", true)] {
            let (stored, left_out) = fill(&mut contents, namespace, is_marked);
            assert!((500..10_000).contains(&stored), "{namespace}, {is_marked}: {stored}");
            assert_eq!(left_out, if is_marked { 10_000 - stored } else { 0 });
        }
        (0..8).for_each(|index| _ = fill(&mut contents, &format!("n{index}"), true));
        assert!(contents.data.iter().map(|(key, json)| key.len() + json.len()).sum::<usize>() <= MOST_BYTES);
    }
}
