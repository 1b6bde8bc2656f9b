//! Nodes that keep an old copy of an immutable object.
//!
//! [`copies`] follows which nodes may, going by each [`holder`] and by the [`history`] of each name. [`steer`] decides
//! what that means for a Pod, given the nodes that its [`placement`] fits.

pub mod copies;
pub mod history;
pub mod holder;
pub mod placement;
pub mod steer;

#[cfg(test)]
mod kubelet_model;
