//! Applies the check to manifests that have not been applied yet. [`manifest`] reads an object of any kind, and
//! [`forecast`] turns a set of them into evidence for `check::decide`. [`catalog`] stands in for discovery.

pub mod catalog;
pub mod forecast;
pub mod manifest;
