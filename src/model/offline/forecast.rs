//! What would be held if a set of manifests were applied.

use crate::model::{
    DataRef, Facts, Finding, Kind, Needs, Policy, Reason,
    check::{
        case::Case,
        data::judge,
        decide::{Step, Verdict, decide},
        evidence::{Evidence, Observed, Pins},
        facts::{Key, Placeholder},
        finding::Problem,
        placeholders::Unfilled,
    },
    needs::{
        Need,
        annotations::Condition,
        catalog::{Catalog, Resolved},
        policy::Limit,
    },
    offline::{
        catalog,
        manifest::{Manifest, Template},
    },
    text,
};
use jiff::Timestamp;
use serde_json::Value;
use std::{collections::HashMap, sync::Arc, time::Duration};

pub struct Bundle<'a> {
    manifests: &'a [&'a Manifest],
    /// Each object that is in the input or will be produced from it.
    sources: HashMap<DataRef, Vec<&'a Manifest>>,
    /// For manifests that name none. `None` where it is not known, so that they match every namespace.
    namespace: Option<&'a str>,
    catalog: Catalog,
}

#[derive(Default)]
pub struct Forecast {
    /// What would hold it beyond the grace period.
    pub waits: Vec<String>,
    pub notes: Vec<String>,
}

impl<'a> Bundle<'a> {
    pub fn new(manifests: &'a [&'a Manifest], namespace: Option<&'a str>) -> Self {
        let mut sources: HashMap<_, Vec<_>> = HashMap::new();
        for manifest in manifests {
            for object in manifest.object().map_or_else(|| manifest.produces(), |object| vec![object]) {
                sources.entry(object).or_default().push(*manifest);
            }
        }
        Self { manifests, sources, namespace, catalog: catalog::assumed() }
    }

    pub fn namespace_of<'b>(&'b self, manifest: &'b Manifest) -> Option<&'b str> {
        manifest.namespace().or(self.namespace)
    }

    fn together(&self, one: &Manifest, other: Option<&str>) -> bool {
        self.namespace_of(one).zip(other.or(self.namespace)).is_none_or(|(one, other)| one == other)
    }

    /// `cluster` is what is stored now, or `None` offline.
    pub fn forecast(
        &self,
        workload: &Manifest,
        template: &Template,
        cluster: Option<&Pins>,
        install: Policy,
        now: Timestamp,
    ) -> Forecast {
        let mut forecast = Forecast { notes: template.warnings.clone(), ..Forecast::default() };
        if !template.can_be_held() || self.namespace_of(workload) == Some("kube-system") {
            return forecast;
        }
        let mut needs = Needs::of(&template.meta, &template.spec);
        let (mut pins, mut late) = (Pins::default(), HashMap::new());
        for need in &mut needs.objects {
            let stored = cluster.and_then(|cluster| cluster.get(&need.object).present().cloned());
            let mut sources: Vec<_> = self.sources.get(&need.object).into_iter().flatten().copied().collect();
            sources.retain(|source| source.is_cluster_wide() || self.together(workload, source.namespace()));
            sources.retain(|source| {
                workload.blocks(source, cluster.is_some()).map(|why| late.insert(need.object.clone(), why)).is_none()
            });

            let is_root_ca = need.object.kind == Kind::ConfigMap && need.object.name == "kube-root-ca.crt";
            if !is_root_ca && sources.iter().all(|source| source.produces().is_empty()) {
                let facts = sources.last().and_then(|source| applied(source, need, stored.as_deref())).map(Arc::new);
                pins.0.insert(need.object.clone(), facts.or(stored).map_or(Observed::Absent, Observed::Present));
            }
        }
        // The others will be made by a controller, so their content cannot be known yet.
        needs.objects.retain(|need| pins.0.contains_key(&need.object));
        // What state another object will be in cannot be known either. Only a kind that looks like a typo is left in.
        needs.directives.resources.retain(|entry| {
            !entry.resource.contains('.') && self.catalog.resolve(&entry.resource) == Resolved::Unlisted
        });
        let policy = Policy { waits_for_producers: false, ..Policy::resolve(install, needs.directives.overrides) };
        let case = Case {
            namespace: "",
            needs: &needs,
            origin: &workload.origin(),
            policy,
            catalog: &self.catalog,
            created: now,
            age: Duration::ZERO,
            will_be_scheduled: false,
            has_time: false,
        };
        // Caches catch up and installers finish by themselves, so none is waited for.
        let evidence = Evidence { pins, rollout: Observed::Absent, caches: Observed::Absent, ..Evidence::default() };
        let findings = match decide(case, &evidence) {
            Step::Done(Verdict::Hold { findings, .. }) => findings,
            Step::Done(Verdict::Release(clearance)) => clearance.waived,
            Step::Gather(stage) => unreachable!("the evidence covers {stage:?}"),
        };
        for finding in findings {
            let missing = finding.data().filter(|_| finding.reason() == Reason::ObjectMissing);
            if !policy.holds(finding.hold, policy.grace) {
                forecast.notes.push(format!("waits for the grace period at most: {finding}"));
            } else if let Some(why) = finding.data().and_then(|object| late.get(object)) {
                forecast.waits.push(format!("{finding}. It is in the input, but {why}"));
            } else if let Some(maker) = missing.and_then(|object| self.maker(workload, object)) {
                let (kind, name) = (maker.kind(), text::quote(maker.name()));
                forecast.notes.push(format!("{finding}, but {kind} {name} appears to create it"));
            } else {
                forecast.waits.push(self.with_suggestion(&finding, &evidence.pins));
            }
        }
        forecast
    }

    fn with_suggestion(&self, finding: &Finding, pins: &Pins) -> String {
        let near = finding.data().and_then(|object| match (finding.problem()?, pins.get(object)) {
            (Problem::KeyMissing(key), Observed::Present(facts)) => {
                text::nearest(key, facts.keys.keys().map(String::as_str))
            }
            (_, Observed::Absent) => text::nearest(
                &object.name,
                self.sources.keys().filter(|other| other.kind == object.kind).map(|other| &*other.name),
            ),
            _ => None,
        });
        near.map_or_else(|| finding.to_string(), |near| format!("{finding}. Did you mean {}?", text::quote(near)))
    }

    /// A workload that names the object, may create such objects, and can start without it.
    fn maker(&self, waiter: &Manifest, object: &DataRef) -> Option<&'a Manifest> {
        self.manifests.iter().copied().find(|maker| {
            let Ok(Some(template)) = maker.template() else { return false };
            let mut needs = Needs::of(&template.meta, &template.spec);
            needs.objects.retain(|need| need.object == *object);
            let is_stuck = judge(&needs, &Pins([(object.clone(), Observed::Absent)].into()), Timestamp::UNIX_EPOCH)
                .iter()
                .any(|finding| finding.hold.limit() > Limit::Grace);
            let account = template
                .spec
                .service_account_name
                .as_deref()
                .or(template.spec.service_account.as_deref())
                .unwrap_or("default");
            let rules =
                || self.rules(maker, account, waiter).filter(|rule| lists(rule, "resources", object.kind.plural()));
            let names_it = || {
                maker.words().contains(object.name.as_str())
                    || rules().any(|rule| lists(rule, "resourceNames", &object.name))
            };
            !std::ptr::eq(*maker, waiter)
                && !is_stuck
                && waiter.blocks(maker, false).is_none()
                && rules().any(|rule| lists(rule, "verbs", "create"))
                && names_it()
        })
    }

    /// The RBAC rules that the input gives a workload's ServiceAccount in the namespace of `place`.
    fn rules(&self, workload: &'a Manifest, account: &str, place: &Manifest) -> impl Iterator<Item = &'a Value> {
        let applies = move |manifest: &Manifest| {
            manifest.kind().starts_with("Cluster") || self.together(place, manifest.namespace())
        };
        let is_account = move |subject: &Value| {
            subject["kind"] == "ServiceAccount"
                && subject["name"] == account
                && self.together(workload, subject["namespace"].as_str())
        };
        let bindings = self.manifests.iter().filter(move |binding| {
            binding.kind().ends_with("RoleBinding")
                && applies(binding)
                && binding.0["subjects"].as_array().is_some_and(|all| all.iter().any(is_account))
        });
        let roles = bindings.flat_map(move |binding| {
            let bound = &binding.0["roleRef"];
            self.manifests
                .iter()
                .filter(move |role| bound["kind"] == role.kind() && bound["name"] == role.name() && applies(role))
        });
        roles.filter_map(|role| role.0["rules"].as_array()).flatten()
    }
}

