//! What the API sends.

pub mod meta;
pub mod pod;
pub mod refs;
