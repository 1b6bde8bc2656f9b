//! The public names. Every later release must keep understanding each of them.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

pub const PREFIX: &str = "refgate.dev/";
pub const GATE: &str = "refgate.dev/references";
pub const CONDITION: &str = "refgate.dev/ReferencesReady";

pub const ENABLED: &str = "refgate.dev/enabled";
pub const SKIP: &str = "refgate.dev/skip";
pub const HELD: &str = "refgate.dev/held";
pub const UNCONFIRMED: &str = "refgate.dev/unconfirmed";

pub const WAIT_FOR: &str = "refgate.dev/wait-for";
pub const IGNORE: &str = "refgate.dev/ignore";
pub const TIMEOUT: &str = "refgate.dev/timeout";
pub const ON_TIMEOUT: &str = "refgate.dev/on-timeout";
pub const JOB_HOLD: &str = "refgate.dev/job-hold";
pub const CONFIRMED: &str = "refgate.dev/confirmed";
pub const SUSPENDED: &str = "refgate.dev/suspended";
pub const WAIVED: &str = "refgate.dev/waived";

/// The API refuses an object whose annotations, keys and values together, are larger than this.
pub const ANNOTATION_BYTES: usize = 256 * 1024;

pub fn label<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    meta.labels.as_ref()?.get(key).map(String::as_str)
}

pub fn annotation<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    meta.annotations.as_ref()?.get(key).map(String::as_str)
}

pub fn skipped(meta: &ObjectMeta) -> bool {
    label(meta, SKIP) == Some("true")
}
