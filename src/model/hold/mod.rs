//! What refgate writes on a Pod or Job to hold it and to let it go. [`workload`] is a held object as the controller
//! sees it, and the other files build its patches. This directory acts on a `verdict`, and makes none itself.

pub mod ending;
pub mod job;
pub mod patch;
pub mod steering;
pub mod unconfirmed;
pub mod workload;
