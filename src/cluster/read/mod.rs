//! What one check reads.
//!
//! - [`data`] reads Secrets and ConfigMaps from the store.
//! - [`resources`] reads every other kind that is [`served`], and finds producers in the [`producer_index`].
//! - [`rollouts`] reads the owners of a Pod and its [`siblings`], and knows which revisions were [`let_through`].
//! - [`helm`] reads the records of its release, and [`nodes`] finds where it fits.

pub mod data;
pub mod helm;
pub mod let_through;
pub mod nodes;
pub mod producer_index;
pub mod resources;
pub mod rollouts;
pub mod served;
pub mod siblings;
