//! The watches that a check relies on. `serve` runs them for the webhook and the controller alike.

use super::Checker;
use crate::{
    cluster::{
        client::{scoped::Scoped, watch::Object},
        scope::{Notice, Scope},
    },
    model::{DataRef, Kind, verdict::decide::Wake},
};
use futures::StreamExt;
use std::sync::Arc;
use tokio::sync::mpsc::Sender;

impl Checker {
    /// Sends word of all that a held Pod may be waiting for. It ends only if a watch has panicked.
    pub async fn follow(self: Arc<Self>, notices: Sender<Notice>) {
        self.namespaces.started().await;
        tokio::select! {
            () = self.follow_data(Kind::Secret, &notices) => {}
            () = self.follow_data(Kind::ConfigMap, &notices) => {}
            () = self.resources.clone().follow(self.namespaces.following(), notices.clone()) => {}
            () = self.follow_caches(&notices) => {}
            () = self.follow_nodes(&notices) => {}
            () = self.follow_copies(&notices) => {}
            () = self.downtime.follow() => {}
        }
    }

    async fn follow_data(&self, kind: Kind, notices: &Sender<Notice>) {
        let mut changes = self.store.changes(self.namespaces.following(), kind).boxed();
        while let Some(change) = changes.next().await {
            self.holders.object_changed(&self.servers, kind, &change);
            match change {
                Scoped::Gap(names, _) => drop(notices.send(Notice::Gap(Scope::covering(&names))).await),
                Scoped::Object(Object { namespace, name, version, deleted, .. }) => {
                    let data = DataRef::new(kind, name);
                    if deleted && let Some(version) = version {
                        self.store.note_deleted(&namespace, &data, version);
                    }
                    let _ = notices.send(Notice::Changed { namespace, wake: Wake::Data(data) }).await;
                }
                Scoped::Failed(_, error) => {
                    tracing::warn!(resource = kind.plural(), %error, "a watch failed, and will be tried again");
                }
                Scoped::Ended(_) => {}
            }
        }
    }

    async fn follow_caches(&self, notices: &Sender<Notice>) {
        let mut progress = self.servers.progress();
        while progress.changed().await.is_ok() {
            let _ = notices.send(Notice::CacheAdvanced).await;
        }
    }

    async fn follow_nodes(&self, notices: &Sender<Notice>) {
        let mut changes = self.nodes.clone().changes().boxed();
        while changes.next().await.is_some() {
            let _ = notices.send(Notice::Changed { namespace: String::new(), wake: Wake::Nodes }).await;
        }
    }

    async fn follow_copies(&self, notices: &Sender<Notice>) {
        loop {
            for (namespace, data) in self.holders.to_wake.take().await {
                let _ = notices.send(Notice::Changed { namespace, wake: Wake::Holders(data) }).await;
            }
        }
    }
}
