//! The rules, as pure functions: no client, no runtime, no clock.
//!
//! A Pod or Job has [`Needs`]: the objects that it reads, and the [`Directives`] in its annotations. Reading an
//! object gives [`Facts`]. Judging needs against facts gives [`Finding`]s, and a [`Policy`] says how long each one
//! holds. What passed is written down as a [`Record`], by one of the patches in [`patch`] and [`job`].

pub mod directives;
pub mod facts;
pub mod finding;
pub mod forecast;
pub mod job;
pub mod judge;
pub mod manifest;
pub mod meta;
pub mod names;
pub mod needs;
pub mod object;
pub mod patch;
pub mod placement;
pub mod pod;
pub mod policy;
pub mod record;
pub mod references;
pub mod stale;
pub mod subject;
pub mod text;

#[cfg(test)]
pub mod testing;

pub use directives::Directives;
pub use facts::Facts;
pub use finding::{Finding, Reason};
pub use needs::Needs;
pub use object::{Kind, ObjectRef, Version};
pub use policy::{Hold, Policy};
pub use record::Record;

/// A hash on which all replicas of one release agree.
pub fn fingerprint(value: impl std::hash::Hash) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
