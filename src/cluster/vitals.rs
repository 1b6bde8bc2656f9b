//! Whether this replica can do its work.
//!
//! One request tells nearly all: a consistent list of refgate's own namespace. It fails if the API refuses the replica or
//! is out of its reach, its version shows whether the store has gone back, and its item whether refgate is being removed.

use crate::{
    cluster::{
        Api, Error,
        client::{
            api::{Call, List, METADATA, METADATA_LIST, Metadata, Path},
            barrier::{ReadBarrier, SharedReads},
            watch,
        },
        follow::grants,
    },
    model::{Version, text},
    telemetry::{METRICS, readiness::Readiness},
};
use futures::StreamExt;
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::SetOnce,
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

const PERIOD: Duration = Duration::from_secs(10);
const PERIOD_IN_TROUBLE: Duration = Duration::from_millis(500);
/// A refusal counts only if it comes this many times in a row.
const REFUSALS: usize = 4;
const BETWEEN_REFUSALS: Duration = Duration::from_millis(200);
/// Longer than it takes to find another API server, when one has died.
const LONGEST_SILENCE: Duration = Duration::from_secs(15);
const WATCH_DEADLINE: Duration = Duration::from_secs(5);
/// A watch that stays open for this long is taken to work. A review may be waiting for the answer.
const WATCH_GLANCE: Duration = Duration::from_millis(100);
/// How long a review may wait for a new answer. The chart lets the API server wait for 3 s.
const PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Clone, PartialEq, Eq)]
enum Trouble {
    Refused(String),
    /// No API server has answered since then.
    Silence(Instant),
    /// No watch could be opened since then. An API server refuses them while its caches fill.
    Watchless(Instant, String),
}

pub struct Vitals {
    api: Api,
    namespace: String,
    /// False where refgate has a Role in each namespace, which `Grants` looks after.
    is_cluster_wide: bool,
    readiness: Arc<Readiness>,
    state: Mutex<State>,
    probes: SharedReads<(), ()>,
    has_gone_back: SetOnce<()>,
    is_being_removed: SetOnce<()>,
}

#[derive(Default)]
struct State {
    trouble: Option<Trouble>,
    store: Option<Version>,
    /// When its rights were last found to be complete.
    cleared: Option<Instant>,
    /// When a watch was last found to work.
    watched: Option<Instant>,
}

impl Vitals {
    pub fn new(api: Api, namespace: String, is_cluster_wide: bool, readiness: Arc<Readiness>) -> Self {
        let (state, has_gone_back, is_being_removed) = Default::default();
        let probes = SharedReads::new(1);
        Self { api, namespace, is_cluster_wide, readiness, state, probes, has_gone_back, is_being_removed }
    }

    /// Ends once the store has gone back, as after a restore of etcd. All that the replica knows may then be false.
    pub async fn run(self: &Arc<Self>) {
        let own = Some(format!("metadata.name={}", self.namespace));
        let mut changes = watch::changes(self.api.clone(), Path::core(None, "namespaces"), own, METADATA).boxed();
        let mut failures = self.api.contact.subscribe();
        loop {
            self.probe(ReadBarrier::now()).await;
            if self.has_gone_back.initialized() {
                return;
            }
            sleep(PERIOD_IN_TROUBLE).await;
            if self.state.lock().trouble.is_none() {
                tokio::select! {
                    () = sleep(PERIOD) => {}
                    _ = failures.changed() => {}
                    _ = changes.next() => {}
                    _ = self.has_gone_back.wait() => return,
                }
            }
        }
    }

    /// Ends once refgate's namespace is being deleted.
    pub async fn removal(&self) {
        self.is_being_removed.wait().await;
    }

    pub async fn is_being_removed(self: &Arc<Self>) -> bool {
        let _ = timeout(PATIENCE, self.probe(ReadBarrier::now())).await;
        self.is_being_removed.initialized()
    }

    /// Why a review that arrived at this time must not add a gate. It then gets no answer, so that the failure policy
    /// applies.
    pub async fn objection(self: &Arc<Self>, arrived: Instant) -> Option<String> {
        if self.is_being_removed.initialized() {
            return Some("its namespace is being deleted".into());
        }
        let was_refused = self.api.contact.borrow().refused >= Some(arrived);
        let is_silent = matches!(self.state.lock().trouble, Some(Trouble::Silence(_)));
        if was_refused || (self.cause().is_some() && !is_silent) {
            let _ = timeout(PATIENCE, self.probe(ReadBarrier::at_request(arrived))).await;
        } else if self.cause().is_some() {
            // The probe that is under way may be waiting on a connection that died in an outage.
            let _ = timeout(PATIENCE, self.api.send(Call::get("vitals", Path::root("/version")))).await;
        }
        // Silence alone may be an outage of the whole API, after which the replica should be ready at once. A review
        // shows that the API is up.
        let cause = self.cause();
        self.declare(cause.clone());
        cause
    }

    fn cause(&self) -> Option<String> {
        let answered = self.api.contact.borrow().answered;
        match self.state.lock().trouble.as_ref()? {
            Trouble::Refused(why) => Some(why.clone()),
            Trouble::Watchless(since, why) => {
                (since.elapsed() >= LONGEST_SILENCE).then(|| format!("its watches fail: {why}"))
            }
            Trouble::Silence(since) => {
                let since = answered.map_or(*since, |answered| answered.max(*since));
                (since.elapsed() >= LONGEST_SILENCE).then(|| "it cannot reach the API".into())
            }
        }
    }

