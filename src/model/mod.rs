//! The rules, as pure functions: no client, no runtime, no clock.
//!
//! A Pod or Job has [`Needs`]: the objects that it reads, and the [`Directives`] in its annotations. Reading an
//! object gives [`Facts`]. Judging needs against facts gives [`Finding`]s, and a [`Policy`] says how long each one
//! holds. What passed is written down as a [`Record`], by one of the patches in [`patch`] and [`job`].

pub mod check;
pub mod hold;
pub mod names;
pub mod needs;
pub mod offline;
pub mod text;
pub mod wire;

#[cfg(test)]
pub mod testing;

pub use check::facts::Facts;
pub use check::finding::{Finding, Reason};
pub use hold::record::Record;
pub use needs::Needs;
pub use needs::annotations::Directives;
pub use needs::policy::{Hold, Policy};
pub use wire::refs::{DataRef, Kind, Version};

/// A hash on which all replicas of one release agree.
pub fn fingerprint(value: impl std::hash::Hash) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
