//! Content that a release has changed, but that is not stored yet.
//!
//! [`producers`] waits for the controllers in the table [`declared`], and [`placeholders`] knows the objects that are
//! created empty. [`installers`] waits for an apply that is under way, with the help of [`helm`]'s record. That depends on
//! the Pod's [`revision`]. How long it may wait depends on what its [`absence`] costs, which its [`lineage`] shows.

pub mod absence;
pub mod declared;
pub mod helm;
pub mod installers;
pub mod lineage;
pub mod placeholders;
pub mod producers;
pub mod revision;
