//! Reads.

pub mod data;
pub mod holders;
pub mod inspect;
pub mod nodes;
