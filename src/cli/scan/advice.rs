//! What to do next about a workload. The scan itself does none of it.

use super::{Found, Type};
use crate::{
    cli::suggest::Suggester,
    model::running::inventory::{RunningWorkload, WorkloadId},
};

pub fn next_steps(
    namespace: &str,
    id: &WorkloadId,
    workload: &RunningWorkload,
    findings: &[Found],
    suggest: &Suggester,
) -> Vec<String> {
    let command = |start: &str, target: &str| suggest.on(start, target, namespace);
    let first = |wanted| findings.iter().find(|found| found.r#type == wanted);
    let pod = |found: &Found| found.pods.first().map(|name| format!("pod/{name}"));
    let mut steps = Vec::new();
    if let Some(held) = first(Type::WouldBeHeld) {
        steps.push(command("refgate explain", &pod(held).unwrap_or_else(|| id.to_string())));
    }
    let Some(old) = first(Type::OldValue).or(first(Type::Unconfirmed)) else { return steps };
    if !steps.is_empty() || first(Type::Unconfirmed).is_some() {
        steps.push("put that right before you go on, because a new Pod may not start".into());
    }
    steps.push(match (&*id.group, &*id.kind) {
        ("apps", "Deployment" | "StatefulSet" | "DaemonSet") if !workload.does_not_roll => {
            command("kubectl rollout restart", &id.to_string())
        }
        ("batch", _) => "check what this run does with the old value; the next run will read the new one".into(),
        ("", "Pod") => "delete the Pod and create it again; it has no controller that would replace it".into(),
        _ => format!("replace its Pods one by one: {}", command("kubectl delete", &pod(old).unwrap_or_default())),
    });
    steps
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::running::Confidence;

    #[test]
    fn each_kind_of_workload_gets_a_step_that_works_for_it() {
        let table = [
            ("apps", "Deployment", "web", false, "kubectl rollout restart deployment/web -n n '--context=a b'"),
            ("apps", "DaemonSet", "$(x)'\n", false, r"kubectl rollout restart 'daemonset/$(x)'\''\n' -n n"),
            ("apps", "StatefulSet", "db", true, "one by one: kubectl delete pod/p -n n"),
            ("example.com", "Deployment", "web", false, "one by one: kubectl delete pod/p -n n"),
            ("batch", "CronJob", "nightly", false, "the next run"),
            ("", "Pod", "p", false, "no controller"),
        ];
        for (group, kind, name, does_not_roll, want) in table {
            let (id, mut workload) =
                (WorkloadId { group: group.into(), kind: kind.into(), name: name.into() }, RunningWorkload::default());
            workload.does_not_roll = does_not_roll;
            let found = Found {
                r#type: Type::OldValue,
                confidence: Confidence::Certain,
                likely_race: false,
                object: None,
                producer: None,
                message: String::new(),
                pods: ["p".into()].into(),
                places: [].into(),
            };
            let steps = next_steps("n", &id, &workload, &[found], &Suggester(vec!["--context=a b".into()]));
            assert!(steps.len() == 1 && steps[0].contains(want), "{steps:?}");
        }
    }
}
