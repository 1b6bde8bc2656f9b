//! Runs the real schedule and the real `decide` against models of a cluster, over seeded histories. There is no resync to
//! hide a lost wake-up.
//!
//! [`watches`] has two replicas whose news and writes overtake one another. [`releases`] has the controllers of workloads,
//! and releases that go wrong.

mod releases;
mod watches;
