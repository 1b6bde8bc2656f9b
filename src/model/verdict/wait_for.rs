//! The entries of `wait-for` that name something other than a Secret or ConfigMap.

use crate::model::{
    Finding, Hold, ResourceRef,
    needs::{
        annotations::ResourceExpectation,
        catalog::{Catalog, Resolved, Served},
    },
    rollout::{
        producers::Producer,
        state::{Circumstances, SpecChange, State},
    },
    verdict::{
        case::Case,
        evidence::{Evidence, Observed},
        finding::{Cause, ResourceProblem, Shortfall},
    },
    wire::resource::Resource,
};

/// An entry that can be looked up.
pub struct Awaited<'a> {
    pub name: ResourceRef,
    pub served: &'a Served,
    conditions: &'a [(String, String)],
}

/// The entries that can be looked up, and a finding for each other one. This takes no read.
pub fn resolve(case: Case<'_>) -> (Vec<Awaited<'_>>, Vec<Finding>) {
    let mut awaited = Vec::new();
    let mut causes = Vec::new();
    for ResourceExpectation { resource, name, conditions } in &case.needs.directives.resources {
        let entry = || format!("{resource}/{name}");
        match case.catalog.resolve(resource) {
            Resolved::Unlisted => causes.push(Cause::Unlisted(entry())),
            Resolved::NotServed(of) => causes.push(Cause::NotServed(of.named(name))),
            Resolved::Served(served) if case.origin.comes_from(&served.of.group, &served.kind, name) => {
                causes.push(Cause::AwaitsOwner(entry()))
            }
            Resolved::Served(served) => awaited.push(Awaited { name: served.of.named(name), served, conditions }),
        }
    }
    (awaited, causes.into_iter().map(|cause| cause.holds(Hold::UntilResolved)).collect())
}

pub fn judge(case: Case<'_>, awaited: &[Awaited<'_>], evidence: &Evidence, producers: &[Producer<'_>]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for Awaited { name, served, conditions } in awaited {
        let shortfall = |problem| {
            let resource = name.clone();
            let kind = served.kind.clone();
            Cause::Resource(Box::new(Shortfall { resource, kind, problem, has_conditions: !conditions.is_empty() }))
        };
        match evidence.resource(name) {
            Observed::Failed(error) => findings.push(
                Cause::ResourceUnreadable { resource: name.clone(), error: error.clone() }.holds(Hold::UntilResolved),
            ),
            Observed::NotAsked | Observed::Absent => {
                findings.push(shortfall(ResourceProblem::Absent).holds(Hold::UntilResolved))
            }
            Observed::Present(object) if object.is_deleting() => {
                findings.push(shortfall(ResourceProblem::Deleting).holds(Hold::UntilResolved))
            }
            Observed::Present(object) => {
                let changed = SpecChange::of(object).time;
                // A producer of one of the Pod's objects is judged with its target, which shows more.
                let is_judged = producers.iter().any(|producer| producer.name == name);
                for problem in conditions.iter().filter_map(|wanted| unmet(case.catalog, name, object, wanted)) {
                    if !matches!(problem, ResourceProblem::Undated(_)) {
                        findings.push(shortfall(problem).holds(Hold::UntilResolved));
                    } else if !is_judged && !case.came_after(Hold::Brief, changed) {
                        // Its status may never be written again, so this concerns only the Pods that come with the change.
                        findings.push(shortfall(problem).holds(Hold::Brief).since(changed));
                    }
                }
            }
        }
    }
    findings
}

fn unmet(
    catalog: &Catalog,
    name: &ResourceRef,
    object: &Resource,
    (wanted, status): &(String, String),
) -> Option<ResourceProblem> {
    let Some(condition) = object.condition(wanted).filter(|condition| condition.is(status)) else {
        // Whatever else a controller has put there is its own text, and is not passed on.
        let found = ["True", "False", "Unknown"].into_iter().find(|known| object.condition_is(wanted, known));
        return Some(ResourceProblem::Condition { wanted: wanted.clone(), status: status.clone(), found });
    };
    let observed = object.observed_by(condition);
    // Some producers stay `Ready` after their spec has changed, and say in another place how far they have got.
    let claims_success = condition.is("True") && ["ready", "synced"].contains(&wanted.to_ascii_lowercase().as_str());
    let producer = catalog.producers.find(&name.of);
    let state = producer.filter(|_| claims_success).map(|kind| kind.state(object, &Circumstances::of(object)));
    if observed.is_some_and(|observed| observed < object.metadata.generation)
        || matches!(state, Some(State::Pending | State::Failed))
    {
        return Some(ResourceProblem::Outdated(wanted.clone()));
    }
    let reported = object.metadata.managed_fields.status;
    let may_be_older = observed.is_none() && reported.is_some_and(|reported| reported < SpecChange::of(object).time);
    (may_be_older && state != Some(State::Synced)).then(|| ResourceProblem::Undated(wanted.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{at, from};
    use serde_json::json;

    #[test]
    fn a_condition_with_no_generation_is_in_doubt_until_the_status_is_written_after_the_change() {
        for (generation, reported, is_in_doubt) in [(2, 9, true), (2, 10, false), (1, 9, false)] {
            let writes =
                json!([{"time": at(10), "fieldsV1": {"f:spec": {}}}, {"time": at(reported), "subresource": "status"}]);
            let object = from(json!({
                "metadata": {"generation": generation, "creationTimestamp": at(0), "managedFields": writes},
                "status": {"conditions": [{"type": "Ready", "status": "True"}]},
            }));
            let name = crate::model::ResourceType::namespaced("example.com", "widgets").named("a");
            let problem = unmet(&Catalog::default(), &name, &object, &("Ready".into(), "True".into()));
            assert_eq!(
                problem,
                is_in_doubt.then(|| ResourceProblem::Undated("Ready".into())),
                "{generation} {reported}"
            );
        }
    }

    #[test]
    fn a_condition_counts_only_if_it_is_about_the_current_generation() {
        let ready = |more: serde_json::Value| {
            let mut condition = json!({"type": "Ready", "status": "True"});
            json_patch::merge(&mut condition, &more);
            json!([condition])
        };
        for (resource, status, is_met) in [
            ("jobs.batch", json!({"conditions": ready(json!({}))}), true),
            ("jobs.batch", json!({"conditions": ready(json!({"status": "False"}))}), false),
            ("jobs.batch", json!({"conditions": "nonsense"}), false),
            ("jobs.batch", json!({"conditions": ready(json!({})), "observedGeneration": 1}), false),
            (
                "jobs.batch",
                json!({"conditions": ready(json!({"observedGeneration": 2})), "observedGeneration": 1}),
                true,
            ),
            (
                "jobs.batch",
                json!({"conditions": ready(json!({"observedGeneration": 1})), "observedGeneration": 2}),
                false,
            ),
            (
                "externalsecrets.external-secrets.io",
                json!({"conditions": ready(json!({})), "syncedResourceVersion": "1-x"}),
                false,
            ),
            (
                "externalsecrets.external-secrets.io",
                json!({"conditions": ready(json!({})), "syncedResourceVersion": "2-x"}),
                true,
            ),
        ] {
            let name = resource.parse::<crate::model::ResourceType>().unwrap().named("a");
            let object = from(json!({"metadata": {"generation": 2}, "status": status}));
            assert_eq!(
                unmet(&Catalog::default(), &name, &object, &("ready".into(), "true".into())).is_none(),
                is_met,
                "{resource} {status}"
            );
        }
    }
}
