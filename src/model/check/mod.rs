//! The rules of the check.

pub mod data;
pub mod facts;
pub mod finding;
pub mod placement;
pub mod stale;
