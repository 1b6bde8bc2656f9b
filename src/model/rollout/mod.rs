//! Content that a release has changed, but that is not stored yet.
//!
//! [`producers`] waits for the controllers in the table [`declared`], and [`placeholders`] knows the objects that are
//! created empty. [`installers`] waits for an apply that is under way, with the help of [`helm`]'s record. How long those
//! may wait depends on the Pod's [`revision`].

pub mod declared;
pub mod helm;
pub mod installers;
pub mod placeholders;
pub mod producers;
pub mod revision;
