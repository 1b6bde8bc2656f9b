//! Secrets and ConfigMaps that are created empty, with a mark that asks a controller to fill them.
//!
//! Each is judged from the object alone. Its source is in another namespace, and is never read.

use crate::model::{Hold, rollout::declared::Signs};

/// An object that has not been filled yet.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Unfilled {
    /// The controller's name.
    pub by: &'static str,
    /// The longest that it is waited for, from the object's last write.
    pub hold: Hold,
    /// The keys that it will get, where that is known.
    pub keys: Option<Vec<String>>,
}

/// What an object has, without its values.
pub struct Content<'a> {
    pub is_secret: bool,
    pub is_empty: bool,
    pub has_value: &'a dyn Fn(&str) -> bool,
}

const PLACEHOLDERS: [fn(&Signs<'_>, &Content<'_>) -> Option<Unfilled>; 5] = [
    |marks, content| {
        (marks.annotation)("replicator.v1.mittwald.de/replicate-from")?;
        // It writes nothing to a target that has the source's data already, not even its mark.
        let hold = if content.is_empty { Hold::UntilResolved } else { Hold::Grace };
        let is_filled = (marks.annotation)("replicator.v1.mittwald.de/replicated-from-version").is_some();
        (!is_filled).then_some(Unfilled { by: "kubernetes-replicator", hold, keys: None })
    },
    |marks, _| {
        (marks.annotation)("reflector.v1.k8s.emberstack.com/reflects")?;
        let version = (marks.annotation)("reflector.v1.k8s.emberstack.com/reflected-version");
        version.is_none_or(str::is_empty).then_some(Unfilled { by: "Reflector", hold: Hold::UntilResolved, keys: None })
    },
    |marks, content| {
        let keys = (marks.annotation)("secret-generator.v1.mittwald.de/autogenerate").filter(|_| content.is_secret)?;
        awaits(
            content,
            "kubernetes-secret-generator",
            Hold::UntilResolved,
            keys.split(',').map(str::trim).filter(|key| !key.is_empty()),
        )
    },
    // Charts carry these two marks to clusters that are not OpenShift, where nothing ever fills the object.
    |marks, content| {
        let keys = ["service.beta.openshift.io/inject-cabundle", "service.alpha.openshift.io/inject-cabundle"];
        keys.into_iter().find(|key| !content.is_secret && (marks.annotation)(key) == Some("true"))?;
        awaits(content, "OpenShift's service CA", Hold::Grace, ["service-ca.crt"])
    },
    |marks, content| {
        marks
            .labels
            .get("config.openshift.io/inject-trusted-cabundle")
            .filter(|value| !content.is_secret && *value == "true")?;
        awaits(content, "OpenShift's network operator", Hold::Grace, ["ca-bundle.crt"])
    },
];

fn awaits<'a>(
    content: &Content<'_>,
    by: &'static str,
    hold: Hold,
    keys: impl IntoIterator<Item = &'a str>,
) -> Option<Unfilled> {
    let keys: Vec<String> = keys.into_iter().filter(|key| !(content.has_value)(key)).map(Into::into).collect();
    (!keys.is_empty()).then_some(Unfilled { by, hold, keys: Some(keys) })
}

pub fn unfilled(marks: &Signs<'_>, content: &Content<'_>) -> Option<Unfilled> {
    PLACEHOLDERS.iter().find_map(|unfilled| unfilled(marks, content))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{testing::stored, verdict::facts::Placeholder};
    use serde_json::json;

    #[test]
    fn a_marked_object_is_unfilled_until_its_controller_has_written() {
        let reflects = |version| json!({"reflector.v1.k8s.emberstack.com/reflects": "a/b", "reflector.v1.k8s.emberstack.com/reflected-version": version});
        let generates = json!({"annotations": {"secret-generator.v1.mittwald.de/autogenerate": "a, b"}});
        let service_ca = json!({"annotations": {"service.beta.openshift.io/inject-cabundle": "true"}});
        let trusted_ca = json!({"labels": {"config.openshift.io/inject-trusted-cabundle": "true"}});
        for (object, want) in [
            (json!({"metadata": {"annotations": reflects("")}}), Some(Hold::UntilResolved)),
            (json!({"metadata": {"annotations": reflects("7")}}), None),
            (
                json!({"metadata": generates, "type": "Opaque", "data": {"a": "eA==", "b": ""}}),
                Some(Hold::UntilResolved),
            ),
            (json!({"metadata": generates, "type": "Opaque", "data": {"a": "eA==", "b": "eA=="}}), None),
            (json!({"metadata": generates}), None),
            (json!({"metadata": service_ca}), Some(Hold::Grace)),
            (json!({"metadata": service_ca, "data": {"service-ca.crt": "x"}}), None),
            (json!({"metadata": service_ca, "type": "Opaque"}), None),
            (json!({"metadata": trusted_ca, "data": {"other": "x"}}), Some(Hold::Grace)),
            (json!({"metadata": trusted_ca, "data": {"ca-bundle.crt": "x"}}), None),
        ] {
            let hold = match &stored(object.clone(), &[]).placeholder {
                Some(Placeholder::Unfilled(unfilled)) => Some(unfilled.hold),
                _ => None,
            };
            assert_eq!(hold, want, "{object}");
        }
    }
}
