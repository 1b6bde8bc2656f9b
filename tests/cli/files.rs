//! What is read from a directory, and what is said of the rest.

use crate::support::{Want::*, *};

#[test]
fn a_directory_is_read_as_kubectl_reads_it_and_nothing_is_left_out_in_silence() {
    let pod = &*pod("", "");
    let generating = "configMapGenerator: [{name: a}]";
    let kustomization = &*format!("apiVersion: kustomize.config.k8s.io/v1beta1\nkind: Kustomization\n{generating}");
    for (name, content, flags, want) in [
        ("more/deeper/b.yaml", pod, "", Warning("more/: it was not read; add -R")),
        ("more/b.yaml", pod, "-R", Quiet),
        ("more/b.yaml", pod, "-f more", Quiet),
        ("docs/notes.md", "# Notes", "", Quiet),
        (".github/ci.yaml", "on: push", "", Quiet),
        ("B.YAML", pod, "", Warning("B.YAML: it was not read")),
        ("b.ymal", pod, "", Warning("b.ymal: it was not read")),
        ("b.yaml.txt", pod, "", Warning("b.yaml.txt: it was not read")),
        ("b.yaml.example", pod, "", Quiet),
        (
            "Chart.yaml",
            "apiVersion: v2\nname: shop",
            "",
            Error("this is a Helm chart; pipe in the output of `helm template`"),
        ),
        ("kustomization.yaml", kustomization, "", Error("kustomization.yaml:1: this is a kustomization")),
        ("kustomization.yml", generating, "", Error("`kubectl kustomize`")),
        ("Kustomization", generating, "", Error("`kubectl kustomize`")),
    ] {
        assert_eq!(mismatch(&[("a.yaml", pod), (name, content)], &format!("-f . {flags}"), want), None);
    }
    assert_eq!(mismatch(&[("more/b.yaml", pod)], "-f .", Error("holds no objects. ./more/: it was not read")), None);
    let patch = [("a.yaml", "- op: add"), ("kustomization.yaml", generating)];
    assert_eq!(mismatch(&patch, "-f .", Error("this is a kustomization")), None);
}
