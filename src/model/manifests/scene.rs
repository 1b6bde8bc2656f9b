//! One sort of Pod in the input, and what it can count on.

use crate::model::{
    DataRef, Facts, Needs,
    manifests::{
        bundle::{Bundle, Pods, Workload},
        makers::Waiter,
        order::Order,
        sources::{Provider, Source},
    },
    verdict::evidence::Pins,
};
use jiff::Timestamp;
use std::sync::Arc;

/// One sort of Pod, and what it is judged against.
pub struct Scene<'a> {
    pub bundle: &'a Bundle,
    pub workload: &'a Workload,
    pub pods: &'a Pods,
    pub needs: &'a Needs,
    /// What is stored now, or `None` offline.
    pub cluster: Option<&'a Pins>,
    pub now: Timestamp,
}

impl Scene<'_> {
    pub(super) fn namespace(&self) -> Option<&str> {
        self.workload.namespace.as_deref()
    }

    pub(super) fn order(&self) -> Order {
        self.bundle.order_of(self.workload)
    }

    pub(super) fn waiter(&self) -> Waiter<'_> {
        let order = Order::of(&self.workload.manifest, false);
        Waiter { index: self.workload.index, namespace: self.namespace(), order }
    }

    /// Those that are applied in time for this workload.
    pub(super) fn sources(&self, object: &DataRef) -> Vec<&Source> {
        let mut sources = self.bundle.sources(object, self.namespace());
        sources.retain(|source| self.why_missed(source).is_none());
        sources
    }

    pub(super) fn stored(&self, object: &DataRef) -> Option<&Arc<Facts>> {
        let is_deleted = |source: &&Source| {
            source.writer == Provider::Installer && source.order.is_some_and(|theirs| self.order().outlasts(theirs))
        };
        self.cluster?
            .get(object)
            .present()
            .filter(|_| !self.bundle.sources(object, self.namespace()).iter().any(is_deleted))
    }
}
