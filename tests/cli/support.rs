//! Runs the command, and builds its input.

use std::{fs, process::Command};

/// Stands for a Secret's value, which no output may hold.
pub const VALUE: &str = "MARKED";

#[derive(Clone, Copy, Debug)]
pub enum Want {
    /// Passes with `--strict`.
    Quiet,
    /// Each of the others says this.
    Note(&'static str),
    Warning(&'static str),
    Held(&'static str),
    Error(&'static str),
}

/// Runs in a directory that has these files, and returns the exit code and all that was printed.
pub fn run(files: &[(&str, &str)], arguments: &str) -> (i32, String) {
    let directory = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_refgate"));
    command.current_dir(&directory).args(["check", "--offline"]).args(arguments.split_whitespace());
    let output = command.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// What went wrong, if anything did.
pub fn mismatch(files: &[(&str, &str)], arguments: &str, want: Want) -> Option<String> {
    let ((code, said), (strict_code, _)) = (run(files, arguments), run(files, &format!("{arguments} --strict")));
    let (codes, label, text) = match want {
        Want::Quiet => ((0, 0), "Nothing would be held", ""),
        Want::Note(text) => ((0, 0), "note:", text),
        Want::Warning(text) => ((0, 1), "warning:", text),
        Want::Held(text) => ((1, 1), "held:", text),
        Want::Error(text) => ((2, 2), "error:", text),
    };
    let is_said = said.lines().any(|line| line.contains(label) && line.contains(text));
    let is_right = (code, strict_code) == codes && is_said && !said.contains(VALUE);
    (!is_right).then(|| format!("wanted {want:?}, got {code} and {strict_code}: {said}\nfor {files:?}\n"))
}

/// Each row is the documents of one file. Every row that fails is reported.
pub fn table<const N: usize>(rows: [(Vec<String>, Want); N]) {
    let check = |(documents, want): &(Vec<String>, Want)| {
        mismatch(&[("a.yaml", &documents.join("\n---\n"))], "-f a.yaml", *want)
    };
    let failures: Vec<_> = rows.iter().filter_map(check).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// `kind` is `APIVERSION KIND`, and `metadata` starts with the name.
pub fn object(kind: &str, metadata: &str, rest: &str) -> String {
    let (version, kind) = kind.split_once(' ').unwrap();
    format!("apiVersion: {version}\nkind: {kind}\nmetadata: {{name: {metadata}}}\n{rest}")
}

pub fn secret(metadata: &str, key: &str) -> String {
    object("v1 Secret", metadata, &format!("stringData: {{{key}: {VALUE}}}"))
}

/// A PodSpec with these fields in its one container, and then these of its own.
pub fn spec(container: &str, rest: &str) -> String {
    format!("{{containers: [{{name: app, image: app, {container}}}], {rest}}}")
}

pub fn pod(container: &str, rest: &str) -> String {
    object("v1 Pod", "app", &format!("spec: {}", spec(container, rest)))
}

/// A container's field that reads a Secret. `key` may be followed by more fields.
pub fn env(name: &str, key: &str) -> String {
    format!("env: [{{name: V, valueFrom: {{secretKeyRef: {{name: {name}, key: {key}}}}}}}]")
}

pub fn reader(name: &str, key: &str) -> String {
    pod(&env(name, key), "")
}

/// Lets the ServiceAccount `writer` do these things to Secrets.
pub fn rights(verbs: &str) -> String {
    let rules = format!("rules: [{{apiGroups: [''], resources: [secrets], verbs: [{verbs}]}}]");
    let binding = "roleRef: {kind: Role, name: r}\nsubjects: [{kind: ServiceAccount, name: writer}]";
    let role = object("rbac.authorization.k8s.io/v1 Role", "r", &rules);
    format!("{role}\n---\n{}", object("rbac.authorization.k8s.io/v1 RoleBinding", "r", binding))
}
