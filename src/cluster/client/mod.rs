//! Requests and watches.

pub mod api;
pub mod barrier;
pub mod bounded_map;
pub mod retry;
pub mod watch;
