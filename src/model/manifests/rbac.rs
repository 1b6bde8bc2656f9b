//! What the Roles and bindings in the input let a ServiceAccount do to Secrets and ConfigMaps.

use crate::model::{
    Kind,
    manifests::{
        manifest::{Manifest, items},
        scoped::ByNamespace,
    },
    text,
};
use serde_json::Value;
use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
};

/// The ClusterRoles of every cluster that may write both kinds.
const BUILT_IN_WRITERS: [&str; 3] = ["cluster-admin", "admin", "edit"];

/// What one role allows for one kind.
#[derive(Default)]
pub struct Rights {
    pub creates: bool,
    pub updates: bool,
    /// The objects that its rules single out.
    pub names: HashSet<String>,
}

/// The kind of a role, and its name.
type RoleRef = (String, String);

struct Binding {
    role: RoleRef,
    /// Where it applies. `None` is every namespace.
    namespace: Option<String>,
}

pub struct Grant {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub rights: Rc<Rights>,
}

#[derive(Default)]
pub struct Rbac {
    roles: ByNamespace<(RoleRef, Kind), Rc<Rights>>,
    /// By the name and the namespace of a ServiceAccount.
    bindings: HashMap<(String, Option<String>), Vec<Rc<Binding>>>,
    by_name: ByNamespace<String, Rc<Binding>>,
}

impl Rbac {
    pub fn new() -> Self {
        let (mut rbac, all) = (Self::default(), Rc::new(Rights { creates: true, updates: true, ..Rights::default() }));
        for name in BUILT_IN_WRITERS {
            for kind in Kind::ALL {
                rbac.roles.insert((("ClusterRole".into(), name.into()), kind), None, all.clone());
            }
        }
        rbac
    }

    /// `namespace` is the manifest's, or else the default.
    pub fn add(&mut self, manifest: &Manifest, namespace: Option<&str>) {
        if manifest.group() != "rbac.authorization.k8s.io" {
            return;
        }
        let namespace = namespace.filter(|_| !manifest.kind().starts_with("Cluster"));
        if manifest.kind().ends_with("Role") {
            for kind in Kind::ALL {
                let Some(rights) = rights(items(&manifest.0["rules"]), kind) else { continue };
                self.roles.insert(((manifest.kind().into(), manifest.name().into()), kind), namespace, Rc::new(rights));
            }
        } else if let Some((kind, name)) = manifest.text("/roleRef/kind").zip(manifest.text("/roleRef/name")) {
            let role = (kind.into(), text::shorten(name, 256));
            let binding = Rc::new(Binding { role, namespace: namespace.map(Into::into) });
            for subject in items(&manifest.0["subjects"]).iter().filter(|subject| subject["kind"] == "ServiceAccount") {
                let Some(account) = subject["name"].as_str() else { continue };
                let home = subject["namespace"].as_str().filter(|home| !home.is_empty()).or(namespace);
                self.bindings.entry((account.into(), home.map(Into::into))).or_default().push(binding.clone());
                self.by_name.insert(account.into(), home, binding.clone());
            }
        }
    }

    pub fn grants(&self, account: &str, namespace: Option<&str>) -> Vec<Grant> {
        // An operator may have a binding in each of hundreds of namespaces, and the index gives only the latest.
        let exact = self.bindings.get(&(account.into(), namespace.map(Into::into))).into_iter().flatten();
        let mut grants = Vec::new();
        for binding in exact.chain(self.by_name.get(&account.into(), namespace)) {
            for kind in Kind::ALL {
                let role = self.roles.get(&(binding.role.clone(), kind), binding.namespace.as_deref()).last();
                grants.extend(role.map(|role| Grant {
                    kind,
                    namespace: binding.namespace.clone(),
                    rights: role.clone(),
                }));
            }
        }
        grants
    }
}

fn rights(rules: &[Value], kind: Kind) -> Option<Rights> {
    let lists = |rule: &Value, field: &str, item: &str| items(&rule[field]).iter().any(|it| it == item || it == "*");
    let is_core = |rule: &&Value| rule["apiGroups"].is_null() || lists(rule, "apiGroups", "");
    let mut found: Option<Rights> = None;
    for rule in rules.iter().filter(is_core).filter(|rule| lists(rule, "resources", kind.plural())) {
        let rights = found.get_or_insert_default();
        rights.creates |= lists(rule, "verbs", "create");
        rights.updates |= lists(rule, "verbs", "update") || lists(rule, "verbs", "patch");
        rights.names.extend(items(&rule["resourceNames"]).iter().filter_map(Value::as_str).map(Into::into));
    }
    found
}
