//! The API servers and their watch caches. They use only `client`.
//!
//! [`discovery`] knows which servers a check must wait for. It counts them by their [`leases`], and takes their
//! [`addresses`] from the EndpointSlice, going by the [`health`] of each. Where there are more servers than addresses,
//! [`search`] opens connections until it has one to each, telling them apart by their [`identity`]. [`coverage`] has the
//! rules for when that is enough. [`cache`] probes one server, and keeps what it learns as a [`position`].

pub mod addresses;
pub mod cache;
pub mod coverage;
pub mod discovery;
pub mod health;
pub mod identity;
pub mod leases;
pub mod position;
pub mod search;
