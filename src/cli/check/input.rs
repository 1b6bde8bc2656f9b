//! Reads whatever `kubectl apply -f` reads. No error quotes the input, which may hold Secrets.

use crate::model::offline::manifest::Manifest;
use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy, budget, options};
use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
};

/// For all files together. The manifests of kube-prometheus, with its CRDs, are 6 MB.
const INPUT_BYTES: u64 = 64 << 20;
/// The schema in a CRD can nest 40 levels.
const NESTING: usize = 100;
/// In one document, with its aliases expanded. etcd stores no object that large.
const NODES: usize = 1_000_000;

pub struct Document {
    pub file: String,
    pub line: usize,
    pub manifest: Manifest,
}

pub fn read(paths: &[PathBuf], recursive: bool) -> anyhow::Result<Vec<Document>> {
    let mut files = Vec::new();
    for path in paths {
        expand(path, recursive, &mut files).with_context(|| format!("cannot read {}", path.display()))?;
    }
    let (mut documents, mut left) = (Vec::new(), INPUT_BYTES);
    for path in files {
        let is_stdin = path == Path::new("-");
        let file = if is_stdin { "stdin".into() } else { path.display().to_string() };
        let mut bytes = Vec::new();
        let source = if is_stdin {
            Ok(Box::new(std::io::stdin()) as Box<dyn Read>)
        } else {
            fs::File::open(&path).map(|file| Box::new(file) as _)
        };
        source
            .and_then(|source| source.take(left + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {file}"))?;
        left = left
            .checked_sub(bytes.len() as u64)
            .with_context(|| format!("{file}: the input is larger than {} MiB", INPUT_BYTES >> 20))?;
        for (line, manifest) in parse(&bytes).map_err(|(line, cause)| anyhow!("{file}:{line}: {cause}"))? {
            documents.push(Document { file: file.clone(), line, manifest });
        }
    }
    // A `helm template` that failed prints nothing, and that must not pass for success.
    ensure!(!documents.is_empty(), "the input holds no objects");
    Ok(documents)
}

fn expand(path: &Path, recursive: bool, files: &mut Vec<PathBuf>) -> anyhow::Result<()> {
    if path.to_str().is_some_and(|text| text.starts_with("http://") || text.starts_with("https://")) {
        bail!("URLs are not fetched; pipe it in, with -f -");
    }
    if !path.is_dir() {
        files.push(path.into());
        return Ok(());
    }
    let mut entries = fs::read_dir(path)?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        // The entry's own type, so that a link back up is not followed for ever.
        if entry.file_type()?.is_dir() {
            if recursive {
                expand(&entry.path(), true, files)?;
            }
        } else if entry
            .path()
            .extension()
            .is_some_and(|extension| ["yaml", "yml", "json"].iter().any(|known| extension == *known))
        {
            files.push(entry.path());
        }
    }
    Ok(())
}

/// A line, and what is wrong there.
type Fault = (usize, String);

fn parse(bytes: &[u8]) -> Result<Vec<(usize, Manifest)>, Fault> {
    let text = decode(bytes)?.replace("\r\n", "\n").replace('\r', "\n");
    let mut manifests = Vec::new();
    for (first_line, chunk) in split(&text) {
        let values = match json(&chunk) {
            Some(values) => values,
            None => yaml(&chunk).map_err(|(line, cause)| (first_line + line, cause))?,
        };
        for (line, value) in values {
            flatten(value, None, &mut |manifest| manifests.push((first_line + line, manifest)))
                .map_err(|cause| (first_line + line, cause))?;
        }
    }
    Ok(manifests)
}

fn decode(bytes: &[u8]) -> Result<String, Fault> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let text = String::from_utf16(&pairs.iter().map(|pair| unit(*pair)).collect::<Vec<_>>());
        text.ok().filter(|_| odd.is_empty()).ok_or((1, "it starts as UTF-16, but is not valid UTF-16".to_owned()))
    };
    match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(bytes, u16::from_be_bytes),
        _ => str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
            let line = bytes[..error.valid_up_to()].iter().filter(|byte| **byte == b'\n').count() + 1;
            (line, "it is not UTF-8 or UTF-16; save it as UTF-8".to_owned())
        }),
    }
}

