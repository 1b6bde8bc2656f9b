//! Writes.

pub mod tls;
pub mod workloads;
