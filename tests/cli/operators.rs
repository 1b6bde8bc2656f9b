//! Secrets that an operator will make, and workloads that are not in the input.

use crate::support::{Want::*, *};

const MISSING: Want = Held("does not exist");

#[test]
fn a_secret_that_a_custom_resource_names_gets_a_note() {
    let cluster = |metadata| object("postgresql.cnpg.io/v1 Cluster", metadata, "spec: {instances: 1}");
    let spelling = |kind, spec: &str| object(kind, "first", &format!("spec: {spec}"));
    let rollout = format!("spec: {{template: {{spec: {}}}}}", spec(&env("web-db", "k"), ""));
    table([
        (vec![reader("orders-app", "uri"), cluster("orders")], Note(r#"the operator of Cluster "orders""#)),
        (vec![reader("orders", "uri"), cluster("orders")], Note("Cluster")),
        (vec![reader("db", "k"), spelling("a.example.com/v1 Instance", "{writeTo: [{name: db}]}")], Note("Instance")),
        (vec![reader("ordersapp", "uri"), cluster("orders")], MISSING),
        (vec![reader("other", "uri"), cluster("orders")], MISSING),
        (vec![reader("orders-setings", "k"), cluster("orders"), secret("orders-settings", "k")], Held("Did you mean")),
        (vec![reader("first-db", "k"), spelling("monitoring.coreos.com/v1 ServiceMonitor", "{selector: {}}")], MISSING),
        (vec![reader("first-db", "k"), spelling("external-secrets.io/v1 ExternalSecret", "{}")], MISSING),
        (vec![reader("first-db", "k"), spelling("networking.k8s.io/v1 Ingress", "{}")], MISSING),
        (vec![object("argoproj.io/v1alpha1 Rollout", "web", &rollout)], MISSING),
    ]);
    let elsewhere = [reader("orders-app", "uri"), cluster("orders, namespace: other")].join("\n---\n");
    assert_eq!(mismatch(&[("a.yaml", &elsewhere)], "-f a.yaml -n shop", MISSING), None);
}

#[test]
fn what_is_made_through_another_object_is_expected() {
    let issued = "a, annotations: {cert-manager.io/cluster-issuer: ca}";
    let ingress = |metadata| object("networking.k8s.io/v1 Ingress", metadata, "spec: {tls: [{secretName: tls}]}");
    let listeners = "spec: {listeners: [{tls: {certificateRefs: [{name: tls}]}}]}";
    let everywhere = "spec: {externalSecretSpec: {target: {name: tracing}}}";
    table([
        (vec![reader("tls", "tls.crt"), ingress(issued)], Quiet),
        (vec![reader("tls", "tls.cert"), ingress(issued)], Held(r#"mean "tls.crt"?"#)),
        (vec![reader("tls", "tls.crt"), ingress("a")], MISSING),
        (vec![reader("tls", "tls.key"), object("gateway.networking.k8s.io/v1 Gateway", issued, listeners)], Quiet),
        (vec![reader("tracing", "k"), object("external-secrets.io/v1 ClusterExternalSecret", "a", everywhere)], Quiet),
        (vec![reader("mailer", "k"), object("onepassword.com/v1 OnePasswordItem", "mailer", "")], Quiet),
    ]);
}

#[test]
fn a_release_whose_workloads_are_elsewhere_is_said_not_to_be_checked() {
    let beside = |kind, spec: &str| vec![pod("", ""), object(kind, "reader", &format!("spec: {spec}"))];
    table([
        (
            beside("helm.toolkit.fluxcd.io/v2 HelmRelease", "{chartRef: {}}"),
            Note(r#"HelmRelease "reader": not checked"#),
        ),
        (beside("argoproj.io/v1alpha1 Application", "{source: {repoURL: a}}"), Note("not checked")),
        (beside("kustomize.toolkit.fluxcd.io/v1 Kustomization", "{sourceRef: {}}"), Note("not checked")),
    ]);
}

#[test]
fn many_possible_creators_make_a_sentence_and_one_pattern_expects_many_names() {
    let chore = |name| object("v1 Pod", name, &format!("spec: {}", spec("", "serviceAccountName: writer")));
    let mut documents = Vec::from(["a", "b", "c", "d", "e"].map(chore));
    documents.extend([rights("create"), reader("token-portal", "k")]);
    let files = [("a.yaml", &*documents.join("\n---\n"))];
    for (flags, want) in [
        ("", Held(r#"It may be created by Pod "a", Pod "b", Pod "c", and 2 more."#)),
        ("--expect secret/token-*", Quiet),
        ("--expect secret/*-portal", Quiet),
        ("--expect configmap/token-*", MISSING),
        ("--expect secret/token", MISSING),
        ("--expect secret/Token-*", Error("not a valid name")),
    ] {
        assert_eq!(mismatch(&files, &format!("-f a.yaml {flags}"), want), None);
    }
}

#[test]
fn declarations_are_read_from_a_values_file() {
    let input =
        [reader("made-output", "k"), object("example.com/v1 Gadget", "g", "spec: {stem: made}")].join("\n---\n");
    let declared = "replicaCount: 3\nproducers:\n  gadgets.example.com: {secret: \"self.spec.stem + '-output'\"}\n";
    for (values, want) in [
        (declared.to_owned(), Quiet),
        (format!("\u{feff}{}", declared.replace('\n', "\r\n")), Quiet),
        (String::new(), MISSING),
        (declared.replace("+", "+ +"), Error(r#""gadgets.example.com" is declared wrongly: secret"#)),
        (declared.replace("self", &"(".repeat(2000)), Error("not valid CEL")),
        (format!("password: {VALUE}\nproducers: [{VALUE}]"), Error("values.yaml:2")),
    ] {
        assert_eq!(
            mismatch(&[("a.yaml", &input), ("values.yaml", &values)], "-f a.yaml --values values.yaml", want),
            None
        );
    }
}

#[test]
fn a_file_of_a_pod_certificate_is_no_key() {
    let mounting = |path: &str| {
        let sources = "[{secret: {name: db}}, {podCertificate: {signerName: a/b, keyType: ED25519, keyPath: key.pem, certificateChainPath: chain.pem}}]";
        pod(
            &format!("volumeMounts: [{{name: v, subPath: {path}}}]"),
            &format!("volumes: [{{name: v, projected: {{sources: {sources}}}}}]"),
        )
    };
    table([
        (vec![mounting("key.pem"), secret("db", "k")], Quiet),
        (vec![mounting("chain.pem"), secret("db", "k")], Quiet),
        (vec![mounting("other.pem"), secret("db", "k")], Warning("has no key")),
    ]);
}
