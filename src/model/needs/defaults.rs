//! What a namespace's annotations set for its Pods.

use crate::model::{
    Directives, Needs, Policy, names,
    needs::{
        annotations,
        ignored::Pattern,
        policy::{JobHold, Overrides},
    },
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use std::borrow::Cow;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Defaults {
    pub overrides: Overrides,
    pub job_hold: Option<JobHold>,
    pub ignore: Vec<Pattern>,
    /// What has no effect. Unlike a Pod's own mistake it holds nothing, because it would hold the whole namespace.
    pub complaints: Vec<String>,
}

impl Defaults {
    pub fn read(namespace: &ObjectMeta) -> Self {
        let mut meta = ObjectMeta { annotations: namespace.annotations.clone(), ..ObjectMeta::default() };
        let mut take = |key: &str| meta.annotations.as_mut()?.remove(key);
        let misplaced = [
            (names::WAIT_FOR, "an annotation on a Pod or Job"),
            (names::SKIP, "a label on a Pod or Job"),
            (names::ENABLED, "a label"),
        ];
        let misplaced = misplaced.into_iter().filter(|(key, _)| take(key).is_some());
        let mut complaints = Vec::from_iter(
            misplaced.map(|(key, right)| format!("{key} has no effect as an annotation on a namespace; it is {right}")),
        );
        let mut read = Directives::read(&meta);
        let job_hold = read.single(&meta, names::JOB_HOLD, str::parse);
        meta.labels = namespace.labels.clone();
        complaints.extend(read.invalid.into_iter().chain(annotations::lint(&meta)));
        Self { overrides: read.overrides, job_hold, ignore: read.ignore, complaints }
    }

    pub fn policy(&self, install: Policy) -> Policy {
        Policy::resolve(install, self.overrides)
    }

    /// A Pod's needs, without what the namespace ignores.
    pub fn needs<'a>(&self, needs: &'a Needs) -> Cow<'a, Needs> {
        let mut needs = Cow::Borrowed(needs);
        if !self.ignore.is_empty() {
            needs.to_mut().objects.retain(|need| !self.ignore.iter().any(|pattern| pattern.matches(&need.object)));
        }
        needs
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        needs::policy::OnTimeout,
        testing::{annotated, from, secret},
    };
    use serde_json::json;
    use std::time::Duration;

    #[test]
    fn the_pods_own_value_wins_and_the_lists_are_merged() {
        let defaults = Defaults::read(&annotated(&[
            (names::TIMEOUT, "1m"),
            (names::ON_TIMEOUT, "hold"),
            (names::IGNORE, "secret/a*"),
            (names::JOB_HOLD, "suspend"),
        ]));
        let pull = ["a1", "b", "c"].map(|name| json!({"name": name}));
        let own = Needs::of(
            &annotated(&[(names::TIMEOUT, "2m"), (names::IGNORE, "secret/b")]),
            &from(json!({"imagePullSecrets": pull})),
        );
        let policy = Policy::resolve(defaults.policy(Policy::default()), own.directives.overrides);
        assert_eq!((policy.timeout, policy.on_timeout), (Duration::from_secs(120), OnTimeout::Hold));
        assert_eq!(Vec::from_iter(defaults.needs(&own).objects.iter().map(|need| need.object.clone())), [secret("c")]);
        assert_eq!((defaults.job_hold, defaults.complaints.len()), (Some(JobHold::Suspend), 0));
    }

    #[test]
    fn what_is_not_understood_is_named_and_has_no_effect() {
        for (key, value, complaint) in [
            (names::TIMEOUT, "soon", "write a duration"),
            (names::JOB_HOLD, "yes", "write pods or suspend"),
            (names::IGNORE, "peers-*", "KIND/NAME"),
            (names::WAIT_FOR, "secret/a", "has no effect"),
            (names::ENABLED, "true", "it is a label"),
            ("refgate.dev/timout", "1m", "did you mean refgate.dev/timeout"),
        ] {
            let defaults = Defaults::read(&annotated(&[(key, value)]));
            assert!(matches!(&defaults.complaints[..], [only] if only.contains(complaint)), "{defaults:?}");
            assert_eq!(Defaults { complaints: Vec::new(), ..defaults }, Defaults::default());
        }
    }
}
