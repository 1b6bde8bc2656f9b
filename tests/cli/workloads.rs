//! Which objects are checked, and what is said of their fields.

use crate::support::{Want::*, *};

#[test]
fn a_custom_kind_is_checked_by_the_shape_of_its_templates() {
    let reading = spec(&env("db", "k"), "containerConcurrency: 1");
    let custom = |body: &str| vec![object("example.com/v1 Service", "c", &body.replace("SPEC", &reading)), pod("", "")];
    let named = |name| custom(&format!("spec: {{template: {{spec: {}}}}}", spec(&env(name, "k"), "")));
    let missing = r#"Secret "db" does not exist"#;
    table([
        (custom("spec: {template: {spec: SPEC}}"), Held(missing)),
        (custom("spec: {jobTargetRef: {template: {spec: SPEC}}}"), Held(missing)),
        (custom("spec: {groups: [{}, {workerTemplate: {spec: SPEC}}]}"), Held(missing)),
        (custom("spec: {podSpec: SPEC}"), Held(missing)),
        ([custom("spec: {template: {spec: SPEC}}"), vec![secret("db", "k")]].concat(), Quiet),
        (custom("spec: {template: {metadata: {annotations: {refgate.dev/ignore: secret/db}}, spec: SPEC}}"), Quiet),
        (custom("spec: SPEC"), Warning(missing)),
        (
            custom("spec: {sent: {apiVersion: apps/v1, kind: Deployment, spec: {template: {spec: SPEC}}}}"),
            Warning(missing),
        ),
        (custom("spec: {template: {spec: {containers: [{image: a, env: MARKED}]}}}"), Warning("was not checked")),
        (custom("spec: {template: {spec: {containers: [{image: a, envfrom: []}]}}}"), Warning(r#"mean "envFrom"?"#)),
        (custom("spec: {rules: [{mutate: {patchStrategicMerge: {spec: {template: {spec: SPEC}}}}}]}"), Quiet),
        (custom("spec: {schema: {properties: {containers: {type: array}}}}\nstatus: {template: {spec: SPEC}}"), Quiet),
        (named("'{{args.name}}'"), Quiet),
        (named("'{{ .Values.name }}'"), Error("has not been rendered")),
        (vec![secret("db", "k")], Warning("nothing was checked")),
    ]);
}

#[test]
fn an_unknown_field_is_a_warning_and_a_wrong_type_is_an_error() {
    let beside = |other: String| vec![pod("", ""), other];
    table([
        (
            vec![reader("db", "k").replace("KeyRef", "Keyref")],
            Warning(r#""secretKeyref" in spec.containers[0].env[0]"#),
        ),
        (vec![pod("", "volumes: [{name: v, secret: {name: db}}]")], Warning(r#""name" in spec.volumes[0].secret"#)),
        (vec![pod("env: [{name: A, value:MARKED: b}]", "")], Warning(r#"field "value...""#)),
        (beside(object("v1 Secret", "a", "stringdata: {a: MARKED}")), Warning(r#"mean "stringData"?"#)),
        (beside(object("v1 ConfigMap", "a", "stringData: {a: b}")), Warning("unknown field")),
        (beside(object("v1 Secret", "a", "data: {a: 'ENC[MARKED]'}\nsops: {version: 3}")), Quiet),
        (vec![pod("resources: {limits: {cpu: 0.5}}, env: [null], args: null", "hostnameOverride: a")], Quiet),
        (vec![pod("ports: [{containerPort: '80'}]", "")], Error("ports[0].containerPort: invalid type: string")),
        (vec![pod("env: [A=MARKED]", "")], Error("env[0]: invalid type: string, expected EnvVar")),
        (vec![object("v1 Pod", "a, creationTimestamp: MARKED", "")], Error("creationTimestamp: invalid value")),
        (vec![object("apps/v1 Deployment", "a", "spec: {replicas: '2'}")], Error("in spec.replicas")),
        (beside(object("v1 Secret", "a", "stringData: {pin: 1234}")), Error("stringData.pin: invalid type: integer,")),
        (vec![object("v1 Pod", "a, annotations: {refgate.dev/waitfor: cm/a}", "spec: {}")], Warning("wait-for?")),
    ]);
}
