//! `refgate check --offline`, as a user runs it. These tests need no cluster.

mod files;
mod operators;
mod order;
mod references;
mod refusals;
mod support;
mod workloads;
