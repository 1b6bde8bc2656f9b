//! The rules of `refgate scan`, which looks back at Pods that are running already. It may use every other directory.
//!
//! A container copies some of its configuration once, when it starts: those are its [`inputs`]. [`rewrites`] compares
//! the time of that start with an object's [`history`]. The [`inventory`] sorts Pods into their workloads, and [`holds`]
//! picks the workloads that are worth a real check.

pub mod history;
pub mod holds;
pub mod inputs;
pub mod inventory;
pub mod rewrites;

/// How sure a finding is, from the least to the most. The names are public.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Confidence {
    Possible,
    Likely,
    Certain,
}
