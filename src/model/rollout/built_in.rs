//! The built-in declarations and the conventions, against tables and against objects that the real controllers wrote.

use crate::model::{
    DataRef, Kind,
    rollout::{
        declared::{Declared, ProducerKind},
        state::{
            Circumstances,
            State::{self, Failed, Never, Pending, Synced, Unreadable, Unsure},
            TargetFacts,
        },
    },
    testing::{at, from, secret, seeded, stored},
    wire::resource::Resource,
};
use proptest::prelude::*;
use serde_json::{Value, json};
use std::sync::LazyLock;

fn declared(title: &str) -> &'static ProducerKind {
    static ALL: LazyLock<Declared> = LazyLock::new(|| {
        "widgets.example.com: {kind: Widget}
gadgets.example.com: {kind: Gadget, synced: self.status.applied == self.metadata.generation, failed: self.status.errors > 0}"
            .parse()
            .unwrap()
    });
    ALL.iter().find(|known| known.title == title).unwrap()
}

/// At generation 2, with its target there. Beside the object's own, `fields` has some that describe the context.
fn state(kind: &str, fields: Value) -> State {
    let mut object = json!({"metadata": {"name": "p", "generation": 2, "creationTimestamp": at(0)}});
    json_patch::merge(&mut object, &fields);
    let (object, labels) = (from(object), from(json!({"team": "a"})));
    let child: Option<Resource> = from(fields["child"].clone());
    let target = TargetFacts {
        exists: fields["absent"].is_null(),
        keys: vec!["tls.crt", "key.der"],
        is_written: fields["written"] == true,
        is_taken: fields["taken"] == true,
    };
    let context = Circumstances {
        namespace: "n",
        namespace_labels: Some(&labels),
        target,
        child: child.as_ref(),
        ..Circumstances::of(&object)
    };
    declared(kind).state(&object, &context)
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
        ("immutable, and not created yet", json!({"absent": true, "spec": {"target": {"immutable": true}}}), Pending),
        ("created once", it("1-x", "True", json!({"refreshPolicy": "CreatedOnce"})), Never),
        ("never refreshed", it("1-x", "True", json!({"refreshInterval": "0s"})), Never),
        (
            "refreshed on a change",
            it("1-x", "True", json!({"refreshInterval": "0s", "refreshPolicy": "OnChange"})),
            Pending,
        ),
        ("forced to sync", annotated(6), Unsure(at(6))),
        ("forced, and done", annotated(5), Synced),
        (
            "it had nothing to merge into",
            json!({"status": {"syncedResourceVersion": "2-x", "conditions": [{"type": "Ready", "reason": "SecretMissing"}]}}),
            Unsure(at(0)),
        ),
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
        ("SealedSecret", json!({"written": true}), Synced),
        ("SealedSecret", json!({"absent": true}), Pending),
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
        ("VaultStaticSecret", json!({"written": true, "status": vault(2, "False")["status"]}), Synced),
        ("VaultStaticSecret", json!({"status": vault(2, "False")["status"]}), Failed),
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
        let got = declared(kind).keys(&from(json!({"spec": spec})), Kind::Secret).map(|keys| keys.join(" "));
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
        for kind in Declared::default().iter() {
            let object = json!({"spec": spec, "status": status});
            prop_assert_ne!(state(&kind.title, object.clone()), Synced);
            prop_assert!(kind.targets(&from(object)).iter().flatten().all(DataRef::can_exist));
        }
    }
}

#[test]
fn a_certificate_is_in_doubt_while_its_secret_lacks_a_format() {
    for (spec, want) in [
        (json!({"additionalOutputFormats": [{"type": "DER"}]}), Synced),
        (json!({"additionalOutputFormats": [{"type": "DER"}, {"type": "CombinedPEM"}]}), Unsure(at(0))),
        (json!({"keystores": {"pkcs12": {"create": true}}}), Unsure(at(0))),
        (json!({"keystores": {"pkcs12": {"create": false}}}), Synced),
    ] {
        let object = json!({"spec": spec, "status": {"conditions": [condition("Ready", "True", 2)]}});
        assert_eq!(state("Certificate", object), want, "{spec}");
    }
}

