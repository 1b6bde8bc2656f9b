//! Manifests.

pub mod forecast;
pub mod manifest;
