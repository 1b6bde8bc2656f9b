//! The only code that calls the Kubernetes API.

pub mod api;
pub mod caches;
pub mod holders;
pub mod inspect;
pub mod namespaces;
pub mod nodes;
pub mod recent;
pub mod retry;
pub mod servers;
mod shared;
pub mod store;
pub mod tls;
pub mod watch;
pub mod workloads;

pub use api::{Api, Error};
