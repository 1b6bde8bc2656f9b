//! The rules, as pure functions. Nothing here has a client, a runtime or a clock, and nothing here calls the rest of
//! the crate.
//!
//! ```text
//! a Pod ──> Needs ──┐                  ┌─> Hold: Findings, and what would wake it
//!           Policy ─┼─> decide ────────┤
//! reads ─> Evidence ┘                  └─> Release: a Clearance ──> one patch, with the Record
//! ```
//!
//! Each directory may use only those before it in this list, and all may use [`names`] and [`text`].
//!
//! 1. [`wire`] parses what the API stores.
//! 2. [`needs`] finds out what a Pod asks for, and how long it may wait.
//! 3. [`verdict`] compares that with what was observed, by its own rules and by those of [`rollout`] and [`stale`].
//! 4. [`hold`] makes the patches that hold and release.
//! 5. [`manifests`] applies the same rules to manifests.
//! 6. [`running`] looks for Pods that have started with old data already.
//! 7. [`audit`] sums up the verdicts of audit mode.

pub mod audit;
pub mod hold;
pub mod manifests;
pub mod names;
pub mod needs;
pub mod rollout;
pub mod running;
pub mod stale;
pub mod text;
pub mod verdict;
pub mod wire;

#[cfg(test)]
pub mod testing;

pub use needs::{
    Needs,
    annotations::Directives,
    policy::{Hold, Policy},
};
pub use verdict::{
    facts::Facts,
    finding::{Finding, Reason},
};
pub use wire::{
    record::Record,
    refs::{DataRef, Kind, ResourceRef, ResourceType, Version},
};

/// A hash on which all replicas of one release agree.
pub fn fingerprint(value: impl std::hash::Hash) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
