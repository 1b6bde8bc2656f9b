//! The means of calling the API, with no knowledge of what refgate uses them for. Every request goes through [`api`],
//! which bounds its time and size, and keeps Secrets' values out of its errors. Watches come from [`watch`]. A
//! [`barrier`] says which reads a check may use, and [`clock`] tells the time as the API server does.

pub mod api;
pub mod barrier;
pub mod bounded_map;
pub mod clock;
pub mod retry;
pub mod watch;
