//! The workloads in the input that may write a Secret or ConfigMap once they run, going by their RBAC rules.

use crate::model::{
    DataRef, Directives, Hold, Kind,
    manifests::{
        manifest::{Manifest, Template},
        order::Order,
        rbac::{Rbac, Rights},
        scoped::ByNamespace,
    },
    needs::references,
    wire::refs::is_object_name,
};
use serde_json::Value;
use std::{
    cell::Cell,
    collections::{BTreeSet, HashMap, HashSet},
    rc::Rc,
};

/// Of the workloads that share an account, only the first few are listed as its operators. Each is listed in every
/// namespace that the account may write to.
const OPERATORS_OF_AN_ACCOUNT: usize = 8;

#[derive(Default)]
struct Account {
    rights: ByNamespace<Kind, Rc<Rights>>,
    /// Each kind that it may create, and where.
    creates: HashSet<(Kind, Option<String>)>,
    workloads: Cell<usize>,
}

pub struct Maker {
    /// Its position among the workloads.
    pub index: usize,
    pub title: String,
    order: Order,
    account: Rc<Account>,
    /// What it cannot start without, and so cannot be the one to create.
    requires: HashSet<DataRef>,
}

#[derive(Default)]
pub struct Makers {
    accounts: HashMap<(String, Option<String>), Rc<Account>>,
    /// Under each word in their specs, and where their own Pods run.
    by_word: ByNamespace<String, Rc<Maker>>,
    /// Under what they may create, and where.
    by_right: ByNamespace<Kind, Rc<Maker>>,
}

/// A workload that lacks an object.
#[derive(Clone, Copy)]
pub struct Waiter<'a> {
    pub index: usize,
    pub namespace: Option<&'a str>,
    pub order: Order,
}

pub fn account_of(template: &Template) -> &str {
    let names = [&template.spec.service_account_name, &template.spec.service_account];
    names.into_iter().flatten().find(|name| !name.is_empty()).map_or("default", String::as_str)
}

impl Makers {
    /// Works out what an account may do, once, and returns whether it may create anything.
    pub fn add_account(&mut self, rbac: &Rbac, name: &str, namespace: Option<&str>) -> bool {
        let account = self.accounts.entry((name.into(), namespace.map(Into::into))).or_insert_with(|| {
            let mut account = Account::default();
            for grant in rbac.grants(name, namespace) {
                account.rights.insert(grant.kind, grant.namespace.as_deref(), grant.rights.clone());
                account.creates.extend(grant.rights.creates.then_some((grant.kind, grant.namespace)));
            }
            Rc::new(account)
        });
        !account.creates.is_empty()
    }

    pub fn add(&mut self, index: usize, manifest: &Manifest, template: &Template, namespace: Option<&str>) {
        let Some(account) = self.account(template, namespace).cloned() else { return };
        let found = references::find(&template.spec);
        let is_mounted = |object: &DataRef| found.mount_creates_secrets && object.kind == Kind::Secret;
        let required = found.uses.iter().filter(|(object, used)| used.hold > Some(Hold::Grace) && !is_mounted(object));
        let awaited = Directives::read(&template.meta).wait_for.into_iter().map(|expected| expected.object);
        let requires = required.map(|(object, _)| object.clone()).chain(awaited).collect();
        let order = Order::of(manifest, false);
        let maker = Rc::new(Maker { index, title: manifest.titled(), order, account: account.clone(), requires });
        let mut all = HashSet::new();
        words(&manifest.0["spec"], &mut all);
        for word in all.into_iter().filter(|word| is_object_name(word)) {
            self.by_word.insert(word.into(), namespace, maker.clone());
        }
        if account.workloads.replace(account.workloads.get() + 1) < OPERATORS_OF_AN_ACCOUNT {
            for (kind, namespace) in &account.creates {
                self.by_right.insert(*kind, namespace.as_deref(), maker.clone());
            }
        }
    }

    fn account(&self, template: &Template, namespace: Option<&str>) -> Option<&Rc<Account>> {
        self.accounts.get(&(account_of(template).into(), namespace.map(Into::into)))
    }

    /// A workload that names the object, may create such objects, and can start without it. That can be the waiter
    /// itself, where an init container runs before the object is needed.
    pub fn maker(&self, waiter: Waiter<'_>, object: &DataRef) -> Option<&Maker> {
        let rights =
            |maker: &'_ Maker| maker.account.rights.get(&object.kind, waiter.namespace).cloned().collect::<Vec<_>>();
        let by_word = [waiter.namespace, None].into_iter().flat_map(|place| self.by_word.get(&object.name, place));
        let by_rule = self.by_right.get(&object.kind, waiter.namespace);
        let by_rule = by_rule.filter(|maker| rights(maker).iter().any(|rights| rights.names.contains(&object.name)));
        let mut named = by_rule.chain(by_word).map(Rc::as_ref);
        named.find(|maker| maker.runs_before(waiter, object) && rights(maker).iter().any(|rights| rights.creates))
    }

    /// The other workloads that may create such objects, though nothing shows that they know this one's name.
    pub fn operators(&self, waiter: Waiter<'_>, object: &DataRef) -> BTreeSet<&str> {
        let all = self.by_right.get(&object.kind, waiter.namespace);
        all.filter(|it| it.index != waiter.index && it.runs_before(waiter, object))
            .map(|it| it.title.as_str())
            .collect()
    }

    /// Whether a Pod may change such an object itself.
    pub fn may_update(&self, template: &Template, namespace: Option<&str>, kind: Kind) -> bool {
        let account = self.account(template, namespace);
        account.is_some_and(|account| account.rights.get(&kind, namespace).any(|rights| rights.updates))
    }
}

impl Maker {
    fn runs_before(&self, waiter: Waiter<'_>, object: &DataRef) -> bool {
        !self.requires.contains(object) && waiter.order.blocks(self.order).is_none()
    }
}

/// Every word in a workload's containers and volumes, to tell whether it knows of a name.
fn words<'a>(value: &'a Value, found: &mut HashSet<&'a str>) {
    const UNTELLING: [&str; 5] = ["metadata", "selector", "affinity", "serviceAccountName", "serviceAccount"];
    match value {
        Value::String(text) => found.extend(text.split(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c))),
        Value::Array(items) => items.iter().for_each(|item| words(item, found)),
        Value::Object(map) => {
            map.iter().filter(|(key, _)| !UNTELLING.contains(&key.as_str())).for_each(|(_, value)| words(value, found))
        }
        _ => {}
    }
}
