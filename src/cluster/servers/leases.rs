//! Counts the API servers by their identity Leases.

use crate::cluster::{
    Api, Error,
    client::{
        api::{self, JSON, Path},
        retry::Retry,
        watch::{self, Bookmark, Change},
    },
};
use futures::{Stream, StreamExt};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use std::{collections::HashMap, time::Duration};

/// A Lease lasts an hour, but a server that is alive renews it every 10 s.
const LAPSES_AFTER: SignedDuration = SignedDuration::from_secs(25);
/// A server that is shutting down may stop renewing its Lease this long before it stops serving.
const LONGEST_DRAIN: SignedDuration = SignedDuration::from_secs(180);

const REFUSAL_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Leases(HashMap<String, Renewal>);

#[derive(Clone)]
struct Renewal {
    /// It changes each time that the server starts.
    holder: String,
    /// By that server's clock, which may differ from the others'.
    time: Timestamp,
    /// By refgate's.
    seen: Timestamp,
}

pub enum News {
    Listed(Vec<Lease>),
    Renewed(Box<Lease>),
    Deleted(String),
    Refused(Error),
}

impl Leases {
    /// Returns whether a server has started that was not known.
    pub fn take(&mut self, news: News, now: Timestamp) -> bool {
        let before = self.clone();
        match news {
            News::Listed(leases) => {
                let renewals: HashMap<_, _> = leases.into_iter().filter_map(|lease| renewal(lease, now)).collect();
                let newest = renewals.values().map(|renewal| renewal.time).max().unwrap_or(now);
                self.0 = renewals;
                for (name, renewal) in &mut self.0 {
                    renewal.seen = match before.0.get(name) {
                        Some(known) if known.time == renewal.time => known.seen,
                        Some(_) => now,
                        None => now.checked_sub(newest.duration_since(renewal.time)).unwrap_or(Timestamp::MIN),
                    };
                }
            }
            News::Renewed(lease) => self.0.extend(renewal(*lease, now)),
            News::Deleted(name) => drop(self.0.remove(&name)),
            News::Refused(_) => self.0.clear(),
        }
        self.0.iter().any(|(name, renewal)| before.0.get(name).is_none_or(|known| known.holder != renewal.holder))
    }

    /// `None` where they cannot be counted.
    pub fn live(&self) -> Option<usize> {
        Some(self.ages().filter(|age| *age < LAPSES_AFTER).count()).filter(|live| *live > 0)
    }

    /// How many have stopped being renewed so lately that their servers may still be draining.
    pub fn lapsed(&self) -> usize {
        self.ages().filter(|age| (LAPSES_AFTER..LONGEST_DRAIN).contains(age)).count()
    }

    /// They count back from the newest renewal, so that no server seems to die while the watch is stalled.
    fn ages(&self) -> impl Iterator<Item = SignedDuration> {
        let newest = self.0.values().map(|renewal| renewal.seen).max().unwrap_or_default();
        self.0.values().map(move |renewal| newest.duration_since(renewal.seen))
    }
}

fn renewal(lease: Lease, seen: Timestamp) -> Option<(String, Renewal)> {
    let spec = lease.spec?;
    Some((lease.metadata.name?, Renewal { holder: spec.holder_identity?, time: spec.renew_time?.0, seen }))
}

fn path() -> Path {
    Path::new("/apis/coordination.k8s.io/v1", Some("kube-system"), "leases")
        .query("labelSelector", "apiserver.kubernetes.io/identity=kube-apiserver")
}

pub async fn list(api: &Api) -> News {
    api.list("list_leases", path(), JSON, Some).await.map_or_else(News::Refused, News::Listed)
}

/// Renewals come only after a whole list, because one Lease alone would pass for a cluster with one server. The only
/// failure that is reported is a refusal.
pub fn watch(api: &Api) -> impl Stream<Item = News> + Send + '_ {
    let bookmark = Bookmark::default();
    watch::try_changes(api.clone(), path(), None, JSON, bookmark.clone()).filter_map(move |change| {
        let bookmark = bookmark.clone();
        async move {
            let news = match change {
                Ok(Change::Gap(_)) => list_until_answered(api).await,
                Ok(Change::Object(object)) if object.deleted => News::Deleted(object.name),
                Ok(Change::Object(object)) => News::Renewed(api::parse(&object.json).ok()?),
                Err(error) => News::Refused(Some(error).filter(is_refusal)?),
            };
            if matches!(news, News::Refused(_)) {
                *bookmark.lock() = None;
                tokio::time::sleep(REFUSAL_PAUSE).await;
            }
            Some(news)
        }
    })
}

fn is_refusal(error: &Error) -> bool {
    error.is(http::StatusCode::FORBIDDEN) || matches!(error, Error::NotServed)
}

async fn list_until_answered(api: &Api) -> News {
    let mut retry = Retry::default();
    loop {
        match list(api).await {
            News::Refused(error) if !is_refusal(&error) => retry.wait().await,
            news => return news,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{at, from};
    use serde_json::json;

    fn lease(name: &str, holder: &str, renewed: i64) -> Lease {
        from(
            json!({"metadata": {"name": name}, "spec": {"holderIdentity": holder, "renewTime": format!("{:.6}", at(renewed))}}),
        )
    }

    #[test]
    fn a_server_is_live_while_it_renews_its_lease_whatever_its_clock_says() {
        let mut leases = Leases::default();
        assert_eq!(leases.live(), None);
        leases.take(News::Listed(vec![lease("a", "1", 0), lease("b", "1", -5), lease("behind", "1", -900)]), at(0));
        assert_eq!((leases.live(), leases.lapsed()), (Some(2), 0));
        assert!(!leases.take(News::Renewed(lease("behind", "1", -890).into()), at(10)));
        assert_eq!(leases.live(), Some(3));
        leases.take(News::Renewed(lease("a", "1", 30).into()), at(30));
        assert_eq!((leases.live(), leases.lapsed()), (Some(2), 1));
    }

    #[test]
    fn a_restart_is_news_and_a_refusal_leaves_the_count_unknown() {
        let mut leases = Leases::default();
        leases.take(News::Listed(vec![lease("a", "1", 0)]), at(0));
        assert!(leases.take(News::Renewed(lease("a", "2", 5).into()), at(5)));

        assert_eq!(leases.live(), Some(1));
        leases.take(
            News::Refused(Error::Refused { code: http::StatusCode::FORBIDDEN, message: None, retry_after: None }),
            at(7),
        );
        assert_eq!(leases.live(), None);
    }
}