/// The text between `---` lines, each piece with the number of its first line.
fn split(text: &str) -> Vec<(usize, String)> {
    let mut chunks = vec![(1, String::new())];
    for (index, line) in text.split_inclusive('\n').enumerate() {
        // Files that were joined keep their byte order marks.
        let mut line = line.trim_start_matches('\u{feff}');
        if let Some(rest) =
            line.strip_prefix("---").filter(|rest| rest.is_empty() || rest.starts_with([' ', '\t', '\n', '#']))
        {
            chunks.push((index + 1, String::new()));
            line = rest.trim_start_matches([' ', '\t']);
        }
        if let Some((_, chunk)) = chunks.last_mut() {
            chunk.push_str(if line.starts_with("%YAML") { "\n" } else { line });
        }
    }
    chunks
}

/// One or more JSON values, each with the lines before it. `None` leaves it to YAML, whose errors say more.
fn json(chunk: &str) -> Option<Vec<(usize, Value)>> {
    chunk.trim_start().starts_with('{').then_some(())?;
    let (mut stream, mut values) = (serde_json::Deserializer::from_str(chunk).into_iter(), Vec::new());
    let (mut counted, mut line) = (0, 0);
    loop {
        let start = chunk.len() - chunk[stream.byte_offset()..].trim_start().len();
        line += chunk[counted..start].matches('\n').count();
        counted = start;
        match stream.next() {
            None => return Some(values),
            Some(value) => values.push((line, value.ok()?)),
        }
    }
}

fn yaml(chunk: &str) -> Result<Vec<(usize, Value)>, Fault> {
    let Some(first) = chunk.lines().position(|line| !line.trim().is_empty() && !line.trim().starts_with('#')) else {
        return Ok(Vec::new());
    };
    let budget = budget! {
        max_depth: NESTING,
        max_nodes: NODES,
        max_events: 2 * NODES,
        max_total_scalar_bytes: INPUT_BYTES as usize,
        enforce_alias_anchor_ratio: false,
    };
    // Charts repeat labels, and kubectl lets the last one win.
    let options = options! {
        budget: budget,
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        legacy_octal_numbers: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        with_snippet: false,
    };
    let values: Vec<Value> = serde_saphyr::from_multiple_with_options(chunk, options).map_err(|error| {
        let line = error.location().map_or(first, |location| (location.line() as usize).saturating_sub(1));
        (line, cause(&error.without_snippet().to_string()))
    })?;
    Ok(values.into_iter().map(|value| (first, value)).collect())
}

/// The parser's message, without its position, which counts from the document, and without anything that it quotes.
fn cause(message: &str) -> String {
    if message.contains("budget") || message.contains("limit") {
        return format!("the document nests deeper than {NESTING} levels, or has more than {NODES} values");
    }
    let message = message.split(" at line ").next().unwrap_or_default();
    let is_quoting =
        |(at, mark): &(usize, &str)| !message[at + 1..].chars().nth(1).is_some_and(|next| mark.starts_with(next));
    let mut marks = message.match_indices(['`', '"', '\'']).collect::<Vec<_>>().into_iter().step_by(2);
    let end = marks.find(is_quoting).map_or(message.len(), |(at, _)| at);
    format!("not valid YAML: {}", message[..end].trim_end_matches([' ', ':']))
}