    fn declare(&self, impairment: Option<String>) {
        if self.readiness.set_impairment(impairment.clone()) == impairment {
            return;
        }
        match &impairment {
            Some(why) => warn!(why, "this replica cannot work, so it gates nothing and the failure policy applies"),
            None => info!("this replica works again"),
        }
        METRICS.impaired.set(impairment.is_some().into());
    }

    async fn probe(self: &Arc<Self>, barrier: ReadBarrier) {
        let vitals = self.clone();
        let probe = || async move {
            let mut trouble = vitals.ask().await;
            for _ in 1..REFUSALS {
                if matches!(trouble, Some(Trouble::Refused(_))) {
                    sleep(BETWEEN_REFUSALS).await;
                    trouble = vitals.ask().await;
                }
            }
            vitals.note(trouble);
        };
        self.probes.get((), barrier, probe).await
    }

    fn note(&self, trouble: Option<Trouble>) {
        if let Some(silence @ Trouble::Silence(_)) = trouble {
            let earlier = &mut self.state.lock().trouble;
            // After an outage the caches fill, so the watches get their whole time again.
            earlier.take_if(|earlier| matches!(earlier, Trouble::Watchless(..)));
            earlier.get_or_insert(silence);
        } else {
            self.state.lock().trouble = trouble;
            self.declare(self.cause());
        }
    }

    /// A refusal stands until an answer shows otherwise.
    fn refusal(&self) -> Option<Trouble> {
        self.state.lock().trouble.clone().filter(|trouble| matches!(trouble, Trouble::Refused(_)))
    }

    async fn ask(&self) -> Option<Trouble> {
        let began = Instant::now();
        let call = Call::get("vitals", Path::core(None, "namespaces").named(&self.namespace)).accept(METADATA_LIST);
        match self.api.json::<List<Metadata>>(call).await {
            Ok(list) => self.take(list),
            Err(error) if error.is_denial() => return Some(Trouble::Refused(format!("the API refuses it: {error}"))),
            // The version takes no store, so it tells a replica that is cut off from an etcd that has stopped.
            Err(error) if error.is_unanswered() => {
                let version = self.api.send(Call::get("vitals", Path::root("/version"))).await;
                return self.refusal().or(version.err().filter(Error::is_unanswered).map(|_| Trouble::Silence(began)));
            }
            Err(_) => return self.refusal(),
        }
        match self.ask_for_rights(began).await {
            None => self.try_watch(began).await,
            trouble => trouble,
        }
    }

    /// A proxy or a priority level can end watches and let all else through. A replica would then never see the Pods that
    /// it has gated. This also shows a lost right, where the authorizer cannot list them.
    async fn try_watch(&self, began: Instant) -> Option<Trouble> {
        let watched = self.state.lock().watched;
        if self.api.contact.borrow().broke_a_watch <= watched {
            return None;
        }
        let plural = if self.is_cluster_wide { "pods" } else { "namespaces" };
        let path = Path::core(None, plural).named(&self.namespace).query("resourceVersion", 0);
        let call = Call::get("vitals", path.query("watch", true).query("timeoutSeconds", 1)).accept(METADATA);
        if let Err(error) = self.open_watch(call).await {
            let since = match self.state.lock().trouble {
                Some(Trouble::Watchless(since, _)) => since,
                _ => began,
            };
            return Some(Trouble::Watchless(since, error.to_string()));
        }
        self.state.lock().watched = Some(began);
        None
    }

    async fn open_watch(&self, call: Call) -> Result<(), Error> {
        let response = timeout(WATCH_DEADLINE, self.api.open(call)).await.map_err(|_| Error::TimedOut)??;
        match timeout(WATCH_GLANCE, response.into_body().collect_bytes()).await {
            Ok(Err(error)) => Err(Error::unreachable(&error)),
            _ => Ok(()),
        }
    }

    async fn ask_for_rights(&self, began: Instant) -> Option<Trouble> {
        let cleared = self.state.lock().cleared;
        if !self.is_cluster_wide || self.api.contact.borrow().refused <= cleared {
            return None;
        }
        let Some(missing) = grants::surely_missing(&self.api, &self.namespace).await else { return self.refusal() };
        if missing.is_empty() {
            self.state.lock().cleared = Some(began);
            return None;
        }
        Some(Trouble::Refused(format!("it may not {}", text::some_of(missing, 5, ", "))))
    }

    fn take(&self, list: List<Metadata>) {
        if list.items.iter().flatten().any(|own| own.metadata.deletion_timestamp.is_some()) {
            let _ = self.is_being_removed.set(());
        }
        let Ok(version) = list.metadata.resource_version.parse::<Version>() else { return };
        if self.state.lock().store.replace(version.clone()) > Some(version) {
            let _ = self.has_gone_back.set(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_outage_is_not_held_against_the_watches() {
        let config = kube::Config::new("http://127.0.0.1:1".parse().unwrap());
        let vitals = Vitals::new(Api::connect(config).unwrap(), "n".into(), true, Arc::default());
        vitals.note(Some(Trouble::Watchless(Instant::now(), "cut".into())));
        vitals.note(Some(Trouble::Silence(Instant::now())));
        sleep(LONGEST_SILENCE).await;
        assert_eq!(vitals.cause().as_deref(), Some("it cannot reach the API"));
    }
}
