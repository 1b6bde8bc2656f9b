//! Nodes that keep an old copy of an immutable object.
//!
//! [`copies`] keeps a [`sighting`] of each [`holder`] and each [`loss`] of an object, and finds the [`chain`]s that make
//! a node stale. [`history`] is what it stores. [`steer`] decides what that means for a Pod, given the nodes that its
//! [`placement`] fits.

mod chain;
pub mod copies;
pub mod history;
pub mod holder;
mod loss;
pub mod placement;
pub mod sighting;
pub mod steer;

#[cfg(test)]
mod kubelet_model;