fn lists(rule: &Value, field: &str, item: &str) -> bool {
    rule[field].as_array().is_some_and(|items| items.iter().any(|other| other == item || other == "*"))
}

/// The object once its manifest is applied over what is stored, which keeps the keys that others have added.
fn applied(source: &Manifest, need: &mut Need, stored: Option<&Facts>) -> Option<Facts> {
    let mut facts = source.facts(&need.matches())?;
    // The API gives it these, so a manifest cannot tell.
    need.expected
        .iter_mut()
        .for_each(|conditions| conditions.retain(|c| !matches!(c, Condition::Version(_) | Condition::Uid(_))));
    if let Some(Placeholder::Unfilled(Unfilled { keys: Some(keys), .. })) = facts.placeholder.clone() {
        facts.keys.extend(keys.into_iter().map(|key| (key, Key { empty: false, binary: false })));
        facts.placeholder = None;
    }
    if let Some(stored) = stored {
        facts.keys = stored.keys.clone().into_iter().chain(facts.keys).collect();
        facts.placeholder = facts.placeholder.and(stored.placeholder.clone());
    }
    Some(facts)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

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
        let all: Vec<_> = others.iter().chain([job]).collect();
        Bundle::new(&all, None)
            .forecast(job, &job.template().unwrap().unwrap(), None, Policy::default(), Timestamp::UNIX_EPOCH)
            .waits
            .join("\n")
    }

    #[test]
    fn what_is_in_the_input_or_comes_from_it_is_not_waited_for() {
        for source in [
            manifest("v1", "Secret", "db", json!({"stringData": {"password": "x"}})),
            manifest("v1", "Secret", "db", json!({"metadata": {"namespace": "any"}, "data": {"password": "eA=="}})),
            manifest("external-secrets.io/v1", "ExternalSecret", "other", json!({"spec": {"target": {"name": "db"}}})),
            manifest("bitnami.com/v1alpha1", "SealedSecret", "db", json!({})),
            manifest("cert-manager.io/v1", "Certificate", "other", json!({"spec": {"secretName": "db"}})),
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
    fn a_workload_that_the_api_would_not_know_is_an_error_and_not_passed_over() {
        for (api_version, kind) in
            [("v1", "Deployment"), ("apps/v1", "deployment"), ("extensions/v1beta1", "Deployment")]
        {
            let error = manifest(api_version, kind, "a", json!({})).template().err().unwrap();
            assert_eq!(error, "the API knows this as apiVersion apps/v1, kind Deployment");
        }
        assert!(manifest("batch.volcano.sh/v1alpha1", "Job", "a", json!({})).template().unwrap().is_none());
    }

    #[test]
    fn a_jobs_own_annotations_get_the_webhooks_warnings() {
        let job = job(json!({"refgate.dev/waitfor": "cm/a", "refgate.dev/job-hold": "suspnd"}));
        assert_eq!(job.template().unwrap().unwrap().warnings.len(), 2);
    }

    #[test]
    fn an_error_in_a_workload_does_not_quote_the_value() {
        for (env, want) in
            [(json!("P=MARKED"), "string, expected EnvVar"), (json!({"value": 1234}), "integer, expected a string")]
        {
            let pod = manifest("v1", "Pod", "p", json!({"spec": {"containers": [{"env": [env]}]}}));
            assert_eq!(pod.template().err().unwrap(), format!("in spec: invalid type: {want}"));
        }
    }

    #[test]
    fn a_typo_gets_a_suggestion() {
        let plain = job(json!({}));
        assert!(waits(&plain, &[manifest("v1", "Secret", "dbs", json!({}))]).ends_with(r#"Did you mean "dbs"?"#));
        let misspelt = manifest("v1", "Secret", "db", json!({"stringData": {"pasword": "x"}}));
        assert!(waits(&plain, &[misspelt]).ends_with(r#"Did you mean "pasword"?"#));
        assert!(waits(&plain, &[manifest("example.com/v1", "Secret", "db", json!({}))]).contains("does not exist"));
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
