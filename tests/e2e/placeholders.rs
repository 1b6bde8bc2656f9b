//! Objects that are created empty, for another controller to fill.

use crate::{producers::*, support::*};
use anyhow::{Result, ensure};
use harness::{Cluster, Namespace, Via, from_config_map, is_gated, on, parked, reader};
use serde_json::{Value, json};

tests! {
    Api:
        a_placeholder_is_held_until_its_own_sign_of_being_filled,
        a_placeholder_that_is_never_filled_does_not_delay_later_pods;
    Nodes:
        containers_read_what_each_of_the_four_controllers_fills_in;
}

const REFLECTS: &str = "reflector.v1.k8s.emberstack.com/reflects";
const REFLECTED: &str = "reflector.v1.k8s.emberstack.com/reflected-version";
const SERVICE_CA: &str = "service.beta.openshift.io/inject-cabundle";
const TRUSTED_CA: &str = "config.openshift.io/inject-trusted-cabundle";
const GENERATE: &str = "secret-generator.v1.mittwald.de/autogenerate";

/// A PodSpec that mounts the whole of a ConfigMap, so that no missing key holds it, and reports one file.
fn mounting(name: &str, file: &str) -> Value {
    let mut spec = reader(name, Via::Volume);
    spec["volumes"] = json!([{"name": "s", "configMap": {"name": name}}]);
    spec["containers"][0]["command"] = json!(["sh", "-c", format!("cat /s/{file} >/dev/termination-log")]);
    spec
}

/// Creates an empty object and a Pod of the same name, and waits until the one is held for the other.
async fn hold_for_empty(ns: &Namespace, plural: &str, name: &str, metadata: Value, spec: Value) -> Result<()> {
    ns.create(plural, name, json!({"metadata": metadata})).await?;
    ensure!(is_gated(&ns.pod(name, spec).await?), "{name} was not gated");
    held_as(ns, name, "Placeholder", &format!("\"{name}\"")).await.map(drop)
}

async fn containers_read_what_each_of_the_four_controllers_fills_in(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let play = async |plural, name, metadata, spec, filling| {
        hold_for_empty(&ns, plural, name, metadata, spec).await?;
        ns.patch(plural, name, filling).await?;
        assert_eq!(ns.saw(name).await?, "new", "{name}");
        Ok(())
    };
    let reflector = play(
        "secrets",
        "mirror",
        json!({"annotations": {REFLECTS: "platform/login", REFLECTED: ""}}),
        reader("mirror", Via::EnvFrom),
        json!({"metadata": {"annotations": {REFLECTED: "7"}}, "stringData": {"K": "new"}}),
    );
    let service_ca = play(
        "configmaps",
        "service-ca",
        json!({"annotations": {SERVICE_CA: "true"}}),
        mounting("service-ca", "service-ca.crt"),
        json!({"data": {"service-ca.crt": "new"}}),
    );
    let trusted_ca = play(
        "configmaps",
        "trusted-ca",
        json!({"labels": {TRUSTED_CA: "true"}}),
        mounting("trusted-ca", "ca-bundle.crt"),
        json!({"data": {"ca-bundle.crt": "new"}}),
    );
    let generator = play(
        "secrets",
        "generated",
        json!({"annotations": {GENERATE: "K"}}),
        reader("generated", Via::EnvFrom),
        json!({"stringData": {"K": "new"}}),
    );
    side_by_side![reflector, service_ca, trusted_ca, generator]
}

async fn a_placeholder_is_held_until_its_own_sign_of_being_filled(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let play = async |plural, name, metadata, spec, partly: Value, wholly: Value| {
        hold_for_empty(&ns, plural, name, metadata, on("nowhere", spec)).await?;
        ns.patch(plural, name, partly).await?;
        ns.stays_held(name).await?;
        confirmed_with(&ns, name, &ns.patch(plural, name, wholly).await?).await
    };
    let reflector = play(
        "configmaps",
        "mirror",
        json!({"annotations": {REFLECTS: "platform/settings"}}),
        from_config_map("mirror"),
        json!({"metadata": {"annotations": {REFLECTED: ""}}}),
        json!({"metadata": {"annotations": {REFLECTED: "7"}}, "data": {"K": "new"}}),
    );
    let service_ca = play(
        "configmaps",
        "service-ca",
        json!({"annotations": {"service.alpha.openshift.io/inject-cabundle": "true"}}),
        mounting("service-ca", "service-ca.crt"),
        json!({"data": {"ca-bundle.crt": "other"}}),
        json!({"data": {"service-ca.crt": "new"}}),
    );
    let generator = play(
        "secrets",
        "generated",
        json!({"annotations": {GENERATE: "K,L"}}),
        reader("generated", Via::EnvFrom),
        json!({"stringData": {"K": "new"}}),
        json!({"stringData": {"L": "new"}}),
    );
    side_by_side![reflector, service_ca, generator]
}

async fn a_placeholder_that_is_never_filled_does_not_delay_later_pods(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    let play = async |plural, name, metadata: Value, annotations: Value, spec: Value, ending| {
        ns.create(plural, name, json!({"metadata": metadata})).await?;
        ensure!(is_gated(&ns.annotated_pod(name, annotations.clone(), spec.clone()).await?), "{name} was not gated");
        assert_has(let_go(&ns, name, ending).await?, &[&format!("\"{name}\"")]);
        goes_unconfirmed(&ns, &format!("after-{name}"), annotations, spec).await
    };
    // Charts carry OpenShift's marks to clusters where nothing answers them.
    let outside_openshift = |name, metadata| {
        play("configmaps", name, metadata, json!({}), on("nowhere", from_config_map(name)), "GraceExpired")
    };
    let service_ca = outside_openshift("service-ca", json!({"annotations": {SERVICE_CA: "true"}}));
    let trusted_ca = outside_openshift("trusted-ca", json!({"labels": {TRUSTED_CA: "true"}}));
    let mirror = json!({"annotations": {REFLECTS: "platform/login"}});
    let reflector = play(
        "secrets",
        "mirror",
        mirror,
        json!({TIMEOUT: "8s", ON_TIMEOUT: "release"}),
        parked("mirror", Via::EnvFrom),
        "TimedOut",
    );
    side_by_side![service_ca, trusted_ca, reflector]
}
