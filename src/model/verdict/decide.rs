//! The one decision that the webhook, the controller and the commands share.
//!
//! The check has stages, and a stage is gathered only when those before it hold nothing back. That keeps a Pod that
//! lacks its Secret from costing a probe, and every other Pod from costing a list of nodes.

use crate::model::{
    DataRef, Finding, Hold, Record, ResourceRef,
    needs::policy::StaleNodeAction,
    rollout::{helm::Interest, producers},
    stale::steer::{self, Exclusion, StaleObject, Steering},
    verdict::{
        case::Case,
        evidence::{Coverage, Evidence, Fitting, Observed, Pins, Progress},
        finding::Cause,
        stored,
    },
    wire::record::Pin,
};
use std::{collections::BTreeSet, time::Duration};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Read these objects of other kinds. Any pins have to be read again afterwards.
    Resources(Vec<ResourceRef>),
    /// Read each Secret and ConfigMap from the store, and before it the producers that are known to write it.
    Pins,
    /// Read the Pod's owners. Unless it is wanted `in_full`, a revision that is too old for any installer will do.
    Rollout { in_full: bool },
    /// Read the latest record of this Helm release.
    Helm { release: String, interest: Interest },
    /// List the namespace's producers, in case the watch has not brought a new one yet, and read everything again.
    ProducerLists,
    /// Ask each API server whether its cache has reached the pins.
    Caches,
    /// Look for nodes that keep an old copy.
    Copies,
    /// Find the nodes that the Pod fits.
    Nodes,
}

#[derive(Debug)]
pub enum Step {
    Gather(Stage),
    Done(Verdict),
}

#[derive(Debug)]
pub enum Verdict {
    /// The next check of the same Pod goes on from `progress`.
    Hold {
        findings: Vec<Finding>,
        wake: BTreeSet<Wake>,
        progress: Progress,
    },
    Release(Clearance),
}

/// Something after which the verdict may be another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Wake {
    /// This object, or one of its producers, is written or deleted.
    Data(DataRef),
    /// This object of another kind is written or deleted.
    Resource(ResourceRef),
    /// The nodes that keep an old copy of this object, or the Pods on them, change.
    Holders(DataRef),
    /// An API server's cache advances.
    Cache,
    /// Something that no watch reports, such as the end of an error. The check is repeated with a back-off.
    Retry,
    /// The Pod reaches this age.
    At(Duration),
}

/// What goes with a release.
#[derive(Debug)]
pub struct Clearance {
    pub record: Record,
    /// The objects that some node has an old copy of.
    pub stale: Vec<StaleObject>,
    /// The nodes to keep the Pod off.
    pub avoid: BTreeSet<String>,
    pub exclusion: Exclusion,
    /// Findings that no longer hold because their time is up.
    pub waived: Vec<Finding>,
}

pub fn decide(case: Case<'_>, evidence: &Evidence) -> Step {
    let Evidence { pins, caches, copies, nodes, .. } = evidence;
    let mut findings = match stored::judge(case, evidence) {
        Ok(findings) => findings,
        Err(stage) => return Step::Gather(stage),
    };
    let unlisted = evidence.producers_unlisted.clone().map(Cause::ProducersUnlisted);
    findings.extend(unlisted.map(|cause| cause.holds(evidence.progress.hold_on_error())));
    if is_held(case, &findings) {
        return hold(case, evidence, findings);
    }

    match caches {
        Observed::NotAsked if pins.known().next().is_some() => return Step::Gather(Stage::Caches),
        Observed::Failed(error) => findings.push(Cause::ServersUnknown(error.clone()).holds(Hold::UntilResolved)),
        Observed::Present(lagging) => {
            findings.extend(lagging.iter().map(|lag| Cause::CacheBehind(lag.clone()).holds(Hold::UntilResolved)))
        }
        Observed::NotAsked | Observed::Absent => {}
    }
    findings
        .extend((evidence.coverage == Coverage::Searching).then(|| Cause::ServersSought.holds(Hold::UntilResolved)));
    if is_held(case, &findings) {
        return hold(case, evidence, findings);
    }

    let action = if case.will_be_scheduled { case.policy.stale_nodes } else { StaleNodeAction::Off };
    if action != StaleNodeAction::Off && matches!(copies, Observed::NotAsked) && pins.known().next().is_some() {
        return Step::Gather(Stage::Copies);
    }
    let (stale, unknown) = steer::sort_out(copies, pins);
    let (mut avoid, is_unsure) = (BTreeSet::new(), !unknown.is_empty());

    if matches!(action, StaleNodeAction::Avoid | StaleNodeAction::Steer) {
        findings.extend(unknown);
        match nodes {
            _ if stale.is_empty() => {}
            Observed::NotAsked => return Step::Gather(Stage::Nodes),
            Observed::Failed(error) => findings.push(Cause::CopiesUnknown(error.clone()).holds(Hold::UntilResolved)),
            fitting => {
                let Steering { avoid: nodes, blocked } = steer::steer(
                    case.namespace,
                    &stale,
                    fitting.present().unwrap_or(&Fitting::default()),
                    case.age,
                    action,
                );
                avoid = nodes;
                findings.extend(blocked);
            }
        }
    } else {
        // Where there would only be a warning, the seconds after a gap are not worth a wait.
        let lasting = unknown.into_iter().filter(|finding| !matches!(finding.cause, Cause::RecentGap(_)));
        findings.extend(lasting.map(|finding| finding.cause.holds(Hold::Grace)));
    }
    if is_held(case, &findings) {
        return hold(case, evidence, findings);
    }
    let exclusion = Exclusion::choose(&avoid, case.policy.node_label, nodes.present());
    let mut record = record(pins, &stale, &avoid, is_unsure || !findings.is_empty());
    record.nodes_checked &= action != StaleNodeAction::Off;
    record.partial = evidence.coverage != Coverage::Full;
    record.steered = matches!(exclusion, Exclusion::ByLabel { .. });
    Step::Done(Verdict::Release(Clearance { record, stale, avoid, exclusion, waived: findings }))
}

