//! The controllers that write Secrets and ConfigMaps, and how to tell from each one's object whether it has.
//!
//! [`PRODUCERS`] is the one table, for `serve` and `refgate check` alike. Every one of these controllers writes its
//! target before the status that reports it.

use crate::model::{
    DataRef, Kind, ResourceRef, ResourceType,
    needs::{origin::Owner, policy::parse_duration},
    wire::{
        refs::is_object_name,
        resource::{Resource, Writes},
    },
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeMap;

#[derive(Debug)]
pub struct ProducerKind {
    pub kind: &'static str,
    pub group: &'static str,
    pub plural: &'static str,
    pub namespaced: bool,
    /// What it writes.
    targets: fn(&Resource) -> Vec<DataRef>,
    /// Whether it creates a target that is absent.
    pub creates: fn(&Resource) -> bool,
    /// The keys that it writes to a target of this kind. `None` where its object does not list them all.
    pub keys: fn(&Resource, Kind) -> Option<Vec<&str>>,
    /// Its name, from what it leaves on a target. An owner reference is looked for anyway.
    named_by: for<'a> fn(&Marks<'a>) -> Vec<&'a str>,
    state: fn(&Resource, Context<'_>) -> State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It will not write, so there is nothing to wait for.
    Never,
    Synced,
    Failed,
    Pending,
    /// Its status cannot show whether it has acted on what was written at this time.
    Unsure(Timestamp),
}

/// What a producer's state depends on, beside its own object.
#[derive(Clone, Copy, Default)]
pub struct Context<'a> {
    /// The generation that it has to have reached.
    pub generation: i64,
    pub target_exists: bool,
    /// When the target's content was last written, where no other producer can have done that.
    pub target_filled: Option<Timestamp>,
    pub target_has_certificate: bool,
    /// Whether the target names another producer of this kind, which still writes it.
    pub target_is_taken: bool,
    pub namespace_labels: Option<&'a BTreeMap<String, String>>,
}

impl Context<'_> {
    /// Times are in whole seconds, so a write in the second of a change may be from before it, unless nothing came before.
    pub fn was_filled_since(&self, changed: Timestamp) -> bool {
        self.target_filled.is_some_and(|filled| filled > changed || (filled == changed && self.generation == 1))
    }
}

/// The metadata of a Secret or ConfigMap.
pub struct Marks<'a> {
    pub annotation: &'a dyn Fn(&str) -> Option<&'a str>,
    pub labels: &'a BTreeMap<String, String>,
    pub owners: &'a [Owner],
    pub writes: &'a Writes,
}

