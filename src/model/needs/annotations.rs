//! Reads the annotations that people write.

use crate::model::{
    DataRef, Kind, Version,
    names::{self, IGNORE, ON_TIMEOUT, TIMEOUT, WAIT_FOR},
    needs::{
        ignored::Pattern,
        policy::{Overrides, parse_duration},
    },
    text::{self, quote},
    wire::{record::Waiver, refs::typed_name},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use std::collections::BTreeSet;

/// The most entries in one list, and the most conditions in one entry.
pub const MAX_ENTRIES: usize = 256;
/// Room for that many entries of the usual length. Once parsed, a list takes several times its size.
const LIST_BYTES: usize = 16 << 10;

const WAIT_FOR_FORM: &str = "write secret/NAME or configmap/NAME, then any of rv=N uid=U key=K annotation:A=V \
    annotation:A>=N; or RESOURCE/NAME, then any condition=TYPE";
const IGNORE_FORM: &str = "write secret/NAME or configmap/NAME, where * matches any part of a name";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Directives {
    pub wait_for: Vec<Expectation>,
    /// The entries of `wait-for` that name something other than a Secret or ConfigMap.
    pub resources: Vec<ResourceExpectation>,
    pub ignore: Vec<Pattern>,
    pub overrides: Overrides,
    /// What the Pod's Job has given up on already.
    pub waived: BTreeSet<String>,
    /// What could not be understood. It holds the Pod: the author wanted to wait for something.
    pub invalid: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Expectation {
    pub object: DataRef,
    pub conditions: Vec<WantedCondition>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ResourceExpectation {
    /// As it was typed, but in lower case. Only the cluster can tell what it stands for.
    pub resource: String,
    pub name: String,
    /// The type and the status of each condition.
    pub conditions: Vec<(String, String)>,
}

enum Entry {
    Data(Expectation),
    Resource(ResourceExpectation),
}

/// An annotation and the value that is expected of it.
pub type AnnotationMatch = (String, Expected);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Expected {
    Exactly(String),
    /// Decimal digits without leading zeros, so zero is empty. There may be any number of them.
    AtLeast(String),
}

impl Expected {
    pub fn text(&self) -> &str {
        let (Expected::Exactly(text) | Expected::AtLeast(text)) = self;
        text
    }

    pub fn is_met_by(&self, value: &str) -> bool {
        match self {
            Expected::Exactly(wanted) => value == wanted,
            Expected::AtLeast(least) => digits(value).is_some_and(|value| (value.len(), value) >= (least.len(), least)),
        }
    }
}

fn digits(text: &str) -> Option<&str> {
    let text = text.trim();
    (!text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())).then(|| text.trim_start_matches('0'))
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WantedCondition {
    Version(Version),
    Uid(String),
    Key(String),
    Annotation(AnnotationMatch),
}

impl Directives {
    pub fn read(meta: &ObjectMeta) -> Self {
        let mut read = Self::default();
        for entry in read.list(meta, WAIT_FOR, WAIT_FOR_FORM, expectation) {
            match entry {
                Entry::Data(expectation) => read.wait_for.push(expectation),
                Entry::Resource(expectation) => read.resources.push(expectation),
            }
        }
        read.ignore = read.list(meta, IGNORE, IGNORE_FORM, |words| match words {
            [object] => object.parse(),
            _ => Err("it takes no conditions".into()),
        });
        read.overrides.timeout = read.single(meta, TIMEOUT, parse_duration);
        read.waived = Waiver::read(meta).findings;
        read.overrides.on_timeout = read.single(meta, ON_TIMEOUT, str::parse);
        read
    }

    fn reject(&mut self, text: String) {
        self.invalid.push(text);
    }

    pub(super) fn single<T>(
        &mut self,
        meta: &ObjectMeta,
        key: &str,
        parse: fn(&str) -> Result<T, &'static str>,
    ) -> Option<T> {
        // A template that renders an unset value leaves the annotation blank.
        let value = names::annotation(meta, key).filter(|value| !value.trim().is_empty())?;
        parse(value).map_err(|form| self.reject(format!("{key} {} is not understood: {form}", quote(value)))).ok()
    }

    fn list<T>(
        &mut self,
        meta: &ObjectMeta,
        key: &str,
        form: &str,
        parse: fn(&[String]) -> Result<T, String>,
    ) -> Vec<T> {
        let mut parsed = Vec::new();
        let list = names::annotation(meta, key).unwrap_or_default();
        if list.len() > LIST_BYTES {
            self.reject(format!("{key} is larger than {} KiB", LIST_BYTES >> 10));
            return parsed;
        }
        for (count, words) in entries(list).enumerate() {
            if count == MAX_ENTRIES {
                self.reject(format!("{key} has more than {MAX_ENTRIES} entries"));
                break;
            }
            match parse(&words) {
                Ok(entry) => parsed.push(entry),
                Err(why) => {
                    self.reject(format!("{key} entry {} is not understood: {why}; {form}", quote(&words.join(" "))))
                }
            }
        }
        parsed
    }
}

/// The words of each entry.
fn entries(list: &str) -> impl Iterator<Item = Vec<String>> {
    list.split([',', '\n', '\r']).flat_map(|line| {
        let mut entries: Vec<Vec<String>> = Vec::new();
        for word in line.split(|c: char| c.is_whitespace() || c == '\u{feff}').filter(|word| !word.is_empty()) {
            // YAML's `>` folds lines into one, so KIND/NAME starts an entry wherever it stands.
            let kind = word.split_once('/').map(|(kind, _)| kind).filter(|kind| is_resource_name(kind));
            let is_data = kind.and_then(Kind::parse).is_some();
            match entries.last_mut().filter(|_| !is_data) {
                Some(words) if words.last().is_some_and(|last| continues(last, word)) => {
                    words.last_mut().into_iter().for_each(|last| last.push_str(word))
                }
                Some(words) if kind.is_none() => words.push(word.to_owned()),
                _ => entries.push(vec![word.to_owned()]),
            }
        }
        entries
    })
}

fn is_resource_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic()) && made_of(text, "-.")
}

fn made_of(text: &str, extra: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || extra.contains(c))
}