pub(super) fn is_held(case: Case<'_>, findings: &[Finding]) -> bool {
    let waived = &case.needs.directives.waived;
    findings.iter().any(|finding| case.policy.holds(finding.hold, case.age) && !waived.contains(&finding.waiver()))
}

fn hold(case: Case<'_>, evidence: &Evidence, findings: Vec<Finding>) -> Step {
    // An object that is in order now can still be deleted, which changes what the condition has to say.
    let objects = case.needs.objects.iter().map(|need| Wake::Data(need.object.clone()));
    let deployment = evidence.rollout.present().and_then(|rollout| rollout.deployment.as_ref());
    let depends_on_rollout =
        |finding: &Finding| finding.is_tied_to_a_release() || matches!(finding.cause, Cause::Producer(_));
    let resources = evidence.resources.keys().chain(deployment.filter(|_| findings.iter().any(depends_on_rollout)));
    let deadline = case.policy.next_change(findings.iter().map(|finding| finding.hold), case.age);
    let mut wake: BTreeSet<_> = findings.iter().flat_map(|finding| wakes(&finding.cause)).collect();
    wake.extend(objects.chain(resources.cloned().map(Wake::Resource)).chain(deadline.map(Wake::At)));

    let recovery_ends = evidence.rollout.present().and_then(|rollout| rollout.recovery_ends(case.created));
    wake.extend(recovery_ends.filter(|ends| *ends > case.age).map(Wake::At));

    let progress = producers::progress(case, evidence, &findings);
    Step::Done(Verdict::Hold { findings, wake, progress })
}

/// What can end a finding, beside a change to the Pod, to an object that the check read, or to what the cluster serves.
fn wakes(cause: &Cause) -> Vec<Wake> {
    match cause {
        Cause::InvalidAnnotation(_)
        | Cause::TooManyReferences
        | Cause::Data { .. }
        | Cause::Unlisted(_)
        | Cause::AwaitsOwner(_)
        | Cause::NotServed(_)
        | Cause::Resource(_)
        | Cause::Producer(_)
        | Cause::MayBeApplied { .. }
        | Cause::HelmUnread => Vec::new(),
        Cause::HelmPending { record, .. } => vec![Wake::Data(record.clone())],
        Cause::ResourceUnreadable { .. }
        | Cause::ProducersUnlisted(_)
        | Cause::RolloutUnreadable(_)
        | Cause::Unreadable { .. }
        | Cause::ServersUnknown(_)
        | Cause::CopiesUnknown(_)
        | Cause::WatchBehind(_)
        | Cause::RecentGap(_) => vec![Wake::Retry],
        Cause::CacheBehind(_) | Cause::ServersSought => vec![Wake::Cache, Wake::Retry],
        Cause::NodeLettingGo { data, .. } => vec![Wake::Holders(data.clone()), Wake::Retry],
        // Nodes are not watched, and a new one would be a place to go.
        Cause::StaleNodes(blocked) => vec![Wake::Holders(blocked.data.clone()), Wake::Retry],
    }
}