#[test]
fn a_cluster_external_secret_is_done_once_its_copy_is_current() {
    let wanting = |key| json!({"dataFrom": [{"extract": {"key": key}}], "refreshInterval": "1h"});
    for (name, more, want) in [
        ("copied", json!({"child": {"spec": {"refreshInterval": "1h0m0s"}}}), Synced),
        ("not copied yet", json!({"child": {"spec": wanting("old")}}), Unsure(at(0))),
        ("copied, and spelt differently", json!({"child": {"spec": wanting("other")}, "written": true}), Synced),
        ("no copy", json!({"child": null}), Unsure(at(0))),
        ("forced", json!({"metadata": {"annotations": {"external-secrets.io/force-sync": "1"}}}), Unsure(at(0))),
        ("annotated", json!({"spec": {"externalSecretMetadata": {"annotations": {"a": "b"}}}}), Unsure(at(0))),
        ("for others", json!({"spec": {"namespaceSelectors": [{"matchLabels": {"team": "b"}}]}}), Never),
        ("listed", json!({"spec": {"namespaceSelectors": null, "namespaces": ["n"]}}), Synced),
    ] {
        let mut object = json!({"spec": {"namespaceSelectors": [{}], "externalSecretSpec": wanting("new")}, "child": {"spec": wanting("new")}});
        json_patch::merge(&mut object, &more);
        assert_eq!(state("ClusterExternalSecret", object), want, "{name}");
    }
}

#[test]
fn a_status_with_no_generation_counts_once_it_or_the_target_has_been_written_since_the_change() {
    let with = |name: &str, status: &str| json!({"conditions": [{"type": name, "status": status}]});
    let (infisical, doppler) = ("secrets.infisical.com/ReadyToSyncSecrets", "secrets.doppler.com/SecretSyncReady");
    for (kind, success, failure) in [
        ("Widget", with("Ready", "True"), Some(with("Ready", "False"))),
        ("OnePasswordItem", with("Ready", "True"), Some(with("Ready", "False"))),
        ("InfisicalSecret", with(infisical, "True"), Some(with(infisical, "False"))),
        ("DopplerSecret", with(doppler, "True"), Some(with(doppler, "False"))),
        ("SopsSecret", json!({"message": "Healthy"}), Some(json!({"message": "Decryption error"}))),
        ("AzureKeyVaultSecret", json!({"lastAzureUpdate": at(0)}), None),
    ] {
        let after = |status: &Value, reported, is_written| {
            let writes =
                json!([{"time": at(10), "fieldsV1": {"f:spec": {}}}, {"time": at(reported), "subresource": "status"}]);
            state(kind, json!({"metadata": {"managedFields": writes}, "status": status, "written": is_written}))
        };
        let got = [after(&success, 9, false), after(&success, 11, false), after(&success, 9, true)];
        assert_eq!(got, [Unsure(at(10)), Synced, Synced], "{kind}");
        assert_eq!(state(kind, json!({"absent": true})), Pending, "{kind}");
        if let Some(failure) = failure {
            assert_eq!([after(&failure, 11, false), after(&failure, 99, true)], [Failed, Synced], "{kind}");
        }
    }
}

#[test]
fn a_status_with_a_generation_goes_by_that() {
    let with = |conditions: Value| json!({"status": {"conditions": conditions}});
    let creating = json!([condition("Ready", "False", 2), condition("Synced", "True", 2)]);
    let infisical =
        |status, generation| with(json!([condition("secrets.infisical.com/LastReconcileStatus", status, generation)]));
    for (kind, object, want) in [
        ("Widget", with(json!([condition("Ready", "True", 2)])), Synced),
        ("Widget", with(json!([condition("Ready", "True", 1)])), Pending),
        ("Widget", with(json!([condition("Ready", "False", 2)])), Failed),
        (
            "Widget",
            json!({"status": {"observedGeneration": 1, "conditions": [{"type": "Ready", "status": "True"}]}}),
            Pending,
        ),
        ("Widget", json!({"written": true, "status": {"conditions": creating}}), Pending),
        ("Widget", json!({"written": true, "status": {"conditions": [condition("Ready", "True", 1)]}}), Unsure(at(0))),
        ("InfisicalStaticSecret", infisical("True", 2), Synced),
        ("InfisicalStaticSecret", infisical("True", 1), Pending),
        ("InfisicalStaticSecret", infisical("False", 2), Failed),
        ("Gadget", json!({"status": {"applied": 2}}), Synced),
        ("Gadget", json!({}), Pending),
        ("Gadget", json!({"status": {"applied": 1, "errors": 1}}), Failed),
        ("Gadget", json!({"status": {"applied": 1, "errors": "many"}}), Unreadable("failed")),
        ("SopsSecret", json!({"spec": {"suspend": true}}), Never),
    ] {
        assert_eq!(state(kind, object.clone()), want, "{kind} {object}");
    }
}

