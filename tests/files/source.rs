//! Keeps the source in its layers, free of circles, and with one meaning to a name.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// The modules of one directory, from the lowest layer to the highest. Those of one layer may not use each other.
const LAYERS: [(&str, &[&str]); 2] = [
    ("", &["model", "telemetry", "cluster", "gather", "webhook controller certificates", "settings listen"]),
    ("cluster::", &["scope", "client", "servers", "read", "follow", "write", "vitals inspect"]),
];
const IMPURE: [&str; 6] = ["tokio", "hyper", "http::", "tracing", "kube::Client", "Timestamp::now"];

/// Each module's path, and its text without comments and tests.
fn modules() -> BTreeMap<String, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut pending, mut modules) = (vec![root.clone()], BTreeMap::new());
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            continue;
        }
        let name = path.strip_prefix(&root).unwrap().with_extension("").to_string_lossy().replace('/', "::");
        let text = fs::read_to_string(&path).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests").next().unwrap().lines();
        let code = Vec::from_iter(code.filter(|line| !line.trim_start().starts_with("//"))).join("\n");
        modules.insert(name.trim_end_matches("::mod").to_owned(), code);
    }
    let test_only = modules.iter().flat_map(|(parent, code)| {
        code.split("#[cfg(test)]\n").skip(1).filter_map(move |rest| {
            Some(format!("{parent}::{}", rest.trim_start_matches("pub ").strip_prefix("mod ")?.split(';').next()?))
        })
    });
    let test_only = Vec::from_iter(test_only);
    modules.retain(|name, _| !test_only.iter().any(|test| name.starts_with(test)));
    assert!(modules.len() > 100);
    modules
}

/// Every path in the crate that a module names, with the braces of its `use` lines multiplied out.
fn paths_in(module: &str, code: &str) -> Vec<String> {
    let parent = module.rsplit_once("::").map_or(String::new(), |(parent, _)| format!("{parent}::"));
    let mut paths = Vec::new();
    for (start, base) in [("crate::", ""), ("super::", &parent)] {
        for rest in code.split(start).skip(1) {
            let (mut open, mut path) = (Vec::new(), base.to_owned());
            for c in rest.chars() {
                match c {
                    '{' => open.push(path.clone()),
                    ',' | '}' if !open.is_empty() => {
                        paths.push(std::mem::replace(&mut path, open.last().unwrap().clone()));
                        open.truncate(open.len() - usize::from(c == '}'));
                    }
                    _ if c.is_alphanumeric() || "_:".contains(c) => path.push(c),
                    _ if open.is_empty() => break,
                    _ => {}
                }
            }
            paths.push(path);
        }
    }
    paths
}

#[test]
fn each_layer_uses_only_those_below_it() {
    let mut wrong = Vec::new();
    for (module, code) in modules() {
        for (directory, layers) in LAYERS {
            let part_of = |path: &str| Some(path.strip_prefix(directory)?.split("::").next()?.to_owned());
            let layer_of = |part: &str| layers.iter().position(|layer| layer.split(' ').any(|name| name == part));
            let Some(own) = part_of(&module).filter(|own| layer_of(own).is_some()) else { continue };
            for used in paths_in(&module, &code).iter().filter_map(|path| part_of(path)) {
                if used != own && (layer_of(&used) >= layer_of(&own) || ["cli", "serve"].contains(&&*used)) {
                    wrong.push(format!("{module} uses {directory}{used}"));
                }
            }
        }
        let impure = IMPURE.iter().filter(|word| module.starts_with("model") && code.contains(*word));
        wrong.extend(impure.map(|word| format!("{module} uses {word}")));
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn no_files_of_one_directory_import_each_other_in_a_circle() {
    let modules = modules();
    let mut imports = BTreeMap::new();
    for (module, code) in &modules {
        let Some((directory, _)) = module.rsplit_once("::") else { continue };
        let paths = paths_in(module, code);
        let siblings = paths.iter().filter_map(|path| path.strip_prefix(directory)?.split("::").nth(1));
        let siblings = siblings.map(|sibling| format!("{directory}::{sibling}")).filter(|sibling| sibling != module);
        // A directory counts as a layer, and not as a file.
        if !modules.keys().any(|other| other.starts_with(&format!("{module}::"))) {
            imports.insert(module.clone(), BTreeSet::from_iter(siblings));
        }
    }
    loop {
        let before = imports.clone();
        imports.retain(|module, used| {
            used.iter().any(|used| before.contains_key(used)) && before.values().any(|used| used.contains(module))
        });
        if imports == before {
            break;
        }
    }
    assert!(imports.is_empty(), "{imports:#?}");
}

#[test]
fn no_two_public_types_have_the_same_name() {
    let mut homes: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (module, code) in modules() {
        for line in code.lines().filter(|line| line.starts_with("pub")) {
            let mut words = line.split([' ', '<', '(', ';']).skip_while(|it| !["struct", "enum", "type"].contains(it));
            if let Some(name) = words.nth(1) {
                homes.entry(name.into()).or_default().push(module.clone());
            }
        }
    }
    // Each command has its own.
    homes.retain(|name, homes| homes.len() > 1 && name != "Options");
    assert!(homes.is_empty(), "{homes:#?}");
}
