//! How long `decide` holds each kind of Pod for each kind of finding.

use crate::model::{
    Needs, Policy, Reason, ResourceRef, ResourceType, names,
    needs::{origin::Installation, policy::OnTimeout},
    rollout::{
        absence::{
            Absence::{self, Outage, Shortfall, Stall},
            Standing,
        },
        revision::{Author, Rollout},
    },
    testing::{annotated, at, case, from, mounting, secret, stored},
    verdict::{
        case::Case,
        clearance::Clearance,
        decide::{Step, Verdict, decide},
        evidence::{Evidence, Fitting, Observed, OldCopies, Pins, StaleNode},
    },
    wire::resource::Write,
};
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};

/// A Pod of second 1000 that mounts the Secret `s`, which an ExternalSecret writes. At first all is well.
#[derive(Clone)]
struct Scene {
    spec: Value,
    annotations: Vec<(&'static str, &'static str)>,
    policy: Policy,
    rollout: Rollout,
    evidence: Evidence,
}

fn producer_name() -> ResourceRef {
    ResourceType::namespaced("external-secrets.io", "externalsecrets").named("s")
}

fn write(manager: &str, second: i64, fields: Value) -> Value {
    json!({"manager": manager, "time": at(second), "fieldsV1": fields})
}

impl Scene {
    fn new(absence: Absence) -> Self {
        let standing = Standing { absence, revised: at(1000), has_run: absence == Shortfall, ..Standing::default() };
        let mut evidence = Evidence { caches: Observed::Absent, copies: Observed::Absent, ..Evidence::default() };
        evidence.progress.has_listed = true;
        let mut scene = Self {
            spec: mounting(json!({"secret": {"secretName": "s"}})),
            annotations: Vec::new(),
            policy: Policy::default(),
            rollout: Rollout { standing: Some(standing), ..Rollout::unknown(at(1000)) },
            evidence,
        };
        scene.secret(json!({}));
        scene
    }

    fn secret(&mut self, fields: Value) -> &mut Self {
        self.evidence.pins.0.insert(secret("s"), Observed::Present(stored(fields, &[])));
        self
    }

    fn filled_by(&mut self, manager: &str, second: i64) -> &mut Self {
        self.secret(json!({"metadata": {"managedFields": [write(manager, second, json!({"f:data": {}}))]}, "data": {"K": "eA=="}}))
    }

    fn producer(&mut self, writes: Value, synced: &str, ready: &str) -> &mut Self {
        let producer = json!({
            "metadata": {"name": "s", "generation": 2, "creationTimestamp": at(50), "managedFields": writes},
            "status": {"syncedResourceVersion": synced, "refreshTime": at(50), "conditions": [{"type": "Ready", "status": ready}]},
        });
        self.evidence.resources.insert(producer_name(), Observed::Present(Arc::new(from(producer))));
        self
    }

    /// With a producer that was changed at this second, and has not synced that.
    fn behind(&mut self, changed: i64, ready: &str) -> &mut Self {
        self.producer(json!([write("editor", changed, json!({"f:spec": {}}))]), "1-x", ready)
    }

    fn stale(&mut self, certain: bool) -> &mut Self {
        let node = StaleNode { certain, pods: [].into(), is_letting_go: false };
        self.evidence.copies = Observed::Present(vec![(secret("s"), OldCopies::On([("a".into(), node)].into()))]);
        self.evidence.nodes = Observed::Present(Fitting { nodes: ["a".into()].into(), ..Fitting::default() });
        self
    }

    fn missing(&mut self) -> &mut Self {
        self.evidence.pins.0.insert(secret("s"), Observed::Absent);
        self
    }

    fn standing(&mut self) -> &mut Standing {
        self.rollout.standing.as_mut().unwrap()
    }

    /// The age at which it goes, if it ever does, from its first check at the age `from_age`.
    fn play(&self, from_age: u64) -> Option<(u64, Clearance)> {
        let needs = Needs::of(&annotated(&self.annotations), &from(self.spec.clone()));
        let mut evidence = self.evidence.clone();
        if matches!(evidence.rollout, Observed::NotAsked) {
            evidence.rollout = Observed::Present(self.rollout.clone());
        }
        for age in from_age..=700 {
            let case =
                Case { policy: self.policy, age: Duration::from_secs(age), will_be_scheduled: true, ..case(&needs) };
            match decide(case, &evidence) {
                Step::Done(Verdict::Release(clearance)) => return Some((age, clearance)),
                Step::Done(Verdict::Hold { progress, .. }) => evidence.progress = progress,
                Step::Gather(stage) => panic!("the evidence covers {stage:?}"),
            }
        }
        None
    }

