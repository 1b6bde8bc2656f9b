//! Gathers evidence, through `client` and `servers`.
//!
//! - [`data`] reads Secrets and ConfigMaps from the store.
//! - [`resources`] reads every other kind that the [`catalog`] has. [`resource_watch`] keeps the catalog and the
//!   [`producer_index`] up to date.
//! - [`rollouts`] reads the owners of a Pod and its [`siblings`], and knows which revisions were [`let_through`]. [`helm`]
//!   reads the records of its release, and [`downtime`] says how much of its wait does not count.
//! - [`holders`] is the index of the Pods that keep copies on nodes, which [`holder_watch`] keeps up to date.
//! - [`namespaces`] knows which have opted in, and so which are watched, as far as refgate has [`grants`] there.
//! - [`nodes`] finds where a Pod fits, and [`inspect`] has the calls of the commands, apart from those of [`scan`].

pub mod catalog;
pub mod data;
pub mod downtime;
pub mod grants;
pub mod helm;
pub mod holder_watch;
pub mod holders;
pub mod inspect;
pub mod let_through;
pub mod namespaces;
pub mod nodes;
pub mod producer_index;
pub mod resource_watch;
pub mod resources;
pub mod rollouts;
pub mod scan;
pub mod siblings;
