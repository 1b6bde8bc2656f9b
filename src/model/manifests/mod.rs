//! Applies the check to manifests that have not been applied yet.
//!
//! [`manifest`] reads an object of any kind, and [`custom`] finds the Pod templates in a custom one. [`validate`] refuses
//! what the API would refuse, with the help of [`kinds`] and [`fields`].
//!
//! The [`bundle`] keeps the little that matters of each object: the workloads, the [`sources`] of Secrets and
//! ConfigMaps, the [`rbac`] rules that reveal the [`makers`] of others, the [`namers`] of more, and the [`order`] in
//! which they are applied.
//! All of it is indexed ([`scoped`], [`near`]), so that the work for one workload does not grow with the input.
//!
//! [`forecast`] turns the [`scene`] of each workload into evidence for `decide`, and adds the [`hints`] and the [`slips`] that hold nothing.
//! [`catalog`] stands in for discovery.

pub mod bundle;
pub mod catalog;
mod custom;
pub mod expected;
mod fields;
pub mod forecast;
mod hints;
mod kinds;
mod makers;
pub mod manifest;
mod namers;
mod near;
mod order;
mod rbac;
pub mod scene;
mod scoped;
mod slips;
mod sources;
pub mod validate;
