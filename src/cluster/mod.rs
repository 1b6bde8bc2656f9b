//! The only code that calls the Kubernetes API.

pub mod client;
pub mod read;
pub mod scope;
pub mod servers;
pub mod write;

pub use client::api::{Api, Error};
