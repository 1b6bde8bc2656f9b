//! Turns the bytes of a file into objects, one at a time. No error quotes the input, which may hold Secrets.

use super::{
    diagnose::{self, Fault},
    input::INPUT_BYTES,
};
use crate::model::{
    manifests::manifest::Manifest,
    wire::size::{DEEPEST, JsonSize},
};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy, budget, options};
use std::{cell::Cell, rc::Rc};

/// The schema in a CRD can nest 40 levels.
const NESTING: usize = 100;
/// In one YAML document with its aliases expanded, or in one JSON object. etcd stores no object that large.
const NODES: usize = 1_000_000;
/// A group has at most 253 bytes, and a version or a kind at most 63.
const NAME_BYTES: usize = 317;

/// Takes an object and the line on which its document starts.
pub type Sink<'a> = &'a mut dyn FnMut(usize, Manifest) -> Result<(), String>;

/// Counts what aliases have added to the input so far. A limit for each document would let many small ones add up.
#[derive(Default)]
pub struct Parser {
    added_values: usize,
    added_bytes: usize,
}

impl Parser {
    pub fn parse(&mut self, file: &str, bytes: Vec<u8>, sink: Sink<'_>) -> Result<(), Fault> {
        let (mut text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed {
            let line = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default().matches('\n').count() + 1;
            return Err((line, "it is not UTF-8, or UTF-16 with a byte order mark; save it as UTF-8".into()));
        }
        if text.contains('\r') {
            text = text.replace("\r\n", "\n").replace('\r', "\n").into();
        }
        split(&text, |first_line, chunk| {
            let sink: Sink<'_> = &mut |line, manifest| sink(first_line + line, manifest);
            self.document(file, first_line, chunk, sink).map_err(|(line, cause)| (first_line + line, cause))
        })
    }

    /// The lines that it gives to the sink or returns count from `first_line`.
    fn document(&mut self, file: &str, first_line: usize, chunk: &str, sink: Sink<'_>) -> Result<(), Fault> {
        let not_json = match chunk.trim_start().starts_with('{').then(|| json(chunk)) {
            Some(Ok(values)) => {
                let mut read = |(line, raw)| json_objects(file, raw, &mut |it| sink(line, it)).map_err(|it| (line, it));
                return values.into_iter().try_for_each(&mut read);
            }
            other => other.and_then(Result::err),
        };
        let is_content = |line: &str| !line.trim().is_empty() && !line.trim().starts_with('#');
        let Some(first) = chunk.lines().position(is_content) else { return Ok(()) };
        // YAML can start with a brace too, but seldom with a brace and a quote.
        let not_json = not_json.filter(|_| chunk.trim_start()[1..].trim_start().starts_with('"'));
        let values = self.yaml(chunk, first).map_err(|fault| diagnose::text(chunk, not_json.unwrap_or(fault)))?;
        for value in values {
            diagnose::keys(chunk, &value)?;
            let read = flatten(file, value, None, &mut |manifest| sink(first, manifest));
            read.map_err(|cause| (first, diagnose::object(chunk, first_line, cause)))?;
        }
        Ok(())
    }

    fn yaml(&mut self, chunk: &str, first: usize) -> Result<Vec<Value>, Fault> {
        let budget = budget! {
            max_depth: NESTING,
            max_nodes: NODES,
            max_events: 2 * NODES,
            max_aliases: NODES,
            max_anchors: NODES,
            max_merge_keys: NODES,
            max_total_scalar_bytes: INPUT_BYTES,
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
        let size = Rc::new(Cell::new((0, 0)));
        let reported = size.clone();
        let options = options.with_budget_report(move |it| reported.set((it.nodes, it.total_scalar_bytes)));
        let values = serde_saphyr::from_multiple_with_options(chunk, options).map_err(|error| {
            let line = error.location().map_or(first, |location| (location.line() as usize).saturating_sub(1));
            (line, cause(&error.without_snippet().to_string()))
        })?;
        // Without aliases, a document has fewer values, and less text in them, than it has bytes.
        self.added_values += size.get().0.saturating_sub(chunk.len());
        self.added_bytes += size.get().1.saturating_sub(chunk.len());
        if self.added_values > NODES || self.added_bytes > INPUT_BYTES {
            let most = INPUT_BYTES >> 20;
            return Err((first, format!("aliases add more than {NODES} values or {most} MiB to the input")));
        }
        Ok(values)
    }
}

/// Passes on the text between `---` lines, each piece with the number of its first line.
fn split(text: &str, mut each: impl FnMut(usize, &str) -> Result<(), Fault>) -> Result<(), Fault> {
    let (mut first_line, mut chunk) = (1, String::new());
    for (index, line) in text.split_inclusive('\n').enumerate() {
        // Files that were joined keep their byte order marks.
        let mut line = line.trim_start_matches('\u{feff}');
        if let Some(rest) =
            line.strip_prefix("---").filter(|rest| rest.is_empty() || rest.starts_with([' ', '\t', '\n', '#']))
        {
            each(first_line, &chunk)?;
            chunk.clear();
            first_line = index + 1;
            line = rest.trim_start_matches([' ', '\t']);
        }
        chunk.push_str(if line.starts_with("%YAML") { "\n" } else { line });
    }
    each(first_line, &chunk)
}

/// One or more JSON values, still as text, each with the number of lines before it.
fn json(chunk: &str) -> Result<Vec<(usize, &RawValue)>, Fault> {
    let (mut stream, mut values) = (serde_json::Deserializer::from_str(chunk).into_iter(), Vec::new());
    let (mut counted, mut line) = (0, 0);
    loop {
        let start = chunk.len() - chunk[stream.byte_offset()..].trim_start().len();
        line += chunk[counted..start].matches('\n').count();
        counted = start;
        match stream.next() {
            None => return Ok(values),
            Some(value) => values.push((line, value.map_err(|it| (it.line().saturating_sub(1), json_cause(&it)))?)),
        }
    }
}

/// A list can hold a whole cluster, so its items are parsed one at a time.
fn json_objects(file: &str, raw: &RawValue, found: Found<'_>) -> Result<(), String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct List<'a> {
        api_version: String,
        kind: String,
        #[serde(borrow)]
        items: Vec<&'a RawValue>,
    }
    let list = serde_json::from_str::<List<'_>>(raw.get()).ok();
    match list.as_ref().and_then(|list| Some((list, list.kind.strip_suffix("List")?))) {
        Some((list, kind)) => {
            list.items.iter().try_for_each(|item| flatten(file, tree(item)?, Some((&list.api_version, kind)), found))
        }
        None => flatten(file, tree(raw)?, None, found),
    }
}

/// Counts the values first, because as a tree they take up to a hundred times the room of their text.
fn tree(raw: &RawValue) -> Result<Value, String> {
    let size = JsonSize::of(raw.get().as_bytes());
    // A member is a key and a value.
    if size.elements + 2 * size.members > NODES || size.depth > DEEPEST {
        return Err(too_complex());
    }
    serde_json::from_str(raw.get()).map_err(|error| json_cause(&error))
}

fn too_complex() -> String {
    format!("the document nests deeper than {NESTING} levels, or has more than {NODES} values")
}

/// serde_json quotes nothing in an error of syntax.
fn json_cause(error: &serde_json::Error) -> String {
    match error.to_string().split(" at line ").next().unwrap_or_default() {
        "recursion limit exceeded" => too_complex(),
        message => format!("not valid JSON: {message}"),
    }
}

/// The parser's message, without its position, which counts from the document, and without anything that it quotes.
fn cause(message: &str) -> String {
    if message.contains("budget") || message.contains("limit") {
        return too_complex();
    }
    let message = message.split(" at line ").next().unwrap_or_default();
    let is_quoting =
        |(at, mark): &(usize, &str)| !message[at + 1..].chars().nth(1).is_some_and(|next| mark.starts_with(next));
    let mut marks = message.match_indices(['`', '"', '\'']).collect::<Vec<_>>().into_iter().step_by(2);
    let end = marks.find(is_quoting).map_or(message.len(), |(at, _)| at);
    format!("not valid YAML: {}", message[..end].trim_end_matches([' ', ':']))
}

type Found<'a> = &'a mut dyn FnMut(Manifest) -> Result<(), String>;

/// `list` is the apiVersion and kind of the list that holds it, from which the API's own items take theirs.
fn flatten(file: &str, mut value: Value, list: Option<(&str, &str)>, found: Found<'_>) -> Result<(), String> {
    if value.is_null() || value.as_object().is_some_and(|map| map.is_empty()) {
        return Ok(());
    }
    diagnose::tool_file(file, &value)?;
    let map = value.as_object_mut().ok_or("this is not a Kubernetes object")?;
    if let Some((version, kind)) = list.filter(|(_, kind)| !kind.is_empty()) {
        map.entry("apiVersion").or_insert_with(|| version.into());
        map.entry("kind").or_insert_with(|| kind.into());
    }
    for field in ["apiVersion", "kind"] {
        let text = map
            .get(field)
            .and_then(Value::as_str)
            .filter(|text| !text.is_empty())
            .ok_or_else(|| format!("the object has no {field}"))?;
        let is_allowed = |c: &char| c.is_ascii_alphanumeric() || (field == "apiVersion" && "./-".contains(*c));
        if let Some(c) = text.chars().find(|c| !is_allowed(c)) {
            return Err(format!(
                "the object's {field} has a character that none can have: {c:?} (U+{:04X})",
                u32::from(c)
            ));
        }
        if text.len() > NAME_BYTES {
            return Err(format!("the object's {field} is longer than {NAME_BYTES} bytes"));
        }
    }
    let mut manifest = Manifest(value);
    let Some(kind) = manifest.kind().strip_suffix("List").map(str::to_owned) else { return found(manifest) };
    let version = manifest.api_version().to_owned();
    match manifest.0.get_mut("items").map(Value::take) {
        Some(Value::Array(items)) => {
            items.into_iter().try_for_each(|item| flatten(file, item, Some((&version, &kind)), found))
        }
        Some(Value::Null) => Ok(()),
        // A custom kind's name may end in `List` without its being one.
        _ if manifest.group().contains('.') => found(manifest),
        _ => Err(format!("the {kind}List has no list of items")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO: &str = "# first\napiVersion: v1\nkind: Secret\nmetadata: &m {name: é}\n---\n---\n\napiVersion: v1\nkind: Pod\nmetadata:\n  name: b\n";

    fn parse(bytes: &[u8]) -> Result<Vec<String>, Fault> {
        let mut found = Vec::new();
        Parser::default().parse("a.yaml", bytes.into(), &mut |line, manifest| {
            found.push(format!("{line} {} {}", manifest.kind(), manifest.name()));
            Ok(())
        })?;
        Ok(found)
    }

    fn found(bytes: &[u8]) -> Vec<String> {
        parse(bytes).unwrap()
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
        ] {
            assert_eq!(found(&bytes), ["2 Secret é", "8 Pod b"]);
        }
        for unmarked in [TWO, "kind: Pod"] {
            assert!(parse(&utf16(unmarked, u16::to_le_bytes)).unwrap_err().1.contains("save it as UTF-8"));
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

    #[test]
    fn the_limit_on_values_is_for_each_item_of_a_json_list() {
        let table = |rows| format!(r#"{{"apiVersion": "a.b/v1", "kind": "T", "rows": [{}"\",["]}}"#, "0,".repeat(rows));
        let list =
            |items: &[String]| format!(r#"{{"apiVersion": "v1", "kind": "List", "items": [{}]}}"#, items.join(","));
        assert_eq!(found(list(&[table(NODES / 2), table(NODES - 10)]).as_bytes()).len(), 2);
        for input in [table(NODES), list(&[table(NODES)])] {
            assert_eq!(parse(input.as_bytes()), Err((1, too_complex())));
        }
    }

    #[test]
    fn what_aliases_add_is_counted_over_all_documents() {
        let document =
            format!("apiVersion: a.b/v1\nkind: T\na: &a [{}]\nb: [{}]\n---\n", "0,".repeat(50), "*a,".repeat(20));
        let parse = |copies| {
            let mut parser = Parser { added_values: NODES - 1000, ..Parser::default() };
            parser.parse("a.yaml", document.repeat(copies).into(), &mut |_, _| Ok(()))
        };
        assert_eq!(parse(1), Ok(()));
        assert!(parse(2).unwrap_err().1.contains("aliases add more than 1000000 values"));
    }
}