/// Whether a space between two words is a stray one, as in `rv = 5` or `annotation: a=b`.
fn continues(last: &str, word: &str) -> bool {
    // Last, because it searches: a word that it joins no longer ends with `=`, so the work stays linear.
    let lacks_value = || last.ends_with('=') && last.find('=') == Some(last.len() - 1);
    let takes_any_word = ["annotation:", "condition="].iter().any(|prefix| last.eq_ignore_ascii_case(prefix));
    word.starts_with(['=', '>']) || takes_any_word || (!word.contains('=') && lacks_value())
}

fn expectation(words: &[String]) -> Result<Entry, String> {
    let (object, conditions) = words.split_first().ok_or("it is empty")?;
    if conditions.len() > MAX_ENTRIES {
        return Err(format!("it has more than {MAX_ENTRIES} conditions"));
    }
    Ok(match object.split_once('/').filter(|(kind, _)| is_resource_name(kind) && Kind::parse(kind).is_none()) {
        Some((resource, name)) => Entry::Resource(ResourceExpectation {
            resource: resource.to_ascii_lowercase(),
            name: typed_name(name)?.into(),
            conditions: conditions.iter().map(|word| status_condition(word)).collect::<Result<_, _>>()?,
        }),
        None => Entry::Data(Expectation {
            object: object.parse()?,
            conditions: conditions.iter().map(|word| condition(word)).collect::<Result<_, _>>()?,
        }),
    })
}

/// Splits `NAME=VALUE`, and takes any quotes off the value.
fn assignment(word: &str) -> Result<(&str, &str), String> {
    let (name, value) = word.split_once('=').ok_or_else(|| format!("{} is not a condition", quote(word)))?;
    let unquoted = ['"', '\''].iter().find_map(|mark| value.strip_prefix(*mark)?.strip_suffix(*mark));
    Some((name, unquoted.unwrap_or(value)))
        .filter(|(_, value)| !value.is_empty())
        .ok_or_else(|| format!("{} has no value", quote(word)))
}

fn status_condition(word: &str) -> Result<(String, String), String> {
    let (name, value) = assignment(word)?;
    let (condition, status) = value.split_once('=').unwrap_or((value, "True"));
    if !name.eq_ignore_ascii_case("condition") {
        return Err(format!("{} is for a Secret or ConfigMap", quote(word)));
    }
    if [condition, status].iter().any(|part| part.is_empty() || part.len() > 316 || !made_of(part, "-_./")) {
        return Err(format!("{} is not a valid condition", quote(value)));
    }
    Ok((condition.into(), status.into()))
}

