//! One replica of the model, and the news that is on its way to it.

use crate::model::{
    Version,
    stale::{
        copies::Copies,
        history::{History, Incarnation, Mark, Stored},
        holder::Holder,
        sighting::Departure,
    },
    testing::{at, secret},
};
use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

#[derive(Clone)]
pub enum News {
    Pod(Holder, Option<Departure>),
    Listed { pods: Vec<Holder>, version: Version, after_gap: bool },
    Written(Incarnation),
    Deleted(Incarnation),
    Read(Stored),
    Ledger(String),
}

impl News {
    /// The objects come from one watch, and so does the ledger. The Pods also come from lists, which overtake theirs.
    pub const IN_ORDER: [fn(&News) -> bool; 2] = [
        |news| matches!(news, News::Written(_) | News::Deleted(_) | News::Read(_)),
        |news| matches!(news, News::Ledger(_)),
    ];
}

/// It keeps its order, and delivers nothing before `stalled_until`.
#[derive(Default)]
pub struct Watch {
    pub pending: VecDeque<News>,
    pub stalled_until: i64,
}

#[derive(Default)]
pub struct Replica {
    pub copies: Copies,
    pub started: i64,
    pub listed: i64,
    pub pods: Watch,
    pub objects: Watch,
    pub ledger: Watch,
    /// With the second at which each item came.
    pub heard: Vec<(News, i64)>,
}

impl Replica {
    pub fn hearing(news: impl IntoIterator<Item = (News, i64)>) -> Self {
        let mut replica = Self::default();
        for (news, second) in news {
            replica.hear(news, second);
        }
        replica
    }

    pub fn send(&mut self, news: News, second: i64) {
        let watch = match news {
            News::Pod(..) => &mut self.pods,
            News::Ledger(_) => &mut self.ledger,
            _ => &mut self.objects,
        };
        watch.pending.push_back(news);
        self.deliver(second);
    }

    pub fn deliver(&mut self, second: i64) {
        let watches = [&mut self.pods, &mut self.objects, &mut self.ledger];
        let flowing = watches.into_iter().filter(|watch| watch.stalled_until <= second);
        for news in Vec::from_iter(flowing.flat_map(|watch| watch.pending.drain(..))) {
            self.hear(news, second);
        }
    }

    pub fn hear(&mut self, news: News, second: i64) {
        self.heard.push((news.clone(), second));
        let (copies, data, now) = (&mut self.copies, secret("s"), at(second));
        match news {
            News::Pod(holder, departure) => {
                let uid = holder.uid;
                copies.pod_seen(holder, now);
                departure.inspect(|how| copies.pod_left(uid, *how, now));
            }
            News::Listed { pods, version, after_gap } => {
                copies.pods_listed(pods, version, after_gap, now);
                self.listed = second;
            }
            News::Written(object) => copies.object_seen(&data, object, now),
            News::Deleted(object) => {
                if copies.object_deleted(&data, object.clone(), now) {
                    copies.left_caches(&data, &object.version, now);
                }
            }
            News::Read(stored) => copies.object_read(&data, stored, now),
            News::Ledger(json) => copies.import(&data, serde_json::from_str::<History>(&json).unwrap(), now),
        }
    }

    /// The marks at each of these seconds at which there are any.
    pub fn conclusions(&self, seconds: Range<i64>) -> BTreeMap<i64, BTreeMap<String, Mark>> {
        let marks = |second| Some((second, self.copies.export(&secret("s"), false, at(second))?.marks));
        seconds.filter_map(marks).filter(|(_, marks)| !marks.is_empty()).collect()
    }

    /// Whether a Pod has come and gone without a word, of which no list could tell either.
    pub fn has_missed_a_pod(&self) -> bool {
        let has_heard_of = |uid| {
            self.heard.iter().any(|(news, _)| match news {
                News::Pod(holder, _) => holder.uid == uid,
                News::Listed { pods, .. } => pods.iter().any(|holder| holder.uid == uid),
                _ => false,
            })
        };
        self.pods.pending.iter().any(|news| match news {
            News::Pod(holder, Some(_)) => holder.grace_ends.is_some() || !has_heard_of(holder.uid),
            _ => false,
        })
    }
}
