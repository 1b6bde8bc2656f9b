//! Gathers evidence, through `client` and `servers`. [`data`] reads Secrets and ConfigMaps from the store. [`holders`]
//! is the index of the Pods that keep copies of them on nodes, which [`holder_watch`] keeps up to date. [`nodes`] finds
//! where a Pod fits, [`namespaces`] follows which have opted in, and [`inspect`] has the calls of the commands.

pub mod data;
pub mod holder_watch;
pub mod holders;
pub mod inspect;
pub mod namespaces;
pub mod nodes;
