//! The CEL expressions of a declaration.
//!
//! An administrator writes them, but any tenant writes the objects that they see. So their work is bounded, and an error
//! says only that there was one.

use cel::{Context, Env, ExecutionError, IdedExpr, RuntimeOptions, Value, extensions};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, LazyLock},
};

const MOST_BYTES: usize = 2048;
/// The parser takes much stack for each level.
const DEEPEST: u16 = 16;
/// Of all the loops in one evaluation together.
const MOST_ITERATIONS: u64 = 2000;
/// The names of CEL's own types and libraries, which look like variables.
const CEL_NAMES: [&str; 10] =
    ["optional", "strings", "bool", "bytes", "double", "int", "list", "map", "string", "type"];

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    env.add_extension(extensions::strings).expect("the standard library has no such functions");
    env.add_extension(extensions::bindings).expect("the standard library has no such macro");
    env.set_options(RuntimeOptions::default().with_max_iterations(MOST_ITERATIONS));
    Arc::new(env)
});

pub struct Expression(IdedExpr);

/// An expression has failed, or has given a value of the wrong type.
#[derive(Debug, PartialEq, Eq)]
pub struct Failed;

/// The variables of some expressions.
pub struct Variables(Context<'static, 'static>);

impl Expression {
    /// The error is for the administrator, and may quote the expression.
    pub fn compile(source: &str, variables: &[&str]) -> Result<Self, String> {
        if source.len() > MOST_BYTES {
            return Err(format!("it is longer than {MOST_BYTES} bytes"));
        }
        let program = ENV.parser().max_recursion_depth(DEEPEST).parse(source).map_err(|failure| {
            match failure.errors.first() {
                Some(error) => format!("it is not valid CEL, at column {}: {}", error.pos.1, error.msg),
                None => "it is not valid CEL".into(),
            }
        })?;
        let references = program.references();
        for name in references.variables() {
            if !variables.contains(&name) && !CEL_NAMES.contains(&name) {
                return Err(format!("it uses {name}, but its variables are {}", variables.join(", ")));
            }
        }
        for name in references.functions() {
            let is_operator = !name.starts_with(|c: char| c.is_ascii_alphabetic());
            let is_declared =
                ["", "optional.", "strings."].iter().any(|of| ENV.function(&format!("{of}{name}")).is_some());
            if !is_operator && !is_declared && name != "selects" {
                return Err(format!("there is no function {name}"));
            }
        }
        Ok(Self(program))
    }

    pub fn uses(&self, variable: &str) -> bool {
        self.0.references().has_variable(variable)
    }

    /// `None` where it has come upon a field that is absent.
    fn run(&self, scope: &Variables) -> Result<Option<Value>, Failed> {
        match scope.0.resolve(&self.0) {
            Ok(Value::Null) | Err(ExecutionError::NoSuchKey(_)) => Ok(None),
            Ok(value) => Ok(Some(value)),
            Err(_) => Err(Failed),
        }
    }

    pub fn is_true(&self, scope: &Variables) -> Result<bool, Failed> {
        match self.run(scope)? {
            None => Ok(false),
            Some(Value::Bool(answer)) => Ok(answer),
            Some(_) => Err(Failed),
        }
    }

    /// For one that gives a text, or a list of them.
    pub fn texts(&self, scope: &Variables) -> Result<Option<Vec<String>>, Failed> {
        let text = |value: &Value| match value {
            Value::String(text) => Ok(text.to_string()),
            _ => Err(Failed),
        };
        match self.run(scope)? {
            None => Ok(None),
            Some(Value::List(list)) => list.iter().map(text).collect::<Result<_, _>>().map(Some),
            Some(one) => Ok(Some(vec![text(&one)?])),
        }
    }
}

impl Variables {
    pub fn new() -> Self {
        Self(Context::with_env(ENV.clone()))
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.0.add_variable_from_value(name, value);
    }

    /// Has `selects(SELECTOR)` compare a label selector with these labels. Without them it gives `otherwise`.
    pub fn set_labels(&mut self, labels: Option<BTreeMap<String, String>>, otherwise: bool) {
        let selects = move |selector: Value| {
            let selector = LabelSelector::deserialize(to_json(&selector)).ok();
            let selector = selector.and_then(|selector| Selector::try_from(selector).ok());
            selector.zip(labels.as_ref()).map_or(otherwise, |(selector, labels)| selector.matches(labels))
        };
        self.0.add_function("selects", selects).expect("the standard library has no such function");
    }
}

/// As the API server gives an object to its own expressions: a whole number is an `int`, and a null is absent.
pub fn from_json(json: &serde_json::Value) -> Value {
    use serde_json::Value as Json;
    match json {
        Json::Null => Value::Null,
        Json::Bool(answer) => Value::Bool(*answer),
        Json::Number(number) => number.as_i64().map_or(Value::Float(number.as_f64().unwrap_or_default()), Value::Int),
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => Value::List(Arc::new(items.iter().map(from_json).collect())),
        Json::Object(_) => fields_of(json),
    }
}

/// A map, which is empty for anything but an object.
pub fn fields_of(json: &serde_json::Value) -> Value {
    let fields = json.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    map(fields.map(|(name, value)| (name.as_str(), from_json(value))))
}

pub fn map<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    HashMap::<&str, Value>::from_iter(fields).into()
}

/// A selector has only maps, lists and texts.
fn to_json(value: &Value) -> serde_json::Value {
    match value {
        Value::Map(fields) => fields.map.iter().map(|(name, value)| (name.to_string(), to_json(value))).collect(),
        Value::List(items) => items.iter().map(to_json).collect(),
        Value::String(text) => text.as_str().into(),
        _ => serde_json::Value::Null,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn an_absent_field_makes_an_expression_false_and_any_other_error_fails_it() {
        let mut scope = Variables::new();
        scope.set("self", from_json(&json!({"one": 1, "nothing": null, "many": Vec::from_iter(0..100)})));
        for (source, want) in [
            ("self.one + 1 == 2", Ok(true)),
            ("self.absent.deeper == 1", Ok(false)),
            ("self.absent == 1 || self.one == 1", Ok(true)),
            ("has(self.nothing)", Ok(false)),
            ("self.one", Err(Failed)),
            ("self.one > 'a'", Err(Failed)),
            ("self.many.all(a, a >= 0)", Ok(true)),
            ("self.many.all(a, self.many.all(b, b >= 0)) || true", Err(Failed)),
        ] {
            assert_eq!(Expression::compile(source, &["self"]).unwrap().is_true(&scope), want, "{source}");
        }
    }

    #[test]
    fn what_could_never_work_does_not_compile() {
        for (source, want) in [
            ("self.a ==", "not valid CEL"),
            ("", "not valid CEL"),
            ("status.ready", "it uses status"),
            ("self.a.startWith('x')", "no function startWith"),
            (&"1 + ".repeat(1000), "longer than"),
        ] {
            let error = Expression::compile(source, &["self"]).err().unwrap();
            assert!(error.contains(want), "{source}: {error}");
        }
    }
}
