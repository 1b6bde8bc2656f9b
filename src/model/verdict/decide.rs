//! The one decision that the webhook, the controller and the commands share.
//!
//! The check has stages, and a stage is gathered only when those before it hold nothing back. That keeps a Pod that
//! lacks its Secret from costing a probe, and every other Pod from costing a list of nodes.

use crate::model::{
    DataRef, Finding, Hold, ResourceRef,
    needs::policy::StaleNodeAction,
    rollout::{
        absence::{Absence, Standing},
        helm::Interest,
        installers::{self, Apply},
        producers::{self, Producer},
        revision::Rollout,
    },
    stale::steer,
    verdict::{
        case::Case,
        clearance::{Clearance, NodeVerdict},
        data,
        evidence::{Coverage, Evidence, Fitting, Observed, Progress},
        finding::Cause,
        limits,
        wait_for::{self, Awaited},
    },
};
use std::{collections::BTreeSet, time::Duration};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Read these objects of other kinds. Any pins have to be read again afterwards.
    Resources(Vec<ResourceRef>),
    /// Read each Secret and ConfigMap from the store, and before it the producers that are known to write it.
    Pins,
    /// Read the Pod's owners. Unless it is wanted `in_full`, with the Pod's standing, a revision that is too old for any
    /// installer will do.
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
        /// Its controller wants another Pod in its place, and waits for this one to go.
        is_abandoned: bool,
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
    /// A node comes or goes, or its labels or taints change.
    Nodes,
    /// An API server's cache advances.
    Cache,
    /// Something that no watch reports, such as the end of an error. The check is repeated with a back-off.
    Retry,
    /// The Pod reaches this age.
    At(Duration),
}

pub fn decide(case: Case<'_>, evidence: &Evidence) -> Step {
    verdict(case, evidence).map_or_else(Step::Gather, Step::Done)
}

/// The findings that take no read.
pub fn judge_spec(case: Case<'_>) -> Vec<Finding> {
    [data::judge_spec(case.needs), wait_for::resolve(case).1].concat()
}

/// Here and in the steps that it takes, an `Err` is the stage that has to be gathered first.
fn verdict(case: Case<'_>, evidence: &Evidence) -> Result<Verdict, Stage> {
    let mut found = Found { case, evidence, findings: Vec::new() };
    if evidence.is_out_of_time {
        found.findings.push(Cause::OutOfTime.holds(Hold::UntilResolved));
        return Ok(found.conclude(NodeVerdict::default()));
    }
    let (awaited, unresolved) = wait_for::resolve(case);
    first_reads(case, evidence, &awaited)?;
    let (producers, too_many) = producers::found(case, evidence);
    found.add([stored(case, evidence, &awaited, &producers), unresolved, Vec::from_iter(too_many)].concat())?;
    found.add(still_to_be_sent(case, evidence, &awaited, &producers)?)?;
    if let Observed::Failed(error) = &evidence.rollout {
        found.add(vec![Cause::RolloutUnreadable(error.clone()).holds(Hold::UntilResolved)])?;
    }
    if !found.holds() {
        found.add(caches(evidence)?)?;
    }
    let mut nodes = NodeVerdict::default();
    if !found.holds() {
        found.add(stale_nodes(case, evidence, &mut nodes)?)?;
    }
    Ok(found.conclude(nodes))
}

fn first_reads(case: Case<'_>, evidence: &Evidence, awaited: &[Awaited<'_>]) -> Result<(), Stage> {
    let mut unread = producers::unread(case, evidence);
    unread.extend(
        awaited.iter().map(|awaited| awaited.name.clone()).filter(|name| !evidence.resources.contains_key(name)),
    );
    if !unread.is_empty() {
        return Err(Stage::Resources(unread));
    }
    if case.needs.objects.iter().any(|need| matches!(evidence.pins.get(&need.object), Observed::NotAsked)) {
        return Err(Stage::Pins);
    }
    Ok(())
}

