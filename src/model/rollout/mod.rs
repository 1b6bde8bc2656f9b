//! Content that a release has changed, but that is not stored yet.
//!
//! [`producers`] waits for the controllers that are [`declared`], until their [`state`] is synced. [`placeholders`] knows
//! the objects that are created empty. [`installers`] waits for an apply that is under way: it tells the [`managers`]
//! apart, and gets help from [`helm`]'s record. That depends on the Pod's [`revision`]. How long a Pod may wait depends on
//! what its [`absence`] costs, which its [`lineage`] shows.

pub mod absence;
#[cfg(test)]
mod built_in;
pub mod declared;
mod expression;
pub mod helm;
pub mod installers;
pub mod lineage;
pub mod managers;
pub mod placeholders;
pub mod producers;
pub mod revision;
pub mod state;
