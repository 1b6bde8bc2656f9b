//! One reason to wait.

use crate::model::{DataRef, Hold, text};

/// Used as the condition's reason and as a metric label, so the names are public. The first is the most telling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    InvalidAnnotation,
    ApiError,
    ObjectMissing,
    KeyMissing,
    Placeholder,
    ExpectationUnmet,
    StaleNodes,
    CacheBehind,
    TooManyReferences,
}

impl Reason {
    pub const ALL: [Reason; 9] = [
        Reason::InvalidAnnotation,
        Reason::ApiError,
        Reason::ObjectMissing,
        Reason::KeyMissing,
        Reason::Placeholder,
        Reason::ExpectationUnmet,
        Reason::StaleNodes,
        Reason::CacheBehind,
        Reason::TooManyReferences,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Reason::InvalidAnnotation => "InvalidAnnotation",
            Reason::ApiError => "ApiError",
            Reason::ObjectMissing => "ObjectMissing",
            Reason::KeyMissing => "KeyMissing",
            Reason::Placeholder => "Placeholder",
            Reason::ExpectationUnmet => "ExpectationUnmet",
            Reason::StaleNodes => "StaleNodes",
            Reason::CacheBehind => "CacheBehind",
            Reason::TooManyReferences => "TooManyReferences",
        }
    }

    /// Whether this can clear without any change to the Pod or to an object that it names.
    pub fn needs_polling(self) -> bool {
        matches!(self, Reason::ApiError | Reason::StaleNodes | Reason::CacheBehind)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub reason: Reason,
    pub hold: Hold,
    pub object: Option<DataRef>,
    /// The key that is missing, where that is the trouble.
    pub key: Option<String>,
    /// Why the API could not tell, where that is the trouble and not the object.
    pub error: Option<String>,
    /// A sentence without a full stop. It holds nothing that changes by itself, so that replicas agree on it.
    pub text: String,
}

impl Finding {
    pub fn new(reason: Reason, hold: Hold, text: String) -> Self {
        Self { reason, hold, object: None, key: None, error: None, text }
    }

    pub fn about(self, object: &DataRef) -> Self {
        Self { object: Some(object.clone()), ..self }
    }

    pub fn caused_by(self, error: impl ToString) -> Self {
        Self { error: Some(error.to_string()), ..self }
    }
}

/// Room for about 200 findings, and small beside the 1.5 MiB that etcd allows a Pod.
const MESSAGE_BYTES: usize = 16 * 1024;

pub fn message(findings: &[Finding]) -> String {
    let mut bytes = 0;
    let fits = |finding: &&Finding| {
        bytes += finding.text.len() + 2;
        bytes <= MESSAGE_BYTES
    };
    let fitting = findings.iter().take_while(fits).count();
    text::some_of(findings.iter().map(|finding| &finding.text), fitting.max(1), "; ")
}

pub fn leading_reason(findings: &[Finding]) -> Option<Reason> {
    findings.iter().map(|finding| finding.reason).min()
}