/// `list` is the apiVersion and kind of the list that holds it, from which the API's own items take theirs.
fn flatten(mut value: Value, list: Option<(&Value, &str)>, found: &mut dyn FnMut(Manifest)) -> Result<(), String> {
    if value.is_null() || value.as_object().is_some_and(|map| map.is_empty()) {
        return Ok(());
    }
    let map = value.as_object_mut().ok_or("this is not a Kubernetes object")?;
    if let Some((version, kind)) = list.filter(|(_, kind)| !kind.is_empty()) {
        map.entry("apiVersion").or_insert_with(|| version.clone());
        map.entry("kind").or_insert_with(|| kind.into());
    }
    for field in ["apiVersion", "kind"] {
        let text = map
            .get(field)
            .and_then(Value::as_str)
            .filter(|text| !text.is_empty())
            .ok_or_else(|| format!("the object has no {field}"))?;
        if !text.chars().all(|c| c.is_ascii_alphanumeric() || (field == "apiVersion" && "./-".contains(c))) {
            return Err(format!("the object's {field} has a character that none can have"));
        }
    }
    let item_kind = value["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).map(str::to_owned);
    match item_kind.filter(|_| value["items"].is_array()).map(|kind| (kind, value["items"].take())) {
        Some((kind, Value::Array(items))) => {
            items.into_iter().try_for_each(|item| flatten(item, Some((&value["apiVersion"], &kind)), found))
        }
        _ => {
            found(Manifest(value));
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO: &str = "# first\napiVersion: v1\nkind: Secret\nmetadata: &m {name: é}\n---\n---\n\napiVersion: v1\nkind: Pod\nmetadata:\n  name: b\n";

    fn found(bytes: &[u8]) -> Vec<String> {
        parse(bytes)
            .unwrap()
            .iter()
            .map(|(line, manifest)| format!("{line} {} {}", manifest.kind(), manifest.name()))
            .collect()
    }

    #[test]
    fn every_encoding_gives_the_same_objects() {
        let windows = format!("\u{feff}{}", TWO.replace('\n', "\r\n"));
        let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
        for bytes in [
            TWO.into(),
            windows.clone().into_bytes(),
            utf16(&windows, u16::to_le_bytes),
            utf16(&windows, u16::to_be_bytes),
            utf16(TWO, u16::to_le_bytes),
        ] {
            assert_eq!(found(&bytes), ["2 Secret é", "8 Pod b"]);
        }
    }

    #[test]
    fn lists_json_and_anchors_are_read() {
        let pod = r#"{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}}"#;
        assert_eq!(found(format!("{pod}\n\n\t{pod}").as_bytes()), ["1 Pod a", "3 Pod a"]);
        assert_eq!(found(format!("apiVersion: v1\nkind: List\nitems: [{pod}]").as_bytes()), ["1 Pod a"]);
        assert_eq!(found(b"apiVersion: v1\nkind: PodList\nitems:\n- metadata: {name: a}"), ["1 Pod a"]);
        assert_eq!(found(b"x: &x {name: a}\napiVersion: v1\nkind: Job\nkind: Pod\nmetadata: {<<: *x}"), ["1 Pod a"]);
    }

    #[test]
    fn an_error_has_the_line_and_the_cause_but_none_of_the_input() {
        let bomb: String = (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))).collect();
        for (tail, line, cause) in [
            ("data:\n  a: MARKED\n b: [".to_owned(), 15, "not valid YAML"),
            ("a: \"MARKED".into(), 13, "not valid YAML"),
            ("a: *MARKED".into(), 13, "not valid YAML"),
            ("a: !!int MARKED".into(), 13, "not valid YAML"),
            ("MARKED".into(), 13, "not a Kubernetes object"),
            ("apiVersion: v1\ndata: MARKED".into(), 13, "has no kind"),
            ("apiVersion: v1\nkind: 'Pod '".into(), 13, "kind has a character"),
            (format!("a: {}", "[".repeat(5000)), 13, "nests deeper than 100"),
        ] {
            let (at, text) = parse(format!("{TWO}---\n{tail}").as_bytes()).err().unwrap();
            assert!(at == line && text.contains(cause) && !text.contains("MARKED"), "{tail:.40}: {at}: {text}");
        }
        assert!(parse(format!("a0: &a0 x\n{bomb}").as_bytes()).err().unwrap().1.contains("more than 1000000 values"));
        assert_eq!(parse(b"a: b\nc: \xe9").err().unwrap().0, 2);
    }
}
