//! Whether refgate's Roles are in place, where it has no access to the whole cluster.

use crate::cluster::{
    Api,
    client::{
        api::{Call, Path},
        barrier::{ReadBarrier, SharedReads},
    },
};
use k8s_openapi::api::authorization::v1::{ResourceRule, SelfSubjectRulesReview, SubjectRulesReviewStatus};
use parking_lot::Mutex;
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};

/// The group, the resource and the verbs without which a Pod or Job that is held could not be released.
pub const ESSENTIAL: [(&str, &str, &str); 4] = [
    ("", "secrets", "get list watch"),
    ("", "configmaps", "get list watch"),
    ("", "pods", "get list watch patch"),
    ("batch", "jobs", "get list watch patch"),
];

pub struct Grants {
    api: Api,
    pub listed: BTreeSet<String>,
    /// What each namespace that has been asked about lacks.
    missing: Mutex<BTreeMap<String, Vec<String>>>,
    reviews: SharedReads<String, Option<Vec<String>>>,
}

impl Grants {
    pub fn new(api: Api, listed: BTreeSet<String>) -> Self {
        Self { api, listed, missing: Mutex::default(), reviews: SharedReads::new(8) }
    }

    /// As of the last answer.
    pub fn granted(&self) -> BTreeSet<String> {
        self.missing.lock().iter().filter(|(_, missing)| missing.is_empty()).map(|(name, _)| name.clone()).collect()
    }

    /// What the namespace lacks, as of the last answer. `None` until there has been one.
    pub fn missing(&self, namespace: &str) -> Option<Vec<String>> {
        self.missing.lock().get(namespace).cloned()
    }

    /// Asks the API server. If it does not answer, the last answer stands.
    pub async fn refresh(&self, namespace: &str, barrier: ReadBarrier) {
        let (api, name) = (self.api.clone(), namespace.to_owned());
        let ask = || async move { review(&api, &name).await.map(|rules| lacking(&rules.resource_rules)) };
        if let Some(missing) = self.reviews.get(namespace.to_owned(), barrier, ask).await {
            self.missing.lock().insert(namespace.to_owned(), missing);
        }
    }
}

/// What refgate is sure to lack in a namespace. `None` if the API server does not answer.
pub async fn surely_missing(api: &Api, namespace: &str) -> Option<Vec<String>> {
    let rules = review(api, namespace).await?;
    // An authorizer that cannot list its rules may grant the rest.
    Some(if rules.incomplete { Vec::new() } else { lacking(&rules.resource_rules) })
}

async fn review(api: &Api, namespace: &str) -> Option<SubjectRulesReviewStatus> {
    let path = Path::new("/apis/authorization.k8s.io/v1", None, "selfsubjectrulesreviews");
    let call = Call::post("review_access", path, &json!({"spec": {"namespace": namespace}}));
    api.json::<SelfSubjectRulesReview>(call).await.ok()?.status
}

fn lacking(rules: &[ResourceRule]) -> Vec<String> {
    let has = |all: &[String], one: &str| all.iter().any(|other| other == one || other == "*");
    let allows = |group, resource, verb| {
        rules.iter().filter(|rule| rule.resource_names.as_ref().is_none_or(Vec::is_empty)).any(|rule| {
            has(rule.api_groups.as_deref().unwrap_or_default(), group)
                && has(rule.resources.as_deref().unwrap_or_default(), resource)
                && has(&rule.verbs, verb)
        })
    };
    let actions = ESSENTIAL
        .iter()
        .flat_map(|(group, resource, verbs)| verbs.split(' ').map(move |verb| (*group, *resource, verb)));
    actions
        .filter(|(group, resource, verb)| !allows(group, resource, verb))
        .map(|(_, resource, verb)| format!("{verb} {resource}"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::from;

    #[test]
    fn a_wildcard_grants_and_a_rule_for_some_names_does_not() {
        let rules: Vec<ResourceRule> = from(json!([
            {"apiGroups": ["*"], "resources": ["pods", "jobs", "configmaps"], "verbs": ["*"]},
            {"apiGroups": [""], "resources": ["secrets"], "verbs": ["get", "list"]},
            {"apiGroups": [""], "resources": ["secrets"], "verbs": ["watch"], "resourceNames": ["one"]},
        ]));
        assert_eq!(lacking(&rules), ["watch secrets"]);
    }
}
