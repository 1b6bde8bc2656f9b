//! Names the real cause of input that cannot be read, where a parser would only name a symptom. Lines count from zero.

use crate::model::manifests::validate::RENDER_IT;
use serde_json::Value;
use std::path::Path;

/// A line, and what is wrong there.
pub type Fault = (usize, String);

const CHART: &str = "Chart.yaml";
const KUSTOMIZATIONS: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];

/// Whether a file of this name makes its directory the input of another tool.
pub fn is_tool_file(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name == CHART || KUSTOMIZATIONS.iter().any(|known| name == *known))
}

/// Refuses the file that describes a chart or a kustomization. Flux's Kustomization is an ordinary object.
pub fn tool_file(file: &str, value: &Value) -> Result<(), String> {
    let is_named = |name: &str| Path::new(file).file_name().is_some_and(|own| own == name);
    let is_kustomization = match (value["apiVersion"].as_str(), value["kind"].as_str()) {
        (Some(version), Some(_)) => version.starts_with("kustomize.config.k8s.io/"),
        (None, Some(kind)) => kind == "Kustomization",
        (_, None) => KUSTOMIZATIONS.into_iter().any(is_named) || value["resources"][0].is_string(),
    };
    let describes_a_chart = ["apiVersion", "name", "version"].iter().all(|field| !value[field].is_null());
    if is_kustomization {
        Err("this is a kustomization; pipe in the output of `kubectl kustomize`, with -f -".into())
    } else if value["kind"].is_null() && (is_named(CHART) || describes_a_chart) {
        Err("this is a Helm chart; pipe in the output of `helm template`, with -f -".into())
    } else {
        Ok(())
    }
}

/// For a document that the parser has refused. Its own complaint is kept, in case the guess is wrong.
pub fn text(chunk: &str, (line, cause): Fault) -> Fault {
    for (at, text) in structure(chunk) {
        let remedy = match text.trim_start() {
            text if text.contains('\0') => "save it as UTF-8: it has zero bytes, as UTF-16 does",
            text if text.starts_with("```") => "remove the Markdown code fence",
            text if text.starts_with("//") || text.starts_with("/*") => {
                "remove the comment: YAML's start with #, and JSON has none"
            }
            _ => continue,
        };
        return (at, format!("{remedy} ({cause})"));
    }
    let is_action = |(at, text): &(usize, &str)| {
        let marks = ["{{", "{%"];
        marks.iter().any(|mark| text.trim_start().starts_with(mark) || (at.abs_diff(line) <= 1 && text.contains(mark)))
    };
    match structure(chunk).find(is_action) {
        Some((at, _)) => (at, format!("{RENDER_IT} ({cause})")),
        None => {
            stray_character(chunk, line).map_or((line, cause.clone()), |(at, what)| (at, format!("{what} ({cause})")))
        }
    }
}

/// For a document that is valid YAML, but no valid object. The cause may have nothing to do with an odd character, so it
/// comes first. `first_line` is the number in the file of the document's line zero.
pub fn object(chunk: &str, first_line: usize, cause: String) -> String {
    match stray_character(chunk, 0) {
        Some((at, what)) => format!("{cause}; on line {}, {what}", first_line + at),
        None => cause,
    }
}

/// An odd space in an indent, or after a colon, often leaves valid YAML in which it is part of a key.
pub fn keys(chunk: &str, value: &Value) -> Result<(), Fault> {
    fn has_odd_key(value: &Value) -> bool {
        match value {
            Value::Array(items) => items.iter().any(has_odd_key),
            Value::Object(map) => map.iter().any(|(key, value)| key.contains(is_odd) || has_odd_key(value)),
            _ => false,
        }
    }
    let is_misread = !chunk.is_ascii() && (has_odd_key(value) || !value["kind"].is_string());
    is_misread.then(|| stray_character(chunk, 0)).flatten().map_or(Ok(()), Err)
}

/// Whether it looks like a space, or like nothing at all, while YAML takes it for a letter.
fn is_odd(c: char) -> bool {
    !c.is_ascii() && (c.is_whitespace() || matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}'))
}

/// The odd character nearest to a line, of those that stand where they change the document's shape.
fn stray_character(chunk: &str, near: usize) -> Option<Fault> {
    let stray = |(line, text): (usize, &str)| {
        let is_stray = |(at, found): &(usize, &str)| {
            let (before, after) = (text[..*at].chars().next_back(), text[at + found.len()..].chars().next());
            before.is_none_or(|c| " :,-{[".contains(c)) || after.is_none_or(|c| c == ':') || !text[..*at].contains(':')
        };
        Some((line, text.match_indices(is_odd).find(is_stray)?.1.chars().next()?))
    };
    let (line, c) = structure(chunk).filter_map(stray).min_by_key(|(line, _)| line.abs_diff(near))?;
    let name = match c {
        '\u{a0}' | '\u{202f}' => "a no-break space",
        _ if c.is_whitespace() => "an unusual space",
        _ => "an invisible character",
    };
    let remedy = if c.is_whitespace() { "replace it with a plain space" } else { "remove it" };
    Some((line, format!("there is {name} (U+{:04X}), which YAML takes for a letter; {remedy}", u32::from(c))))
}

/// The lines that give a document its shape, without comments and without the text of block scalars.
fn structure(chunk: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut block_indent = None;
    chunk.lines().enumerate().filter_map(move |(index, line)| {
        let indent = line.len() - line.trim_start_matches(' ').len();
        if indent == line.len() || block_indent.is_some_and(|outer| indent > outer) || line[indent..].starts_with('#') {
            return None;
        }
        let line = line.split(" #").next().unwrap_or_default();
        let header = line.trim_end().trim_end_matches(|c: char| c.is_ascii_digit() || "+-".contains(c));
        block_indent = (header.ends_with(" |") || header.ends_with(" >")).then_some(indent);
        Some((index, line))
    })
}
