//! The API servers and their watch caches. [`discovery`] knows which servers a check must wait for, going by the
//! [`health`] of each. [`cache`] probes one server, and keeps what it learns as a [`position`]. They use only `client`.

pub mod cache;
pub mod discovery;
pub mod health;
pub mod position;
