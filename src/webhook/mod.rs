//! The admission webhook. It never denies, and never waits for an object.
//!
//! A request comes in through [`routes`], is parsed by [`review`] within its [`limits`], and is decided on by [`admit`].
//! That runs the check in `gather`, and adds the gate unless the check has passed. [`warn`] looks at the workloads
//! that Pods come from. Nothing here knows of the controller, so [`audit`] follows up on what audit mode lets through.

mod admit;
mod audit;
pub mod limits;
mod review;
mod routes;
mod warn;

pub use admit::Admission;
pub use audit::Auditor;
pub use routes::routes;