fn condition(word: &str) -> Result<WantedCondition, String> {
    let unknown = || format!("{} is not a condition", quote(word));
    let (name, value) = assignment(word)?;
    let is_key = |key: &str| !key.is_empty() && made_of(key, "-_./");
    match name.split_once(':').map(|(kind, key)| (kind.eq_ignore_ascii_case("annotation"), key, key.strip_suffix('>')))
    {
        Some((true, key, None)) if is_key(key) => {
            Ok(WantedCondition::Annotation((key.into(), Expected::Exactly(value.into()))))
        }
        Some((true, _, Some(key))) if is_key(key) => {
            let least = digits(value).ok_or_else(|| format!("{} is not a whole number", quote(value)))?;
            Ok(WantedCondition::Annotation((key.into(), Expected::AtLeast(least.into()))))
        }
        Some(_) => Err(unknown()),
        None => match name.to_ascii_lowercase().as_str() {
            "rv" => Ok(WantedCondition::Version(value.parse()?)),
            "uid" if made_of(value, "-") => Ok(WantedCondition::Uid(value.into())),
            "uid" => Err(format!("{} is not a UID", quote(value))),
            "key" if made_of(value, "-_.") => Ok(WantedCondition::Key(value.into())),
            "key" => Err(format!("{} is not a valid key", quote(value))),
            "condition" => Err("a Secret or ConfigMap has no status to have a condition in".into()),
            _ => Err(unknown()),
        },
    }
}

