//! The verdict that the webhook, the controller and the commands share.
//!
//! Start at [`decide`]. It looks at the [`case`] and the [`evidence`] so far, and either names the next stage to gather or
//! gives a verdict. The reasons to wait are [`finding`]s, and their sentences are in [`message`].
//!
//! [`data`] judges the [`facts`] of each Secret and ConfigMap, and [`wait_for`] the other things that the annotation names.
//! [`limits`] says how long each finding holds this Pod, and a release comes with a [`clearance`].

pub mod case;
pub mod clearance;
pub mod data;
pub mod decide;
pub mod evidence;
pub mod facts;
pub mod finding;
pub mod limits;
pub mod message;
pub mod wait_for;

#[cfg(test)]
mod waits;
