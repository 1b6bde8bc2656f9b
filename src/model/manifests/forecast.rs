//! What would be held if a set of manifests were applied, and what else would go wrong.

use crate::model::{
    DataRef, Facts, Finding, Hold, Needs, Policy, Reason,
    manifests::{
        near,
        scene::Scene,
        slips,
        sources::{FILLED, Provider},
        validate::is_template,
    },
    names,
    needs::{
        Need,
        annotations::{AnnotationMatch, WantedCondition},
        catalog::Resolved,
        references::Place,
    },
    verdict::{
        case::Case,
        data::judge,
        decide::{Step, Verdict, decide},
        evidence::{Evidence, Observed, Pins},
        finding::Problem,
    },
};
use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

const BRIEFLY: &str = "waits for the grace period at most";

#[derive(Default)]
pub struct Forecast {
    /// What would hold it beyond the grace period.
    pub waits: Vec<String>,
    /// What is probably a mistake, though it would hold nothing for long.
    pub warnings: Vec<String>,
    /// What is worth knowing.
    pub notes: Vec<String>,
}

impl Scene<'_> {
    /// Adds to the forecast of the workload that the Pods belong to.
    pub fn forecast(&self, install: Policy, forecast: &mut Forecast) {
        let template = &self.pods.template;
        forecast.warnings.extend(template.warnings.iter().cloned().chain(slips::unlisted_sub_paths(&template.spec)));

        let unnamed = self.needs.objects.iter().filter(|need| is_template(&need.object.name));
        forecast.notes.extend(
            unnamed.map(|need| format!("{} is not checked: its name is filled in later", need.object.titled())),
        );

        let (mut needs, exemption) = (self.foreseeable_needs(), self.exemption());
        let pins = self.pins(&needs);
        let policy = Policy { waits_for_producers: false, ..Policy::resolve(install, needs.directives.overrides) };
        let findings = self.decide(&needs, policy, &pins);
        for finding in &findings {
            let is_held = policy.holds(finding.hold, policy.grace);
            match (self.excuse(finding), &exemption, &self.pods.partial) {
                (Some(excuse), ..) => forecast.notes.push(format!("{finding}, but {excuse}")),
                // A blank certificate is there for the Pod, or for another, to fill.
                _ if finding.reason() == Reason::Placeholder && (exemption.is_some() || !is_held) => {
                    forecast.notes.extend(exemption.is_none().then(|| format!("{BRIEFLY}: {finding}")))
                }
                (_, Some(why), _) => {
                    forecast.warnings.push(format!("it is not held, because {why}, but {}", self.explain(finding)))
                }
                (.., Some(path)) => forecast
                    .warnings
                    .push(format!("a Pod that is built on {path} may be held: {}", self.explain(finding))),
                _ if is_held => forecast.waits.push(self.explain(finding)),
                _ => forecast.warnings.push(format!("{BRIEFLY}: {}", self.explain(finding))),
            }
        }
        // The gate cannot tell which Secrets a Secrets Store mount will create, but the classes in the input can.
        if std::mem::take(&mut needs.mount_creates_secrets) {
            let is_known = self.pods.classes.iter().all(|class| self.bundle.has_class(class, self.namespace()));
            let judged: BTreeSet<_> = findings.iter().filter_map(Finding::data).collect();
            for finding in judge(&needs, &pins) {
                if finding.data().is_none_or(|object| judged.contains(object)) {
                    continue;
                }
                let unknown =
                    (!is_known).then(|| "a SecretProviderClass that is not in the input may create it".into());
                match self.excuse(&finding).or(unknown) {
                    Some(excuse) => forecast.notes.push(format!("{finding}, but {excuse}")),
                    None => forecast.warnings.push(format!(
                        "it is not held, because its Secrets Store volume creates some Secrets, but {}",
                        self.explain(&finding)
                    )),
                }
            }
        }
        forecast.warnings.extend(self.optional_slips(&pins));
        forecast.warnings.extend(self.previous_content(&pins));
    }

    /// Why the gate leaves these Pods alone, if it does.
    fn exemption(&self) -> Option<String> {
        if self.namespace() == Some("kube-system") {
            Some("it is in kube-system".into())
        } else if names::skipped(&self.pods.template.meta) {
            Some(format!("it has the label {}", names::SKIP))
        } else {
            self.pods.template.spec.node().map(|_| "it has a nodeName".into())
        }
    }

    /// The needs without those that manifests can say nothing about.
    fn foreseeable_needs(&self) -> Needs {
        let mut needs = self.needs.clone();
        // What state another object will be in cannot be known. Only a kind that looks like a typo is left in.
        needs.directives.resources.retain(|entry| {
            !entry.resource.contains('.') && self.bundle.catalog().resolve(&entry.resource) == Resolved::Unlisted
        });
        if self.exemption().is_some() {
            needs.directives = Default::default();
            needs.objects.iter_mut().for_each(|need| need.expected = None);
        }
        let is_unreadable = |it: &DataRef| self.cluster.is_some_and(|pins| matches!(pins.get(it), Observed::Failed(_)));
        // The controller of a custom resource may fill in a name, as Argo Workflows does.
        needs.objects.retain(|need| !is_template(&need.object.name) && !is_unreadable(&need.object));
        for need in &mut needs.objects {
            need.uses.retain(|used| !used.key.as_deref().is_some_and(is_template));
            let sources = self.sources(&need.object);
            let is_produced = sources.iter().any(|it| it.writer != Provider::Installer || it.content.is_open);
            need.expected.iter_mut().for_each(|conditions| {
                conditions.retain(|condition| match condition {
                    WantedCondition::Version(_) | WantedCondition::Uid(_) => sources.is_empty(),
                    WantedCondition::Annotation(_) => !is_produced,
                    WantedCondition::Key(_) => true,
                })
            });
        }
        needs
    }

    fn pins(&self, needs: &Needs) -> Pins {
        let mut asked: HashMap<&DataRef, Vec<&str>> = HashMap::new();
        for need in &needs.objects {
            for (used, key) in need.uses.iter().filter_map(|used| Some((used, used.key.as_deref()?))) {
                let others = if let Place::SubPath { others, .. } = &used.place { &others[..] } else { &[] };
                others.iter().chain([&need.object]).for_each(|object| asked.entry(object).or_default().push(key));
            }
            for condition in need.expected.iter().flatten() {
                if let WantedCondition::Key(key) = condition {
                    asked.entry(&need.object).or_default().push(key);
                }
            }
        }
        let pin = |need: &Need| {
            let facts = self.applied(need, asked.get(&need.object).map_or(&[], Vec::as_slice));
            (need.object.clone(), facts.map_or(Observed::Absent, Observed::Present))
        };
        Pins(needs.objects.iter().map(pin).collect())
    }

    /// The object once the input is applied over what is stored, which keeps the keys that others have added. It has
    /// only the keys that are `asked` for, because one large object may be read by every workload.
    fn applied(&self, need: &Need, asked: &[&str]) -> Option<Arc<Facts>> {
        let (mut sources, stored) = (self.sources(&need.object), self.stored(&need.object));
        if !sources.iter().any(|source| self.bundle.creates(source, self.namespace())) && stored.is_none() {
            return None;
        }
        if sources.is_empty() {
            return stored.cloned();
        }
        // Of several manifests of the object itself, the last one wins.
        let own = sources.iter().copied().rfind(|source| source.writer == Provider::Installer).map(|it| &it.content);
        sources.retain(|source| source.writer != Provider::Installer);
        let key = |name: &str| {
            let mut contents = sources.iter().map(|source| &source.content).chain(own);
            let written = contents.find_map(|it| if it.is_open { Some(FILLED) } else { it.keys.get(name).copied() });
            Some((name.to_owned(), written.or_else(|| stored?.keys.get(name).copied())?))
        };
        let mut facts =
            Facts::parse(br#"{"metadata": {"uid": "", "resourceVersion": "1"}}"#, &[], self.bundle.catalog().producers)
                .ok()?;
        facts.keys = asked.iter().copied().filter_map(key).collect();
        if let Some(own) = own {
            let is_blank = sources.is_empty() && !own.is_open && stored.is_none_or(|it| it.placeholder.is_some());
            facts.placeholder = own.placeholder.clone().filter(|_| is_blank);
            let is_met =
                |(name, wanted): &AnnotationMatch| own.annotations.get(name).is_some_and(|it| wanted.is_met_by(it));
            facts.answered = need.matches().into_iter().filter(is_met).collect();
        }
        Some(Arc::new(facts))
    }

    fn decide(&self, needs: &Needs, policy: Policy, pins: &Pins) -> Vec<Finding> {
        let case = Case {
            namespace: "",
            needs,
            origin: &self.workload.origin,
            policy,
            catalog: self.bundle.catalog(),
            created: self.now,
            age: Duration::ZERO,
            downtime: &[],
            will_be_scheduled: false,
            has_time: false,
        };
        // Caches catch up and installers finish by themselves, so none is waited for.
        let evidence =
            Evidence { pins: pins.clone(), rollout: Observed::Absent, caches: Observed::Absent, ..Evidence::default() };
        match decide(case, &evidence) {
            Step::Done(Verdict::Hold { findings, .. }) => findings,
            Step::Done(Verdict::Release(clearance)) => clearance.waived,
            Step::Gather(stage) => unreachable!("the evidence covers {stage:?}"),
        }
    }

    /// Why what is missing will probably be written by a workload or an operator in the input.
    fn excuse(&self, finding: &Finding) -> Option<String> {
        let (object, makers) = (finding.data()?, &self.bundle.makers);
        // A Pod names whatever it reads, so its own rights are no excuse for what looks like a typo.
        let is_own_work = || !self.pods.template.spec.init_containers.is_empty() && self.suggestion(finding).is_none();
        match finding.problem()? {
            Problem::Absent | Problem::Deleting if self.late(object).is_none() => {
                let Some(maker) = makers.maker(self.waiter(), object) else { return self.named_by_a_resource(finding) };
                if maker.index == self.workload.index {
                    return is_own_work().then(|| "an init container may create it".into());
                }
                Some(format!("{} appears to create it", maker.title))
            }
            Problem::KeyMissing(_) if finding.hold == Hold::Grace => {
                (makers.may_update(&self.pods.template, self.namespace(), object.kind) && is_own_work())
                    .then(|| "an init container may write it".into())
            }
            _ => None,
        }
    }

    /// A name is weak evidence, so it is no excuse for what the input has nearly, or has but will not create.
    fn named_by_a_resource(&self, finding: &Finding) -> Option<String> {
        let object = finding.data()?;
        let mut namers = self.bundle.namers().of(&object.name, self.namespace()).into_iter();
        let namer = namers.find(|namer| self.order().blocks(namer.order).is_none())?;
        let is_a_slip = self.suggestion(finding).is_some_and(|near| near::is_slip(&object.name, near));
        (!is_a_slip && self.sources(object).is_empty())
            .then(|| format!("the operator of {} probably creates it", namer.title))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::manifests::{bundle::Builder, catalog::assumed, manifest::Manifest};
    use serde_json::{Value, json};

    fn manifest(api_version: &str, kind: &str, name: &str, rest: Value) -> Manifest {
        let mut value = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
        json_patch::merge(&mut value, &rest);
        Manifest(value)
    }

    fn annotated(annotations: Value) -> Value {
        json!({"metadata": {"annotations": annotations}, "stringData": {"password": "x"}})
    }

    fn job(annotations: Value) -> Manifest {
        let env = json!([{"name": "P", "valueFrom": {"secretKeyRef": {"name": "db", "key": "password"}}}]);
        let spec = json!({"containers": [{"name": "c", "env": env, "resources": {"limits": {"cpu": 1}}}]});
        manifest(
            "batch/v1",
            "Job",
            "j",
            json!({"metadata": {"annotations": annotations}, "spec": {"template": {"spec": spec}}}),
        )
    }

    fn generating(key: &str) -> Value {
        json!({"metadata": {"annotations": {"secret-generator.v1.mittwald.de/autogenerate": key}}})
    }

    #[test]
    fn a_producer_that_will_not_make_the_object_or_the_key_is_no_source_of_it() {
        for source in [
            manifest(
                "external-secrets.io/v1",
                "ExternalSecret",
                "db",
                json!({"spec": {"target": {"creationPolicy": "Merge"}}}),
            ),
            manifest(
                "secrets.hashicorp.com/v1beta1",
                "VaultStaticSecret",
                "a",
                json!({"spec": {"destination": {"name": "db"}}}),
            ),
            manifest("v1", "Secret", "db", generating("other")),
        ] {
            assert!(waits(&job(json!({})), &[source]).starts_with(r#"Secret "db" "#));
        }
    }

    #[test]
    fn another_resource_in_wait_for_is_taken_as_met_unless_it_looks_like_a_typo() {
        for (entry, is_held) in
            [("job/a condition=Complete", false), ("widgets.example.com/a", false), ("secrit/db", true)]
        {
            let secret = manifest("v1", "Secret", "db", annotated(json!({})));
            let found = waits(&job(json!({"refgate.dev/wait-for": entry})), &[secret]);
            assert_eq!((!found.is_empty(), found.contains("waitFor.resources")), (is_held, is_held), "{found}");
        }
    }

    fn waits(job: &Manifest, others: &[Manifest]) -> String {
        let mut builder = Builder::new(None, false, Vec::new(), assumed(Default::default()));
        for manifest in [job].into_iter().chain(others) {
            builder.add(manifest).unwrap();
        }
        let (bundle, mut forecast) = (&builder.finish().unwrap(), Forecast::default());
        let workload = &bundle.workloads().next().unwrap().unwrap();
        let pods = &workload.pods[0];
        let needs = &Needs::of(&pods.template.meta, &pods.template.spec);
        let scene = Scene { bundle, workload, pods, needs, cluster: None, now: jiff::Timestamp::UNIX_EPOCH };
        scene.forecast(Policy::default(), &mut forecast);
        forecast.waits.join("\n")
    }

    #[test]
    fn what_is_in_the_input_or_comes_from_it_is_not_waited_for() {
        for source in [
            manifest("v1", "Secret", "db", json!({"stringData": {"password": "x"}})),
            manifest("v1", "Secret", "db", json!({"metadata": {"namespace": "any"}, "data": {"password": "eA=="}})),
            manifest("external-secrets.io/v1", "ExternalSecret", "other", json!({"spec": {"target": {"name": "db"}}})),
            manifest("bitnami.com/v1alpha1", "SealedSecret", "db", json!({})),
            manifest(
                "secrets.hashicorp.com/v1beta1",
                "VaultPKISecret",
                "a",
                json!({"spec": {"destination": {"name": "db", "create": true}}}),
            ),
            manifest("trust.cert-manager.io/v1alpha1", "Bundle", "db", json!({"spec": {"target": {"secret": {}}}})),
            manifest(
                "v1",
                "Secret",
                "db",
                json!({"metadata": {"annotations": {"reflector.v1.k8s.emberstack.com/reflects": "a/b"}}}),
            ),
            manifest("v1", "Secret", "db", generating("password")),
        ] {
            assert_eq!(waits(&job(json!({})), &[source]), "");
        }
    }

    #[test]
    fn a_jobs_own_annotations_get_the_webhooks_warnings() {
        let job = job(json!({"refgate.dev/waitfor": "cm/a", "refgate.dev/job-hold": "suspnd"}));
        assert_eq!(job.template().unwrap().unwrap().warnings.len(), 2);
    }

    #[test]
    fn a_typo_gets_a_suggestion() {
        let plain = job(json!({}));
        assert!(waits(&plain, &[manifest("v1", "Secret", "dbs", json!({}))]).ends_with(r#"Did you mean "dbs"?"#));
        let misspelt = manifest("v1", "Secret", "db", json!({"stringData": {"pasword": "x"}}));
        assert!(waits(&plain, &[misspelt]).ends_with(r#"Did you mean "pasword"?"#));
        assert!(waits(&plain, &[manifest("example.k8s.io/v1", "Secret", "db", json!({}))]).contains("does not exist"));
    }

    #[test]
    fn a_hook_cannot_use_what_is_applied_after_it() {
        let helm = |phase, weight| json!({"helm.sh/hook": phase, "helm.sh/hook-weight": weight});
        let wave = |number| json!({"argocd.argoproj.io/sync-wave": number});
        for (hook, secret, want) in [
            (helm("pre-install,pre-upgrade", "0"), json!({}), "a Helm pre-install hook"),
            (helm("pre-install", "0"), helm("pre-install", "5"), "a Helm pre-install hook"),
            (helm("pre-install", "0"), helm("pre-install", "-5"), ""),
            (helm("pre-upgrade", "0"), json!({}), ""),
            (helm("post-install", "0"), wave("3"), ""),
            (json!({"argocd.argoproj.io/hook": "PreSync"}), json!({}), "an Argo CD PreSync hook"),
            (wave("-1"), json!({}), "later Argo CD sync wave"),
            (wave("1"), json!({}), ""),
            (json!({"argocd.argoproj.io/hook": "Sync"}), wave("1"), "later Argo CD sync wave"),
            (json!({}), json!({"argocd.argoproj.io/hook": "PostSync"}), "runs later, or not at all"),
            (json!({}), helm("test", "0"), "runs later, or not at all"),
            (json!({}), helm("post-install", "0"), ""),
            (helm("test", "0"), helm("test", "-1"), ""),
            (json!({"argocd.argoproj.io/hook": "PreSync", "refgate.dev/timeout": "5s"}), json!({}), ""),
        ] {
            let got = waits(&job(hook.clone()), &[manifest("v1", "Secret", "db", annotated(secret))]);
            assert!(got.contains(want) && got.is_empty() == want.is_empty(), "{hook}: {got}");
        }
    }

    #[test]
    fn a_maker_must_both_name_the_object_and_be_allowed_to_create_it() {
        let with = |argument: &str, verb: &str| {
            let spec = json!({"serviceAccountName": "maker", "containers": [{"args": [argument]}]});
            let binding = json!({"roleRef": {"kind": "Role", "name": "r"}, "subjects": [{"kind": "ServiceAccount", "name": "maker"}]});
            waits(
                &job(json!({})),
                &[
                    manifest("v1", "Pod", "maker", json!({"spec": spec})),
                    manifest(
                        "rbac.authorization.k8s.io/v1",
                        "Role",
                        "r",
                        json!({"rules": [{"resources": ["secrets"], "verbs": [verb]}]}),
                    ),
                    manifest("rbac.authorization.k8s.io/v1", "RoleBinding", "r", binding),
                ],
            )
        };
        assert_eq!(with("--secret-name=db", "create"), "");
        assert_ne!(with("--secret-name=db-2", "create"), "");
        assert_ne!(with("--secret-name=db", "get"), "");
    }
}