/// Whether the store has what the Pod should start with, and no producer is about to change that.
fn stored(case: Case<'_>, evidence: &Evidence, awaited: &[Awaited<'_>], producers: &[Producer<'_>]) -> Vec<Finding> {
    let mut findings = data::judge(case.needs, &evidence.pins);
    findings.extend(wait_for::judge(case, awaited, evidence, producers));
    findings.extend(producers::unreadable(evidence, |name| awaited.iter().any(|awaited| awaited.name == *name)));
    findings.extend(producers::judge(case, evidence, producers));
    // Nothing shows that there is a producer, and one kind that cannot be listed must not stall every release.
    findings
        .extend(evidence.producers_unlisted.clone().map(|error| Cause::ProducersUnlisted(error).holds(Hold::Brief)));
    findings
}

/// Whether an installer may have more to send.
fn still_to_be_sent(
    case: Case<'_>,
    evidence: &Evidence,
    awaited: &[Awaited<'_>],
    producers: &[Producer<'_>],
) -> Result<Vec<Finding>, Stage> {
    let exposed = installers::exposed(case, evidence, awaited, producers);
    let rollout = match &evidence.rollout {
        Observed::NotAsked if installers::may_be_under_way(case, &exposed) => {
            return Err(Stage::Rollout { in_full: false });
        }
        Observed::Present(rollout) => rollout,
        _ => return Ok(Vec::new()),
    };
    let waits = match installers::judge(case, evidence, &exposed, rollout) {
        Apply::NotFresh => return Ok(Vec::new()),
        Apply::NeedsHelmRecord => return Err(helm_stage(case, awaited, producers, rollout)),
        Apply::NeedsResources(unread) => return Err(Stage::Resources(unread)),
        Apply::UnderWay(waits) => waits,
        Apply::Finished => Vec::new(),
    };
    let has_tried = evidence.progress.has_listed || evidence.producers_unlisted.is_some();
    let is_over = !waits.iter().any(|wait| case.is_held_by(wait));
    if is_over && case.has_time && case.policy.waits_for_producers && !has_tried {
        return Err(Stage::ProducerLists);
    }
    Ok(waits)
}

fn helm_stage(case: Case<'_>, awaited: &[Awaited<'_>], producers: &[Producer<'_>], rollout: &Rollout) -> Stage {
    let data = case.needs.objects.iter().map(|need| need.object.clone()).filter(|_| case.policy.waits_for_producers);
    let mut named = Vec::new();
    for Producer { name, target, .. } in producers {
        named.extend(
            case.catalog.served(&name.of).map(|served| ((*name).clone(), served.kind.clone(), Some(target.clone()))),
        );
    }
    named.extend(awaited.iter().map(|awaited| (awaited.name.clone(), awaited.served.kind.clone(), None)));
    let interest = Interest { namespace: case.namespace.into(), data: data.collect(), named };
    Stage::Helm { release: rollout.installation.helm_release.clone().unwrap_or_default().0, interest }
}

/// Whether every API server would give a kubelet what is stored.
fn caches(evidence: &Evidence) -> Result<Vec<Finding>, Stage> {
    let mut causes = match &evidence.caches {
        Observed::NotAsked if evidence.pins.known().next().is_some() => return Err(Stage::Caches),
        Observed::NotAsked | Observed::Absent => Vec::new(),
        Observed::Failed(error) => vec![Cause::ServersUnknown(error.clone())],
        Observed::Present(lagging) => lagging.iter().cloned().map(Cause::CacheBehind).collect(),
    };
    if evidence.coverage == Coverage::Searching {
        causes.push(Cause::ServersSought);
    }
    Ok(causes.into_iter().map(|cause| cause.holds(Hold::UntilResolved)).collect())
}

/// Whether the Pod has a node to go to that keeps no old copy.
fn stale_nodes(case: Case<'_>, evidence: &Evidence, nodes: &mut NodeVerdict) -> Result<Vec<Finding>, Stage> {
    let action = case.policy.stale_nodes;
    if !case.will_be_scheduled || action == StaleNodeAction::Off || evidence.pins.known().next().is_none() {
        return Ok(Vec::new());
    }
    if matches!(evidence.copies, Observed::NotAsked) {
        return Err(Stage::Copies);
    }
    let (stale, mut findings) = steer::sort_out(case.needs, &evidence.copies, &evidence.pins);
    nodes.is_unsure = !findings.is_empty();
    nodes.stale = stale;
    findings.retain(|finding| finding.hold != Hold::NotAtAll);
    if action == StaleNodeAction::Warn {
        // Where there would only be a warning, the seconds after a gap are not worth a wait.
        findings.retain(|finding| !matches!(finding.cause, Cause::RecentGap(_)));
        return Ok(findings.into_iter().map(|finding| finding.cause.holds(Hold::Grace)).collect());
    }
    match &evidence.nodes {
        _ if nodes.stale.is_empty() => {}
        Observed::NotAsked => return Err(Stage::Nodes),
        Observed::Failed(error) => findings.push(Cause::CopiesUnknown(error.clone()).holds(Hold::UntilResolved)),
        fitting => {
            let anywhere = Fitting::default();
            let fitting = fitting.present().unwrap_or(&anywhere);
            let steering = steer::steer(case.namespace, &nodes.stale, fitting, case.age, action);
            nodes.avoid = steering.avoid;
            findings.extend(steering.blocked);
        }
    }
    Ok(findings)
}

/// The findings so far, each with the hold that this Pod can bear.
struct Found<'a> {
    case: Case<'a>,
    evidence: &'a Evidence,
    findings: Vec<Finding>,
}

impl Found<'_> {
    fn add(&mut self, findings: Vec<Finding>) -> Result<(), Stage> {
        let standing = match &self.evidence.rollout {
            Observed::Present(Rollout { standing: Some(standing), .. }) => *standing,
            Observed::NotAsked | Observed::Present(_) if findings.iter().any(|it| self.needs_standing(it)) => {
                return Err(Stage::Rollout { in_full: true });
            }
            // Nothing is cut short for a Pod whose workload may yet show that it can wait.
            Observed::Failed(_) => Standing { absence: Absence::Stall, ..Standing::default() },
            _ => Standing { revised: self.case.created, ..Standing::default() },
        };
        for finding in findings {
            self.findings.extend(limits::apply(self.case, &standing, &self.evidence.progress, finding));
        }
        Ok(())
    }

    fn needs_standing(&self, finding: &Finding) -> bool {
        let may_be_abandoned = self.case.origin.owner().is_some_and(|owner| owner.is("apps", "StatefulSet"));
        limits::depends_on_standing(self.case, finding) || (may_be_abandoned && finding.problem().is_some())
    }

    fn holds(&self) -> bool {
        self.findings.iter().any(|finding| self.case.is_held_by(finding))
    }

    fn conclude(self, nodes: NodeVerdict) -> Verdict {
        let Self { case, evidence, .. } = self;
        if !self.holds() {
            return Verdict::Release(Clearance::new(case, evidence, nodes, self.findings));
        }
        let rollout = evidence.rollout.present();
        let standing = rollout.and_then(|rollout| rollout.standing);
        let mut wake = BTreeSet::from_iter(self.findings.iter().flat_map(|finding| wakes(&finding.cause)));
        // An object that is in order now can still be deleted, which changes what the condition has to say.
        wake.extend(case.needs.objects.iter().map(|need| Wake::Data(need.object.clone())));
        wake.extend(evidence.resources.keys().cloned().map(Wake::Resource));
        wake.extend(standing.and(rollout).and_then(|rollout| rollout.workload.clone()).map(Wake::Resource));
        if matches!(evidence.rollout, Observed::Failed(_)) {
            wake.insert(Wake::Retry);
        }
        wake.extend(self.next_change().map(|left| Wake::At(case.age + left)));
        let progress = producers::progress(case, evidence, &self.findings);
        let is_abandoned = standing.is_some_and(|standing| standing.is_abandoned);
        Verdict::Hold { findings: self.findings, wake, progress, is_abandoned }
    }

    /// How long until time alone changes something: a hold ends, a failure is believed, or the timeout brings its Warning.
    fn next_change(&self) -> Option<Duration> {
        let Case { policy, age, .. } = self.case;
        let mut moments = vec![policy.timeout.saturating_sub(age)];
        moments.extend(self.findings.iter().filter_map(|finding| self.case.time_left(finding)));
        for finding in &self.findings {
            if let Cause::Producer(unsynced) = &finding.cause {
                moments.extend(unsynced.fails_at.map(|at| at.duration_since(self.case.now()).unsigned_abs()));
            }
        }
        moments.into_iter().filter(|left| !left.is_zero()).min()
    }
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
        | Cause::SteeringRefused(_)
        | Cause::HelmUnread => Vec::new(),
        Cause::HelmPending { record, .. } => vec![Wake::Data(record.clone())],
        Cause::ResourceUnreadable { .. }
        | Cause::ProducerUnreadable { .. }
        | Cause::HelmUnreadable(_)
        | Cause::OutOfTime
        | Cause::ProducersUnlisted(_)
        | Cause::RolloutUnreadable(_)
        | Cause::Unreadable { .. }
        | Cause::ServersUnknown(_)
        | Cause::CopiesUnknown(_)
        | Cause::WatchBehind(_)
        | Cause::RecentGap(_) => vec![Wake::Retry],
        Cause::CacheBehind(_) | Cause::ServersSought => vec![Wake::Cache, Wake::Retry],
        Cause::NodeLettingGo { data, .. } => vec![Wake::Holders(data.clone()), Wake::Retry],
        Cause::NodesInDoubt(data) => vec![Wake::Holders(data.clone())],
        Cause::StaleNodes(blocked) => vec![Wake::Holders(blocked.data.clone()), Wake::Nodes],
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        Needs, Policy, Record, names,
        stale::holder::{NodeWas, Pinned},
        testing::{annotated, case, from, mounting, secret, stored},
        verdict::evidence::{Lag, Lagging, OldCopies, Pins, StaleNode},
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

    fn standing_as(absence: Absence) -> Rollout {
        Rollout { standing: Some(Standing { absence, ..Standing::default() }), ..Rollout::default() }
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
                    evidence.rollout = Observed::Present(standing_as(Absence::Stall));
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
                |s| _ = s.stale(&[("a", true), ("b", false)]),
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
                Verdict::Release(clearance) => {
                    let Clearance { avoid, waived, .. } = &clearance;
                    assert_eq!(clearance.record().incomplete, !waived.is_empty(), "{name}");
                    let avoided: String = avoid.iter().map(|node| format!(" avoiding {node}")).collect();
                    format!("release{avoided}{}", reasons(waived, " despite"))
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
                vec![data, Wake::Holders(secret("s")), Wake::Nodes, timeout],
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
                let (_, Verdict::Release(clearance)) = scene.play() else { panic!("it was held") };
                let found = |room| {
                    let written = annotated(&[(names::CONFIRMED, &clearance.record().encode(room).unwrap())]);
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
                Step::Done(Verdict::Release(clearance)) => Some(clearance.record().partial),
                Step::Done(Verdict::Hold { wake, .. }) if wake.contains(&Wake::Cache) => None,
                other => panic!("{other:?}"),
            };
            assert_eq!(recorded, partial, "{coverage:?}");
        }
    }

    #[test]
    fn a_check_that_runs_out_of_time_holds_and_says_so() {
        let needs = Needs::of(&annotated(&[]), &from(mounting(json!({"secret": {"secretName": "s"}}))));
        let Step::Done(Verdict::Hold { findings, wake, .. }) =
            decide(case(&needs), &Evidence { is_out_of_time: true, ..Evidence::default() })
        else {
            panic!("it went on")
        };
        assert!(findings[0].is_failure() && wake.contains(&Wake::Retry));
    }
}