pub const PRODUCERS: [ProducerKind; 7] = [
    ProducerKind {
        kind: "ExternalSecret",
        group: "external-secrets.io",
        plural: "externalsecrets",
        namespaced: true,
        targets: |it| match it.spec["target"]["manifest"].as_object() {
            None => secret(it.text("/target/name").or(Some(&it.metadata.name))),
            Some(_) if it.text("/target/manifest/kind") == Some("ConfigMap") => {
                vec![DataRef::new(Kind::ConfigMap, it.text("/target/name").unwrap_or(&it.metadata.name))]
            }
            Some(_) => Vec::new(),
        },
        creates: |it| !matches!(it.text("/target/creationPolicy"), Some("None" | "Merge")),
        keys: external_secret_keys,
        named_by: |marks| {
            let managers = marks.writes.all.iter().map(|write| write.manager.as_str());
            managers.filter_map(|manager| manager.strip_prefix("externalsecrets.external-secrets.io/")).collect()
        },
        state: external_secret,
    },
    ProducerKind {
        kind: "SealedSecret",
        group: "bitnami.com",
        plural: "sealedsecrets",
        namespaced: true,
        targets: |it| secret(Some(&it.metadata.name)),
        creates: |_| true,
        keys: |it, _| {
            // The first releases sealed the whole Secret, keys and all, into `data`.
            let sealed = it.spec["encryptedData"].as_object().filter(|_| it.spec["data"].is_null())?;
            let templated = it.spec["template"]["data"].as_object().into_iter().flatten();
            Some(sealed.iter().chain(templated).map(|(key, _)| key.as_str()).collect())
        },
        named_by: |_| Vec::new(),
        state: sealed_secret,
    },
    vault("VaultStaticSecret", "vaultstaticsecrets"),
    vault("VaultDynamicSecret", "vaultdynamicsecrets"),
    ProducerKind {
        state: |it, context| match vault_secret(it, context) {
            State::Synced if it.status["valid"] != true && !context.was_filled_since(it.spec_written()) => {
                State::Failed
            }
            other => other,
        },
        ..vault("VaultPKISecret", "vaultpkisecrets")
    },
    ProducerKind {
        kind: "Certificate",
        group: "cert-manager.io",
        plural: "certificates",
        namespaced: true,
        targets: |it| secret(it.text("/secretName")),
        creates: |_| true,
        keys: certificate_keys,
        named_by: |marks| Vec::from_iter((marks.annotation)("cert-manager.io/certificate-name")),
        state: certificate,
    },
    ProducerKind {
        kind: "Bundle",
        group: "trust.cert-manager.io",
        plural: "bundles",
        namespaced: false,
        targets: |it| {
            let kinds = [("secret", Kind::Secret), ("configMap", Kind::ConfigMap)].into_iter();
            kinds
                .filter(|(field, _)| it.spec["target"][field].is_object())
                .map(|(_, kind)| DataRef::new(kind, &it.metadata.name))
                .collect()
        },
        creates: |_| true,
        keys: |it, kind| {
            let pem = it.text(if kind == Kind::Secret { "/target/secret/key" } else { "/target/configMap/key" })?;
            let formats = it.spec["target"]["additionalFormats"].as_object().into_iter().flatten();
            Some(formats.filter_map(|(_, format)| format["key"].as_str()).chain([pem]).collect())
        },
        named_by: |marks| Vec::from_iter(marks.labels.get("trust.cert-manager.io/bundle").map(String::as_str)),
        state: bundle,
    },
];

const fn vault(kind: &'static str, plural: &'static str) -> ProducerKind {
    ProducerKind {
        kind,
        group: "secrets.hashicorp.com",
        plural,
        namespaced: true,
        targets: |it| secret(it.text("/destination/name")),
        creates: |it| it.is_set("/destination/create"),
        keys: |_, _| None,
        named_by: |_| Vec::new(),
        state: vault_secret,
    }
}

fn secret(name: Option<&str>) -> Vec<DataRef> {
    Vec::from_iter(name.map(|name| DataRef::new(Kind::Secret, name)))
}

fn external_secret_keys(it: &Resource, _: Kind) -> Option<Vec<&str>> {
    if it.text("/target/creationPolicy") == Some("None") {
        return Some(Vec::new());
    }
    let (target, has_items) = (&it.spec["target"], |list: &Value| list.as_array().is_some_and(|list| !list.is_empty()));
    if has_items(&it.spec["dataFrom"])
        || has_items(&target["template"]["templateFrom"])
        || target["manifest"].is_object()
    {
        return None;
    }
    let templated = target["template"]["data"].as_object().into_iter().flatten();
    let mut keys: Vec<_> = templated.map(|(key, _)| key.as_str()).collect();
    // A template's keys take the place of the fetched ones, unless it asks for both.
    if keys.is_empty() || it.text("/target/template/mergePolicy") == Some("Merge") {
        keys.extend(it.spec["data"].as_array().into_iter().flatten().filter_map(|entry| entry["secretKey"].as_str()));
    }
    // A key of the template may itself be a template.
    Some(keys).filter(|keys| !keys.is_empty() && !keys.iter().any(|key| key.contains("{{")))
}

