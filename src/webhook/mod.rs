//! The admission webhook. It never denies, and never waits for an object.

mod admit;
pub mod limits;
mod review;
mod routes;

pub use admit::Admission;
pub use routes::routes;
