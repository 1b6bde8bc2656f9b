//! The check. It may use `needs` and `wire`.
//!
//! Start at [`decide`]. It looks at the [`evidence`] so far, and either names the next stage to gather or gives a
//! verdict. The reasons to wait are [`finding`]s, and their sentences are in [`message`].
//!
//! The rules of the first stage are in [`data`], which judges the [`facts`] of each Secret and ConfigMap. The rules for
//! stale nodes take more room: [`copies`] follows which nodes may have an old copy, going by each [`holder`] and by the
//! [`history`] of each name. [`stale`] decides what that means for a Pod, given the nodes that its [`placement`] fits.

pub mod copies;
pub mod data;
pub mod decide;
pub mod evidence;
pub mod facts;
pub mod finding;
pub mod history;
pub mod holder;
pub mod message;
pub mod placement;
pub mod stale;

#[cfg(test)]
mod kubelet_model;