fn certificate_keys(it: &Resource, _: Kind) -> Option<Vec<&str>> {
    // Only some issuers give a `ca.crt`, and the Certificate does not show whether its own does.
    let mut keys = vec!["tls.crt", "tls.key", "ca.crt"];
    if it.is_set("/keystores/jks/create") {
        keys.extend(["keystore.jks", "truststore.jks"]);
    }
    if it.is_set("/keystores/pkcs12/create") {
        keys.extend(["keystore.p12", "truststore.p12"]);
    }
    for format in it.spec["additionalOutputFormats"].as_array().into_iter().flatten() {
        keys.push(match format["type"].as_str()? {
            "DER" => "key.der",
            "CombinedPEM" => "tls-combined.pem",
            _ => return None,
        });
    }
    Some(keys)
}

fn external_secret(it: &Resource, context: Context<'_>) -> State {
    // This is `GENERATION-HASH`, and only a success writes it. `Ready` stays `True` after a change of the spec.
    let synced =
        it.status["syncedResourceVersion"].as_str().and_then(|text| text.split('-').next()?.parse::<i64>().ok());
    let never_refreshes = match it.text("/refreshPolicy") {
        None | Some("Periodic") => {
            it.text("/refreshInterval").is_some_and(|every| parse_duration(every).is_ok_and(|every| every.is_zero()))
        }
        Some(policy) => policy == "CreatedOnce",
    };
    let is_final = it.is_set("/target/immutable") || (synced.is_some() && never_refreshes);
    if it.text("/target/creationPolicy") == Some("None") || (context.target_exists && is_final) {
        return State::Never;
    }
    if synced < Some(context.generation) {
        return if it.condition_is("Ready", "False") { State::Failed } else { State::Pending };
    }
    // A new label or annotation, such as `force-sync`, causes a refresh with no new generation.
    let refreshed = it.status["refreshTime"].as_str().and_then(|time| time.parse::<Timestamp>().ok());
    let relabelled = it.metadata.managed_fields.latest(|write| write.owns_labels_or_annotations);
    // The refresh time is on the controller's clock. The time of a status that reports success is on the API server's.
    let reported = it.metadata.managed_fields.status.filter(|_| it.condition_is("Ready", "True"));
    let is_current = context.generation == it.metadata.generation;
    relabelled
        .filter(|time| is_current && refreshed.is_some() && Some(*time) > refreshed.max(reported))
        .map_or(State::Synced, State::Unsure)
}

fn sealed_secret(it: &Resource, context: Context<'_>) -> State {
    match it.status["observedGeneration"].as_i64() {
        // Before 0.17 the controller writes no status unless it is told to.
        None => State::Unsure(it.spec_written()),
        Some(observed) if observed >= context.generation => by_condition(it, "Synced"),
        Some(_) => State::Pending,
    }
}

fn vault_secret(it: &Resource, context: Context<'_>) -> State {
    if !it.is_set("/destination/create") && !context.target_exists {
        State::Never
    } else if it.status["lastGeneration"].as_i64() < Some(context.generation) {
        State::Pending
    } else if it.condition_is("Healthy", "False") && !context.was_filled_since(it.spec_written()) {
        // `lastGeneration` advances on a failure too. Only the Secret shows that what failed was a later refresh.
        State::Failed
    } else {
        State::Synced
    }
}

fn certificate(it: &Resource, context: Context<'_>) -> State {
    // A temporary certificate exists so that Pods can start, and they may be the ones that answer the ACME challenge.
    let is_temporary = it.annotation("cert-manager.io/issue-temporary-certificate") == Some("true");
    let current =
        |name| it.condition(name).filter(|condition| condition.observed_generation() >= Some(context.generation));
    if context.target_is_taken || (is_temporary && context.target_has_certificate) {
        State::Never
    } else if current("Ready")
        .is_some_and(|ready| ready.is("True") || ["Expired", "WindowError"].contains(&ready.reason()))
    {
        // No release causes those two. `Issuing` is not looked at, because a renewal sets it too.
        State::Synced
    } else if current("Issuing").is_some_and(|issuing| issuing.is("False")) && it.status["lastFailureTime"].is_string()
    {
        State::Failed
    } else {
        State::Pending
    }
}