    /// `never`, or the age, with a `!` if the Pod is then unconfirmed.
    fn ends(&self, from_age: u64) -> String {
        let mark = |clearance: Clearance| if clearance.record().unmet.is_empty() { "" } else { "!" };
        self.play(from_age).map_or("never".into(), |(age, clearance)| format!("{age}{}", mark(clearance)))
    }
}

type Change = fn(&mut Scene);

/// For a stall, an outage and a shortfall.
fn ends(change: Change, on_timeout: OnTimeout, from_age: u64) -> String {
    let each = [Stall, Outage, Shortfall].map(|absence| {
        let mut scene = Scene::new(absence);
        scene.policy.on_timeout = on_timeout;
        change(&mut scene);
        scene.ends(from_age)
    });
    each.join(" ")
}

#[test]
fn every_kind_of_wait_lasts_as_long_as_the_pods_absence_can_be_borne() {
    const OWN: &str = "externalsecrets.external-secrets.io/s";
    let table: [(&str, Change, &str, &str); 18] = [
        ("a pending producer", |s| _ = s.behind(998, "True"), "never 58! 8!", "never never 8!"),
        ("a failed one", |s| _ = s.behind(998, "False"), "never 8! 0!", "never never 0!"),
        ("corrected after the Pod's creation", |s| _ = s.behind(1100, "True"), "never 60! 10!", "never never 10!"),
        ("long broken", |s| _ = s.behind(100, "False"), "never 0! 0!", "never never 0!"),
        ("its status is lost", |s| _ = s.behind(998, "True").filled_by(OWN, 999), "58! 58! 8!", "58! 58! 8!"),
        ("it was lost long ago", |s| _ = s.behind(100, "True").filled_by(OWN, 101), "0 0 0", "0 0 0"),
        ("the Secret was seeded", |s| _ = s.behind(998, "False").filled_by("kubectl", 10), "58! 8! 0!", "58! 58! 0!"),
        (
            "force-sync",
            |s| {
                _ = s.producer(
                    json!([write("kubectl", 998, json!({"f:metadata": {"f:annotations": {}}}))]),
                    "2-x",
                    "True",
                )
            },
            "58! 58! 8!",
            "58! 58! 8!",
        ),
        (
            "a placeholder",
            |s| _ = s.secret(json!({"metadata": {"annotations": {"reflector.v1.k8s.emberstack.com/reflects": "a/b"}}})),
            "never 60! 10!",
            "never never 10!",
        ),
        (
            "kept by a finalizer",
            |s| _ = s.secret(json!({"metadata": {"deletionTimestamp": at(995)}})),
            "never 55! 5!",
            "never never 5!",
        ),
        (
            "an annotation",
            |s| s.annotations.push((names::WAIT_FOR, "secret/s annotation:a=1")),
            "never never 0!",
            "never never 0!",
        ),
        ("a key", |s| s.annotations.push((names::WAIT_FOR, "secret/s key=a")), "never never 10!", "never never 10!"),
        ("a stale node", |s| _ = s.stale(true), "never 60! 60!", "never never 60!"),
        ("a node in doubt", |s| _ = s.stale(false), "0! 0! 0!", "0! 0! 0!"),
        (
            "a stale pull secret",
            |s| s.stale(true).spec = json!({"imagePullSecrets": [{"name": "s"}]}),
            "0 0 0",
            "0 0 0",
        ),
        ("a missing object", |s| _ = s.missing(), "600 600 600", "never never 600"),
        (
            "beside another gate",
            |s| s.missing().spec["schedulingGates"] = json!([{"name": "a/b"}]),
            "10 10 10",
            "10 10 10",
        ),
        ("in a gang", |s| s.missing().spec["schedulingGroup"] = json!({"podGroupName": "g"}), "10 10 10", "10 10 10"),
    ];
    for (name, change, safe, hold) in table {
        assert_eq!([OnTimeout::Safe, OnTimeout::Hold].map(|on| ends(change, on, 0)), [safe, hold], "{name}");
        assert_eq!(ends(change, OnTimeout::Release, 0).replace("600!", "never"), safe, "{name}, with release");
    }
}

