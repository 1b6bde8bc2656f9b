//! The namespaces that have opted in.

use crate::{
    cluster::{
        Api,
        client::watch::{self, Event},
    },
    model::names,
    telemetry::readiness::Starting,
};
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use parking_lot::RwLock;
use std::{collections::HashMap, sync::Arc};
use tokio::sync::SetOnce;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Enforce,
    Audit,
}

#[derive(Default)]
pub struct Namespaces {
    modes: RwLock<HashMap<String, (Mode, Timestamp)>>,
    listed: SetOnce<()>,
}

impl Namespaces {
    /// The namespace's mode, and since when this replica has known of it.
    pub fn get(&self, namespace: &str) -> Option<(Mode, Timestamp)> {
        self.modes.read().get(namespace).copied()
    }

    /// Waits until the first list has been read.
    pub async fn all(&self) -> Vec<String> {
        self.listed.wait().await;
        self.modes.read().keys().cloned().collect()
    }

    /// `own` is refgate's namespace. Like `kube-system` it is never gated, whatever its labels.
    pub async fn run(self: Arc<Self>, api: Api, own: String, starting: Starting) {
        let config = watch::config().labels(&format!("{} in (true,audit)", names::ENABLED));
        let mut events = watch::objects(kube::Api::<Namespace>::all(api.client()), config).boxed();
        let entry = |namespace: Namespace| {
            let mode = if names::label(&namespace.metadata, names::ENABLED) == Some("true") {
                Mode::Enforce
            } else {
                Mode::Audit
            };
            let name = namespace.metadata.name.filter(|name| *name != own && name != "kube-system")?;
            let known = self.get(&name).filter(|(before, _)| *before == mode);
            Some((name, known.unwrap_or((mode, api.clock.now()))))
        };
        let mut listed = HashMap::new();
        while let Some(event) = events.next().await {
            match event {
                Event::Init => listed.clear(),
                Event::InitApply(namespace) => listed.extend(entry(namespace)),
                Event::InitDone => {
                    *self.modes.write() = std::mem::take(&mut listed);
                    let _ = self.listed.set(());
                    starting.done();
                }
                Event::Apply(namespace) => {
                    let entry = entry(namespace);
                    self.modes.write().extend(entry);
                }
                Event::Delete(namespace) => {
                    self.modes.write().remove(&namespace.metadata.name.unwrap_or_default());
                }
            }
        }
    }
}