/// Warnings about `refgate.dev/` annotations and labels that have no effect.
pub fn lint(meta: &ObjectMeta) -> Vec<String> {
    const ANNOTATIONS: [&str; 5] = [WAIT_FOR, IGNORE, TIMEOUT, ON_TIMEOUT, names::JOB_HOLD];
    const MOST: usize = 8;
    let ours = |key: &&String| key.starts_with(names::PREFIX);
    let annotations = meta.annotations.iter().flat_map(|map| map.keys()).filter(ours);
    let unknown = annotations.filter(|key| {
        !ANNOTATIONS.contains(&key.as_str())
            && ![names::CONFIRMED, names::SUSPENDED, names::WAIVED].contains(&key.as_str())
    });
    let describe = |key: &String| {
        let short = |key: &'static str| &key[names::PREFIX.len()..];
        match text::nearest(&key[names::PREFIX.len()..], ANNOTATIONS.map(short)) {
            _ if key == names::SKIP => format!("{key} has no effect as an annotation; did you mean it as a label?"),
            _ if key == names::ENABLED => {
                format!("{key} has no effect here; did you mean it as a label on the namespace?")
            }
            Some(near) => format!("unknown annotation {}; did you mean {}{near}?", quote(key), names::PREFIX),
            None => {
                format!("unknown annotation {}; did you mean one of {}?", quote(key), ANNOTATIONS.map(short).join(", "))
            }
        }
    };
    let mut warnings: Vec<String> = unknown.take(MOST).map(describe).collect();
    let misplaced = ANNOTATIONS.iter().filter(|key| names::label(meta, key).is_some());
    warnings.extend(misplaced.map(|key| format!("{key} has no effect as a label; did you mean it as an annotation?")));
    if let Some(value) = names::label(meta, names::SKIP).filter(|value| !["true", "false"].contains(value)) {
        warnings.push(format!("label {}={} has no effect; did you mean \"true\"?", names::SKIP, quote(value)));
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        needs::policy::OnTimeout,
        testing::{annotated, seeded},
    };
    use proptest::prelude::*;
    use std::time::Duration;

    fn wait_for(value: &str) -> Directives {
        Directives::read(&annotated(&[(WAIT_FOR, value)]))
    }

    #[test]
    fn every_way_of_typing_a_list_means_the_same() {
        let want = vec![
            Expectation {
                object: DataRef::new(Kind::Secret, "db"),
                conditions: vec![
                    WantedCondition::Version("8812".parse().unwrap()),
                    WantedCondition::Key("password".into()),
                ],
            },
            Expectation {
                object: DataRef::new(Kind::ConfigMap, "app"),
                conditions: vec![WantedCondition::Annotation((
                    "example.com/revision".into(),
                    Expected::Exactly("42".into()),
                ))],
            },
        ];
        for typed in [
            "secret/db rv=8812 key=password, configmap/app annotation:example.com/revision=42",
            "  Secret/db   rv=8812\tkey=password ,, ConfigMap/app annotation:example.com/revision=42, ",
            "secrets/db rv=8812 key=password\r\ncm/app annotation:example.com/revision=42\r\n",
            "secret/db rv=8812 key=password configmaps/app annotation:example.com/revision=42\n",
            "secret/db RV = 8812\u{a0}key= password,\ncm/app annotation: example.com/revision=\"42\"",
        ] {
            assert_eq!(wait_for(typed), Directives { wait_for: want.clone(), ..Directives::default() }, "{typed:?}");
        }
    }

    #[test]
    fn other_resources_are_entries_too_however_they_are_typed() {
        let entry = |resource: &str, name: &str, condition: &str, status: &str| ResourceExpectation {
            resource: resource.into(),
            name: name.into(),
            conditions: vec![(condition.into(), status.into())],
        };
        let want = [entry("jobs.batch", "migrate", "Complete", "True"), entry("deploy", "db", "a.b/Paused", "false")];
        for typed in [
            "jobs.batch/migrate condition=Complete, deploy/db condition=a.b/Paused=false",
            "Jobs.Batch/migrate Condition = Complete=True Deploy/db condition=\"a.b/Paused=false\"\r\n",
        ] {
            assert_eq!(wait_for(typed), Directives { resources: want.to_vec(), ..Directives::default() }, "{typed:?}");
        }
    }

    #[test]
    fn at_least_compares_numbers_of_any_length() {
        for typed in ["annotation:a/b>=10", "annotation:a/b >= 010", "annotation: a/b>= '10'"] {
            let read = wait_for(&format!("cm/c {typed}"));
            let [WantedCondition::Annotation((_, expected))] = &read.wait_for[0].conditions[..] else {
                panic!("{read:?}")
            };
            let met = ["9", "10", "0011", &"9".repeat(50), "", "1e3", "-20"].map(|value| expected.is_met_by(value));
            assert_eq!(met, [false, true, true, true, false, false, false], "{typed}");
        }
    }

    #[test]
    fn a_bad_entry_is_quoted_with_its_cause_and_the_right_form() {
        for (entry, cause) in [
            ("db", "does not start with KIND/NAME"),
            ("2/db", "the kind \"2\""),
            ("secret/db condition=Ready", "has no status"),
            ("secret/db annotation:a>=1.5", "not a whole number"),
            ("job/db key=a", "is for a Secret or ConfigMap"),
            ("job/db condition=Ready=", "not a valid condition"),
            ("job/prod/db", "namespace"),
            ("secret/", "not a valid name"),
            ("secret/DB", "not a valid name"),
            ("secret/prod/db", "namespace"),
            ("secret/db rv=", "has no value"),
            ("secret/db rv= key=a", "has no value"),
            ("secret/db rv=abc", "decimal"),
            ("secret/db password", "not a condition"),
            ("secret/db annotation:=1", "not a condition"),
            ("secret/db key=a/b", "not a valid key"),
        ] {
            let read = wait_for(&format!("cm/good, {entry}"));
            assert_eq!((read.wait_for.len(), read.invalid.len()), (1, 1), "{entry}");
            let text = &read.invalid[0];
            assert!([&quote(entry), cause, WAIT_FOR_FORM].iter().all(|part| text.contains(part)), "{text}");
        }
    }

    #[test]
    fn a_list_past_the_limit_is_refused_aloud() {
        assert!(wait_for(&"cm/a,".repeat(MAX_ENTRIES)).invalid.is_empty());
        assert!(wait_for(&"cm/a,".repeat(MAX_ENTRIES + 1)).invalid[0].contains("more than 256 entries"));
        assert!(wait_for(&" =".repeat(8193)).invalid[0].contains("larger than 16 KiB"));
    }

    #[test]
    fn the_other_annotations_are_read_or_refused() {
        let good =
            Directives::read(&annotated(&[(TIMEOUT, "90s"), (ON_TIMEOUT, "Hold\n"), (IGNORE, "cm/a, Secret/b")]));
        assert_eq!(
            (good.overrides.timeout, good.overrides.on_timeout),
            (Some(Duration::from_secs(90)), Some(OnTimeout::Hold))
        );
        assert_eq!((good.ignore.len(), good.invalid.len()), (2, 0));
        let bad = Directives::read(&annotated(&[(TIMEOUT, "90"), (ON_TIMEOUT, "fail"), (IGNORE, "cm/a key=b")]));
        assert_eq!(bad.invalid.len(), 3);
    }

    #[test]
    fn a_misspelt_annotation_gets_a_suggestion() {
        let warnings =
            lint(&annotated(&[("refgate.dev/waitfor", ""), (names::SKIP, "true"), (WAIT_FOR, ""), ("a/b", "")]));
        assert_eq!(
            warnings,
            [
                "refgate.dev/skip has no effect as an annotation; did you mean it as a label?",
                "unknown annotation \"refgate.dev/waitfor\"; did you mean refgate.dev/wait-for?",
            ]
        );
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn no_entry_vanishes_and_no_message_has_a_control_character(
            lines in prop::collection::vec("(secret/|cm/|x)[a-c]{0,2}( (rv|key|uid|annotation:a)?=?[^,\r\n]{0,4}){0,3}", 0..6),
        ) {
            let read = wait_for(&lines.join(","));
            prop_assert!(read.wait_for.len() + read.resources.len() + read.invalid.len() >= lines.len());
            prop_assert!(read.invalid.iter().all(|complaint| !complaint.contains(char::is_control)));
        }
    }
}
