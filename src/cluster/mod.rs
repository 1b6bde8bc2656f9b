//! The only code that calls the Kubernetes API. It may use `model` and `telemetry`, and it decides nothing.
//!
//! Each part may use only those before it in this list.
//!
//! 1. [`scope`] names the watches, and what each one covers.
//! 2. [`client`] makes bounded requests and watches.
//! 3. [`servers`] follows the API servers and their caches.
//! 4. [`read`] gathers the evidence for one check.
//! 5. [`follow`] keeps watch on what checks would otherwise have to list.
//! 6. [`write`] changes Pods and Jobs, and stores the certificate and the audit report.
//! 7. [`vitals`] says whether this replica can work, and [`inspect`] has the calls of the commands.

pub mod client;
pub mod follow;
pub mod inspect;
pub mod read;
pub mod scope;
pub mod servers;
pub mod vitals;
pub mod write;

pub use client::api::{Api, Error};