fn bundle(it: &Resource, context: Context<'_>) -> State {
    let selector = Option::<LabelSelector>::deserialize(&it.spec["target"]["namespaceSelector"]).ok().flatten();
    let selector = selector.and_then(|selector| Selector::try_from(selector).ok());
    let is_selected =
        |selector: Selector| context.namespace_labels.map_or(context.target_exists, |labels| selector.matches(labels));
    // A Bundle that has become a ClusterBundle never reports `Synced` again.
    let is_retired = it.condition_is("Deprecated", "True") || it.condition_is("Migrated", "True");
    if is_retired || !selector.is_none_or(is_selected) {
        State::Never
    } else if it.condition("Synced").and_then(|synced| synced.observed_generation()) >= Some(context.generation) {
        by_condition(it, "Synced")
    } else {
        State::Pending
    }
}

fn by_condition(it: &Resource, name: &str) -> State {
    match it.condition(name) {
        Some(condition) if condition.is("True") => State::Synced,
        Some(condition) if condition.is("False") => State::Failed,
        _ => State::Pending,
    }
}

impl ProducerKind {
    pub fn find(of: &ResourceType) -> Option<&'static Self> {
        PRODUCERS.iter().find(|kind| kind.group == of.group && kind.plural == of.plural)
    }

    pub fn named(group: &str, kind: &str) -> Option<&'static Self> {
        PRODUCERS.iter().find(|known| known.group == group && known.kind == kind)
    }

    pub fn resource_type(&self) -> ResourceType {
        ResourceType { namespaced: self.namespaced, ..ResourceType::namespaced(self.group, self.plural) }
    }

    pub fn targets(&self, producer: &Resource) -> Vec<DataRef> {
        (self.targets)(producer).into_iter().filter(DataRef::can_exist).collect()
    }

    pub fn state(&self, producer: &Resource, context: Context<'_>) -> State {
        if producer.is_deleting() { State::Never } else { (self.state)(producer, context) }
    }
}

