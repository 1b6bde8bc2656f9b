//! The check that the webhook, the controller and the commands share.
//!
//! Start at [`decide`]. It looks at the [`case`] and the [`evidence`] so far, and either names the next stage to gather or
//! gives a verdict. The reasons to wait are [`finding`]s, and their sentences are in [`message`].
//!
//! First it asks whether the right content is [`stored`]. [`data`] judges the [`facts`] of each Secret and ConfigMap, and
//! [`wait_for`] the other things that the annotation names.

pub mod case;
pub mod data;
pub mod decide;
pub mod evidence;
pub mod facts;
pub mod finding;
pub mod message;
pub mod stored;
pub mod wait_for;
