//! Held Pods and Jobs, and their patches.

pub mod job;
pub mod patch;
pub mod record;
pub mod workload;
