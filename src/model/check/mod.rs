//! The check. It may use `needs` and `wire`.
//!
//! Start at [`decide`]. It looks at the [`case`] and the [`evidence`] so far, and either names the next stage to gather or
//! gives a verdict. The reasons to wait are [`finding`]s, and their sentences are in [`message`].
//!
//! First it asks whether the right content is [`stored`]. [`data`] judges the [`facts`] of each Secret and ConfigMap, some
//! of which are [`placeholders`], and [`resources`] judges the other things that `wait-for` names. [`producers`] waits for
//! the controllers in the table [`producer_kinds`], and [`installers`] for an apply that is under way, with the help of
//! [`helm`]'s record. How long those two may wait depends on the Pod's [`rollout`].
//!
//! Last it asks whether a node has an old copy. [`copies`] follows which nodes may, going by each [`holder`] and by the
//! [`history`] of each name. [`stale`] decides what that means for a Pod, given the nodes that its [`placement`] fits.

pub mod case;
pub mod copies;
pub mod data;
pub mod decide;
pub mod evidence;
pub mod facts;
pub mod finding;
pub mod helm;
pub mod history;
pub mod holder;
pub mod installers;
pub mod message;
pub mod placeholders;
pub mod placement;
pub mod producer_kinds;
pub mod producers;
pub mod resources;
pub mod rollout;
pub mod stale;
pub mod stored;

#[cfg(test)]
mod kubelet_model;
