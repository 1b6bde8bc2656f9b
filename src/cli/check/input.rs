//! Finds and reads the files that `kubectl apply -f` would, and says which ones that leaves out.

use super::diagnose;
use anyhow::{Context, bail};
use std::{
    collections::HashSet,
    ffi::OsStr,
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

/// For all files together. The manifests of kube-prometheus, with its CRDs, are 6 MB.
pub const INPUT_BYTES: usize = 64 << 20;
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

#[derive(Default)]
pub struct Files {
    /// The name and the content of each. All are read before any is parsed, so that too much is refused at once.
    pub files: Vec<(String, Vec<u8>)>,
    /// What looks like manifests and was not read, each with the reason.
    pub passed_over: Vec<(String, &'static str)>,
}

pub fn read(paths: &[PathBuf], recursive: bool) -> anyhow::Result<Files> {
    let mut walk = Walk { recursive, files: Vec::new(), passed_over: Vec::new() };
    for path in paths {
        walk.expand(path).with_context(|| format!("cannot read {}", path.display()))?;
    }
    let (mut input, mut left) = (Files::default(), INPUT_BYTES);
    for path in walk.files {
        let is_stdin = path == Path::new("-");
        let file = if is_stdin { "stdin".into() } else { path.display().to_string() };
        let mut bytes = Vec::new();
        let source = if is_stdin {
            Ok(Box::new(io::stdin()) as Box<dyn Read>)
        } else {
            fs::File::open(&path).map(|file| Box::new(file) as _)
        };
        source
            .and_then(|source| source.take(left as u64 + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {file}"))?;
        left = left
            .checked_sub(bytes.len())
            .with_context(|| format!("{file}: the input is larger than {} MiB", INPUT_BYTES >> 20))?;
        input.files.push((file, bytes));
    }
    // What one `-f` passes over, another may name.
    let named: Vec<_> = paths.iter().filter_map(|path| path.canonicalize().ok()).collect();
    let named: HashSet<_> = named.iter().flat_map(|path| path.ancestors()).collect();
    for (path, why) in walk.passed_over {
        if !path.canonicalize().is_ok_and(|path| named.contains(&*path)) {
            input.passed_over.push((format!("{}{}", path.display(), if path.is_dir() { "/" } else { "" }), why));
        }
    }
    Ok(input)
}

struct Walk {
    recursive: bool,
    files: Vec<PathBuf>,
    passed_over: Vec<(PathBuf, &'static str)>,
}

impl Walk {
    fn expand(&mut self, path: &Path) -> anyhow::Result<()> {
        if path.to_str().is_some_and(|text| text.starts_with("http://") || text.starts_with("https://")) {
            bail!("URLs are not fetched; pipe it in, with -f -");
        }
        if !path.is_dir() {
            self.files.push(path.into());
            return Ok(());
        }
        let mut entries = fs::read_dir(path)?.collect::<Result<Vec<_>, _>>()?;
        // The file that marks a chart or a kustomization goes first, since it explains whatever is odd in the others.
        entries.sort_by_cached_key(|entry| (!diagnose::is_tool_file(&entry.path()), entry.file_name()));
        for entry in entries {
            // The entry's own type, so that a link back up is not followed for ever.
            let (path, is_directory) = (entry.path(), entry.file_type()?.is_dir());
            if is_directory && self.recursive {
                self.expand(&path)?;
            } else if !is_directory && (has_extension(&path) || diagnose::is_tool_file(&path)) {
                self.files.push(path);
            } else if !is_hidden(&path) {
                let why = match (is_directory, path.is_dir()) {
                    (true, _) => "it was not read; add -R to read the directories within a directory",
                    (_, true) => "it was not read, because it is a link; name it with -f",
                    _ => {
                        "it was not read, and kubectl would pass it over too: its name must end in .yaml, .yml or .json"
                    }
                };
                self.passed_over.extend(has_manifests(&path).then_some((path, why)));
            }
        }
        Ok(())
    }
}

fn has_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension == *known))
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// Whether a file or directory that is not read seems to be meant as input. One that cannot be read does not.
fn has_manifests(path: &Path) -> bool {
    if let Ok(entries) = fs::read_dir(path) {
        let is_link = |entry: &fs::DirEntry| entry.file_type().is_ok_and(|it| it.is_symlink()) && entry.path().is_dir();
        return entries.flatten().any(|it| !is_link(&it) && !is_hidden(&it.path()) && has_manifests(&it.path()));
    }
    let extension = path.extension().and_then(OsStr::to_str).unwrap_or_default().trim().to_lowercase();
    // A name such as `secret.yaml.example` is left out on purpose. Notepad adds `.txt` without being asked.
    let is_set_aside = extension.ends_with('~') || (extension != "txt" && has_extension(&path.with_extension("")));
    EXTENSIONS.contains(&&*extension) || (!is_set_aside && path.is_file() && starts_as_a_manifest(path))
}

fn starts_as_a_manifest(path: &Path) -> bool {
    let mut start = Vec::new();
    let is_read = fs::File::open(path).and_then(|file| file.take(4096).read_to_end(&mut start)).is_ok();
    let start = String::from_utf8_lossy(&start);
    let first = start.lines().find(|line| !line.trim().is_empty() && !line.starts_with(['#', '-']));
    is_read && first.is_some_and(|line| line.starts_with("apiVersion:") || line.starts_with("kind:"))
}