fn record(pins: &Pins, stale: &[StaleObject], avoid: &BTreeSet<String>, incomplete: bool) -> Record {
    let mut record = Record::new(incomplete);
    for (data, facts) in pins.known() {
        let pin = facts.map(|facts| Pin::new(facts.uid.clone(), facts.version.clone(), facts.immutable));
        record.objects.insert(data.to_string(), pin);
    }
    record.nodes_checked = !record.objects.is_empty();
    for StaleObject { data, nodes, .. } in stale {
        // A Pod that lands on one of these counts as proof, so a doubtful node is listed only if it cannot.
        let listed = nodes.iter().filter(|(name, node)| node.certain || avoid.contains(*name));
        let listed = record.note_stale(data, listed.map(|(name, _)| name));
        record.nodes_checked &= nodes.keys().all(|name| avoid.contains(name) || listed.contains(name));
    }
    record
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        Needs, Policy, names,
        stale::holder::{NodeWas, Pinned},
        testing::{annotated, case, from, mounting, secret, stored},
        verdict::evidence::{Lag, Lagging, OldCopies, StaleNode},
    };
    use serde_json::json;

    /// A Pod that mounts the Secret `s`, and a cluster that would answer each stage as given.
    #[derive(Clone)]
    struct Scene {
        annotations: Vec<(&'static str, &'static str)>,
        optional: bool,
        age: u64,
        action: StaleNodeAction,
        will_be_scheduled: bool,
        answers: Evidence,
    }

    fn scene(change: impl FnOnce(&mut Scene)) -> Scene {
        let answers = Evidence {
            pins: Pins([(secret("s"), Observed::Present(stored(json!({}), &[])))].into()),
            caches: Observed::Present(Vec::new()),
            copies: Observed::Present(Vec::new()),
            nodes: Observed::Present(Fitting { nodes: ["a".into(), "b".into()].into(), ..Fitting::default() }),
            ..Evidence::default()
        };
        let action = StaleNodeAction::Avoid;
        let mut scene =
            Scene { annotations: Vec::new(), optional: false, age: 0, action, will_be_scheduled: true, answers };
        change(&mut scene);
        scene
    }

    impl Scene {
        fn pin(&mut self, pin: Observed<std::sync::Arc<crate::model::Facts>>) -> &mut Self {
            self.answers.pins.0.insert(secret("s"), pin);
            self
        }

        fn lag(&mut self) -> &mut Self {
            let lagging = Lagging { data: secret("s"), server: "x".into(), lag: Lag::LacksVersion };
            self.answers.caches = Observed::Present(vec![lagging]);
            self
        }

        fn copies(&mut self, copies: OldCopies) -> &mut Self {
            self.answers.copies = Observed::Present(vec![(secret("s"), copies)]);
            self
        }

        fn stale(&mut self, nodes: &[(&str, bool)]) -> &mut Self {
            let node = |(name, certain): &(&str, bool)| {
                (name.to_string(), StaleNode { certain: *certain, pods: BTreeSet::new(), is_letting_go: false })
            };
            self.copies(OldCopies::On(nodes.iter().map(node).collect()))
        }

        fn annotate(&mut self, key: &'static str, value: &'static str) -> &mut Self {
            self.annotations.push((key, value));
            self
        }

        /// The stages that were asked for, and the verdict.
        fn play(self) -> (Vec<Stage>, Verdict) {
            let spec = mounting(json!({"secret": {"secretName": "s", "optional": self.optional}}));
            let needs = Needs::of(&annotated(&self.annotations), &from(spec));
            let policy =
                Policy::resolve(Policy { stale_nodes: self.action, ..Policy::default() }, needs.directives.overrides);
            let (age, will_be_scheduled) = (Duration::from_secs(self.age), self.will_be_scheduled);
            let (mut stages, mut evidence) = (Vec::new(), Evidence::default());
            loop {
                let stage = match decide(Case { policy, age, will_be_scheduled, ..case(&needs) }, &evidence) {
                    Step::Done(verdict) => return (stages, verdict),
                    Step::Gather(stage) => stage,
                };
                // A Pod with no owner has a rollout that takes no read.
                if let Stage::Rollout { .. } = stage {
                    evidence.rollout = Observed::Absent;
                    continue;
                }
                assert!(!stages.contains(&stage), "{stage:?} was asked for twice");
                stages.push(stage.clone());
                match stage {
                    Stage::Pins => evidence.pins = self.answers.pins.clone(),
                    Stage::Caches => evidence.caches = self.answers.caches.clone(),
                    Stage::Copies => evidence.copies = self.answers.copies.clone(),
                    Stage::Nodes => evidence.nodes = self.answers.nodes.clone(),
                    other => panic!("{other:?} has nothing to do with this Pod"),
                }
            }
        }
    }

    #[test]
    fn each_stage_is_gathered_only_when_it_can_change_the_verdict() {
        use Observed::{Absent, Failed};
        const GAVE_UP: &str = r#"{"v":1,"findings":["ObjectMissing secret/s"]}"#;
        type Change = fn(&mut Scene);
        let table: [(&str, Change, usize, &str); 23] = [
            ("all is there", |_| {}, 3, "release"),
            ("nothing is needed", |s| _ = s.annotate(names::IGNORE, "secret/s"), 0, "release"),
            ("missing", |s| _ = s.pin(Absent), 1, "hold ObjectMissing"),
            ("missing at the timeout", |s| s.pin(Absent).age = 600, 3, "release despite ObjectMissing"),
            ("missing, and a cache is behind", |s| s.pin(Absent).lag().age = 600, 2, "hold ObjectMissing CacheBehind"),
            ("optional and absent", |s| s.pin(Absent).optional = true, 3, "release"),
            ("unreadable", |s| s.pin(Failed("403".into())).age = 600, 1, "hold ApiError"),
            ("a cache is behind", |s| s.lag().age = 9999, 2, "hold CacheBehind"),
            (
                "told to give up",
                |s| s.lag().annotate(names::ON_TIMEOUT, "release").age = 600,
                3,
                "release despite CacheBehind",
            ),
            ("the servers are unknown", |s| s.answers.caches = Failed("?".into()), 2, "hold ApiError"),
            (
                "its Job gave up",
                |s| _ = s.pin(Absent).annotate(names::WAIVED, GAVE_UP),
                3,
                "release despite ObjectMissing",
            ),
            (
                "its Job gave up on something else",
                |s| _ = s.lag().annotate(names::WAIVED, GAVE_UP),
                2,
                "hold CacheBehind",
            ),
            ("a Job", |s| s.will_be_scheduled = false, 2, "release"),
            ("stale nodes are off", |s| s.action = StaleNodeAction::Off, 2, "release"),
            ("they are only warned of", |s| s.stale(&[("a", true)]).action = StaleNodeAction::Warn, 3, "release"),
            (
                "there may be some to warn of",
                |s| s.copies(OldCopies::WatchBehind).action = StaleNodeAction::Warn,
                3,
                "hold CacheBehind",
            ),
            ("one node is stale", |s| _ = s.stale(&[("a", true)]), 4, "release avoiding a"),
            (
                "one has a deleted object",
                |s| s.pin(Absent).stale(&[("a", true)]).optional = true,
                4,
                "release avoiding a",
            ),
            ("all are stale", |s| s.stale(&[("a", true), ("b", true)]).age = 9999, 4, "hold StaleNodes"),
            (
                "one is in doubt",
                |s| s.stale(&[("a", true), ("b", false)]).age = 600,
                4,
                "release avoiding a despite StaleNodes",
            ),
            (
                "the nodes cannot be listed",
                |s| s.stale(&[("a", true)]).answers.nodes = Failed("403".into()),
                4,
                "hold ApiError",
            ),
            ("the watch is behind", |s| _ = s.copies(OldCopies::WatchBehind), 3, "hold CacheBehind"),
            (
                "the watch had a gap",
                |s| s.copies(OldCopies::RecentGap(Default::default())).age = 600,
                3,
                "release despite StaleNodes",
            ),
        ];
        for (name, change, stages, want) in table {
            let (asked, verdict) = scene(change).play();
            let reasons = |findings: &[Finding], lead: &str| -> String {
                findings.iter().map(|finding| format!("{lead} {}", finding.reason().name())).collect()
            };
            let got = match verdict {
                Verdict::Hold { findings, .. } => format!("hold{}", reasons(&findings, "")),
                Verdict::Release(Clearance { avoid, waived, record, .. }) => {
                    assert_eq!(record.incomplete, !waived.is_empty(), "{name}");
                    let avoided: String = avoid.iter().map(|node| format!(" avoiding {node}")).collect();
                    format!("release{avoided}{}", reasons(&waived, " despite"))
                }
            };
            let order = [Stage::Pins, Stage::Caches, Stage::Copies, Stage::Nodes];
            assert_eq!((&asked[..], &*got), (&order[..stages], want), "{name}");
        }
    }

    #[test]
    fn a_hold_says_what_would_end_it() {
        let (data, timeout) = (Wake::Data(secret("s")), Wake::At(Duration::from_secs(600)));
        for (scene, want) in [
            (scene(|s| _ = s.pin(Observed::Absent)), vec![data.clone(), timeout.clone()]),
            (scene(|s| s.lag().age = 600), vec![data.clone(), Wake::Cache, Wake::Retry]),
            (
                scene(|s| _ = s.stale(&[("a", true), ("b", true)])),
                vec![data, Wake::Holders(secret("s")), Wake::Retry, timeout],
            ),
        ] {
            let (_, Verdict::Hold { wake, .. }) = scene.play() else { panic!("it was released") };
            assert_eq!(Vec::from_iter(wake), want);
        }
    }

    #[test]
    fn a_record_calls_the_pods_node_clean_only_if_the_pod_could_land_on_no_stale_node_that_it_leaves_out() {
        use {NodeWas::*, StaleNodeAction::*};
        let nodes = Vec::from_iter((0..20).map(|index| format!("node-{index:02}")));
        for (action, stale, certain, landed, want) in [
            (Avoid, 20, true, "a", Clean),
            (Avoid, 1, false, "a", Clean),
            (Warn, 16, true, "a", Clean),
            (Warn, 20, true, "node-00", Stale),
            (Warn, 20, true, "node-19", Unknown),
            (Warn, 1, false, "node-00", Unknown),
            (Off, 1, true, "node-00", Unknown),
        ] {
            for is_absent in [false, true] {
                let stale = Vec::from_iter(nodes[..stale].iter().map(|node| (node.as_str(), certain)));
                let mut scene = scene(|s| s.stale(&stale).action = action);
                if is_absent {
                    scene.pin(Observed::Absent).optional = true;
                }
                let (_, Verdict::Release(Clearance { record, .. })) = scene.play() else { panic!("it was held") };
                let found = |room| {
                    let written = annotated(&[(names::CONFIRMED, &record.encode(room).unwrap())]);
                    match Pinned::of(&Record::read(&written).unwrap(), &secret("s"), landed, true) {
                        Pinned::Object { node, .. } | Pinned::Absent { node } => node,
                        Pinned::NotReviewed => Unknown,
                    }
                };
                assert_eq!(found(usize::MAX), want, "{action:?}, {stale:?}, absent: {is_absent}");
                assert!([want, Unknown].contains(&found(150)), "cut, with {action:?}, {stale:?}, absent: {is_absent}");
            }
        }
    }

    #[test]
    fn a_search_for_api_servers_holds_and_one_that_has_failed_is_recorded() {
        let needs = Needs::of(&annotated(&[]), &from(mounting(json!({"secret": {"secretName": "s"}}))));
        for (coverage, partial) in
            [(Coverage::Full, Some(false)), (Coverage::Searching, None), (Coverage::Partial, Some(true))]
        {
            let evidence = Evidence { coverage, rollout: Observed::Absent, ..scene(|_| {}).answers };
            let recorded = match decide(case(&needs), &evidence) {
                Step::Done(Verdict::Release(clearance)) => Some(clearance.record.partial),
                Step::Done(Verdict::Hold { wake, .. }) if wake.contains(&Wake::Cache) => None,
                other => panic!("{other:?}"),
            };
            assert_eq!(recorded, partial, "{coverage:?}");
        }
    }

    #[test]
    fn producers_that_cannot_be_listed_hold_for_the_grace_period_and_nothing_is_called_confirmed() {
        let needs = Needs::of(&annotated(&[]), &from(mounting(json!({"secret": {"secretName": "s"}}))));
        let evidence =
            Evidence { producers_unlisted: Some("429".into()), rollout: Observed::Absent, ..scene(|_| {}).answers };
        let after = |seconds| decide(Case { age: Duration::from_secs(seconds), ..case(&needs) }, &evidence);
        assert!(matches!(after(9), Step::Done(Verdict::Hold { wake, .. }) if wake.contains(&Wake::Retry)));
        assert!(matches!(after(10), Step::Done(Verdict::Release(clearance)) if clearance.record.incomplete));
    }
}
