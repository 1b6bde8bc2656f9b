//! Logs, metrics and readiness.

pub mod logs;
pub mod metrics;
pub mod readiness;

pub use metrics::METRICS;
