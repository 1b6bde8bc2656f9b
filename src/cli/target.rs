//! Reads `KIND/NAME`, and kubectl's other form, `KIND NAME...`.

use crate::model::{
    manifests::manifest::{WORKLOAD_KINDS, WorkloadKind},
    text::quote,
    wire::refs::is_object_name,
};
use anyhow::{Context, ensure};

pub struct Target {
    pub kind: &'static WorkloadKind,
    pub name: String,
}

fn kind(word: &str) -> Option<&'static WorkloadKind> {
    // kubectl prints kinds with their group: job.batch/NAME.
    let word = word.split('.').next()?.to_lowercase();
    WORKLOAD_KINDS.iter().find(|kind| word == kind.short || word == kind.singular() || word == kind.plural())
}

/// A bare name is a Pod's, as with `kubectl logs`.
pub fn parse(words: &[String]) -> anyhow::Result<Vec<Target>> {
    let leading = words.first().filter(|first| words.len() > 1 && !first.contains('/')).and_then(|first| kind(first));
    let target = |word: &String| {
        let (kind, name) = match word.split_once('/') {
            None => (leading.unwrap_or(&WORKLOAD_KINDS[0]), word.as_str()),
            Some((typed, name)) => {
                let known = WORKLOAD_KINDS.each_ref().map(WorkloadKind::singular).join(", ");
                (kind(typed).with_context(|| format!("the kind {} is not one of {known}", quote(typed)))?, name)
            }
        };
        ensure!(is_object_name(name), "{} is not a valid name", quote(name));
        Ok(Target { kind, name: name.into() })
    };
    words[usize::from(leading.is_some())..].iter().map(target).collect()
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.kind.singular(), self.name)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn kubectls_forms_are_understood() {
        let parsed = |line: &str| {
            let targets = super::parse(&line.split(' ').map(String::from).collect::<Vec<_>>());
            targets.map_or_else(
                |error| error.to_string(),
                |all| all.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "),
            )
        };
        assert_eq!(parsed("web po/a job.batch/b Deployments/c"), "pod/web pod/a job/b deployment/c");
        assert_eq!(parsed("sts a b"), "statefulset/a statefulset/b");
        assert!(parsed("svc/a").starts_with("the kind \"svc\" is not one of pod, job"));
        assert_eq!(parsed("pod/../x"), "\"../x\" is not a valid name");
    }
}