/// The producers that an object's own metadata points to.
pub fn named_by(marks: &Marks<'_>) -> Vec<ResourceRef> {
    /// Each costs a read, and anyone who can write the object can add marks.
    const MOST: usize = 8;
    let named = PRODUCERS.iter().flat_map(|kind| {
        let owners =
            marks.owners.iter().filter(|owner| owner.is(kind.group, kind.kind)).map(|owner| owner.name.as_str());
        let names = owners.chain((kind.named_by)(marks)).filter(|name| is_object_name(name));
        names.map(|name| kind.resource_type().named(name))
    });
    named.take(MOST).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{at, from, seeded};
    use State::{Failed, Never, Pending, Synced, Unsure};
    use proptest::prelude::*;
    use serde_json::{Value, json};

    /// At generation 2, with its target there.
    fn state(kind: &str, fields: Value) -> State {
        let mut object = json!({"metadata": {"name": "p", "generation": 2, "creationTimestamp": at(0)}});
        json_patch::merge(&mut object, &fields);
        let labels = from(json!({"team": "a"}));
        let context = Context {
            generation: 2,
            target_exists: fields["absent"].is_null(),
            target_filled: fields["filled"].as_i64().map(at),
            target_has_certificate: true,
            target_is_taken: fields["taken"] == true,
            namespace_labels: Some(&labels),
        };
        PRODUCERS.iter().find(|known| known.kind == kind).unwrap().state(&from(object), context)
    }

    fn condition(name: &str, status: &str, generation: i64) -> Value {
        json!({"type": name, "status": status, "observedGeneration": generation})
    }

    #[test]
    fn an_external_secret_goes_by_the_generation_that_it_synced() {
        let it = |synced: &str, ready, spec: Value| json!({"spec": spec, "status": {"syncedResourceVersion": synced, "refreshTime": at(5), "conditions": [condition("Ready", ready, 0)]}});
        let annotated = |second| {
            let mut object = it("2-x", "True", json!({}));
            object["metadata"] =
                json!({"managedFields": [{"time": at(second), "fieldsV1": {"f:metadata": {"f:annotations": {}}}}]});
            object
        };
        for (name, object, want) in [
            ("synced", it("2-x", "True", json!({})), Synced),
            ("changed, and still Ready", it("1-x", "True", json!({})), Pending),
            ("changed, and failing", it("1-x", "False", json!({})), Failed),
            ("a routine refresh has failed", it("2-x", "False", json!({})), Synced),
            ("new", json!({}), Pending),
            ("writes nothing", it("1-x", "True", json!({"target": {"creationPolicy": "None"}})), Never),
            ("immutable", it("1-x", "True", json!({"target": {"immutable": true}})), Never),
            (
                "immutable, and not created yet",
                json!({"absent": true, "spec": {"target": {"immutable": true}}}),
                Pending,
            ),
            ("created once", it("1-x", "True", json!({"refreshPolicy": "CreatedOnce"})), Never),
            ("never refreshed", it("1-x", "True", json!({"refreshInterval": "0s"})), Never),
            (
                "refreshed on a change",
                it("1-x", "True", json!({"refreshInterval": "0s", "refreshPolicy": "OnChange"})),
                Pending,
            ),
            ("forced to sync", annotated(6), Unsure(at(6))),
            ("forced, and done", annotated(5), Synced),
            ("being deleted", json!({"metadata": {"deletionTimestamp": at(1)}}), Never),
        ] {
            assert_eq!(state("ExternalSecret", object), want, "{name}");
        }
    }

    #[test]
    fn the_other_producers_go_by_their_own_signs() {
        let status = |fields: Value| json!({"spec": {"destination": {"create": true}}, "status": fields});
        let with = |conditions: Value| status(json!({"conditions": conditions}));
        let sealed = |observed, synced| {
            status(json!({"observedGeneration": observed, "conditions": [condition("Synced", synced, 0)]}))
        };
        let vault =
            |last, healthy| status(json!({"lastGeneration": last, "conditions": [condition("Healthy", healthy, 0)]}));
        let not_issued = json!([condition("Ready", "False", 2), condition("Issuing", "False", 2)]);
        let selecting = |team| json!({"spec": {"target": {"namespaceSelector": {"matchLabels": {"team": team}}}}});
        for (kind, object, want) in [
            ("SealedSecret", sealed(2, "True"), Synced),
            ("SealedSecret", sealed(2, "False"), Failed),
            ("SealedSecret", sealed(1, "True"), Pending),
            ("SealedSecret", json!({}), Unsure(at(0))),
            ("VaultStaticSecret", status(json!({"lastGeneration": 2})), Synced),
            ("VaultStaticSecret", vault(1, "True"), Pending),
            ("VaultDynamicSecret", vault(2, "False"), Failed),
            ("VaultDynamicSecret", json!({"absent": true}), Never),
            ("VaultPKISecret", vault(2, "True"), Failed),
            ("VaultPKISecret", status(json!({"lastGeneration": 2, "valid": true})), Synced),
            ("Certificate", with(json!([condition("Ready", "True", 2), condition("Issuing", "True", 2)])), Synced),
            ("Certificate", with(json!([condition("Ready", "True", 1)])), Pending),
            (
                "Certificate",
                with(json!([{"type": "Ready", "status": "False", "reason": "Expired", "observedGeneration": 2}])),
                Synced,
            ),
            ("Certificate", with(not_issued.clone()), Pending),
            ("Certificate", status(json!({"conditions": not_issued, "lastFailureTime": at(1)})), Failed),
            ("Certificate", json!({"taken": true}), Never),
            (
                "Certificate",
                json!({"metadata": {"annotations": {"cert-manager.io/issue-temporary-certificate": "true"}}}),
                Never,
            ),
            ("Bundle", with(json!([condition("Synced", "True", 2)])), Synced),
            ("Bundle", with(json!([condition("Synced", "False", 2)])), Failed),
            ("Bundle", with(json!([condition("Synced", "True", 1)])), Pending),
            ("Bundle", with(json!([condition("Synced", "True", 1), condition("Deprecated", "True", 2)])), Never),
            ("Bundle", with(json!([condition("Migrated", "True", 2)])), Never),
            ("VaultStaticSecret", json!({"filled": 1, "status": vault(2, "False")["status"]}), Synced),
            ("VaultStaticSecret", json!({"filled": 0, "status": vault(2, "False")["status"]}), Failed),
            ("Bundle", selecting("a"), Pending),
            ("Bundle", selecting("b"), Never),
        ] {
            assert_eq!(state(kind, object.clone()), want, "{kind} {object}");
        }
    }

    #[test]
    fn the_keys_are_known_only_where_the_object_lists_them_all() {
        let fetching = |template: Value| json!({"data": [{"secretKey": "a"}], "target": {"template": template}});
        let formats = json!({"keystores": {"jks": {"create": true}}, "additionalOutputFormats": [{"type": "DER"}]});
        let bundle = json!({"target": {"secret": {"key": "a"}, "configMap": {"key": "b"}, "additionalFormats": {"jks": {"key": "c"}}}});
        for (kind, spec, want) in [
            ("ExternalSecret", fetching(json!({"type": "Opaque"})), Some("a")),
            ("ExternalSecret", fetching(json!({"data": {"b": ""}})), Some("b")),
            ("ExternalSecret", fetching(json!({"data": {"b": ""}, "mergePolicy": "Merge"})), Some("b a")),
            ("ExternalSecret", fetching(json!({"data": {"{{ .a }}": ""}})), None),
            ("ExternalSecret", fetching(json!({"templateFrom": [{}]})), None),
            ("ExternalSecret", json!({"data": [{"secretKey": "a"}], "dataFrom": [{}]}), None),
            ("ExternalSecret", json!({"data": [{"secretKey": "a"}], "dataFrom": []}), Some("a")),
            ("ExternalSecret", json!({"dataFrom": [{}], "target": {"creationPolicy": "None"}}), Some("")),
            ("SealedSecret", json!({"encryptedData": {"a": ""}, "template": {"data": {"b": ""}}}), Some("a b")),
            ("SealedSecret", json!({"encryptedData": {}, "data": "eA=="}), None),
            ("VaultStaticSecret", json!({}), None),
            ("Certificate", formats, Some("tls.crt tls.key ca.crt keystore.jks truststore.jks key.der")),
            ("Certificate", json!({"additionalOutputFormats": [{"type": "New"}]}), None),
            ("Bundle", bundle, Some("c a")),
        ] {
            let keys = PRODUCERS.iter().find(|known| known.kind == kind).unwrap().keys;
            let got = keys(&from(json!({"spec": spec})), Kind::Secret).map(|keys| keys.join(" "));
            assert_eq!(got.as_deref(), want, "{kind} {spec}");
        }
    }

    fn any_value() -> impl Strategy<Value = Value> {
        let leaf = prop::sample::select(vec![
            json!(null),
            json!(true),
            json!(-1),
            json!(1e99),
            json!("-"),
            json!("../x"),
            json!([]),
        ]);
        let keys = "target|destination|name|secretName|conditions|type|namespaceSelector|matchExpressions|manifest|secret|\
                    syncedResourceVersion|observedGeneration|refreshInterval";
        leaf.prop_recursive(4, 32, 4, move |inner| {
            let maps = prop::collection::btree_map(keys, inner.clone(), 0..5).prop_map(|map| json!(map));
            prop_oneof![maps, prop::collection::vec(inner, 0..3).prop_map(Value::from)]
        })
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn fields_of_any_type_never_read_as_synced_and_name_no_invalid_target(spec in any_value(), status in any_value()) {
            for kind in &PRODUCERS {
                let object = json!({"spec": spec, "status": status});
                prop_assert_ne!(state(kind.kind, object.clone()), Synced);
                prop_assert!(kind.targets(&from(object)).iter().all(DataRef::can_exist));
            }
        }
    }
}
