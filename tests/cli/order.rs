//! What a hook can count on, and what can count on a hook.

use crate::support::{Want::*, *};

fn reading(metadata: &str) -> String {
    object("v1 Pod", &format!("app, {metadata}"), &format!("spec: {}", spec(&env("db", "k"), "")))
}

fn db(metadata: &str) -> String {
    secret(&format!("db, {metadata}"), "k")
}

#[test]
fn a_hook_orders_only_its_own_application() {
    let hook = |labels| reading(&format!("annotations: {{argocd.argoproj.io/hook: PreSync}}, labels: {{{labels}}}"));
    let (wiki, late) = ("app.kubernetes.io/instance: wiki", Held("applied only after"));
    table([
        (vec![hook(wiki), db("labels: {app.kubernetes.io/instance: shared}")], Quiet),
        (vec![hook(wiki), db(&format!("labels: {{{wiki}}}"))], late),
        (vec![hook(wiki), db("")], late),
        (vec![hook(""), db("labels: {app.kubernetes.io/instance: shared}")], late),
    ]);
}

#[test]
fn a_hook_that_helm_deletes_serves_only_the_hooks_of_its_phase() {
    let hook =
        |phase, policy| format!("annotations: {{helm.sh/hook: '{phase}', helm.sh/hook-delete-policy: '{policy}'}}");
    let deleted = || db(&hook("pre-install,pre-upgrade", "before-hook-creation,hook-succeeded"));
    table([
        (vec![reading(""), deleted()], Held(r#"Helm deletes "db" before it sends the Pod"#)),
        (vec![reading(&hook("post-install", "")), deleted()], Held("Helm deletes")),
        (vec![reading(&hook("pre-install", "")), deleted()], Quiet),
        (vec![reading(&hook("pre-upgrade", "")), deleted()], Quiet),
        (vec![reading(""), deleted(), db("")], Quiet),
        (vec![reading(""), db(&hook("pre-install", "before-hook-creation"))], Quiet),
    ]);
}

#[test]
fn a_pre_upgrade_hook_reads_the_previous_content_unless_it_has_a_copy_of_its_own() {
    let (hook, stale) = ("annotations: {helm.sh/hook: pre-upgrade}", Warning("reads the previous content"));
    table([
        (vec![reading(hook), object("external-secrets.io/v1 ExternalSecret", "db", "")], stale),
        (vec![reading(hook), db("")], stale),
        (vec![reading(hook), db(hook), db("")], Quiet),
        (vec![reading("annotations: {helm.sh/hook: post-upgrade}"), db("")], Quiet),
    ]);
}
