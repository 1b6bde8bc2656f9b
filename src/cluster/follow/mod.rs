//! What runs for as long as a replica does, so that a check need not read it.
//!
//! - [`namespaces`] knows which have opted in, and so which are watched, as far as refgate has [`grants`] there.
//! - [`resources`] follows what the cluster serves, and its producers.
//! - [`holders`] is the index of the Pods that keep copies on nodes. [`holder_watch`] feeds it, and the [`ledger`] stores it.
//! - [`downtime`] says how much of a Pod's wait does not count.

pub mod downtime;
pub mod grants;
mod holder_watch;
pub mod holders;
pub mod ledger;
pub mod namespaces;
mod resources;