#[test]
fn a_failed_read_holds_from_the_first_failure_however_old_the_pod_is() {
    let table: [(&str, Change, &str); 5] = [
        (
            "the producer",
            |s| _ = s.evidence.resources.insert(producer_name(), Observed::Failed("500".into())),
            "never 160! 110!",
        ),
        (
            "the owner",
            |s| s.behind(998, "False").evidence.rollout = Observed::Failed("500".into()),
            "never never never",
        ),
        ("the list of producers", |s| s.evidence.producers_unlisted = Some("429".into()), "160! 160! 110!"),
        ("the ledger", |s| s.evidence.copies = Observed::Failed("403".into()), "160! 160! 110!"),
        (
            "Helm's record",
            |s| {
                s.producer(json!([write("helm", 100, json!({"f:spec": {}}))]), "2-x", "True");
                s.rollout.applied = Some((at(1000), vec![Write { manager: "helm".into(), ..Write::default() }]));
                s.rollout.installation.helm_release = Some(("web".into(), "n".into()));
                s.evidence.helm = Observed::Failed("429".into());
            },
            "160! 160! 110!",
        ),
    ];
    for (name, change, want) in table {
        assert_eq!(ends(change, OnTimeout::Safe, 100), want, "{name}");
    }
}

#[test]
fn an_old_pod_that_is_evicted_gets_a_minute_to_come_back_before_a_stalled_rollout_goes_on() {
    let mut scene = Scene::new(Outage);
    scene.behind(998, "False").standing().recovering_since = Some(at(1300));
    assert_eq!(scene.ends(300), "360!");
}

#[test]
fn an_attempt_at_a_repair_does_not_let_the_rest_of_a_half_done_rollout_through() {
    let mut scene = Scene::new(Stall);
    *scene.behind(800, "False").standing() =
        Standing { absence: Stall, revised: at(800), has_run: true, ..Standing::default() };
    let needs = Needs::of(&annotated(&[]), &from(scene.spec.clone()));
    let evidence = Evidence { rollout: Observed::Present(scene.rollout.clone()), ..scene.evidence.clone() };
    let Step::Done(Verdict::Hold { progress, .. }) = decide(case(&needs), &evidence) else { panic!("it went") };
    scene.behind(1100, "False").evidence.progress = progress;
    assert_eq!(scene.ends(100), "never");
}

#[test]
fn a_failure_from_before_the_change_counts_only_after_the_grace_period() {
    let reported = json!({"manager": "operator", "time": at(500), "subresource": "status"});
    let mut scene = Scene::new(Shortfall);
    scene.producer(json!([write("editor", 998, json!({"f:spec": {}})), reported]), "1-x", "False");
    let (age, clearance) = scene.play(0).unwrap();
    assert_eq!((age, clearance.waived[0].reason()), (8, Reason::ProducerFailed));
}

#[test]
fn a_pin_that_was_read_while_its_producer_was_behind_is_not_kept_for_a_later_check() {
    let mut scene = Scene::new(Outage);
    let (_, clearance) = scene.behind(998, "False").play(0).unwrap();
    let mut pins = scene.evidence.pins;
    pins.0.insert(secret("other"), Observed::Absent);
    let Pins(kept) = pins.into_kept(&clearance.waived);
    assert_eq!(Vec::from_iter(kept.into_keys()), [secret("other")]);
}

#[test]
fn a_release_whose_steering_is_refused_is_unconfirmed_and_vouches_for_no_node() {
    let mut scene = Scene::new(Stall);
    scene.stale(true).evidence.nodes =
        Observed::Present(Fitting { nodes: ["a".into(), "b".into()].into(), ..Fitting::default() });
    let (_, steered) = scene.play(0).unwrap();
    let unsteered = steered.unsteered("no".into());
    assert_eq!((steered.avoid.len(), steered.record().incomplete), (1, false));
    assert_eq!((unsteered.avoid.len(), unsteered.record().incomplete), (0, true));
    assert_eq!(unsteered.record().unmet, ["StaleNodes"]);
}

