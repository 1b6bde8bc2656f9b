//! The entries of `wait-for` that name something other than a Secret or ConfigMap.

use crate::model::{
    Finding, Hold, ResourceRef,
    needs::{
        annotations::ResourceExpectation,
        catalog::{Resolved, Served},
    },
    rollout::declared::{Context, ProducerKind, State},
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
    let (mut awaited, mut causes) = (Vec::new(), Vec::new());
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

pub fn judge(awaited: &[Awaited<'_>], evidence: &Evidence) -> Vec<Finding> {
    let mut causes = Vec::new();
    for Awaited { name, served, conditions } in awaited {
        let problems = match evidence.resource(name) {
            Observed::Failed(error) => {
                causes.push(Cause::ResourceUnreadable { resource: name.clone(), error: error.clone() });
                continue;
            }
            Observed::NotAsked | Observed::Absent => vec![ResourceProblem::Absent],
            Observed::Present(object) if object.is_deleting() => vec![ResourceProblem::Deleting],
            Observed::Present(object) => conditions.iter().filter_map(|wanted| unmet(name, object, wanted)).collect(),
        };
        let shortfall = |problem| Shortfall {
            resource: name.clone(),
            kind: served.kind.clone(),
            problem,
            has_conditions: !conditions.is_empty(),
        };
        causes.extend(problems.into_iter().map(|problem| Cause::Resource(Box::new(shortfall(problem)))));
    }
    causes.into_iter().map(|cause| cause.holds(Hold::UntilResolved)).collect()
}

fn unmet(name: &ResourceRef, object: &Resource, (wanted, status): &(String, String)) -> Option<ResourceProblem> {
    let Some(condition) = object.condition(wanted).filter(|condition| condition.is(status)) else {
        // Whatever else a controller has put there is its own text, and is not passed on.
        let found = ["True", "False", "Unknown"].into_iter().find(|known| object.condition_is(wanted, known));
        return Some(ResourceProblem::Condition { wanted: wanted.clone(), status: status.clone(), found });
    };
    let generation = object.metadata.generation;
    let observed = condition.observed_generation().or(object.status["observedGeneration"].as_i64());
    // Some producers stay `Ready` after their spec has changed, and say in another place how far they have got.
    let claims_success = condition.is("True") && ["ready", "synced"].contains(&wanted.to_ascii_lowercase().as_str());
    let context = Context { generation, target_exists: true, ..Context::default() };
    let state = ProducerKind::find(&name.of).filter(|_| claims_success).map(|kind| kind.state(object, context));
    let is_outdated =
        observed.is_some_and(|observed| observed < generation) || matches!(state, Some(State::Pending | State::Failed));
    is_outdated.then(|| ResourceProblem::Outdated(wanted.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::from;
    use serde_json::json;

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
                unmet(&name, &object, &("ready".into(), "true".into())).is_none(),
                is_met,
                "{resource} {status}"
            );
        }
    }
}
