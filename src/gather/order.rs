//! The order of reads that cannot pair an old Secret with a new status.
//!
//! A producer writes its target before its status. So a pin counts only if its read began after the producer was known
//! to be in the state that the check goes by. [`super::store`] makes the reads, and these functions say which count.

use crate::{
    cluster::{client::barrier::ReadBarrier, read::producer_index::ProducerSighting},
    model::{
        ResourceRef,
        verdict::evidence::{Evidence, Pins},
    },
};
use std::collections::BTreeSet;

/// Which reads of Secrets and ConfigMaps a check may go by.
#[derive(Clone, Copy)]
pub struct Freshness<'a> {
    pub barrier: ReadBarrier,
    /// The pins that an earlier check of the same Pod found a cache to be behind.
    pub earlier: Option<&'a Pins>,
}

impl Freshness<'_> {
    /// Before the pins are read beside the producers that a watch has shown.
    pub fn follow_sightings(&mut self, sightings: &[ProducerSighting]) {
        for sighting in sightings {
            self.barrier = self.barrier.and_after(sighting.seen);
        }
    }

    /// After that. The pins stand if each producer that was read `beside` them is still as the watch showed it.
    pub fn take_pins(
        &mut self,
        pins: Pins,
        sightings: &[ProducerSighting],
        beside: &BTreeSet<ResourceRef>,
        evidence: &mut Evidence,
    ) {
        if beside.iter().any(|name| has_moved(name, sightings, evidence)) {
            return self.unpin(evidence);
        }
        evidence.pins = pins;
        if let Some(earlier) = self.earlier {
            evidence.pins.keep_earlier(earlier);
        }
    }

    /// After objects of other kinds were read by themselves.
    pub fn follow_resources(&mut self, read: &BTreeSet<ResourceRef>, evidence: &mut Evidence) {
        if read.iter().any(|name| evidence.resource(name).present().is_some()) {
            self.unpin(evidence);
        }
    }

    /// Once an installer has finished, nothing that was read while it was at work will do.
    pub fn start_afresh(&mut self, evidence: &mut Evidence) {
        self.earlier = None;
        self.unpin(evidence);
    }

    /// Has the objects read again, in reads that begin after everything that the check has seen so far.
    fn unpin(&mut self, evidence: &mut Evidence) {
        self.barrier = ReadBarrier::now();
        evidence.pins = Pins::default();
    }
}

fn has_moved(name: &ResourceRef, sightings: &[ProducerSighting], evidence: &Evidence) -> bool {
    let seen = sightings.iter().find(|sighting| sighting.name == *name).and_then(|sighting| sighting.version.as_ref());
    evidence.resource(name).present().is_some_and(|read| read.metadata.resource_version.as_ref() != seen)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        rollout::declared::Declared,
        testing::{from, secret, stored},
        verdict::evidence::Observed,
        wire::resource::Resource,
    };
    use serde_json::json;
    use std::{sync::Arc, time::Duration};
    use tokio::time::{Instant, advance};

    fn producer(version: &str) -> Resource {
        from(json!({"metadata": {"name": "p", "resourceVersion": version}}))
    }

    fn sighting(version: &str) -> ProducerSighting {
        ProducerSighting::of(Declared::default().iter().next().unwrap(), producer(version))
    }

    fn pins(version: &str) -> Pins {
        Pins([(secret("s"), Observed::Present(stored(json!({"metadata": {"resourceVersion": version}}), &[])))].into())
    }

    fn pinned(evidence: &Evidence) -> Option<String> {
        evidence.pins.get(&secret("s")).present().map(|facts| facts.version.to_string())
    }

    /// The evidence after a read of the producer, and its name.
    fn having_read(version: Option<&str>) -> (Evidence, BTreeSet<ResourceRef>) {
        let name = sighting("1").name;
        let read = version.map_or(Observed::Absent, |version| Observed::Present(Arc::new(producer(version))));
        (Evidence { resources: [(name.clone(), read)].into(), ..Evidence::default() }, [name].into())
    }

    /// A check's freshness, and the time of a read that began after its barrier and before now.
    async fn begun(earlier: Option<&Pins>) -> (Freshness<'_>, Instant) {
        let freshness = Freshness { barrier: ReadBarrier::now(), earlier };
        advance(Duration::from_millis(1)).await;
        let read_began = Instant::now();
        advance(Duration::from_millis(1)).await;
        assert!(freshness.barrier.admits(read_began));
        (freshness, read_began)
    }

    #[tokio::test(start_paused = true)]
    async fn a_read_from_before_the_watch_showed_a_producer_is_not_shared() {
        let (mut freshness, read_began) = begun(None).await;
        freshness.follow_sightings(&[sighting("5")]);
        assert!(!freshness.barrier.admits(read_began));
    }

    #[tokio::test(start_paused = true)]
    async fn pins_that_were_read_beside_a_producer_stand_only_if_it_has_not_moved() {
        for (what, seen, read, stands) in [
            ("it is as the watch showed it", Some("5"), Some("5"), true),
            ("its status has changed since", Some("5"), Some("6"), false),
            ("no watch has shown it", None, Some("5"), false),
            ("it has gone", Some("5"), None, true),
        ] {
            let (mut freshness, read_began) = begun(None).await;
            let (mut evidence, names) = having_read(read);
            freshness.take_pins(pins("7"), &Vec::from_iter(seen.map(sighting)), &names, &mut evidence);
            assert_eq!(pinned(&evidence).is_some(), stands, "{what}");
            assert_eq!(freshness.barrier.admits(read_began), stands, "{what}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_producer_that_is_found_after_the_pins_has_them_read_again() {
        for (read, stands) in [(Some("5"), false), (None, true)] {
            let (mut freshness, read_began) = begun(None).await;
            let (mut evidence, names) = having_read(read);
            evidence.pins = pins("7");
            freshness.follow_resources(&names, &mut evidence);
            assert_eq!([pinned(&evidence).is_some(), freshness.barrier.admits(read_began)], [stands; 2]);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_earlier_pin_is_gone_back_to_until_an_installer_has_finished() {
        let (earlier, mut evidence) = (pins("3"), Evidence::default());
        let (mut freshness, read_began) = begun(Some(&earlier)).await;
        freshness.take_pins(pins("7"), &[], &BTreeSet::new(), &mut evidence);
        assert_eq!(pinned(&evidence).as_deref(), Some("3"));

        freshness.start_afresh(&mut evidence);
        assert!(pinned(&evidence).is_none() && !freshness.barrier.admits(read_began));
        freshness.take_pins(pins("7"), &[], &BTreeSet::new(), &mut evidence);
        assert_eq!(pinned(&evidence).as_deref(), Some("7"));
    }
}