#[test]
fn only_a_revision_that_an_installer_has_just_made_waits_for_the_rest_of_the_apply() {
    const ARGO: &str = "argocd-controller";
    let applied = |second, manager: &str| Rollout {
        applied: Some((at(second), vec![Write { manager: manager.into(), ..Write::default() }])),
        ..Rollout::unknown(at(second))
    };
    let hook = Installation { is_hook: true, ..Installation::default() };
    let usual = Policy::default();
    for (name, rollout, written, policy, want) in [
        ("not sent yet", applied(999, ARGO), 500, usual, "3"),
        ("sent in the same second", applied(999, ARGO), 999, usual, "0"),
        ("an apply of long ago", applied(900, ARGO), 500, usual, "0"),
        ("a scale-up", Rollout { revised: at(500), ..applied(999, ARGO) }, 400, usual, "0"),
        ("a restart", applied(999, "kubectl-rollout"), 500, usual, "0"),
        ("another installer's object", applied(999, "kustomize-controller"), 500, usual, "0"),
        ("a hook", Rollout { installation: hook, ..applied(999, ARGO) }, 500, usual, "0"),
        ("a clock that is ahead", applied(1100, ARGO), 500, usual, "4"),
        ("told to hold", applied(999, ARGO), 500, Policy { on_timeout: OnTimeout::Hold, ..usual }, "3"),
        ("turned off", applied(999, ARGO), 500, Policy { settle: Duration::ZERO, ..usual }, "0"),
    ] {
        let mut scene = Scene { rollout, policy, ..Scene::new(Stall) };
        scene.producer(json!([write(ARGO, written, json!({"f:spec": {}}))]), "2-x", "True");
        assert_eq!(scene.ends(0), want, "{name}");
    }
}

#[test]
fn an_installer_is_whoever_has_just_changed_the_template_or_something_that_the_pod_reads() {
    let by = |manager: &str, is_apply| Write { manager: manager.into(), is_apply, ..Write::default() };
    // The producer was last sent by `deployer`, long ago. The Secret `other` was last written by it at this second.
    for (name, author, template, other_written, want) in [
        ("a tool of any name", Author::Anyone, by("deployer-2.1", false), 500, "3"),
        ("an image updater", Author::Anyone, by("updater", true), 500, "0"),
        ("a restart in mid-release", Author::Anyone, by("Reloader", false), 998, "2"),
        ("a restart after the release", Author::Anyone, by("Reloader", false), 995, "0"),
        ("a canary", Author::Controller, Write { owns_selector: true, ..by("rollouts", false) }, 500, "3"),
        ("a restart of an operator's workload", Author::Controller, by("kubectl-rollout", false), 500, "0"),
        (
            "a Job with a copy of Helm's marks",
            Author::ControllersOneOff,
            Write { owns_helm_mark: true, ..by("deployer", false) },
            500,
            "0",
        ),
        ("a Job that is applied", Author::OneOff, by("deployer", true), 500, "3"),
        ("a Job of a pipeline", Author::OneOff, by("deployer", false), 998, "0"),
        ("a Job of another object", Author::ControllersOneOff, by("deployer", true), 500, "0"),
    ] {
        let rollout = Rollout { author, applied: Some((at(999), vec![template])), ..Rollout::unknown(at(999)) };
        assert_eq!(beside_another_secret(rollout, other_written).ends(0), want, "{name}");
    }
}

#[test]
fn a_slow_apply_is_waited_for_from_its_latest_write_up_to_a_cap() {
    let template = Write { manager: "deployer".into(), ..Write::default() };
    for (other_written, want) in [(1002, "6"), (1020, "24"), (1100, "33")] {
        let rollout = Rollout { applied: Some((at(999), vec![template.clone()])), ..Rollout::unknown(at(999)) };
        let checked_at = (other_written as u64 - 1000).min(30);
        assert_eq!(beside_another_secret(rollout, other_written).ends(checked_at), want);
    }
}

fn beside_another_secret(rollout: Rollout, written: i64) -> Scene {
    let spec = json!({"containers": [{"envFrom": [{"secretRef": {"name": "s"}}, {"secretRef": {"name": "other"}}]}]});
    let mut scene = Scene { spec, rollout, ..Scene::new(Stall) };
    scene.producer(json!([write("deployer", 500, json!({"f:spec": {}}))]), "2-x", "True");
    let other = json!({"metadata": {"managedFields": [write("deployer", written, json!({"f:data": {}}))]}});
    scene.evidence.pins.0.insert(secret("other"), Observed::Present(stored(other, &[])));
    scene
}