#[test]
fn the_targets_are_those_in_the_producers_own_namespace() {
    let reference = |name, namespace| json!({"secretName": name, "secretNamespace": namespace});
    let infisical = json!({
        "managedKubeSecretReferences": [reference("a", "n"), reference("b", "other")],
        "managedSecretReference": reference("c", "n"),
        "managedKubeConfigMapReferences": [{"configMapName": "d", "configMapNamespace": "n"}],
    });
    for (kind, spec, want) in [
        ("ExternalSecret", json!({}), Some("secret/p")),
        ("ExternalSecret", json!({"target": {"name": "a"}}), Some("secret/a")),
        ("ExternalSecret", json!({"target": {"manifest": {"kind": "ConfigMap"}}}), Some("configmap/p")),
        ("ExternalSecret", json!({"target": {"manifest": {"kind": "Other"}}}), Some("")),
        ("ClusterExternalSecret", json!({"externalSecretName": "a", "externalSecretSpec": {}}), Some("secret/a")),
        ("ClusterExternalSecret", json!({"externalSecretSpec": {"target": {"name": "b"}}}), Some("secret/b")),
        ("InfisicalSecret", infisical, Some("secret/a secret/c configmap/d")),
        (
            "InfisicalStaticSecret",
            json!({"targets": [{"kind": "ConfigMap", "name": "a", "namespace": "n"}]}),
            Some("configmap/a"),
        ),
        ("DopplerSecret", json!({"managedSecret": {"name": "a"}}), Some("secret/a")),
        ("DopplerSecret", json!({"managedSecret": {"name": "a", "namespace": "other"}}), Some("")),
        ("AzureKeyVaultSecret", json!({"output": {"secret": {"name": "a"}}}), Some("secret/a")),
        ("SopsSecret", json!({}), None),
        ("Certificate", json!({"secretName": 1}), None),
    ] {
        let targets = declared(kind).targets(&from(json!({"metadata": {"name": "p", "namespace": "n"}, "spec": spec})));
        let got = targets.map(|targets| Vec::from_iter(targets.iter().map(ToString::to_string)).join(" "));
        assert_eq!(got.as_deref(), want, "{kind} {spec}");
    }
}

fn captured(name: &str) -> Value {
    let path = format!("{}/tests/fixtures/producers/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
fn what_the_real_controllers_wrote_has_the_state_that_it_was_captured_in() {
    for (controller, states) in [
        (
            "cert-manager-1.20.3",
            "new:Pending pending:Pending issuing:Pending failed:Failed renewing:Synced synced:Synced",
        ),
        (
            "external-secrets-2.8.0",
            "new:Pending pending:Pending failed:Failed force-sync:Unsure refresh-failed:Synced synced:Synced by-kapp-1:Synced \
             under-a-changed-cluster-external-secret:Synced",
        ),
        ("sealed-0.17.0", "pending:Pending failed:Failed synced:Synced"),
        ("sealed-0.36.6", "new:Pending pending:Pending failed:Failed status-lost:Unsure synced:Synced"),
    ] {
        for (name, want) in states.split(' ').map(|pair| pair.split_once(':').unwrap()) {
            let json = captured(&format!("{controller}-{name}"));
            let (kind, object) = (declared(json["kind"].as_str().unwrap()), from(json.clone()));
            let target =
                TargetFacts { exists: name != "new", is_written: name == "status-lost", ..TargetFacts::default() };
            let got = format!("{:?}", kind.state(&object, &Circumstances { target, ..Circumstances::of(&object) }));
            assert!(got.starts_with(want), "{controller}-{name} is {got}");
            assert_eq!(kind.targets(&object), Some(vec![secret("s")]), "{controller}-{name}");
        }
        let facts = stored(captured(&format!("{controller}-secret")), &[]);
        let kind = declared(captured(&format!("{controller}-synced"))["kind"].as_str().unwrap());
        assert!(facts.producers(&Default::default()).contains(&kind.of.named("s")), "{controller}");
    }
}
