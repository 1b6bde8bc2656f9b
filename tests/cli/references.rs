//! What is said of a reference, given what else is in the input.

use crate::support::{Want::*, *};
use serde_json::{Value, json};

#[test]
fn an_optional_reference_is_reported_only_where_it_nearly_names_something() {
    let mail = || secret("mail-settings", "password");
    let pulling = |name: &str| pod("", &format!("imagePullSecrets: [{{name: {name}}}]"));
    let both = "env: [{name: A, valueFrom: {secretKeyRef: {name: mail-settings, key: password}}}, \
                {name: B, valueFrom: {secretKeyRef: {name: mail-settings, key: passwords, optional: true}}}]";
    table([
        (vec![reader("mail-setings", "password, optional: true"), mail()], Warning(r#"mean "mail-settings"?"#)),
        (vec![reader("mail-settings", "pasword, optional: true"), mail()], Warning(r#"mean "password"?"#)),
        (vec![pulling("mail-setings"), mail()], Warning(r#""mail-setings" does not exist (imagePullSecrets)"#)),
        (vec![pulling("registry"), mail()], Quiet),
        (vec![reader("mail-settings-2", "password, optional: true"), mail()], Quiet),
        (vec![reader("mail-settings", "user, optional: true"), mail()], Quiet),
        (vec![pod(both, ""), mail()], Quiet),
    ]);
}

#[test]
fn what_holds_only_for_the_grace_period_is_a_warning_unless_the_pod_may_write_it() {
    let late = |name, key| pod(&env(name, key), "initContainers: [{name: init}], serviceAccountName: writer");
    let mounting = |path: &str, items: &str| {
        let volume = format!("volumes: [{{name: v, secret: {{secretName: db, {items}}}}}]");
        pod(&format!("volumeMounts: [{{name: v, subPath: {path}}}]"), &volume)
    };
    let (db, listed) = (|| secret("db", "password"), "items: [{key: password, path: conf/login}]");
    table([
        (vec![late("db", "pasword"), db()], Warning(r#"mean "password"?"#)),
        (vec![late("db", "pasword"), db(), rights("patch")], Warning(r#"mean "password"?"#)),
        (vec![late("db", "token"), db(), rights("patch")], Quiet),
        (vec![late("db", "token"), rights("get")], Warning(r#""db" does not exist"#)),
        (vec![late("db", "token"), rights("create")], Quiet),
        (vec![mounting("pasword", ""), db()], Warning(r#"mean "password"?"#)),
        (vec![mounting("password", ""), db()], Quiet),
        (vec![mounting("cnf/login", listed), db()], Warning(r#"mean "conf"?"#)),
        (vec![mounting("./conf/login", listed), db()], Quiet),
    ]);
}

#[test]
fn a_pod_that_is_never_held_still_gets_a_warning() {
    let with = |metadata: &str, rest| object("v1 Pod", metadata, &format!("spec: {}", spec(&env("db", "k"), rest)));
    table([
        (vec![with("a, namespace: kube-system", "")], Warning(r#"kube-system, but Secret "db" does not exist"#)),
        (vec![with("a, labels: {refgate.dev/skip: 'true'}", "")], Warning("refgate.dev/skip, but")),
        (vec![with("a", "nodeName: node")], Warning("nodeName, but")),
        (vec![with("a, annotations: {refgate.dev/wait-for: cm/c}", "nodeName: node"), secret("db", "k")], Quiet),
        (vec![with("a, annotations: {refgate.dev/ignore: secret/db}", "")], Quiet),
    ]);
}

#[test]
fn a_producer_supplies_the_keys_that_it_lists() {
    let external = |spec: &str| object("external-secrets.io/v1 ExternalSecret", "db", &format!("spec: {{{spec}}}"));
    let merging = || external("data: [{secretKey: a}], target: {creationPolicy: Merge}");
    let sealed = || object("bitnami.com/v1alpha1 SealedSecret", "db", "spec: {encryptedData: {a-b: eA==}}");
    let vault = |create: bool| {
        let spec = format!("spec: {{destination: {{name: db, create: {create}}}}}");
        object("secrets.hashicorp.com/v1beta1 VaultDynamicSecret", "v", &spec)
    };
    let certificate = || object("cert-manager.io/v1 Certificate", "c", "spec: {secretName: db}");
    let bundle = || object("trust.cert-manager.io/v1alpha1 Bundle", "db", "spec: {target: {secret: {key: a}}}");
    table([
        (vec![reader("db", "a"), external("data: [{secretKey: a}]")], Quiet),
        (vec![reader("db", "token"), external("data: [{secretKey: a}]")], Held(r#"has no key "token""#)),
        (vec![reader("db", "token"), external("dataFrom: [{}]")], Quiet),
        (vec![reader("db", "a"), merging()], Held("is set not to create it")),
        (vec![reader("db", "a"), merging(), secret("db", "b")], Quiet),
        (vec![reader("db", "b"), merging(), secret("db", "b")], Quiet),
        (vec![reader("db", "a_b"), sealed()], Held(r#"mean "a-b"?"#)),
        (vec![reader("db", "a"), vault(true)], Quiet),
        (vec![reader("db", "a"), vault(false)], Held("is set not to create it")),
        (vec![reader("db", "tls.crt"), certificate()], Quiet),
        (vec![reader("db", "tls.cert"), certificate()], Held(r#"mean "tls.crt"?"#)),
        (vec![reader("db", "a"), bundle()], Quiet),
        (vec![reader("db", "other"), bundle()], Held("has no key")),
    ]);
}

#[test]
fn a_marked_object_gets_what_its_controller_adds() {
    let marked = |mark: &str| object("v1 Secret", &format!("db, annotations: {{{mark}}}"), "");
    let generated = || marked("secret-generator.v1.mittwald.de/autogenerate: key");
    let token = || object("v1 Secret", "db", "type: kubernetes.io/service-account-token");
    let injected =
        || object("v1 ConfigMap", "ca, annotations: {service.beta.openshift.io/inject-cabundle: 'true'}", "");
    let ca_reader = |key| reader("ca", key).replace("secretKeyRef", "configMapKeyRef");
    let in_shop = || reader("db", "k").replace("{name: app}", "{name: app, namespace: shop}");
    let pushed = |to: &str| {
        secret(&format!("db, namespace: a, annotations: {{replicator.v1.mittwald.de/replicate-to: '{to}'}}"), "k")
    };
    table([
        (vec![reader("db", "any"), marked("reflector.v1.k8s.emberstack.com/reflects: a/b")], Quiet),
        (vec![reader("db", "key"), generated()], Quiet),
        (vec![reader("db", "other"), generated()], Held("has no key")),
        (vec![reader("db", "ca.crt"), token()], Quiet),
        (vec![reader("db", "tokn"), token()], Held(r#"mean "token"?"#)),
        (vec![ca_reader("service-ca.crt"), injected()], Quiet),
        (vec![ca_reader("other"), injected()], Held("has no key")),
        (vec![in_shop(), pushed("b, shop")], Quiet),
        (vec![in_shop(), pushed("b")], Held(r#"has it in namespace "a", "b", but not in "shop""#)),
    ]);
}

#[test]
fn a_secrets_store_mount_creates_only_what_its_class_lists() {
    let volume =
        "volumes: [{name: v, csi: {driver: secrets-store.csi.k8s.io, volumeAttributes: {secretProviderClass: c}}}]";
    let mounting = |name| pod(&format!("{}, volumeMounts: [{{name: v}}]", env(name, "k")), volume);
    let synced = "spec: {secretObjects: [{secretName: synced, data: [{key: k}]}]}";
    let class = || object("secrets-store.csi.x-k8s.io/v1 SecretProviderClass", "c", synced);
    table([
        (vec![mounting("synced"), class()], Quiet),
        (vec![mounting("extras"), class()], Warning(r#""extras" does not exist"#)),
        (vec![mounting("extras")], Quiet),
        (vec![reader("synced", "k"), mounting("synced"), class()], Quiet),
        (vec![reader("synced", "k"), class()], Held("only for a Pod that mounts the class")),
    ]);
}

#[test]
fn what_an_operator_may_create_is_held_until_it_is_declared() {
    let operator = object("v1 Pod", "operator", &format!("spec: {}", spec("", "serviceAccountName: writer")));
    let input = [reader("db", "k"), operator, rights("create")].join("\n---\n");
    for (flags, want) in [
        ("", Held(r#"created by Pod "operator". If so, declare it as expected with --expect secret/db"#)),
        ("--expect cm/db", Held("The input has a ConfigMap of that name")),
        ("--expect cm/a,secret/db", Quiet),
        ("--expect db", Error("KIND/NAME")),
    ] {
        assert_eq!(mismatch(&[("a.yaml", &input)], &format!("-f a.yaml {flags}"), want), None);
    }
}

#[test]
fn a_name_is_found_among_hundreds_of_namespaces_and_near_names() {
    let many = (0..300).map(|n| {
        secret(&format!("{}, namespace: team-{n}", if n < 200 { "db".into() } else { format!("login-{n}") }), "k")
    });
    let with = |name, team: &str| {
        let reader = reader(name, "k").replace("{name: app}", &format!("{{name: app, namespace: {team}}}"));
        many.clone().chain([reader]).collect()
    };
    table([(with("db", "team-0"), Quiet), (with("lgin-250", "team-250"), Held(r#"mean "login-250"?"#))]);
}

#[test]
fn json_has_each_finding_in_one_list() {
    let input = pod(&env("db", "k"), "initContainers: [{name: init}]");
    let (code, said) = run(&[("a.yaml", &input), ("B.YAML", "")], "-f . -o json");
    let report: Value = serde_json::from_str(&said).unwrap();
    let text = r#"waits for the grace period at most: Secret "db" does not exist (container "app", env V)"#;
    let workload = json!({
        "file": "./a.yaml", "line": 1, "kind": "Pod", "namespace": null, "name": "app", "held": false, "waits": [],
        "notes": [], "warnings": [text],
    });
    assert_eq!(
        (code, &report["workloads"], &report["warnings"][0]["file"]),
        (0, &json!([workload]), &json!("./B.YAML"))
    );
}
