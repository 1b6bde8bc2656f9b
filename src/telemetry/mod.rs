//! Logs, metrics and readiness. Every layer but `model` reports through these, and they call nothing else in the crate.

pub mod logs;
pub mod metrics;
pub mod readiness;

pub use metrics::METRICS;
