//! Input that gets an error, which has to name its cause.

use crate::support::{Want::*, *};

#[test]
fn a_kind_that_the_api_would_not_know_is_refused() {
    let of = |kind| vec![pod("", ""), object(kind, "a", "")];
    let deployment = Error("the API knows this as apiVersion apps/v1, kind Deployment");
    table([
        (of("apps/v1 Deploymnet"), Error(r#"a.yaml:6: Deploymnet "a""#)),
        (of("apps/v1 deployment"), deployment),
        (of("v1 Deployment"), deployment),
        (of("extensions/v1beta1 Deployment"), deployment),
        (of("v1 secret"), Error("apiVersion v1, kind Secret")),
        (of("core/v1 ConfigMap"), Error("apiVersion v1, kind ConfigMap")),
        (of("v1 LIST"), Error(r#"no kind "LIST". Did you mean "List"?"#)),
        (of("v1 List"), Error("no list of items")),
        (of("apps/v1 Widget"), Error(r#"apps/v1 has no kind "Widget""#)),
        (of("external-secrets.io/v1 externalSecret"), Error(r#"mean "ExternalSecret"?"#)),
        (of("batch.volcano.sh/v1alpha1 Job"), Quiet),
        (of("example.com/v1 AllowList"), Quiet),
        (of("policy/v1 PodDisruptionBudget"), Quiet),
        (of("kustomize.toolkit.fluxcd.io/v1 Kustomization"), Quiet),
    ]);
}

#[test]
fn a_template_that_was_not_rendered_is_refused() {
    let unrendered = Error("has not been rendered");
    let braces = "data:\n  a: '{{ .Values.a }}'\n  b: |\n    {{- if .b }}\n    ${B}";
    table([
        (vec![reader("'{{ .Values.name }}'", "k, optional: true")], unrendered),
        (vec![reader("db", "'${KEY}'")], unrendered),
        (vec![pod("", "").replace("image: app", "image: '{{ .Values.image }}'")], unrendered),
        (vec![object("v1 Service", "'{{ .Release.Name }}'", "")], unrendered),
        (vec![object("v1 Secret", "a", "data:\n  a: {{ MARKED | b64enc }}")], unrendered),
        (vec![format!("{{{{- if .Values.on }}}}\n{}\n{{{{- end }}}}", pod("", ""))], unrendered),
        (vec![pod("args: ['{{ .a }}', $(A)]", ""), object("v1 ConfigMap", "a", braces)], Quiet),
        (vec![object("v1 ConfigMap", "a", &format!("{braces}\n c: d"))], Error("9: not valid YAML")),
    ]);
}

#[test]
fn a_character_that_only_looks_like_a_space_is_named_with_its_line() {
    let with = |rest| vec![object("v1 Secret", "a", rest), pod("", "")];
    table([
        (vec![pod("", "").replacen(' ', "\u{a0}", 1)], Error("a.yaml:1: there is a no-break space (U+00A0)")),
        (with("stringData:\n\u{a0}\u{a0}a: MARKED"), Error("a.yaml:5: there is a no-break space")),
        (with("stringData: {a:\u{2003}MARKED}"), Error("a.yaml:4: there is an unusual space (U+2003)")),
        (with("stringData:\n  a\u{200b}: MARKED"), Error("a.yaml:5: there is an invisible character (U+200B)")),
        (with("# a:\u{a0}b\nstringData:\n  a: 10\u{a0}km\n  b: |\n    \u{a0}Note\u{a0}: MARKED"), Quiet),
    ]);
}

#[test]
fn what_came_along_with_a_paste_is_named() {
    table([
        (vec![format!("```yaml\n{}\n```", pod("", ""))], Error("a.yaml:1: remove the Markdown code fence")),
        (vec!["// A Pod\n{\n\"kind\": \"Pod\"}".into()], Error("a.yaml:1: remove the comment")),
        (vec![object("v1 Pod.", "a", "")], Error("none can have: '.'")),
    ]);
}

#[test]
fn broken_json_is_reported_as_json() {
    table([(vec!["{\"kind\": \"Pod\",\n\"a\": \"MARKED\" \"b\": [}".into()], Error("a.yaml:2: not valid JSON"))]);
}
