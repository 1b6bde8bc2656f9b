//! The API servers.

pub mod cache;
pub mod discovery;
