//! Types for what the API stores: the fields of Pods and Jobs that refgate reads, objects of other kinds, the names
//! and versions of objects, and refgate's own record on a Pod.
//! They hold no rules, and use nothing else in the model but names and text.

pub mod meta;
pub mod pod;
pub mod record;
pub mod refs;
pub mod resource;
pub mod size;

/// Says where, and not what: serde's own messages quote the input.
#[derive(Debug, thiserror::Error)]
#[error("not the expected JSON at line {line}, column {column}")]
pub struct Unparseable {
    line: usize,
    column: usize,
}

impl From<serde_json::Error> for Unparseable {
    fn from(error: serde_json::Error) -> Self {
        Self { line: error.line(), column: error.column() }
    }
}
